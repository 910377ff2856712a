"""A stage of a linear layer: some casts in one call, then some of its three products."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from lowprec import interop
from lowprec.arrays.quantized import Header, Placement, QuantizedArray, placement_of
from lowprec.arrays.state import float32_bits
from lowprec.core.dtypes import itemsize
from lowprec.core.layout import Field, View, make_plan, reach_of, round_up
from lowprec.core.operands import OPERANDS
from lowprec.dispatch.caching import SIGNATURES
from lowprec.dispatch.direct import DirectCall
from lowprec.interop import is_compiling
from lowprec.interop.torch import DTYPES, FRAMEWORK, is_current, signature_check
from lowprec.ops.quantizing import plan_cast
from lowprec.torch.bridge.cublas import ALIGNMENT
from lowprec.torch.bridge.operators import define, detached
from lowprec.torch.bridge.scaled import product_of
from lowprec.torch.distributed.dtensors import arrived
from lowprec.torch.training.outlines import AXES, FACTORS, outline_of, stored_shapes

_OPERANDS = ("amax", "multiplier", "draw")
_AMAX = Field((1,), "float32")
_RECENT_STAGES = 12  # More than the shapes of layer in most models.


def run(text: str, tensors: list[Tensor], is_operator: bool = False) -> list[Tensor]:
    is_watched = not is_operator and (is_compiling() or FRAMEWORK.current().is_traced)
    for is_same, stage in () if is_watched else _recent(text):
        if is_same(*tensors):
            return stage.run(tensors)
    if not is_compiling() and any(hasattr(tensor, "trigger_wait") for tensor in tensors):
        return run(text, list(map(arrived, tensors)), is_operator)
    if not is_operator and True in [interop.adopt(t, "input")[0].is_traced for t in tensors]:
        return torch.ops.lowprec.stage(text, detached(tensors))
    recent = _recent(text)
    stage = _prepare(text, *map(FRAMEWORK.describe, tensors))
    recent[:] = (signature_check(tensors), stage), *recent[: _RECENT_STAGES - 1]
    return stage.run(tensors)


@functools.cache
def _recent(text: str) -> list[tuple[Callable[..., bool], "_Stage"]]:
    """The stages last run. Checking tensors against one takes a tenth of describing them."""
    return []


class _Stage:
    """Prepared for the views of its inputs. Its arrays lie in one row: those, then the casts."""

    def __init__(self, text: str, *views: View) -> None:
        outline, self._device = outline_of(text), views[0].device
        if others := {view.device for view in views} - {self._device}:
            raise ValueError(
                f"Linear's operands are on {interop.device_label(self._device)} and on "
                f"{interop.device_label(others.pop())}; they must be together"
            )
        shapes = stored_shapes(outline, [view.shape for view in views])
        placements, spans, fields = {}, dict(outline.inputs), list[Field]()
        last_factors = [outline.casts[source][-1] for source in outline.delayed]
        amaxes = list[int]()
        for name, shape in shapes.items():
            if name not in outline.formats:
                spans[name] = spans[name.partition(".")[0]]
                continue
            header = Header.of(outline.formats[name], "float32", shape, -1, "gemm")
            if name in spans:
                placements[name] = placement_of(header, shape, FRAMEWORK, *views[spans[name]])
            else:
                placements[name] = Placement(header, shape, FRAMEWORK, self._device)
                start = len(views) + len(fields)
                fields += placements[name].plan.fields.values()
                spans[name] = slice(start, len(views) + len(fields))
                if name in last_factors:
                    amaxes.append(len(views) + len(fields))
                    fields.append(_AMAX)

        requests, self._read, self._numbers = [], list[int](), list[int]()
        for source, factors in outline.casts.items():
            places = {n: spans[key].start for n in _OPERANDS if (key := f"{source}.{n}") in spans}
            given = [_given(name, views[place]) for name, place in places.items()]
            x, format = spans[source].start, outline.formats[factors[0]]
            if "multiplier" in places:
                given.append(("headroom_bits", None))
                self._numbers.append(float32_bits(format._scheme.element.largest))
            if "draw" in places:
                given.append(("tensor_index", None))
                self._numbers.append(outline.rank)
            axes = tuple([AXES[factor.partition(".")[2]] for factor in factors])
            cast = plan_cast(FRAMEWORK, views[x], format, axes, "gemm", tuple(given))
            requests.append(cast.request)
            self._read += x, *places.values()
        self._cast = DirectCall(FRAMEWORK, self._device, requests) if requests else None

        self._products, results = [], []
        for name, dtype in outline.products.items():
            a, b = FACTORS[name]
            if shapes[a][1] != shapes[b][1]:
                raise ValueError(f"{a} is {shapes[a]} and {b} is {shapes[b]}, which do not fit")
            if a in placements and b in placements:
                product = product_of(placements[a], placements[b], dtype)
            else:
                pair = [(each, placements.get(each)) for each in (a, b)]
                product = functools.partial(_multiply_dense, pair, dtype)
            self._products.append((product, spans[a], spans[b]))
            results.append(Field((shapes[a][0], shapes[b][0]), dtype))
        self._kept = [n for name in outline.kept for n in _places(spans[name])] + amaxes

        self._gemms: Any = [getattr(each, "direct", None) for each, _, _ in self._products]
        self._launcher = self._cast and self._cast.launcher
        if (self._launcher or not self._cast) and all(self._gemms):
            self._lay_out(views, fields, results)
        else:
            self._gemms = None

    def _by_tensor(self, tensors: list[Tensor]) -> list[Tensor]:
        row = list(tensors)
        if self._cast:
            row += self._cast.run([tensors[place] for place in self._read], None, self._numbers)
        products = [multiply(row[a], row[b]) for multiply, a, b in self._products]
        return products + [row[place] for place in self._kept]

    def _lay_out(self, views: Sequence[View], fields: list[Field], results: list[Field]) -> None:
        """Casts that are not kept need no tensors, and share one allocation with any workspace.

        The row of addresses has the inputs, the outputs, that allocation, its parts and the stream.
        """
        count = len(views)
        passing = [n for n in range(count, count + len(fields)) if n not in self._kept]
        sizes = [max([gemm.workspace_bytes for gemm in self._gemms], default=0)]
        sizes += [fields[n - count].nbytes for n in passing]
        *self._offsets, total = itertools.accumulate([round_up(n, 512) for n in sizes])
        outputs = [*results, *[fields[n - count] for n in self._kept], Field((total,), "uint8")]
        self._allocate = FRAMEWORK.allocator(outputs, self._device)
        self._needed = [reach_of(view.shape, view.strides) * itemsize(view.dtype) for view in views]

        order = [*range(count), *[None] * len(results), *self._kept, None, *passing]
        scratch = count + len(outputs) - 1
        self._cast_row = list(map(order.index, [*self._read, *range(count, count + len(fields))]))
        self._gemm_rows = [
            itemgetter(*map(order.index, [*_places(a), *_places(b)]), count + n, scratch, -1)
            for n, (_, a, b) in enumerate(self._products)
        ]

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """By address, where the products need nothing padded or dequantized."""
        if self._gemms is None:
            return self._by_tensor(tensors)
        row = FRAMEWORK.addresses(tensors, self._needed)
        if not row or math.gcd(ALIGNMENT, *row) != ALIGNMENT or not is_current(self._device):
            return self._by_tensor(tensors)
        outputs, stream = self._allocate(), FRAMEWORK.stream(self._device)
        row += map(Tensor.data_ptr, outputs)
        row += *map(row[-1].__add__, self._offsets), stream
        if self._launcher:
            slots = [*map(row.__getitem__, self._cast_row), *self._numbers]
            self._launcher.run(slots, stream, FRAMEWORK)
        for gemm, pick in zip(self._gemms, self._gemm_rows, strict=True):
            gemm.run(pick(row))
        return outputs[:-1]


def _places(span: slice) -> range:
    return range(span.start, span.stop)


def _given(name: str, view: View) -> tuple[str, str | None]:
    field = OPERANDS[name].field
    if field and (field != (tuple(view.shape), view.dtype) or not view.is_contiguous):
        raise ValueError(
            f"Linear's {name} is {view.dtype} {tuple(view.shape)}; it must stay {field.dtype} "
            f"{field.shape}, so keep the layer's buffers from being cast"
        )
    return name, None if field else view.dtype


def _multiply_dense(factors: list[Any], dtype: str, *arrays: Sequence[Tensor]) -> Tensor:
    """A product with a factor that is not quantized, for which the other is dequantized."""
    matrices = []
    for (name, q), own in zip(factors, arrays, strict=True):
        if q is None:
            matrices.append(FRAMEWORK.astype(own[0] if name.endswith("rows") else own[0].T, dtype))
        else:
            matrices.append(QuantizedArray._wrap(q.header, own, q).dequantize(dtype))
    return FRAMEWORK.product(*detached([matrices[0], matrices[1].T]))


_prepare = functools.lru_cache(SIGNATURES)(_Stage)


def _fake(text: str, tensors: list[Tensor]) -> list[Tensor]:
    outline = outline_of(text)
    stored = stored_shapes(outline, [tensor.shape for tensor in tensors])
    fields: list[tuple[Any, str]] = [
        ([stored[factor][0] for factor in FACTORS[name]], dtype)
        for name, dtype in outline.products.items()
    ]
    for name in outline.kept:
        scheme = outline.formats[name]._scheme
        fields += make_plan(scheme, stored[name], -1, "gemm").fields.values()
    fields += [_AMAX] * len(outline.delayed)
    return [tensors[0].new_empty(shape, dtype=DTYPES[dtype]) for shape, dtype in fields]


define(
    "stage(str text, Tensor[] tensors) -> Tensor[]", functools.partial(run, is_operator=True), _fake
)


@register_flop_formula(torch.ops.lowprec.stage)
def _count_operations(text: str, shapes: list[Any], **_: Any) -> int:
    outline = outline_of(text)
    stored = stored_shapes(outline, shapes)
    pairs = [[stored[factor] for factor in FACTORS[name]] for name in outline.products]
    return sum(2 * a[0] * a[1] * b[0] for a, b in pairs)
