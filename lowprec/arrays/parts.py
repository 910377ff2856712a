"""The part of a result that an index names: whether the format can hold it, and where it lies."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from lowprec.arrays.keys import (
    DROPPED,
    GATHERED,
    NEW,
    Dim,
    Key,
    Outline,
    Range,
    read_key,
    split_key,
)
from lowprec.arrays.placement import Placement
from lowprec.core.cuts import grain_name, grains, has_free_codes, is_clean
from lowprec.core.layout import ScaleGrid, Shape, ceil_div, most_stacked_dims, move_to_end
from lowprec.core.types import Array
from lowprec.dispatch import prepared

_ONE_ROW = Range(NEW, 1, 0, 1, DROPPED)  # That of a vector.


class _Vector(NamedTuple):
    """Stands in a key for the indices of a range, along one of the dimensions that arrays give."""

    range: Range
    shape: Shape


class Place(NamedTuple):
    """Where a part lies in one field."""

    key: tuple[Any, ...]
    shape: Shape  # Of `field[key]`, whose entries are in the order of the part's own field.
    is_view: bool  # Otherwise `key_of` has to fill in its vectors.
    gathered: int | None = None  # The dimension of that which the index's own arrays give.
    grid: ScaleGrid | None = None  # In which to locate the last two of the key.


class Part:
    """It holds no arrays. `target` is its placement, with compact scales where it `is_relaid`."""

    def __init__(self, q: Placement, key: Key) -> None:
        header, scheme, dims = q.header, q.header.scheme, key.dims
        self.q, self.gathers = q, [each for each in key.ranges if each.source == GATHERED]
        self.ranges = ranges = move_to_end(key.ranges, header.axis)  # As they are stored.
        axis = _blocked_axis(q, ranges, dims)
        self.dims = stored = move_to_end(dims, axis)
        if scheme.is_square:
            _check_rows(q, ranges, stored, axis)
        sources = [dim.source for dim in stored]
        self.stacked = {each.source for each in ranges[: q.stacked_dims]}
        stacked_dims = _count_through(sources, self.stacked)
        if stacked_dims > most_stacked_dims(len(dims), scheme.is_square):
            raise ValueError(
                f"the index would put values of {header.format} with different tensor-wide scales "
                "in one row or block; dequantize first"
            )
        self._order = list(dict.fromkeys(sources))
        own = [each.source for each in ranges]
        if self.gathers and GATHERED not in sources:  # By scalars, which leave no dimension.
            self._order.insert(_count_through(self._order, own[: own.index(GATHERED)]), GATHERED)

        cuts = [place for place, each in enumerate(ranges) if not each.is_whole]
        last_cut = cuts[-1] if cuts else -1
        keeps_matrices = own[-2:] == sources[-2:] and last_cut < max(len(ranges) - 2, 0)
        is_gemm = scheme.has_gemm_layout and header.scale_layout != "compact"
        self.is_relaid, self._keeps_gemm = (
            is_gemm and not keeps_matrices,
            is_gemm and keeps_matrices,
        )
        self.is_copy = (  # Whether its codes are not one run of those of q.
            self.is_relaid
            or not all(each.is_run for each in ranges)
            or [n for n in sources if n >= 0] != [n for n in own if n >= 0]
            or any(each.length > 1 for each in ranges[: max(last_cut, 0)])
        )
        # With values outside it.
        self.shares_tensor_scale = bool(scheme.tensor_wide_field) and last_cut >= q.stacked_dims
        self.shares_row_scale = scheme.block == "row" and not ranges[-1].is_whole

        shape = tuple([dim.size for dim in dims])
        new = header.along(axis, shape[axis])
        self.placement = self.target = Placement(new, shape, q.framework, q.device, stacked_dims)
        if self.is_relaid:
            self.target = self.placement._replace(header=new._replace(scale_layout="compact"))
        self.fields = self.target.plan.stacked_fields(stacked_dims)
        self._places: dict[tuple[str, bool], Place] = {}
        self.whole = None if is_gemm else self._whole_of(key)

    def _whole_of(self, key: Key) -> "Part | None":
        """If it is the first rows of each matrix of a part that needs no copy, that part."""
        (_, shape, framework, _, stacked_dims), axis = self.placement, self.placement.header.axis
        if not (self.is_copy and framework.mutable and len(self.ranges) > 2 and axis >= -2):
            return None
        rows, along = self.ranges[-2:]
        is_first = rows.is_run and rows.start == 0 and 0 < rows.length < rows.size
        is_matrix = [dim.source for dim in self.dims[-2:]] == [rows.axis, along.axis]
        if not (is_first and is_matrix and along.is_whole and stacked_dims < len(shape) - 1):
            return None
        ranges = [own._replace(length=own.size) if own is rows else own for own in key.ranges]
        dims = [Dim(rows.axis, rows.size) if own.source == rows.axis else own for own in key.dims]
        whole = Part(self.q, Key(tuple(ranges), tuple(dims)))
        return None if whole.is_copy else whole

    def place(self, name: str, is_written: bool = False) -> Place:
        if (name, is_written) not in self._places:
            self._places[name, is_written] = self._find(name, is_written)
        return self._places[name, is_written]

    def key_of(
        self, place: Place, vectors: Sequence[Array], like: Array, is_written: bool = False
    ) -> tuple[Any, ...]:
        """With `vectors`, the index's own arrays, in it."""
        if place.is_view:
            return place.key
        framework, key = self.q.framework, list(place.key)
        for at, item in enumerate(key):
            if type(item) is not _Vector:
                continue
            if (each := item.range).source != GATHERED:
                indices = framework.arange(each.length, like, each.start, each.step)
            else:
                indices = vectors[[own.axis for own in self.gathers].index(each.axis)]
                if place.grid and at == len(key) - 2:  # Or a bad row could reach a good one's.
                    beyond = place.grid.padded_rows if is_written else None
                    indices = framework.in_range(indices, each.size, beyond)
            key[at] = indices.reshape(item.shape) if len(item.shape) > 1 else indices
        if place.grid:
            key[-2:] = place.grid.locate(*key[-2:])
        return tuple(key)

    def _find(self, name: str, is_written: bool) -> Place:
        scheme, (*leading, along) = self.q.header.scheme, self.ranges
        if name == "data":
            return self._place([*leading, along.in_bytes(scheme.element.bits)])
        if name == scheme.tensor_wide_field:
            return self._place(leading[: self.q.stacked_dims])
        if self._keeps_gemm:
            return self._place(leading[:-1], self.fields[name].shape[-2:])
        rows = leading[-1:]
        if not scheme.block_columns:
            return self._place(leading, (1,))
        columns = along.in_blocks(scheme.block_columns)
        if not self.is_relaid:
            rows = [each.in_blocks(scheme.block_rows) for each in rows]
            return self._place([*leading[:-1], *rows, columns])
        # Scale by scale, so that the rest of the grid is not touched.
        grid, side = self.q.plan.grid, scheme.block_rows
        row = rows[0].in_blocks(grid.height) if rows else _ONE_ROW
        if side > grid.height and not is_written:  # Each row of scales is there `side` times.
            row = row._replace(length=ceil_div(row.length, side), step=side)
        return self._place([*leading[:-1], row, columns], grid=grid)

    def _place(
        self, ranges: Sequence[Range], rest: Shape = (), grid: ScaleGrid | None = None
    ) -> Place:
        """Slices that are out of their place become arrays, each along its own dimension.

        No key holds an integer, whose symbol PyTorch would fix, or a step back, which it lacks.
        """
        lengths = {each.source: each.length for each in ranges if each.source != DROPPED}
        order = [source for source in self._order if source in lengths]
        key: list[Any] = [slice(each.start, each.stop, each.step) for each in ranges]
        are_slices = [each.source != GATHERED and each.step > 0 for each in ranges]
        if grid:
            are_slices[-2:] = False, False
        if all(are_slices) and order == list(lengths):
            return Place((*key, ...), (*[each.length for each in ranges], *rest), True)
        sliced = [
            each.source if flag else None for each, flag in zip(ranges, are_slices, strict=True)
        ]
        first, last = _count_alike(sliced, order), _count_alike(sliced[::-1], order[::-1])
        middle = order[first : len(order) - last]
        for at, each in enumerate(ranges[first : len(ranges) - last], first):
            shape = tuple([each.length if source == each.source else 1 for source in middle])
            key[at] = _Vector(each, shape)
        while type(key[-1]) is slice and ranges[len(key) - 1].is_whole:  # Each costs the host.
            key.pop()
        gathered = order.index(GATHERED) if GATHERED in lengths else None
        return Place(tuple(key), (*[lengths[own] for own in order], *rest), False, gathered, grid)


