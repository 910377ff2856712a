"""Strided arrays as batches of matrices, and the sizes that a launch is told."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from lowprec.core import dtypes
from lowprec.core.layout import Plan, Shape, move_to_end, round_up
from lowprec.core.tasks import Task
from lowprec.kernels.planning.walks import LONGEST_ROW_BLOCK, TILE, Extent, Grid

SMALL_ARRAY = 1 << 19  # A smaller one is spread over more multiprocessors.
NARROW_LIMIT = 1 << 29  # Below it, a count times the bits of a code still fits 32 bits.


class Axis(NamedTuple):
    size: int
    strides: Shape  # One for each view.


class Frame(NamedTuple):
    """Views of one shape as `[batch..., rows, columns]`, in as few dimensions as can be."""

    batch: Sequence[Axis]
    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, shape: Shape, strides: Sequence[Shape], axis: int, keep_matrices: bool) -> "Frame":
        """With `axis` last. Unless `keep_matrices`, rows may run on from matrix to matrix."""
        *leading, columns = move_to_end(tuple(map(Axis, shape, zip(*strides, strict=True))), axis)
        if keep_matrices and leading:
            return cls(_merge(leading[:-1]), leading[-1], columns)
        *batch, rows = _merge(leading) or [Axis(1, (0,) * len(strides))]
        return cls(batch, rows, columns)

    @classmethod
    def in_memory_order(cls, shape: Shape, strides: Shape) -> "Frame":
        """For a reduction, which need not care for order or for repeated values."""
        axes = [Axis(n, (step,)) for n, step in zip(shape, strides, strict=True) if step or not n]
        axes = _merge(sorted(axes, key=lambda axis: -abs(axis.strides[0])))
        *batch, rows, columns = [Axis(1, (0,))] * (2 - len(axes)) + axes
        return cls(batch, rows, columns)

    def flattened(self) -> "Frame":
        """As one long row, if memory allows."""
        merged = _merge([self.rows, self.columns])
        if self.batch or len(merged) != 1:
            return self
        return Frame((), Axis(1, self.rows.strides), merged[0])

    def runs_down_columns(self) -> tuple[bool, ...]:
        """For each view, whether neighbours in memory are nearer to one column than to one row."""
        is_matrix = self.rows.size > 1 and self.columns.size > 1
        steps = zip(self.columns.strides, self.rows.strides, strict=True)
        return tuple([is_matrix and 1 != abs(across) > abs(down) for across, down in steps])

    def strides(self, view: int, turned: bool) -> list[int]:
        """Column, row and batch strides. A dimension that is never stepped along gets tidy ones."""
        rows, columns = (self.columns, self.rows) if turned else (self.rows, self.columns)
        return [
            columns.strides[view] if columns.size > 1 else 1,
            rows.strides[view] if rows.size > 1 else 0,
            *[axis.strides[view] for axis in self.batch],
        ]


def _merge(axes: Sequence[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1].strides == tuple([axis.size * step for step in axis.strides]):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged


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


class Framing:
    """A task laid out for the row and tile kernels. Each view and result is straight or turned."""

    def __init__(
        self,
        task: Task,
        frame: Frame,
        aligned: bool,
        plans: Sequence[Plan] = (),
        keep_matrices: bool = False,
        is_tiled: bool = False,
        turned: tuple[bool, ...] = (False,),
        loads_turned: bool = False,
    ) -> None:
        """`aligned` says that the arrays of values and of codes start at multiples of 16 bytes."""
        rows, columns = frame.rows.size, frame.columns.size
        self.batch = [axis.size for axis in frame.batch]
        self.matrices = math.prod(self.batch)
        self.rows_per_tensor = self.matrices * rows
        self.strides: list[int] = []
        for view, is_turned in enumerate(turned):
            self.strides += (strides := frame.strides(view, is_turned))
            if view < len(task.strides):
                itemsize = dtypes.itemsize(task.fields[task.operation.strided[view]].dtype)
                aligned = (
                    aligned and strides[0] == 1 and math.gcd(*strides[1:]) * itemsize % 16 == 0
                )

        size = self.matrices * rows * columns
        group = (plans[0].scheme.block_columns or 0) if plans else 0
        counts = [size, rows, columns, *map(abs, self.strides)]
        self.extents = [Extent(rows, columns), Extent(columns, rows)][: 1 + is_tiled]
        for direction, plan in enumerate(plans):
            height, length, *_ = self.extents[direction]
            padded_rows, grid = plan.grid.padded_rows if keep_matrices else height, plan.grid
            self.extents[direction] = Extent(
                height, length, grid.columns, padded_rows, grid.padded_columns
            )
            counts.append(
                (self.matrices or 1) * max(height, padded_rows) * (grid.padded_columns or 1)
            )
        if loads_turned:
            self.extents.reverse()

        shortest, longest = sorted((columns, rows if len(plans) > 1 else columns))
        if TILE < group >= longest and shortest:
            group = 0
        if is_tiled:  # All that matters is whether a tile holds whole rows.
            length = TILE if shortest and longest <= TILE else 0
        else:
            length = round_up(min(longest, LONGEST_ROW_BLOCK + 1), 8)
        chunked = rows if len(plans) > 1 or True in turned else columns
        self.traits = Traits(
            len(self.batch),
            is_tiled,
            turned,
            loads_turned,
            math.gcd(16, columns, chunked) // 8 * 8 * aligned,
            group,
            length,
            size < SMALL_ARRAY,
            max(group, *counts) >= NARROW_LIMIT - 1,
        )

    @staticmethod
    def size_count(traits: Traits) -> int:
        """How many numbers `pack` writes."""
        dims, sides = traits.batch_dims, 1 + traits.is_tiled
        return 8 + dims + len(traits.turned) * (2 + dims) + sides * len(Extent._fields)

    def pack(self, grid: Grid) -> bytes:
        """The CUDA text's `Job`, after its operands."""
        divisors = (*divisor(grid.across), *divisor(grid.down), *divisor(grid.segments))
        sizes = [self.rows_per_tensor, self.matrices, *self.batch, *self.strides]
        for extent in self.extents:
            sizes += extent
        return struct.pack(f"6Q{len(sizes)}q", *divisors, *sizes)


def divisor(value: int) -> tuple[int, int]:
    return value, 0xFFFF_FFFF_FFFF_FFFF // value
