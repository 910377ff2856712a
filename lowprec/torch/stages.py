"""A stage of a linear layer: some casts in one call, then some of its three products.

A stage is told by its text, which is also how it crosses into a compiled graph:

    dy=fp8 x.columns=fp8 w=fp8 w.amax -> dw=bfloat16 dx=bfloat16

An input is a dense matrix (x, w or dy), its amax, or the arrays of the matrix quantized along its
rows or columns. An output is a product, or the arrays of a cast that the caller is to keep.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from lowprec import interop
from lowprec.core.layout import View, make_plan
from lowprec.dispatch.caching import SIGNATURES
from lowprec.dispatch.direct import DirectCall
from lowprec.dispatch.torch_operators import define, detached
from lowprec.engine.quantizing import plan_cast
from lowprec.formats import Format
from lowprec.interop.torch import DTYPES, FRAMEWORK, contiguous_form
from lowprec.quantized import Header, Placement, placement_of
from lowprec.torch.matmul import product_of

# y = x·wᵀ, dx = dy·w and dw = dyᵀ·x, with blocks along the axis that each one sums over.
_FACTORS = {
    "y": ("x.rows", "w.rows"),
    "dx": ("dy.rows", "w.columns"),
    "dw": ("dy.columns", "x.columns"),
}
_AXES = {"rows": -1, "columns": -2}


def text_of(
    inputs: Sequence[str], outputs: Sequence[str], formats: dict[str, str], dtype: str
) -> str:
    """`formats` are those of the three matrices, and `dtype` is that of the products."""
    taken = [n if n.endswith("amax") else f"{n}={formats[n.partition('.')[0]]}" for n in inputs]
    return " ".join([*taken, "->", *[f"{n}={dtype}" if n in _FACTORS else n for n in outputs]])


def run(text: str, tensors: list[Tensor]) -> list[Tensor]:
    frameworks = [interop.common_framework(tensors)]
    if frameworks[0] is not FRAMEWORK:
        frameworks = [interop.adopt(tensor, "an operand of Linear")[0] for tensor in tensors]
        if frameworks != [FRAMEWORK] * len(tensors):
            return torch.ops.lowprec.stage(text, detached(tensors))
    return _run(text, tensors)


def _run(text: str, tensors: list[Tensor]) -> list[Tensor]:
    return _prepare(text, *map(FRAMEWORK.describe, tensors))(tensors)


class _Outline(NamedTuple):
    """What a text says."""

    formats: dict[str, Format]  # Of each matrix.
    inputs: dict[str, slice]  # Where the tensors of each are.
    casts: dict[str, list[str]]  # For each dense matrix, its sides that are needed.
    products: dict[str, str]  # The dtype of each.
    kept: list[str]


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


@functools.lru_cache(SIGNATURES)
def _prepare(text: str, *views: View) -> Callable[[list[Tensor]], list[Tensor]]:
    outline, device = _outline(text), views[0].device
    if others := {view.device for view in views} - {device}:
        raise ValueError(
            f"Linear's operands are on {interop.device_label(device)} and on "
            f"{interop.device_label(others.pop())}; they must be together"
        )

    # Arrays lie in one row: the inputs, then what the casts give.
    placements: dict[str, Placement] = {}
    spans, end = dict(outline.inputs), len(views)
    for name, shape in _stored_shapes(outline, [view.shape for view in views]).items():
        header = Header.of(outline.formats[name.partition(".")[0]], "float32", shape, -1, "gemm")
        if name in spans:
            placements[name] = placement_of(header, shape, FRAMEWORK, *views[spans[name]])
        else:
            placements[name] = Placement(header, shape, FRAMEWORK, device)
            spans[name] = slice(end, end := end + len(header.names))

    requests, read = [], []
    for matrix, sides in outline.casts.items():
        own = [spans[name].start for name in (matrix, f"{matrix}.amax") if name in spans]
        given = tuple([("amax", views[place].dtype) for place in own[1:]])
        axes, format = tuple([_AXES[side] for side in sides]), outline.formats[matrix]
        requests.append(plan_cast(FRAMEWORK, views[own[0]], format, axes, "gemm", given).request)
        read += own

    # A cast that only feeds a product is allocated in the form that the product takes.
    forms, steps = {}, []
    for name, dtype in outline.products.items():
        a, b = (placements[factor] for factor in _FACTORS[name])
        if a.shape[1] != b.shape[1]:
            raise ValueError(f"the factors of {name} are {a.shape} and {b.shape}, which do not fit")
        product = product_of(a, b, dtype)
        steps.append([product.multiply])
        for factor, operand in zip(_FACTORS[name], product.operands, strict=True):
            if is_formed := factor not in outline.inputs and operand.is_ready:
                forms[factor] = operand.forms
            steps[-1] += [tuple if is_formed else operand.arrange, spans[factor]]
    wanted = [
        form
        for name, placement in placements.items()
        if name not in outline.inputs
        for form in forms.get(name) or map(contiguous_form, placement.plan.fields.values())
    ]
    allocate = FRAMEWORK.strided_allocator(wanted, device)
    cast = DirectCall(FRAMEWORK, device, requests, allocate=allocate).run
    kept = [spans[name] for name in outline.kept]

    def stage(tensors: list[Tensor]) -> list[Tensor]:
        row, outputs = [*tensors, *cast([tensors[place] for place in read])], []
        for multiply, arrange_a, a, arrange_b, b in steps:
            outputs.append(multiply(arrange_a(row[a]), arrange_b(row[b])))
        for span in kept:
            outputs += row[span]
        return outputs

    return stage


def _fake(text: str, tensors: list[Tensor]) -> list[Tensor]:
    outline = _outline(text)
    stored = _stored_shapes(outline, [tensor.shape for tensor in tensors])
    fields: list[tuple[Any, str]] = [
        ([stored[factor][0] for factor in _FACTORS[name]], dtype)
        for name, dtype in outline.products.items()
    ]
    for name in outline.kept:
        scheme = outline.formats[name.partition(".")[0]]._scheme
        fields += make_plan(scheme, stored[name], -1, "gemm").fields.values()
    return [tensors[0].new_empty(shape, dtype=DTYPES[dtype]) for shape, dtype in fields]


define("stage(str text, Tensor[] tensors) -> Tensor[]", _run, _fake)


@register_flop_formula(torch.ops.lowprec.stage)
def _count_operations(text: str, shapes: list[Any], **_: Any) -> int:
    """Under a memory budget, the compiler would otherwise take a product for cheap to repeat."""
    outline = _outline(text)
    stored = _stored_shapes(outline, shapes)
    pairs = [[stored[factor] for factor in _FACTORS[name]] for name in outline.products]
    return sum(2 * a[0] * a[1] * b[0] for a, b in pairs)
