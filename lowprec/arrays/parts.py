"""The part of a result that an index names: whether the format can hold it, and where it lies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec.arrays.keys import DROPPED, GATHERED, NEW, Dim, Range, read_key
from lowprec.arrays.placement import Placement
from lowprec.core.cuts import grain_name, grains, has_free_codes, is_clean
from lowprec.core.layout import Shape, ceil_div, most_stacked_dims, move_to_end, packed_bytes
from lowprec.core.types import Array


class Place(NamedTuple):
    """Where a part lies in one field."""

    key: tuple[Any, ...]
    shape: Shape  # Of `field[key]`, whose entries are in the order of the part's own field.
    gathered: int | None  # The dimension of that which the index arrays give.
    is_view: bool


class Part:
    """`target` is its own placement, with compact scales where it `is_relaid`."""

    def __init__(self, q: Placement, key: object, like: Array) -> None:
        header, scheme = q.header, q.header.scheme
        ranges, dims = read_key(key, q, like)
        self.q, self._like = q, like
        self.ranges = ranges = move_to_end(ranges, header.axis)  # As they are stored.
        self.gathers = [each for each in ranges if each.source == GATHERED]
        axis = _blocked_axis(q, ranges, dims)
        self.dims = stored = move_to_end(dims, axis)
        if scheme.is_square:
            _check_rows(q, ranges, stored, axis)
        self.stacked = {each.source for each in ranges[: q.stacked_dims]}
        stacked_dims = max([n + 1 for n, dim in enumerate(stored) if dim[0] in self.stacked] or [0])
        if stacked_dims > most_stacked_dims(len(dims), scheme.is_square):
            raise ValueError(
                f"the index would put values of {header.format} with different tensor-wide scales "
                "in one row or block; dequantize first"
            )
        matrix = ranges[-2:]
        keeps_matrices = all(each.is_whole for each in matrix)
        keeps_matrices &= [each.axis for each in matrix] == [dim.source for dim in stored[-2:]]
        is_gemm = scheme.has_gemm_layout and header.scale_layout != "compact"
        self.is_relaid, self._keeps_gemm = (
            is_gemm and not keeps_matrices,
            is_gemm and keeps_matrices,
        )
        shape = tuple([dim.size for dim in dims])
        self.header = new = header.along(axis, shape[axis])
        laid = new._replace(scale_layout="compact") if self.is_relaid else new
        self.target = Placement(laid, shape, q.framework, q.device, stacked_dims)
        self._order = list(dict.fromkeys([dim.source for dim in stored]))
        if self.gathers and GATHERED not in self._order:  # By scalars, which leave no dimension.
            before = {
                each.axis for each in ranges[: [own.source for own in ranges].index(GATHERED)]
            }
            count = max([n + 1 for n, own in enumerate(self._order) if own in before] or [0])
            self._order.insert(count, GATHERED)

    @property
    def shares_tensor_scale(self) -> bool:
        """With values outside it."""
        is_cut = not all(each.is_whole for each in self.ranges[self.q.stacked_dims :])
        return is_cut and self.q.header.scheme.tensor_wide_field is not None

    @property
    def shares_row_scale(self) -> bool:
        return self.q.header.scheme.block == "row" and not self.ranges[-1].is_whole

    def place(self, name: str, field: Array, is_written: bool = False) -> Place:
        scheme, (*leading, along) = self.q.header.scheme, self.ranges
        if name == "data":
            bits = scheme.element.bits
            if bits != 8:
                along = along.between(
                    packed_bytes(along.start, bits), packed_bytes(along.stop, bits)
                )
            return self._place([*leading, along], field)
        if name == scheme.tensor_wide_field:
            return self._place(leading[: self.q.stacked_dims], field)
        if self._keeps_gemm:
            return self._place(leading[:-1], field)
        columns = [along.in_blocks(scheme.block_columns)] if scheme.block_columns else []
        if self.is_relaid:
            return self._place_in_gemm(leading, columns[0], field, is_written)
        rows = [each.in_blocks(scheme.block_rows) for each in leading[-1:]]
        return self._place([*leading[:-1], *rows, *columns], field)

    def _place_in_gemm(
        self, leading: Sequence[Range], columns: Range, field: Array, is_written: bool
    ) -> Place:
        """Scale by scale, so that the rest of the grid is not touched."""
        grid, side = self.q.plan.grid, self.q.header.scheme.block_rows
        rows = leading[-1].in_blocks(grid.height) if leading else Range(NEW, 1, 0, 1, DROPPED)
        if side > grid.height and not is_written:  # Each row of scales is there `side` times.
            rows = rows._replace(length=ceil_div(rows.length, side), step=side)
        if rows.source == GATHERED:
            beyond = grid.padded_rows if is_written else None
            rows = rows._replace(indices=self.q.framework.in_range(rows.indices, rows.size, beyond))
        place = self._place([*leading[:-1], self._listed(rows), self._listed(columns)], field)
        *outer, row, column, _ = place.key
        return place._replace(key=(*outer, *grid.locate(row, column)))

    def _listed(self, each: Range) -> Range:
        """A slice as the vector of its indices."""
        if each.indices is not None or each.source == DROPPED:
            return each
        indices = self.q.framework.arange(each.length, self._like, each.start, each.step)
        return each._replace(indices=indices)

    def _place(self, ranges: Sequence[Range], field: Array) -> Place:
        """The slices that arrays would move past become arrays too, each along its dimension."""
        lengths = {each.source: each.length for each in ranges if each.source != DROPPED}
        order = [source for source in self._order if source in lengths]
        shape = (*[lengths[source] for source in order], *field.shape[len(ranges) :])
        ranges = [self._listed(each) if each.step < 0 else each for each in ranges]  # For PyTorch.
        key: list[Any] = [
            each.start if each.source == DROPPED else slice(each.start, each.stop, each.step)
            for each in ranges
        ]
        if all(each.indices is None for each in ranges):
            return Place((*key, ...), shape, None, True)
        first, last = _slices_in_place(ranges, order), _slices_in_place(ranges[::-1], order[::-1])
        middle = order[first : len(order) - last]
        for at in range(first, len(ranges) - last):
            if (each := self._listed(ranges[at])).indices is not None:
                along = [each.length if source == each.source else 1 for source in middle]
                key[at] = each.indices.reshape(along) if len(middle) > 1 else each.indices
        gathered = order.index(GATHERED) if GATHERED in lengths else None
        return Place((*key, ...), shape, gathered, False)


def _slices_in_place(ranges: Sequence[Range], order: Sequence[int]) -> int:
    """How many of the first ranges are slices that give the first dimensions."""
    pairs = enumerate(zip(ranges, order, strict=False))
    return next(n for n, (each, own) in pairs if each.indices is not None or each.source != own)


def _blocked_axis(q: Placement, ranges: Sequence[Range], dims: Sequence[Dim]) -> int:
    """The part's, once the cut along it is known to split no block."""
    scheme, format, along = q.header.scheme, q.header.format, ranges[-1]
    (grain,), sources = grains(scheme, 1), [dim.source for dim in dims]
    if not dims:
        raise ValueError("the index leaves one value, but a result has an axis; dequantize first")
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
    rows = ranges[-2] if len(ranges) > 1 else Range(NEW, 1, 0, 1, DROPPED)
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
            f"the square blocks of {format} must span the last two axes; add new axes before them"
        )


def _check_cut(cut: Range, grain: int, unit: str, format: object) -> None:
    if grain > 1 and not cut.is_run:
        raise ValueError(
            f"{'a step' if cut.indices is None else 'an array'} on axis {cut.axis} cuts a {unit} "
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
