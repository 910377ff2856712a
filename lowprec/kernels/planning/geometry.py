"""Strided arrays as batches of matrices, and how a grid of threads walks over them."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from lowprec.core import dtypes
from lowprec.core.layout import ScaleGrid, Shape, ceil_div, move_to_end
from lowprec.core.operations import View

THREADS = 256
TILE = 128
MOST_VALUES_PER_THREAD = 64
LONGEST_ROW_BLOCK = THREADS * MOST_VALUES_PER_THREAD  # Longer ones need a statistics pass.
SMALLEST_FULL_TEAM = 8  # A smaller team that took several chunks each would scatter its accesses.
NARROW_LIMIT = 1 << 29  # Below it, a count times the bits of a code still fits 32 bits.


class Axis(NamedTuple):
    size: int
    strides: Shape  # One for each view.


class Frame(NamedTuple):
    """Views of one shape as `[batch..., rows, columns]`, in as few dimensions as can be."""

    batch: tuple[Axis, ...]
    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, views: Sequence[View], axis: int, keep_matrices: bool) -> "Frame":
        """With `axis` last. Unless `keep_matrices`, rows may run on from matrix to matrix."""
        strides = zip(*(view.strides for view in views), strict=True)
        axes = tuple(Axis(*pair) for pair in zip(views[0].shape, strides, strict=True))
        *leading, columns = move_to_end(axes, axis)
        single = Axis(1, (0,) * len(views))
        if keep_matrices and leading:
            return cls(tuple(_merge(leading[:-1])), leading[-1], columns)
        *batch, rows = _merge(leading) or [single]
        return cls(tuple(batch), rows, columns)

    @classmethod
    def in_memory_order(cls, view: View) -> "Frame":
        """For a reduction, which need not care for order or for repeated values."""
        axes = [Axis(size, (step,)) for size, step in zip(view.shape, view.strides, strict=True)]
        axes = [axis for axis in axes if axis.strides[0] or not axis.size]
        axes = _merge(sorted(axes, key=lambda axis: -abs(axis.strides[0])))
        *batch, rows, columns = [Axis(1, (0,))] * (2 - len(axes)) + axes
        return cls(tuple(batch), rows, columns)

    @property
    def matrices(self) -> int:
        return math.prod(axis.size for axis in self.batch)

    @property
    def size(self) -> int:
        return self.matrices * self.rows.size * self.columns.size

    def flattened(self) -> "Frame":
        """As one long row, if memory allows."""
        merged = _merge([self.rows, self.columns])
        if self.batch or len(merged) != 1:
            return self
        return Frame((), self.rows._replace(size=1), merged[0])

    def runs_down_columns(self, view: int) -> bool:
        """Whether neighbours in memory are nearer to being in one column than in one row."""
        across, down = abs(self.columns.strides[view]), abs(self.rows.strides[view])
        return across != 1 and down < across and min(self.rows.size, self.columns.size) > 1

    def strides(self, view: int, turned: bool) -> Shape:
        """Column, row and batch strides. A dimension that is never stepped along gets tidy ones."""
        rows, columns = (self.columns, self.rows) if turned else (self.rows, self.columns)
        return (
            columns.strides[view] if columns.size > 1 else 1,
            rows.strides[view] if rows.size > 1 else 0,
            *(axis.strides[view] for axis in self.batch),
        )


def _merge(axes: Sequence[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1].strides == tuple(axis.size * step for step in axis.strides):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged


def is_aligned(strides: Shape, dtype: str) -> bool:
    step, *others = strides
    return step == 1 and all(stride * dtypes.itemsize(dtype) % 16 == 0 for stride in others)


class Extent(NamedTuple):
    rows: int
    length: int
    groups: int = 0
    padded_rows: int = 0
    padded_groups: int = 0

    @classmethod
    def of(cls, rows: int, length: int, grid: ScaleGrid, keep_matrices: bool) -> "Extent":
        padded_rows = grid.padded_rows if keep_matrices else rows
        return cls(rows, length, grid.columns, padded_rows, grid.padded_columns)


class Walk(NamedTuple):
    """A grid of thread blocks, and the divisors by which each finds its place."""

    blocks: int
    across: int
    down: int
    segments: int
    constants: dict[str, int | bool]
    threads: int = THREADS


class Share(NamedTuple):
    """How a row walk would like to divide its work."""

    values: int  # For each thread.
    threads: int  # In each block.


def _team_for(chunks: int, wanted: int, width: int, largest_team: int) -> tuple[int, int]:
    """Threads and chunks per thread that cover `chunks` with the fewest idle lanes."""
    choices = []
    for each in range(1, MOST_VALUES_PER_THREAD // width + 1):
        team = 1 << (ceil_div(chunks, each) - 1).bit_length()
        if team <= largest_team:
            is_scattered = each > 1 and team < SMALLEST_FULL_TEAM
            choices.append((team * each, is_scattered, abs(each - wanted), team, each))
    return min(choices)[-2:]


def walk_rows(
    matrices: int, extent: Extent, width: int, share: Share, group: int, whole_blocks: bool
) -> Walk:
    """Spans that stay within groups (whole rows if `group` is 0)."""
    chunks, wanted = max(ceil_div(group or extent.length, width), 1), max(share.values // width, 1)
    if whole_blocks or chunks <= 32 * wanted:
        team, each = _team_for(chunks, wanted, width, THREADS if whole_blocks else 32)
    else:
        team, each = 32, wanted
    spans, segments = max(wanted // each, 1), ceil_div(chunks, team * each)
    across = max(ceil_div(extent.length, group) if group else 1, 1) * segments
    down = max(extent.rows, extent.padded_rows, 1)
    threads = max(share.threads, team)
    blocks = ceil_div(matrices * down * across, spans * threads // team)
    constants = {"TEAM": team, "CHUNKS": each, "SPANS": spans, "SPAN_PER_GROUP": group > 0}
    return Walk(max(blocks, 1), across, down, segments, constants, threads)


def walk_tiles(matrices: int, extent: Extent, team: int, rows: int, columns: int) -> Walk:
    across, down = max(ceil_div(extent.length, columns), 1), max(ceil_div(extent.rows, rows), 1)
    constants = {"TEAM": team, "TILE_ROWS": rows, "TILE_COLUMNS": columns}
    return Walk(max(matrices * down * across, 1), across, down, 1, constants)


def needs_wide_indices(
    frame: Frame, strides: Sequence[Shape], extents: Sequence[Extent], group: int
) -> bool:
    counts = [frame.size, group, *(abs(step) for steps in strides for step in steps)]
    for extent in extents:
        rows = max(frame.matrices, 1) * max(extent.rows, extent.padded_rows)
        counts += [extent.length, rows * max(extent.padded_groups, 1)]
    return max(counts) >= NARROW_LIMIT - 1


def divisor(value: int) -> tuple[int, int]:
    return value, ((1 << 64) - 1) // value


def pack_words(*words: int) -> bytes:
    return struct.pack(f"{len(words)}Q", *(word % (1 << 64) for word in words))


def pack_job(
    frame: Frame, walk: Walk, strides: Sequence[Shape], extents: Sequence[Extent], tensors: int
) -> bytes:
    """The CUDA text's `Job`, after its operands."""
    return pack_words(
        *(word for value in (walk.across, walk.down, walk.segments) for word in divisor(value)),
        frame.matrices * frame.rows.size // max(tensors, 1),
        frame.matrices,
        *(axis.size for axis in frame.batch),
        *(word for words in (*strides, *extents) for word in words),
    )
