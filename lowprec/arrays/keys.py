"""Reading an index: what it takes of each axis, and the dimensions that this gives."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowprec.arrays.placement import Placement, adopt_beside, negative_axis
from lowprec.core.arguments import as_size, is_size
from lowprec.core.layout import Shape, broadcast_shape, ceil_div
from lowprec.core.types import Array

# A dimension of a part comes from an axis, which its number names, or from one of these.
NEW, GATHERED, DROPPED = -1, -2, -3


class Range(NamedTuple):
    """What is taken of one axis."""

    axis: int
    size: int
    start: int
    length: int
    source: int  # The axis itself for a slice, GATHERED for an array, DROPPED for an integer.
    step: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step

    @property
    def is_run(self) -> bool:
        """Whether it takes neighbours, in their order."""
        return self.source != GATHERED and self.step == 1

    @property
    def is_whole(self) -> bool:
        return self.is_run and self.length == self.size

    def in_blocks(self, count: int) -> "Range":
        """For a field that has one entry for each `count` values."""
        return self._scaled(1, count)

    def in_bytes(self, bits: int) -> "Range":
        return self._scaled(bits, 8)

    def _scaled(self, entries: int, values: int) -> "Range":
        if entries == values:
            return self
        size, stop = (ceil_div(end * entries, values) for end in (self.size, self.stop))
        start = self.start * entries // values
        return self._replace(size=size, start=start, length=stop - start)


class Dim(NamedTuple):
    source: int
    size: int


class Key(NamedTuple):
    ranges: tuple[Range, ...]  # One for each axis.
    dims: tuple[Dim, ...]  # Of the part.


# An index with no values that could be on a device, by which its part is cached. It holds None,
# `...`, integers, `(slice, start, stop, step)` and `(Array, shape)`.
Outline = tuple[Any, ...]


def split_key(key: object, q: Placement, like: Array) -> tuple[Outline, list[Array]]:
    """With its arrays, each flattened from their common shape. `like` is one of the result's."""
    outline: list[Any] = []
    arrays, framework = [], q.framework
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, slice):
            outline.append((slice, _integer(item.start), _integer(item.stop), _integer(item.step)))
        elif item is None or item is Ellipsis or type(item) is int:
            outline.append(item)
        elif is_size(item):
            outline.append(as_size(item))
        else:
            arrays.append(_indices(item, q, like))
            outline.append((Array, tuple(arrays[-1].shape)))
    if len(arrays) > 1:
        shape = _common_shape([tuple(array.shape) for array in arrays])
        arrays = [framework.broadcast(array, shape) for array in arrays]
    vectors = [n if n.ndim == 1 else framework.reshape(n, (math.prod(n.shape),)) for n in arrays]
    return tuple(outline), vectors


def read_key(outline: Outline, q: Placement) -> Key:
    """As the result's framework would read it."""
    items, shape = list(outline), q.shape
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one '...'")
    count = sum([item is not None for item in items]) - len(ellipses)
    if count > len(shape):
        raise IndexError(f"{count} indices are too many for shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at:at] = [(slice, None, None, None)] * (len(shape) - count)
    common = _common_shape([own[1] for own in items if type(own) is tuple and own[0] is Array])

    ranges: list[Range] = []
    dims: list[Dim] = []
    # Arrays give their dimensions in their own place, or first if anything else parts them.
    joined: list[bool] = []
    place, integers_join = 0, q.framework.gathers_by_integers
    for item in items:
        axis, joins, before = len(ranges), False, len(dims)
        if item is None:
            dims.append(Dim(NEW, 1))
        elif type(item) is tuple and item[0] is slice:
            ranges.append(_sliced(axis, shape[axis], *item[1:]))
            dims.append(Dim(axis, ranges[-1].length))
        elif item is not Ellipsis:
            ranges.append(_picked(axis, shape[axis], item, math.prod(common)))
            joins = integers_join or (type(item) is tuple and len(item[1]) > 0)
            place = before if joins and not any(joined) else place
        if joins or integers_join or len(dims) > before:
            joined.append(joins)
    place = place if sum([joins for joins, _ in itertools.groupby(joined)]) == 1 else 0
    dims[place:place] = [Dim(GATHERED, size) for size in common]
    return Key(tuple(ranges), tuple(dims))


def permuting(axes: Sequence[int], shape: Shape) -> Key:
    """The key that takes everything, with the axes in this order."""
    order = [negative_axis(axis, shape) + len(shape) for axis in axes]
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"axes is {tuple(axes)}; it must name each axis of shape {shape} once")
    ranges = [Range(axis, size, 0, size, axis) for axis, size in enumerate(shape)]
    return Key(tuple(ranges), tuple([Dim(axis, shape[axis]) for axis in order]))


def _common_shape(shapes: Sequence[Shape]) -> Shape:
    if (shape := broadcast_shape(*shapes)) is None:
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast")
    return shape


def _picked(axis: int, size: int, item: Any, count: int) -> Range:
    """By an integer, or by an array that gives `count` indices."""
    if type(item) is tuple:
        if size == 0 and count > 0:
            raise IndexError(f"an index is out of range for axis {axis}, of size 0")
        return Range(axis, size, 0, count, GATHERED)
    if not -size <= item < size:
        raise IndexError(f"index {item} is out of range for axis {axis}, of size {size}")
    return Range(axis, size, item + size if item < 0 else item, 1, DROPPED)


def _indices(item: Any, q: Placement, like: Array) -> Array:
    if isinstance(item, list | tuple | range):
        item = np.array(item, None if len(item) else np.int64)
    elif not hasattr(item, "dtype"):
        raise TypeError(
            f"an index is of type {type(item).__name__}; q takes integers, slices, None, "
            "'...' and arrays of integers"
        )
    array, framework = adopt_beside(item, "an index", q, like), q.framework
    dtype = framework.describe(array).dtype
    if not dtype.startswith(("int", "uint")) or dtype in framework.mask_dtypes:
        raise TypeError(
            f"an index is an array of {dtype}; it must be of integers, such as int64. For a mask, "
            "pass the places that its nonzero() gives"
        )
    return framework.as_indices(array)


def _sliced(axis: int, size: int, start: Any, stop: Any, step: Any) -> Range:
    step = 1 if step is None else step
    if step == 0:
        raise ValueError("a slice has step 0")
    ends = (0, size) if step > 0 else (-1, size - 1)
    first, last = ends if step > 0 else ends[::-1]
    start, stop = _bound(start, first, size, *ends), _bound(stop, last, size, *ends)
    distance = stop - start if step > 0 else start - stop
    if distance <= 0:
        return Range(axis, size, 0, 0, axis)
    if step == 1:
        return Range(axis, size, start, distance, axis)
    length = ceil_div(distance, abs(step))
    return Range(axis, size, start, length, axis, step if length > 1 else 1)


def _bound(end: int | None, default: int, size: int, least: int, most: int) -> int:
    """`slice.indices` would fix a symbolic size, and `min` would leave one that is hard to use."""
    if end is None:
        return default
    if end < 0:
        return end + size if end + size > least else least
    return end if end < most else most


def _integer(item: object) -> int | None:
    if item is None or type(item) is int:
        return item
    if is_size(item):  # Not an array, whose value may be on a GPU or not yet known.
        return as_size(item)
    raise TypeError(
        f"a slice holds a {type(item).__name__}; it takes integers. For a start that is an array, "
        "index by start + arange(count)"
    )