@prepared
def _part_for(q: Placement, outline: Outline) -> Part:
    return Part(q, read_key(outline, q))


def named_part(q: Placement, key: object, like: Array) -> tuple[Part, list[Array]]:
    """With the index's arrays, as vectors."""
    outline, vectors = split_key(key, q, like)
    return _part_for[q.framework.is_traced](q, outline), vectors


def _count_alike(ones: Sequence[int | None], others: Sequence[int]) -> int:
    """From their starts. They must differ somewhere."""
    return next(n for n, (one, other) in enumerate(zip(ones, others, strict=False)) if one != other)


def _count_through(sources: Sequence[int], wanted: Collection[int]) -> int:
    """Up to the last that is wanted."""
    return max([n + 1 for n, source in enumerate(sources) if source in wanted], default=0)


def _blocked_axis(q: Placement, ranges: Sequence[Range], dims: Sequence[Dim]) -> int:
    """The part's, once the cut along it is known to split no block."""
    scheme, format, along = q.header.scheme, q.header.format, ranges[-1]
    (grain,), sources = grains(scheme, 1), [dim.source for dim in dims]
    if not dims:
        raise ValueError("the index leaves one value, but q needs an axis; dequantize first")
    if along.source == along.axis:
        _check_cut(along, grain, grain_name(scheme), format)
        return sources.index(along.axis) - len(dims)
    if has_free_codes(scheme):
        return -1
    if along.source == DROPPED:
        raise ValueError(
            f"an integer would drop axis {along.axis}, which the scales of {format} run along"
            + _advice(along, grain)
        )
    _check_cut(along, grain, grain_name(scheme), format)
    if sources.count(GATHERED) != 1 or sum([each.source == GATHERED for each in ranges]) != 1:
        raise ValueError(
            f"each row along axis {along.axis} has one scale in {format}, and must stay a row; "
            "index it by one vector, or dequantize first"
        )
    return sources.index(GATHERED) - len(dims)


