"""Multiplying by a module's packed weight, with any cast of the input."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from lowprec import kernels
from lowprec.arrays.placement import Header
from lowprec.checkpoints.activations import Activations
from lowprec.core import dtypes
from lowprec.core.operations import Factor, Multiply
from lowprec.core.text import from_text, has_text
from lowprec.dispatch import SIGNATURES
from lowprec.formats import Format
from lowprec.interop.torch import FRAMEWORK, internals
from lowprec.torch.bridge.operators import is_traced
from lowprec.torch.bridge.products import Run, multiply_arrays, prepare_product
from lowprec.torch.inputs import values_of
from lowprec.torch.serving.activations import cast_input, format_on, shared_cast
from lowprec.torch.serving.weights import as_autocast


@has_text
@dataclasses.dataclass(frozen=True)
class Pack:
    """A packed weight, apart from its buffers.

    A module holds its text: a compiled graph checks every value that it used before each run, and
    can pass over a module only if that holds nothing but tensors and plain values.
    """

    parts: tuple[tuple[tuple[str, ...], int, Factor], ...]  # Each one's buffers, length and layout.
    is_transposed: bool  # Whether the weight is `[in, out]` itself.
    activations: Activations | None = None
    order: str | None = None  # The buffer that has the order of its columns, if they are reordered.

    @property
    def buffers(self) -> list[str]:
        fields = [name for buffers, _, _ in self.parts for name in buffers]
        return [*fields, self.order] if self.order else fields

    @property
    def formats(self) -> str:
        return " ".join(factor.format for _, _, factor in self.parts)


class Holder(Protocol):
    """A module with packed weights."""

    _packs: dict[str, str]  # The text of each.
    _buffers: dict[str, Any]


_Parts = tuple[tuple[tuple[str, ...], int, str], ...]  # Each one's buffers, length and product.
_Products = tuple[str | None, str | None, _Parts]  # First any format and any order for an input.


@functools.lru_cache(SIGNATURES)
def _products(text: str, dtype: torch.dtype, device: int, is_grouped: bool) -> _Products:
    pack: Pack = from_text(text)
    name = dtypes.float_name(dtype, "the dtype of input")
    weights = [Format.parse(b.format) for _, _, b in pack.parts]
    format = format_on(device, pack.activations, weights, is_grouped)
    a = Header.of(format, name, (0,), -1, "compact").factor() if format else name
    parts = [(buffers, length, str(Multiply(a, b, name))) for buffers, length, b in pack.parts]
    return str(format) if format else None, pack.order, tuple(parts)


@internals.constant_while_compiling
def _products_of(text: str, dtype: torch.dtype, device: int, is_grouped: bool) -> _Products:
    return _products(text, dtype, device, is_grouped)


@functools.lru_cache(SIGNATURES)
def _casting_within(parts: _Parts, device: int) -> tuple[int, _Parts]:
    """Up to how many values these products can cast themselves, and the parts that do so."""
    gpu, limits, casting = kernels.gpu_of(device), [], []
    for buffers, length, text in parts:
        own = from_text(text)
        limits.append(length * kernels.most_cast_within(own, length, gpu))
        casting.append((buffers, length, str(own.casting)))
    return min(limits), tuple(casting)


def _products_for(text: str, x: Tensor, is_grouped: bool) -> _Products:
    format, order, parts = _products_of(text, x.dtype, x.get_device(), is_grouped)
    # A launch costs the host more than a few rows' cast costs the GPU. A graph has no such cost.
    if format and x.is_cuda and not (is_grouped or is_traced()):
        most, casting = _casting_within(parts, x.get_device())
        if 0 < x.numel() <= most:
            return None, order, casting
    return format, order, parts


def multiply(
    module: Holder,
    name: str,
    x: Tensor,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    step: str = "",
    other: Tensor | None = None,
) -> Tensor:
    """By a packed weight. As a method, it would be one more check for each layer of a graph.

    The input is what a `step` in `inputs` makes of x and `other`.
    """
    if x.is_meta:
        axis = -1 if from_text(module._packs[name]).is_transposed else -2
        return x.new_empty(*x.shape[:-1], getattr(module, name).shape[axis])
    x, held, outputs, start, source = as_autocast(x), module._buffers, [], 0, None
    format, order, parts = _products_for(module._packs[name], x, offsets is not None)
    if order and x.shape[-1] == parts[0][1]:  # Any other width is refused below.
        x = x.index_select(-1, held[order])
    if step and format and not FRAMEWORK.is_followed(x, other):
        left = cast_input(format, step, [x, other])
    else:
        x = values_of(step, [x, other]) if step else x
        left, source = (shared_cast(format, x, module), x) if format else ([x], None)
    for buffers, length, text in parts:
        arrays = [*left, *[held[each] for each in buffers]]
        lengths = [length] if not format else [x.shape[-1], length]
        if len(parts) == 1:
            return multiply_arrays(text, lengths, arrays, bias, offsets, source)
        stop = start + arrays[len(left)].shape[-2]
        own_bias, start = None if bias is None else bias[..., start:stop], stop
        outputs.append(multiply_arrays(text, lengths, arrays, own_bias, offsets, source))
    return torch.cat(outputs, -1)


def linear(layer: Holder, x: Tensor, bias: Tensor | None) -> Tensor:
    """`multiply` by its weight. Where that was one product, like tensors go straight to it."""
    # The test of likeness sees neither tracers nor the modes of autograd.
    if is_traced() or type(x) is not Tensor:
        return multiply(layer, "weight", x, bias)
    text, x = layer._packs["weight"], as_autocast(x)
    inputs = [x, *_getter(text)(layer._buffers)]
    if bias is not None:
        inputs.append(bias)
    modes = torch.is_grad_enabled(), internals.is_in_forward_mode()
    recent = internals.recent(text, x.numel(), inputs[1].numel(), bias is None, modes)
    for is_same, run in recent:
        if is_same(*inputs):
            return run(inputs)[0] if run else multiply(layer, "weight", x, bias)
    product = multiply(layer, "weight", x, bias)
    internals.remember(recent, inputs, _one_product(text, inputs, bias))
    return product


@functools.lru_cache(SIGNATURES)
def _getter(text: str) -> Callable[[dict[str, Tensor]], tuple[Tensor, ...]]:
    return operator.itemgetter(*from_text(text).buffers)


def _one_product(text: str, inputs: list[Tensor], bias: Tensor | None) -> Run | None:
    if inputs[0].is_meta or internals.is_func_transforming():
        return None
    format, order, ((buffers, length, product), *others) = _products_for(text, inputs[0], False)
    if format or order or others:
        return None
    return prepare_product(product, [length], inputs[: 1 + len(buffers)], bias)
