"""Taking part of a result."""

from collections.abc import Sequence
from typing import NamedTuple

from lowprec.arrays.derived import Derived, rebuilt, relaid
from lowprec.arrays.placement import Placement
from lowprec.core.arguments import as_size, is_size
from lowprec.core.cuts import grain_name, grains, has_free_codes, is_clean
from lowprec.core.layout import Shape, ceil_div, move_to_end, packed_bytes
from lowprec.core.scheme import Scheme
from lowprec.core.types import Array


class _Range(NamedTuple):
    """What is taken of one axis."""

    axis: int
    size: int
    start: int
    stop: int
    is_kept: bool = True  # An integer drops its axis.

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return self.length == self.size

    def key(self, step: int = 1) -> int | slice:
        """For a field that has one entry for each `step` values."""
        first = self.start // step
        return slice(first, ceil_div(self.stop, step)) if self.is_kept else first


def part(q: Placement, arrays: Sequence[Array], key: object) -> Derived:
    header, scheme, ranges = q.header, q.header.scheme, _read_key(key, q.shape)
    stored = move_to_end(ranges, header.axis)
    leading, along = stored[:-1], stored[-1]
    _check_cuts(q, scheme, leading, along)
    shape = tuple([each.length for each in ranges if each.is_kept])
    after = [each for each in ranges[along.axis + 1 :] if each.is_kept]
    axis = -1 - len(after) if along.is_kept else -1
    new = header.along(axis, shape[axis])

    keys = [each.key() for each in leading]
    bits = scheme.element.bits
    first, last = packed_bytes(along.start, bits), packed_bytes(along.stop, bits)
    data_key, scale_key = [*keys, slice(first, last) if along.is_kept else first], keys[:-1]
    cuts_matrices = not all(each.is_whole and each.is_kept for each in stored[-2:])
    if cuts_matrices:
        arrays = relaid(q, arrays, header.scale_layout, "compact")
        scale_key += [each.key(scheme.block_rows) for each in leading[-1:]]
        scale_key += [along.key(scheme.block_columns)] if scheme.block_columns else []
    special = {"data": data_key, scheme.tensor_wide_field: keys[: q.stacked_dims]}
    named = zip(header.names, arrays, strict=True)
    arrays = [q.framework.take(own, (*special.get(name, scale_key), ...)) for name, own in named]
    cuts = [place for place, each in enumerate(stored) if not each.is_whole]
    is_relaid = cuts_matrices and scheme.has_gemm_layout and header.scale_layout != "compact"
    if is_relaid or (cuts and any(each.length > 1 for each in stored[: cuts[-1]])):
        return rebuilt(q, new, shape, arrays, "compact" if is_relaid else new.scale_layout)
    shares_tensor_scale = scheme.tensor_wide_field and cuts and cuts[-1] >= q.stacked_dims
    shares_row_scale = not scheme.block_columns and not along.is_whole
    return Derived(new, arrays, not (shares_tensor_scale or shares_row_scale))


def _read_key(key: object, shape: Shape) -> tuple[_Range, ...]:
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one '...'")
    count = len(items) - len(ellipses)
    if count > len(shape):
        raise IndexError(f"{count} indices are too many for shape {shape}")
    at = ellipses[0] if ellipses else count
    items = items[:at] + [slice(None)] * (len(shape) - count) + items[at + 1 :]
    return tuple([_read_item(item, axis, shape[axis]) for axis, item in enumerate(items)])


def _read_item(item: object, axis: int, size: int) -> _Range:
    if not isinstance(item, slice):
        index = _integer(item)
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for axis {axis}, of size {size}")
        index = index + size if index < 0 else index
        return _Range(axis, size, index, index + 1, False)
    if item.step is not None and _integer(item.step) != 1:
        raise ValueError(f"a slice has step {item.step}; it must be 1. Dequantize first")
    start, stop = _bound(item.start, 0, size), _bound(item.stop, size, size)
    return _Range(axis, size, start, stop) if start < stop else _Range(axis, size, 0, 0)


def _bound(given: object, default: int, size: int) -> int:
    """`slice.indices` would fix a symbolic size, and `min` would leave one that is hard to use."""
    if given is None:
        return default
    end = _integer(given)
    if end < 0:
        return end + size if end > -size else 0
    return end if end < size else size


def _integer(item: object) -> int:
    if is_size(item):  # Not an array, whose value may be on a GPU or not yet known.
        return as_size(item)
    raise TypeError(
        f"an index is of type {type(item).__name__}; a result takes integers, slices and '...'. "
        "Use reshape to add an axis, or dequantize first"
    )


def _check_cuts(q: Placement, scheme: Scheme, leading: Sequence[_Range], along: _Range) -> None:
    format, kept = q.header.format, [each.is_kept for each in leading]
    *across, grain = grains(scheme, 1 + len(leading))
    if along.is_kept:
        _check_cut(along, grain, grain_name(scheme), format)
    elif not any(kept):
        raise ValueError("the index leaves one value, but a result has an axis; dequantize first")
    elif not has_free_codes(scheme) or not any(kept[q.stacked_dims :]):
        raise ValueError(
            f"an integer would drop axis {along.axis}, which the scales of {format} run along"
            + _advice(along, grain)
        )
    if not across or across[-1] == 1:
        return
    rows = leading[-1]
    if not rows.is_kept and (not rows.is_whole or any(kept)):
        raise ValueError(
            f"an integer would drop axis {rows.axis}, which the square blocks of {format} span"
            + _advice(rows, across[-1])
        )
    _check_cut(rows, across[-1], "block", format)


def _check_cut(cut: _Range, grain: int, unit: str, format: object) -> None:
    if not is_clean(cut.start, cut.stop, cut.size, grain):
        raise ValueError(
            f"{cut.start}:{cut.stop} of axis {cut.axis} cuts a {unit} of {format}, which holds "
            f"{grain} values along it{_advice(cut, grain)}"
        )


def _advice(cut: _Range, grain: int) -> str:
    def nearest(end: int) -> int:
        below = end // grain * grain
        above = min(below + grain, cut.size)
        return below if end - below < above - end else above

    start, stop = nearest(cut.start), nearest(cut.stop)
    if start == stop:  # The blocks around it serve better than none.
        start, stop = cut.start // grain * grain, min(ceil_div(cut.stop, grain) * grain, cut.size)
    return f"; the nearest good cut is {start}:{stop}"
