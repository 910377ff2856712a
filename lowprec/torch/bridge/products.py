"""Products as operators, and the gradients of a dense x and of a bias.

An operator takes the text of a `Multiply`, the length of each result's blocked axis, the arrays of
a and b, and any bias and offsets. If b is a `Prefix`, its count comes before the lengths, and the
arrays are those of its whole. An operator chooses a route only when it runs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from lowprec.arrays.placement import Header, Placement
from lowprec.arrays.prefix import Prefix
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core import dtypes
from lowprec.core.operations import Factor, Multiply, product_shape
from lowprec.core.text import from_text
from lowprec.dispatch import SIGNATURES, Call
from lowprec.interop.torch import DTYPES, FRAMEWORK, internals
from lowprec.ops import matmul
from lowprec.ops.products import experts, routes, stored
from lowprec.ops.products.problem import Problem, read
from lowprec.torch.bridge.operators import define, detached, is_traced

Run = Callable[[list[Tensor]], Sequence[Tensor]]  # From the inputs of a `Call` to its outputs.


class RecordedProduct(Call):
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def run(self, inputs: Sequence[Tensor], outputs: Any = None, numbers: Any = ()) -> list[Tensor]:
        return [torch.ops.lowprec.multiply(*_arguments(self._problem, detached(inputs)))]


def multiply(problem: Problem, inputs: list[Tensor]) -> Tensor:
    """With its gradient, which as an operator it keeps in an exported program."""
    run = torch.ops.lowprec.matmul if problem.framework.is_traced else _with_gradient
    return run(*_arguments(problem, inputs))


def multiply_arrays(
    text: str,
    lengths: list[int],
    arrays: list[Tensor],
    bias: Tensor | None,
    offsets: Tensor | None,
    source: Tensor | None = None,
) -> Tensor:
    """The same from an operator's arguments, which is how a layer holds its weight.

    `source` is what a quantized a was cast from. It takes the gradient, straight through.
    """
    if is_traced():
        return torch.ops.lowprec.matmul(text, lengths, arrays, bias, offsets, source)
    if FRAMEWORK.is_followed(arrays[0], bias, source):
        return _with_gradient(text, lengths, arrays, bias, offsets, source)
    return _without_gradient(text, lengths, arrays, bias, offsets)


def prepare_product(
    text: str, lengths: list[int], arrays: list[Tensor], bias: Tensor | None
) -> Run:
    """What `multiply_arrays` does now with a dense a, for like tensors in the same eager mode."""
    run, count = _call_for(text, lengths, arrays, bias, None).run, len(arrays)

    def with_gradient(inputs: list[Tensor]) -> list[Tensor]:
        rest = lambda *_: run(inputs)[0], text, lengths, inputs[:count], None
        return [_apply_directly(inputs[0], inputs[count] if len(inputs) > count else None, rest)]

    return with_gradient if FRAMEWORK.is_followed(arrays[0], bias) else run


def _arguments(problem: Problem, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    """A result's arrays take no gradient."""
    first, *arrays = inputs
    offsets = problem.offsets and arrays.pop()
    bias = problem.bias and arrays.pop()
    lengths = [side.header.length for side in (problem.a, problem.b) if isinstance(side, Placement)]
    if whole := problem.wholes[1]:
        lengths.insert(0, problem.b.shape[-3 - whole.header.axis])
    return str(problem.operation()), lengths, [first, *detached(arrays)], bias, offsets


def _factors(text: str, lengths: Sequence[int], arrays: Sequence[Any]) -> tuple[Any, Any, str]:
    """a, b and the product's dtype."""
    operation: Multiply = from_text(text)
    count = len(operation.b.scheme.field_names)
    a = arrays[0]
    if isinstance(operation.a, Factor):
        a = QuantizedArray._wrap(Header.of_factor(operation.a, lengths[-2]), arrays[:-count])
    return a, _weights(operation.b, lengths, arrays[-count:]), operation.product


def _weights(b: Factor, lengths: Sequence[int], arrays: Sequence[Any]) -> QuantizedArray:
    q = QuantizedArray._wrap(Header.of_factor(b, lengths[-1]), arrays)
    return Prefix(q, lengths[0]) if b.capacity else q


def _call_for(
    text: str, lengths: list[int], arrays: list[Tensor], bias: Tensor | None, offsets: Tensor | None
) -> Call:
    a, b, dtype = _factors(text, lengths, arrays)
    problem, casts_to = read(a, b, bias, offsets, dtype)[0], from_text(text).casts_to
    return stored.call_for(problem, casts_to) if casts_to else routes.call_for(problem)


