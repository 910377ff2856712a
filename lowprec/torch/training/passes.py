"""Running a pass of a linear layer: its casts in one call, and then its products."""

import functools
import itertools
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from lowprec import interop
from lowprec.arrays.placement import Header, Placement, placement_of
from lowprec.arrays.quantized import QuantizedArray
from lowprec.arrays.state import float32_bits
from lowprec.core.dtypes import itemsize
from lowprec.core.layout import Field, View, make_plan, reach_of, round_up
from lowprec.core.operands import OPERANDS
from lowprec.core.text import from_text
from lowprec.dispatch import SIGNATURES, DirectCall
from lowprec.formats import Format
from lowprec.interop.torch import DTYPES, FRAMEWORK, internals
from lowprec.ops.casts import plan_cast
from lowprec.torch.bridge.operators import define, detached
from lowprec.torch.distributed.dtensors import arrived
from lowprec.torch.matmul import product_of
from lowprec.torch.training.plans import AXES, GEMMS, GemmInput

_AMAX = Field((1,), "float32")
_RECENT_PASSES = 12  # More than the shapes of layer in most models.


def run(text: str, tensors: list[Tensor], is_operator: bool = False) -> list[Tensor]:
    """The outputs of the `LinearPass` that has this text."""
    if is_dynamo_compiling():  # As under compiled autograd.
        return torch.ops.lowprec.linear_pass(text, detached(tensors))
    if is_operator or not FRAMEWORK.current().is_traced:
        for is_same, prepared in internals.recent(text):
            if is_same(*tensors):
                return prepared.run(tensors)
    if any(hasattr(tensor, "trigger_wait") for tensor in tensors):
        return run(text, list(map(arrived, tensors)), is_operator)
    if not is_operator and True in [interop.adopt(t, "input")[0].is_traced for t in tensors]:
        return torch.ops.lowprec.linear_pass(text, detached(tensors))
    prepared = _prepare(text, *map(FRAMEWORK.describe, tensors))
    return internals.remember(internals.recent(text), tensors, prepared, _RECENT_PASSES).run(
        tensors
    )


class _PreparedPass:
    """For inputs with these views. Its arrays are numbered: the inputs, then what is cast."""

    def __init__(self, text: str, *views: View) -> None:
        spec, self._device = from_text(text), views[0].device
        if others := {view.device for view in views} - {self._device}:
            raise ValueError(
                f"Linear's operands are on {interop.device_label(self._device)} and on "
                f"{interop.device_label(others.pop())}; they must be together"
            )
        shapes = spec.factor_shapes([view.shape for view in views])
        arrays: list[Any] = list(views)  # And then a `Field` for each output of a cast.
        placements, spans, requests, amaxes = {}, dict[str, slice](), [], []
        self._read, self._numbers = list[int](), list[int]()  # What the casts take.
        for each, span in spec.spans():
            spans |= dict.fromkeys(each.factors, span)
            if not (each.format and each.sides):
                continue
            for factor in each.factors:
                shape = shapes[factor]
                header = Header.of(Format.parse(each.format), "float32", shape, -1, "gemm")
                if each.is_quantized:
                    placements[factor] = placement_of(header, shape, FRAMEWORK, *views[span])
                else:
                    placements[factor] = Placement(header, shape, FRAMEWORK, self._device)
                    fields = placements[factor].plan.fields.values()
                    spans[factor] = slice(len(arrays), len(arrays) + len(fields))
                    arrays += fields
            if not each.is_quantized:
                request, numbers = _plan_cast(each, views[span], spec.noise_index)
                requests.append(request)
                self._read += _places(span)
                self._numbers += numbers
            if each.is_delayed:
                amaxes.append(len(arrays))
                arrays.append(_AMAX)
        self._cast = DirectCall(FRAMEWORK, self._device, requests) if requests else None
        self._kept = [n for factor in spec.kept() for n in _places(spans[factor])] + amaxes

        self._gemms: Any = []  # Each product's launcher, or None if any has none.
        self._products, results = [], []
        for a, b in map(GEMMS.__getitem__, spec.gemms):
            if shapes[a][1] != shapes[b][1]:
                raise ValueError(f"{a} is {shapes[a]} and {b} is {shapes[b]}, which do not fit")
            if a in placements and b in placements:
                call = product_of(FRAMEWORK, placements[a], placements[b], spec.dtype)
                product, gemm = call.run, getattr(call, "launcher", None)
            else:
                pair = [(factor, placements.get(factor)) for factor in (a, b)]
                product, gemm = functools.partial(_multiply_dense, pair, spec.dtype), None
            self._gemms.append(gemm)
            self._products.append((product, spans[a], spans[b]))
            results.append(Field((shapes[a][0], shapes[b][0]), spec.dtype))

        self._launcher = self._cast and self._cast.launcher
        if (self._launcher or not self._cast) and all(self._gemms):
            self._lay_out(views, arrays, results)
        else:
            self._gemms = None

    def _by_tensor(self, tensors: list[Tensor]) -> list[Tensor]:
        row = list(tensors)
        if self._cast:
            row += self._cast.run([tensors[place] for place in self._read], None, self._numbers)
        products = [multiply(row[a] + row[b])[0] for multiply, a, b in self._products]
        return products + [row[place] for place in self._kept]

    def _lay_out(self, views: Sequence[View], arrays: list[Any], results: list[Field]) -> None:
        """Casts that are not kept need no tensors, and share one allocation.

        The row of addresses has the inputs, the outputs, that allocation and its parts.
        """
        count = len(views)
        passing = [n for n in range(count, len(arrays)) if n not in self._kept]
        sizes = [round_up(arrays[n].nbytes, 512) for n in passing]
        *self._offsets, total = itertools.accumulate(sizes, initial=0)
        outputs = [*results, *[arrays[n] for n in self._kept], Field((total,), "uint8")]
        self._allocate = FRAMEWORK.allocator(outputs, self._device)
        self._needed = [reach_of(view.shape, view.strides) * itemsize(view.dtype) for view in views]

        order = [*range(count), *[None] * len(results), *self._kept, None, *passing]
        self._cast_row = list(map(order.index, [*self._read, *range(count, len(arrays))]))
        self._gemm_rows = [
            itemgetter(*map(order.index, [*_places(a), *_places(b)]), count + n)
            for n, (_, a, b) in enumerate(self._products)
        ]

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """By address, where the products need nothing padded or dequantized."""
        if self._gemms is None or not (row := FRAMEWORK.addresses(tensors, self._needed)):
            return self._by_tensor(tensors)
        outputs, stream = self._allocate(), FRAMEWORK.stream(self._device)
        row += map(Tensor.data_ptr, outputs)
        row += map(row[-1].__add__, self._offsets)
        if self._launcher:
            slots = [*map(row.__getitem__, self._cast_row), *self._numbers]
            self._launcher.run(slots, stream, FRAMEWORK)
        for gemm, pick in zip(self._gemms, self._gemm_rows, strict=True):
            gemm.run([*pick(row)], stream, FRAMEWORK)
        return outputs[:-1]


