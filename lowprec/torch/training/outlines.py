"""The text that tells a stage, which is also how it crosses into a compiled graph:

    dy=fp8 x.columns=fp8 w=fp8 w.amax -> dw=bfloat16 dx=bfloat16

| Input                  | Tensors                                                           |
|------------------------|-------------------------------------------------------------------|
| `x=fp8`                | A matrix (x, w or dy) to cast, or with `x=dense` to use as it is. |
| `x2=fp8-had16`         | The same again, where its columns have a cast of their own.       |
| `x.amax`, `dy2.draw`   | An operand of that cast, which may also be a `multiplier`.        |
| `x.rows=fp8`           | The arrays of the matrix, quantized along its rows or columns.    |
| `rank=3`               | None. It gives each rank its own noise from one draw.             |

An output is a product, or the arrays of a cast that the caller is to keep. After those comes the
amax that each cast with a multiplier found, so a stage changes none of its inputs.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec.formats import Format

DENSE = "dense"
# y = x·wᵀ, dx = dy·w and dw = dyᵀ·x, with blocks along the axis that each one sums over.
FACTORS = {
    "y": ("x.rows", "w.rows"),
    "dx": ("dy.rows", "w.columns"),
    "dw": ("dy.columns", "x.columns"),
}
AXES = {"rows": -1, "columns": -2}


def text_of(inputs: Sequence[str], outputs: Sequence[str], dtype: str = "") -> str:
    """`dtype` is that of the products."""
    return " ".join([*inputs, "->", *[f"{n}={dtype}" if n in FACTORS else n for n in outputs]])


class Outline(NamedTuple):
    """What a text says."""

    formats: dict[str, Format]  # Of each quantized factor.
    inputs: dict[str, slice]  # Where the tensors of each are.
    casts: dict[str, list[str]]  # For each matrix to cast, the factors that are made from it.
    products: dict[str, str]  # The dtype of each.
    kept: list[str]
    delayed: list[str]  # The matrices that have a multiplier.
    rank: int


@functools.cache
def outline_of(text: str) -> Outline:
    taken, given = (
        dict(word.partition("=")[::2] for word in part.split()) for part in text.split("->")
    )
    rank = int(taken.pop("rank", 0))
    formats = {name: Format.parse(own) for name, own in taken.items() if own and "." in name}
    inputs, end = {}, 0
    for name in taken:
        start, end = end, end + (len(formats[name]._scheme.field_names) if name in formats else 1)
        inputs[name] = slice(start, end)
    products = {name: dtype for name, dtype in given.items() if dtype}
    kept = [name for name in given if name not in products]
    needed = {*kept, *[factor for name in products for factor in FACTORS[name]]} - {*formats}
    casts: dict[str, list[str]] = {}
    for source, side in itertools.product(taken, AXES):
        factor = f"{source.removesuffix('2')}.{side}"
        if factor in needed and source == _source_of(factor, inputs) and taken[source] != DENSE:
            casts.setdefault(source, []).append(factor)
            formats[factor] = Format.parse(taken[source])
    delayed = [source for source in casts if f"{source}.multiplier" in inputs]
    return Outline(formats, inputs, casts, products, kept, delayed, rank)


def _source_of(factor: str, inputs: dict[str, slice]) -> str:
    matrix, _, side = factor.partition(".")
    return f"{matrix}2" if side == "columns" and f"{matrix}2" in inputs else matrix


def stored_shapes(outline: Outline, shapes: Sequence[Any]) -> dict[str, tuple[Any, Any]]:
    """Of each factor, with its summed axis last. Sizes may be symbolic."""
    pairs = [FACTORS[name] for name in outline.products]
    stored = {}
    for factor in itertools.chain(*outline.casts.values(), *pairs):
        if (source := _source_of(factor, outline.inputs)) in outline.inputs:
            rows, columns = shapes[outline.inputs[source].start]
            stored[factor] = (rows, columns) if factor.endswith("rows") else (columns, rows)
    for pair in pairs:
        for own, other in itertools.permutations(pair):
            if own not in stored:
                stored[own] = shapes[outline.inputs[own].start][0], stored[other][1]
    return stored
