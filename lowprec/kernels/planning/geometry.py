"""Strided arrays as batches of matrices, and the sizes that a launch is told."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowprec.core import dtypes
from lowprec.core.layout import Plan, Shape, round_up
from lowprec.core.tasks import Task
from lowprec.kernels.planning.walks import LONGEST_ROW_BLOCK, TILE, Extent, Grid

SMALL_ARRAY = 1 << 19  # A smaller one is spread over more multiprocessors.
NARROW_LIMIT = 1 << 29  # Below it, a count times the bits of a code still fits 32 bits.


Axis = tuple[int, Shape]  # A size, and a stride for each view.


class Frame(NamedTuple):
    """Views of one shape as `[batch..., rows, columns]`, in as few dimensions as can be."""

    batch: Sequence[Axis]
    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, shape: Shape, strides: Iterable[Shape], axis: int, keep_matrices: bool) -> "Frame":
        """With `axis` last. Unless `keep_matrices`, rows may run on from matrix to matrix."""
        axes = list(zip(shape, zip(*strides, strict=True), strict=True))
        columns = axes.pop(axis)
        if keep_matrices and axes:
            return cls(_merge(axes[:-1]), axes[-1], columns)
        *batch, rows = _merge(axes) or [(1, (0,) * len(columns[1]))]
        return cls(batch, rows, columns)

    @classmethod
    def in_memory_order(cls, shape: Shape, strides: Shape, stacked_dims: int = 0) -> "Frame":
        """For a reduction within each stacked tensor, which need not care for order or repeats."""
        axes = [(size, (step,)) for size, step in zip(shape, strides, strict=True)]
        inner = sorted(axes[stacked_dims:], key=lambda axis: -abs(axis[1][0]))
        merged = _merge([(size, steps) for size, steps in inner if steps[0] or not size])
        *outer, columns = merged or [(1, (0,))]
        *batch, rows = _merge([*axes[:stacked_dims], *outer]) or [(1, (0,))]
        return cls(batch, rows, columns)

    def flattened(self) -> "Frame":
        """As one long row, if memory allows."""
        merged = _merge([self.rows, self.columns])
        if self.batch or len(merged) != 1:
            return self
        return Frame((), (1, self.rows[1]), merged[0])

    def runs_down_columns(self) -> tuple[bool, ...]:
        """For each view, whether neighbours in memory are nearer to one column than to one row."""
        _, (rows, downs), (columns, acrosses) = self
        is_matrix, steps = rows > 1 and columns > 1, zip(acrosses, downs, strict=True)
        return tuple([is_matrix and 1 != abs(across) > abs(down) for across, down in steps])

    def strides(self, view: int, turned: bool) -> list[int]:
        """Column, row and batch strides. A dimension that is never stepped along gets tidy ones."""
        (rows, downs), (columns, acrosses) = (self.columns, self.rows) if turned else self[1:]
        strides = [acrosses[view] if columns > 1 else 1, downs[view] if rows > 1 else 0]
        for _, steps in self.batch:
            strides.append(steps[view])
        return strides


def _merge(axes: Sequence[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for size, strides in axes:
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple([size * step for step in strides]):
            size *= merged.pop()[0]
        merged.append((size, strides))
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
    is_stacked: bool  # Whether there are several tensor-wide scales.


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
        batch, (rows, _), (columns, _) = frame
        self.batch = [size for size, _ in batch]
        self.matrices = matrices = math.prod(self.batch)
        stacked_dims = task.operation.stacked_dims
        stored = task.plans[0].stored_shape if stacked_dims else ()
        self.tensors = math.prod(stored[:stacked_dims])
        self.rows_per_tensor = matrices * rows // (self.tensors or 1)
        self.strides: list[int] = []
        for view, is_turned in enumerate(turned):
            self.strides += (strides := frame.strides(view, is_turned))
            # A row's factor is one number, which needs no wide access.
            if task.strides and (name := task.operation.strided[view]) != "row_factors":
                steps = math.gcd(*strides[1:]) * dtypes.itemsize(task.fields[name].dtype)
                aligned = aligned and strides[0] == 1 and steps % 16 == 0

        size = matrices * rows * columns
        group = (plans[0].scheme.block_columns or 0) if plans else 0
        largest = max(size, rows, columns, group, self.tensors, *map(abs, self.strides))
        self.extents: list[Extent] = [(rows, columns, 0, 0, 0), (columns, rows, 0, 0, 0)]
        del self.extents[1 + is_tiled :]
        for direction, plan in enumerate(plans):
            height, length, *_ = self.extents[direction]
            _, _, groups, padded_rows, padded_groups, _ = plan.grid
            padded_rows = padded_rows if keep_matrices else height
            self.extents[direction] = height, length, groups, padded_rows, padded_groups
            scales = (matrices or 1) * max(height, padded_rows) * (padded_groups or 1)
            largest = max(largest, scales)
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
            largest >= NARROW_LIMIT - 1,
            stacked_dims > 0,
        )

    @staticmethod
    def size_count(traits: Traits) -> int:
        """How many numbers `pack` writes."""
        dims, sides = traits.batch_dims, 1 + traits.is_tiled
        return 8 + dims + traits.is_stacked + len(traits.turned) * (2 + dims) + sides * 5

    def pack(self, grid: Grid) -> bytes:
        """The CUDA text's `Job`, after its operands."""
        _, across, down, segments = grid
        divisors = (*divisor(across), *divisor(down), *divisor(segments))
        sizes = [self.rows_per_tensor, self.matrices, *self.batch]
        sizes += [self.tensors, *self.strides] if self.traits.is_stacked else self.strides
        for extent in self.extents:
            sizes += extent
        return struct.pack(f"6Q{len(sizes)}q", *divisors, *sizes)


def divisor(value: int) -> tuple[int, int]:
    return value, 0xFFFF_FFFF_FFFF_FFFF // value