def _places(span: slice) -> range:
    return range(span.start, span.stop)


def _plan_cast(each: GemmInput, views: Sequence[View], noise_index: int) -> tuple[Any, list[int]]:
    """The request to cast a matrix, and the numbers that it takes after its tensors."""
    format, given, numbers = Format.parse(str(each.format)), [], {}
    for name, view in zip(each.operands, views[1:], strict=True):
        field = OPERANDS[name].field
        if field and (field != (tuple(view.shape), view.dtype) or not view.is_contiguous):
            raise ValueError(
                f"Linear's {name} is {view.dtype} {tuple(view.shape)}; it must stay {field.dtype} "
                f"{field.shape}, so keep the layer's buffers from being cast"
            )
        given.append((name, None if field else view.dtype))
    if each.is_delayed:
        numbers["headroom_bits"] = float32_bits(format._scheme.element.largest)
    if each.is_stochastic:
        numbers["tensor_index"] = noise_index
    axes, named = tuple([AXES[side] for side in each.sides]), [(name, None) for name in numbers]
    cast = plan_cast(FRAMEWORK, views[0], format, axes, "gemm", (*given, *named))
    return cast.request, list(numbers.values())


def _multiply_dense(factors: list[Any], dtype: str, arrays: list[Tensor]) -> list[Tensor]:
    """A product with a factor that is not quantized, for which the other is dequantized."""
    matrices = []
    for name, q in factors:
        count = len(q.header.names) if q else 1
        own, arrays = arrays[:count], arrays[count:]
        if q is None:
            matrices.append(FRAMEWORK.astype(own[0] if name.endswith("rows") else own[0].T, dtype))
        else:
            matrices.append(QuantizedArray._wrap(q.header, own, q).dequantize(dtype))
    return [FRAMEWORK.product(*detached([matrices[0], matrices[1].T]))]


_prepare = functools.lru_cache(SIGNATURES)(_PreparedPass)


def _fake(text: str, tensors: list[Tensor]) -> list[Tensor]:
    spec = from_text(text)
    shapes = spec.factor_shapes([tensor.shape for tensor in tensors])
    fields = [Field(tuple(shapes[f][0] for f in GEMMS[gemm]), spec.dtype) for gemm in spec.gemms]
    for factor, format in spec.kept().items():
        fields += make_plan(format._scheme, shapes[factor], -1, "gemm").fields.values()
    fields += [_AMAX for each in spec.inputs if each.is_delayed]
    return [tensors[0].new_empty(shape, dtype=DTYPES[dtype]) for shape, dtype in fields]


_SCHEMA = "linear_pass(str text, Tensor[] tensors) -> Tensor[]"
define(_SCHEMA, functools.partial(run, is_operator=True), _fake)


@register_flop_formula(torch.ops.lowprec.linear_pass)
def _count_operations(text: str, shapes: list[Any], **_: Any) -> int:
    spec = from_text(text)
    found = spec.factor_shapes(shapes)
    return sum(2 * math.prod(found[a]) * found[b][0] for a, b in map(GEMMS.__getitem__, spec.gemms))
