"""A stage of a linear layer: some casts in one call, then some of its three products.

A stage is told by its text, which is also how it crosses into a compiled graph:

    dy=fp8 x.columns=fp8 w=fp8 w.amax -> dw=bfloat16 dx=bfloat16

An input is a dense matrix (x, w or dy), its amax, or the arrays of the matrix quantized along its
rows or columns. An output is a product, or the arrays of a cast that the caller is to keep.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter, lt
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from lowprec import interop
from lowprec.core.dtypes import itemsize
from lowprec.core.layout import Field, View, make_plan, reach_of, round_up
from lowprec.dispatch.caching import SIGNATURES
from lowprec.dispatch.direct import DirectCall
from lowprec.dispatch.torch_operators import define, detached
from lowprec.engine.quantizing import plan_cast
from lowprec.formats import Format
from lowprec.interop import is_compiling
from lowprec.interop.torch import DTYPES, FRAMEWORK, is_current, signature_check
from lowprec.products.pytorch.cublas import ALIGNMENT
from lowprec.products.pytorch.scaled import product_of
from lowprec.quantized import Header, Placement, placement_of

# y = x·wᵀ, dx = dy·w and dw = dyᵀ·x, with blocks along the axis that each one sums over.
_FACTORS = {
    "y": ("x.rows", "w.rows"),
    "dx": ("dy.rows", "w.columns"),
    "dw": ("dy.columns", "x.columns"),
}
_AXES = {"rows": -1, "columns": -2}
_RECENT_STAGES = 12  # More than the shapes of layer in most models.


def text_of(
    inputs: Sequence[str], outputs: Sequence[str], formats: dict[str, str], dtype: str
) -> str:
    """`formats` are those of the three matrices, and `dtype` is that of the products."""
    taken = [n if n.endswith("amax") else f"{n}={formats[n.partition('.')[0]]}" for n in inputs]
    return " ".join([*taken, "->", *[f"{n}={dtype}" if n in _FACTORS else n for n in outputs]])


def run(text: str, tensors: list[Tensor], is_operator: bool = False) -> list[Tensor]:
    is_watched = not is_operator and (is_compiling() or FRAMEWORK.current().is_traced)
    for is_same, stage in () if is_watched else _recent(text):
        if is_same(*tensors):
            return stage.run(tensors)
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


class _Outline(NamedTuple):
    """What a text says."""

    formats: dict[str, Format]  # Of each matrix.
    inputs: dict[str, slice]  # Where the tensors of each are.
    casts: dict[str, list[str]]  # For each dense matrix, its sides that are needed.
    products: dict[str, str]  # The dtype of each.
    kept: list[str]

    def format_of(self, operand: str) -> Format:
        return self.formats[operand.partition(".")[0]]


@functools.cache
def _outline(text: str) -> _Outline:
    taken, given = (
        dict(word.partition("=")[::2] for word in part.split()) for part in text.split("->")
    )
    formats = {name.partition(".")[0]: Format.parse(own) for name, own in taken.items() if own}
    inputs, end = {}, 0
    for name in taken:
        matrix, _, side = name.partition(".")
        start, end = end, end + (len(formats[matrix]._scheme.field_names) if side in _AXES else 1)
        inputs[name] = slice(start, end)
    products = {name: dtype for name, dtype in given.items() if dtype}
    kept = [name for name in given if name not in products]
    needed = {*kept, *[factor for name in products for factor in _FACTORS[name]]}
    casts = {
        matrix: [side for side in _AXES if f"{matrix}.{side}" in needed]
        for matrix in formats
        if matrix in inputs
    }
    return _Outline(formats, inputs, casts, products, kept)


def _stored_shapes(outline: _Outline, shapes: Sequence[Any]) -> dict[str, tuple[Any, Any]]:
    """Of each quantized operand, with its blocked axis last. Sizes may be symbolic."""
    stored = {}
    for matrix, sides in outline.casts.items():
        rows, columns = shapes[outline.inputs[matrix].start]
        for side in sides:
            stored[f"{matrix}.{side}"] = (rows, columns) if side == "rows" else (columns, rows)
    for name in outline.products:
        for own, other in itertools.permutations(_FACTORS[name]):
            if own not in stored:
                stored[own] = shapes[outline.inputs[own].start][0], stored[other][1]
    return stored


class _Stage:
    """Prepared for the views of its inputs. Its arrays lie in one row: those, then the casts."""

    def __init__(self, text: str, *views: View) -> None:
        outline, self._device = _outline(text), views[0].device
        if others := {view.device for view in views} - {self._device}:
            raise ValueError(
                f"Linear's operands are on {interop.device_label(self._device)} and on "
                f"{interop.device_label(others.pop())}; they must be together"
            )
        shapes = _stored_shapes(outline, [view.shape for view in views])
        placements, spans, fields = {}, dict(outline.inputs), list[Field]()
        for name, shape in shapes.items():
            header = Header.of(outline.format_of(name), "float32", shape, -1, "gemm")
            if name in spans:
                placements[name] = placement_of(header, shape, FRAMEWORK, *views[spans[name]])
            else:
                placements[name] = Placement(header, shape, FRAMEWORK, self._device)
                start = len(views) + len(fields)
                fields += placements[name].plan.fields.values()
                spans[name] = slice(start, len(views) + len(fields))

        requests, self._read = [], list[int]()
        for matrix, sides in outline.casts.items():
            x, *amax = [spans[name].start for name in (matrix, f"{matrix}.amax") if name in spans]
            given = tuple([("amax", views[place].dtype) for place in amax])
            axes, format = tuple([_AXES[side] for side in sides]), outline.formats[matrix]
            requests.append(plan_cast(FRAMEWORK, views[x], format, axes, "gemm", given).request)
            self._read += x, *amax
        self._cast = DirectCall(FRAMEWORK, self._device, requests)

        self._products, results = [], []
        for name, dtype in outline.products.items():
            a, b = _FACTORS[name]
            if shapes[a][1] != shapes[b][1]:
                raise ValueError(f"{a} is {shapes[a]} and {b} is {shapes[b]}, which do not fit")
            product = product_of(placements[a], placements[b], dtype)
            self._products.append((product, spans[a], spans[b]))
            results.append(Field((shapes[a][0], shapes[b][0]), dtype))
        self._kept = [n for name in outline.kept for n in _places(spans[name])]

        self._gemms: Any = [getattr(each, "direct", None) for each, _, _ in self._products]
        if self._cast.launcher and all(self._gemms):
            self._lay_out(views, fields, results)
        else:
            self._gemms = None

    def _by_tensor(self, tensors: list[Tensor]) -> list[Tensor]:
        row = [*tensors, *self._cast.run([tensors[place] for place in self._read])]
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
        row = list(map(Tensor.data_ptr, tensors))
        is_plain = math.gcd(ALIGNMENT, *row) == ALIGNMENT and is_current(self._device)
        if not is_plain or any(map(lt, FRAMEWORK.capacities(tensors), self._needed)):
            return self._by_tensor(tensors)
        outputs, stream = self._allocate(), FRAMEWORK.stream(self._device)
        row += map(Tensor.data_ptr, outputs)
        row += *map(row[-1].__add__, self._offsets), stream
        assert self._cast.launcher
        self._cast.launcher.run(list(map(row.__getitem__, self._cast_row)), stream, FRAMEWORK)
        for gemm, pick in zip(self._gemms, self._gemm_rows, strict=True):
            gemm.run(pick(row))
        return outputs[:-1]


def _places(span: slice) -> range:
    return range(span.start, span.stop)


_prepare = functools.lru_cache(SIGNATURES)(_Stage)


def _fake(text: str, tensors: list[Tensor]) -> list[Tensor]:
    outline = _outline(text)
    stored = _stored_shapes(outline, [tensor.shape for tensor in tensors])
    fields: list[tuple[Any, str]] = [
        ([stored[factor][0] for factor in _FACTORS[name]], dtype)
        for name, dtype in outline.products.items()
    ]
    for name in outline.kept:
        scheme = outline.format_of(name)._scheme
        fields += make_plan(scheme, stored[name], -1, "gemm").fields.values()
    return [tensors[0].new_empty(shape, dtype=DTYPES[dtype]) for shape, dtype in fields]


define(
    "stage(str text, Tensor[] tensors) -> Tensor[]", functools.partial(run, is_operator=True), _fake
)


@register_flop_formula(torch.ops.lowprec.stage)
def _count_operations(text: str, shapes: list[Any], **_: Any) -> int:
    outline = _outline(text)
    stored = _stored_shapes(outline, shapes)
    pairs = [[stored[factor] for factor in _FACTORS[name]] for name in outline.products]
    return sum(2 * a[0] * a[1] * b[0] for a, b in pairs)
