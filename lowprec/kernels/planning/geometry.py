"""Strided arrays as batches of matrices, and the sizes that a launch is told.

An array or a result is "straight" if it runs along the frame's rows, and else "turned".
"""

import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowprec.core import dtypes
from lowprec.core.layout import Plan, Shape
from lowprec.core.operations import Operation
from lowprec.core.tasks import Task
from lowprec.kernels.planning.walks import LONGEST_ROW_BLOCK, TILE, Extent, Grid

SMALL_ARRAY = 1 << 19  # A smaller one is spread over more multiprocessors.
NARROW_LIMIT = 1 << 29  # Below it, a count times the bits of a code still fits 32 bits.
_TOP = (1 << 64) - 1

Axis = tuple[int, Shape]  # A size, and a stride for each view.
Frame = tuple[Sequence[Axis], Axis, Axis]  # Views of one shape as `[batch..., rows, columns]`.


def frame_of(shape: Shape, strides: Iterable[Shape], axis: int, keep_matrices: bool) -> Frame:
    """The frame whose columns are `axis`. Unless `keep_matrices`, matrices may be merged."""
    axes = list(zip(shape, zip(*strides, strict=True), strict=True))
    columns = axes.pop(axis)
    if keep_matrices and axes:
        return merged(axes[:-1]), axes[-1], columns
    *batch, rows = merged(axes) or [(1, (0,) * len(columns[1]))]
    return batch, rows, columns


def in_memory_order(shape: Shape, strides: Shape, stacked_dims: int) -> Frame:
    """The frame for reducing each stacked tensor, which may reorder values and skip repeats."""
    axes = [(size, (step,)) for size, step in zip(shape, strides, strict=True)]
    inner = sorted(axes[stacked_dims:], key=lambda axis: -abs(axis[1][0]))
    joined = merged([(size, steps) for size, steps in inner if steps[0] or not size])
    *outer, columns = joined or [(1, (0,))]
    *batch, rows = merged([*axes[:stacked_dims], *outer]) or [(1, (0,))]
    return batch, rows, columns


def flattened(frame: Frame) -> Frame:
    """The frame as one long row, if its strides allow that."""
    batch, rows, columns = frame
    joined = merged([rows, columns])
    return frame if batch or len(joined) != 1 else ((), (1, rows[1]), joined[0])


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """Drop axes of size 1, and join neighbours that are contiguous in every view."""
    kept: list[Axis] = []
    for size, strides in axes:
        if size == 1:
            continue
        if kept and kept[-1][1] == tuple([size * step for step in strides]):
            size *= kept.pop()[0]
        kept.append((size, strides))
    return kept


class Traits(NamedTuple):
    """All that the choice of kernels may know of sizes. A new row count seldom changes them."""

    batch_dims: int
    is_tiled: bool
    turned: tuple[bool, ...]  # For each view, whether it is accessed down the frame's columns.
    loads_turned: bool  # Whether a tile is loaded that way.
    aligned_width: int  # 16, 8 or 0: chunks up to this width are all whole, and aligned.
    group: int  # A block's length, or 0 where it takes in a whole row.
    length: int  # Of the blocked axes, to a multiple of 8, and only as far as it matters.
    is_small: bool
    is_wide: bool  # Whether positions need 64 bits.
    is_stacked: bool  # Whether there are several tensor-wide scales.


@functools.lru_cache(maxsize=4096)
def _access_pattern(
    operation: Operation, may_turn: bool, views: int, acrosses: Shape, downs: Shape, *batch: Axis
) -> tuple[tuple[bool, ...], tuple[int, ...], bool, int]:
    """Which views are turned, their strides, whether those are 16-byte aligned, and the largest.

    A dimension that is never stepped along comes with no strides, and gets tidy ones.
    """
    may_turn = may_turn and bool(acrosses and downs)
    pairs = list(zip(acrosses or (1,) * views, downs or (0,) * views, strict=True))
    turned = tuple([may_turn and 1 != abs(across) > abs(down) for across, down in pairs])
    if getattr(operation, "fusion", None):  # Its other arrays must be loaded as x is.
        turned = turned[:1] * views
    strides = [
        (*(pair[::-1] if turned[view] else pair), *[steps[view] for _, steps in batch])
        for view, pair in enumerate(pairs)
    ]
    is_aligned = all(
        own[0] == 1 and math.gcd(*own[1:]) * dtypes.itemsize(dtype) % 16 == 0
        for own, (name, dtype) in zip(strides, operation.value_dtypes.items(), strict=False)
        if name != "row_factors"  # A row's factor is one number, which needs no wide access.
    )
    every = sum(strides, ())
    return turned, every, is_aligned, max(map(abs, every))