def _check_rows(q: Placement, ranges: Sequence[Range], dims: Sequence[Dim], axis: int) -> None:
    """Square blocks also span the axis that is stored before the last."""
    format, side = q.header.format, q.header.scheme.block_rows
    rows = ranges[-2] if len(ranges) > 1 else _ONE_ROW
    if rows.source == DROPPED:
        if not rows.is_whole or any(dim.source != NEW for dim in dims[:-1]):
            raise ValueError(
                f"an integer would drop axis {rows.axis}, which the square blocks of {format} span"
                + _advice(rows, side)
            )
    else:
        _check_cut(rows, side, "block", format)
    if axis < -2 or (rows.source != DROPPED and dims[-2].source != rows.axis):
        raise ValueError(
            f"the square blocks of {format} must span the last two axes; dequantize first"
        )


def _check_cut(cut: Range, grain: int, unit: str, format: object) -> None:
    if grain > 1 and not cut.is_run:
        kind = "an array" if cut.source == GATHERED else "a step"
        raise ValueError(
            f"{kind} on axis {cut.axis} cuts a {unit} "
            f"of {format}, which holds {grain} values along it; quantize along another axis, or "
            "dequantize first"
        )
    if not is_clean(cut.start, cut.stop, cut.size, grain):
        raise ValueError(
            f"{cut.start}:{cut.stop} of axis {cut.axis} cuts a {unit} of {format}, which holds "
            f"{grain} values along it{_advice(cut, grain)}"
        )


def _advice(cut: Range, grain: int) -> str:
    def nearest(end: int) -> int:
        below = end // grain * grain
        above = min(below + grain, cut.size)
        return below if end - below < above - end else above

    start, stop = nearest(cut.start), nearest(cut.stop)
    if start == stop:  # The blocks around it serve better than none.
        start, stop = cut.start // grain * grain, min(ceil_div(cut.stop, grain) * grain, cut.size)
    return f"; the nearest good cut is {start}:{stop}"
