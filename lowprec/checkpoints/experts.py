"""Experts that are fused into 3-D tensors or have a matrix each, and going between the two."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lowprec.checkpoints import bands, names
from lowprec.checkpoints.families import FusedExperts
from lowprec.checkpoints.weight import Value, Weight
from lowprec.core.layout import ceil_div

_FUSED = re.compile(r"((?:.*\.)?)experts\..+|((?:.*\.)?(?:\w+_)?moe\.)\w+\.weight")
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_SIDES = (PROJECTIONS[:2], PROJECTIONS[2:])  # What each fused tensor holds.


class Stack(NamedTuple):
    """One of a layer's two 3-D tensors of fused experts, with its layout."""

    weight: Weight
    projections: tuple[str, ...]  # Those that lie side by side in it.
    is_transposed: bool

    @property
    def axis(self) -> int:
        """The axis that a product sums over."""
        return -2 if self.is_transposed else -1

    def split_names(self) -> Iterator[str]:
        module = module_of(self.weight)
        for index in range(self.weight.shape[0]):
            yield from (f"{module}.{index}.{projection}.weight" for projection in self.projections)

    def matrices(self) -> Iterator[Weight]:
        """Each expert's `[out, in]` matrix, which is read without the others."""
        weight, (count, *shape) = self.weight, self.weight.shape

        def assemble(**arrays: np.ndarray) -> Value:
            matrix = weight.assemble(**arrays)[0]
            return matrix.T if self.is_transposed else matrix

        for index in range(count):
            parts = {
                role: part.slab(index) if part.shape[:1] == (count,) else part
                for role, part in weight.parts.items()
            }
            oriented = tuple(shape[::-1] if self.is_transposed else shape)
            axis = -3 - weight.axis if weight.axis and self.is_transposed else weight.axis
            yield weight._replace(shape=oriented, parts=parts, assemble=assemble, axis=axis)

    def split(self) -> Iterator[Weight]:
        """A weight for each expert and projection, named as in a model with separate experts."""
        split_names = self.split_names()
        for matrix in self.matrices():
            rows = matrix.shape[0] // len(self.projections)
            for start in range(0, matrix.shape[0], rows):
                assemble = partial(_rows, matrix, start, start + rows)
                shape = (rows, matrix.shape[1])
                yield matrix._replace(name=next(split_names), shape=shape, assemble=assemble)


def _rows(matrix: Weight, start: int, stop: int, **arrays: np.ndarray) -> Value:
    return bands.cut(matrix.assemble(**arrays), start, stop)


def is_fused(weight: Weight) -> bool:
    return len(weight.shape) == 3 and _FUSED.fullmatch(weight.name) is not None


def module_of(weight: Weight) -> str | None:
    """The `...experts` that a fused tensor, or one expert's matrix, belongs to."""
    if expert := names.one_expert(weight.module):
        return expert[0]
    match = _FUSED.fullmatch(weight.name) if len(weight.shape) == 3 else None
    return f"{match[1] or match[2] or ''}experts" if match else None


def fused_into(weight: Weight) -> str | None:
    """The `...experts` whose fused tensors would hold this matrix of one expert."""
    expert = names.one_expert(weight.module)
    return expert[0] if expert and expert[2] in PROJECTIONS else None


def stacks(weights: Iterable[Weight], form: FusedExperts | None) -> dict[str, Stack]:
    """The fused tensors whose layout is beyond doubt, by name."""
    fused = {weight.name: weight for weight in weights if is_fused(weight) and weight.size}
    found = {}
    for first, second in {form.names, FusedExperts(None).names} if form else ():
        for name, gate_up in fused.items():
            if name.endswith(first) and (down := fused.get(name.removesuffix(first) + second)):
                # A family may have both layouts about, and only one fits a pair of shapes.
                count, rows, columns = down.shape
                layouts = {(count, 2 * columns, rows): False, (count, columns, 2 * rows): True}
                if gate_up.shape in layouts:
                    for weight, projections in zip((gate_up, down), _SIDES, strict=True):
                        found[weight.name] = Stack(weight, projections, layouts[gate_up.shape])
    return found


def sides_of(weights: Sequence[Weight], form: FusedExperts) -> dict[str, list[list[Weight]]]:
    """One layer's separate experts: for each fused tensor's name, each projection in it."""
    module = module_of(weights[0]) or ""
    by_name = {weight.name: weight for weight in weights}
    by_projection = defaultdict(list)
    for index in range(ceil_div(len(weights), len(PROJECTIONS))):
        for projection in PROJECTIONS:
            if (name := f"{module}.{index}.{projection}.weight") not in by_name:
                raise ValueError(f"{name} is missing, so its layer's experts cannot be fused")
            by_projection[projection].append(by_name[name])
    return {
        module.removesuffix("experts") + name: [by_projection[each] for each in side]
        for name, side in zip(form.names, _SIDES, strict=True)
    }


def fuse(name: str, sides: list[list[Weight]], form: FusedExperts, dtype: str) -> Weight:
    """The dense tensor for one entry of `sides_of`."""
    members = [member for expert in zip(*sides, strict=True) for member in expert]
    if odd := next((each for each in members if each.shape != members[0].shape), None):
        raise ValueError(f"{odd.name} and {members[0].name} differ in shape, so cannot be fused")
    rows, columns = members[0].shape
    count, height = len(sides[0]), len(sides) * rows
    shape = (count, columns, height) if form.is_transposed else (count, height, columns)

    def assemble(**arrays: np.ndarray) -> Value:
        # Any wider values stay so until the caller has checked that they fit `dtype`.
        exact = all(each.format or each.dtype == dtype for each in members)
        result = np.empty(shape, dtype if exact else "float32")
        oriented = result.swapaxes(1, 2) if form.is_transposed else result
        for place, member in enumerate(members):
            value = member.assemble(**{role: arrays[f"{place} {role}"] for role in member.parts})
            index, side = divmod(place, len(sides))
            oriented[index, side * rows : (side + 1) * rows] = (
                value if isinstance(value, np.ndarray) else value.dequantize(dtype)
            )
        return result

    parts = {
        f"{place} {role}": part
        for place, member in enumerate(members)
        for role, part in member.parts.items()
    }
    return Weight(name, shape, dtype, None, parts, assemble)