def _without_gradient(
    text: str, lengths: list[int], arrays: list[Tensor], bias: Tensor | None, offsets: Tensor | None
) -> Tensor:
    size, other_size, inputs = arrays[0].numel(), arrays[-2].numel(), arrays
    if bias is not None:
        inputs = [*inputs, bias]
    if offsets is not None:
        inputs = [*inputs, offsets]
    recent = internals.recent(text, size, other_size, bias is None, offsets is None, *lengths)
    for is_same, run in recent:
        if is_same(*inputs):
            return run(inputs)[0]
    call = _call_for(text, lengths, arrays, bias, offsets)
    return internals.remember(recent, inputs, call.run)(inputs)[0]


def _with_gradient(
    text: str,
    lengths: list[int],
    arrays: list[Tensor],
    bias: Tensor | None,
    offsets: Tensor | None,
    source: Tensor | None = None,
    run: Callable[..., Tensor] = _without_gradient,
) -> Tensor:
    apply = _Multiply.apply if internals.is_func_transforming() else _apply_directly
    x = arrays[0] if len(lengths) == 1 or isinstance(from_text(text).a, str) else source
    return apply(x, bias, (run, text, lengths, arrays, offsets))


@functools.lru_cache(SIGNATURES)
def _of_gradient(text: str, dtype: torch.dtype) -> str:
    """The product of the gradient and b's transpose, for an x of this dtype."""
    forward: Multiply = from_text(text)
    turned = dataclasses.replace(forward.b, axis=-3 - forward.b.axis)
    return str(Multiply(forward.product, turned, dtypes.float_name(dtype), forward.b_rank))


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor | None, bias: Tensor | None, rest: tuple[Any, ...]) -> Tensor:
        run, text, lengths, arrays, offsets = rest
        b: Factor = from_text(text).b
        saved = offsets, *arrays[-len(b.scheme.field_names) :]
        ctx.save_for_backward(*saved)
        if internals.is_in_forward_mode():
            ctx.save_for_forward(*saved)
        ctx.of_b = text, [lengths[0], lengths[-1]] if b.capacity else lengths[-1:]
        ctx.of_a = arrays[0].shape, x is not None and x.dtype
        ctx.of_bias = None if bias is None else (bias.ndim, dtypes.float_name(bias.dtype))
        return run(text, lengths, arrays, bias, offsets)

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor | None, of_bias: Any, _: None) -> Tensor:
        (text, lengths), (offsets, *arrays) = ctx.of_b, ctx.saved_tensors
        operation = from_text(text)
        q = _weights(operation.b, lengths, arrays)
        if of_x is None:
            of_x = of_bias.new_zeros(*ctx.of_a[0][:-1], q.shape[-2])
        return matmul(of_x, q, bias=of_bias, offsets=offsets, out_dtype=operation.product)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (text, lengths), (offsets, *arrays) = ctx.of_b, ctx.saved_tensors
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            shape, dtype = ctx.of_a
            text = _of_gradient(text, dtype)
            of_x = multiply_arrays(text, lengths, [gradient, *arrays], None, offsets)
            of_x = of_x.sum_to_size(*shape[:-1], of_x.shape[-1]) if arrays[0].ndim > 2 else of_x
        if ctx.of_bias and ctx.needs_input_grad[1]:
            rank, name = ctx.of_bias
            of_bias = experts.bias_gradient(FRAMEWORK, gradient, rank, name, offsets)
        return of_x, of_bias, None


_apply_directly = internals.direct_apply(_Multiply)


def _operator(*arguments: Any) -> Tensor:
    return _with_gradient(*arguments, run=torch.ops.lowprec.multiply)  # type: ignore[misc]


def _fake(text: str, lengths: list[int], arrays: list[Tensor], _: Any, offsets: Any) -> Tensor:
    a, b, dtype = _factors(text, lengths, arrays)
    shape = product_shape(a.shape, b.shape, () if offsets is None else offsets.shape)
    return arrays[0].new_empty(shape, dtype=DTYPES[dtype])


_OPERANDS = "str operation, SymInt[] lengths, Tensor[] factors, Tensor? bias, Tensor? offsets"
define(f"multiply({_OPERANDS}) -> Tensor", _without_gradient, _fake)
# Compiling leaves only `multiply` of it.
define(f"matmul({_OPERANDS}, Tensor? source=None) -> Tensor", _operator)
internals.hide_from_dynamo(_without_gradient)
internals.hide_from_dynamo(_Multiply.forward)


@register_flop_formula(torch.ops.lowprec.multiply, get_raw=True)
def _count_operations(text: str, lengths: Any, arrays: Any, *rest: Any, out_val: Tensor) -> int:
    a, b, _ = _factors(text, lengths, arrays)
    divides_length = rest[1] is not None and b.ndim == 2
    return 2 * a.shape[-1] * math.prod(out_val.shape[divides_length:])