class Framing:
    """A task as the row and tile kernels see it: its `Traits`, and the sizes of its launches."""

    __slots__ = ("_sizes", "extents", "matrices", "tensors", "traits")

    def __init__(
        self,
        task: Task,
        frame: Frame,
        aligned: bool,
        plans: Sequence[Plan] = (),
        keep_matrices: bool = False,
        needs_tiles: bool = False,
        may_turn: bool = False,
    ) -> None:
        """`aligned` says that the arrays of values and of codes start at multiples of 16 bytes."""
        operation, (batch, (rows, downs), (columns, acrosses)) = task.operation, frame
        steps = acrosses if columns > 1 else (), downs if rows > 1 else ()
        turned, strides, is_whole, farthest = _access_pattern(
            operation, may_turn, len(downs), *steps, *batch
        )
        counts = [size for size, _ in batch] if batch else []
        self.matrices = matrices = math.prod(counts)
        self.tensors = tensors = 1
        if operation.stacked_dims:
            self.tensors = tensors = math.prod(task.plans[0].stored_shape[: operation.stacked_dims])
            counts.append(tensors)
        self._sizes = matrices * rows // (tensors or 1), matrices, *counts, *strides

        is_tiled, is_both = needs_tiles or True in turned, len(plans) > 1
        size, group, scales = matrices * rows * columns, 0, []
        extents: list[Extent] = []
        height, length = rows, columns
        for plan in plans:
            group, grid = plan.scheme.block_columns or 0, plan.grid
            padded_rows = grid.padded_rows if keep_matrices else height
            extents.append((height, length, grid.columns, padded_rows, grid.padded_columns))
            tallest = height if height > padded_rows else padded_rows
            scales.append((matrices or 1) * tallest * (grid.padded_columns or 1))
            height, length = length, height
        if len(plans) <= is_tiled:  # A side with no result has no scales.
            extents.append((height, length, 0, 0, 0))
        loads_turned = turned[0] and operation.strided[0] == "x"
        self.extents = extents[::-1] if loads_turned else extents
        largest = max(size, rows, columns, group, tensors, farthest, *scales)

        shortest, longest = sorted((columns, rows)) if is_both else (columns, columns)
        if TILE < group >= longest and shortest:
            group = 0
        if is_tiled:  # All that matters is whether a tile holds whole rows.
            length = TILE if shortest and longest <= TILE else 0
        else:
            length = min(longest + -longest % 8, LONGEST_ROW_BLOCK + 8)
        chunked = rows if is_both or True in turned else columns
        self.traits = Traits(
            len(batch),
            is_tiled,
            turned,
            loads_turned,
            math.gcd(16, columns, chunked) // 8 * 8 if aligned and is_whole else 0,
            group,
            length,
            size < SMALL_ARRAY,
            largest >= NARROW_LIMIT - 1,
            operation.stacked_dims > 0,
        )

    @staticmethod
    def size_count(traits: Traits) -> int:
        """How many numbers `pack` writes."""
        dims, sides = traits.batch_dims, 1 + traits.is_tiled
        return 8 + dims + traits.is_stacked + len(traits.turned) * (2 + dims) + sides * 5

    def pack(self, grid: Grid) -> bytes:
        """The bytes of the CUDA text's `Job` that follow its operands."""
        _, across, down, segments = grid
        sizes = sum(self.extents, self._sizes)
        divisors = across, _TOP // across, down, _TOP // down, segments, _TOP // segments
        return struct.pack(f"6Q{len(sizes)}q", *divisors, *sizes)


def divisor(value: int) -> tuple[int, int]:
    """The CUDA text's `Divisor`: a number and its fixed-point reciprocal."""
    return value, _TOP // value
