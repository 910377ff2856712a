"""Reading an index: what it takes of each axis, and the dimensions that this gives."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowprec import interop
from lowprec.arrays.placement import Placement
from lowprec.core.arguments import as_size, is_size
from lowprec.core.layout import HOST, Shape, broadcast_shape, ceil_div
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
    indices: Any = None  # A vector, which then stands for the start and the step.

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step

    @property
    def is_run(self) -> bool:
        """Whether it takes neighbours, in their order."""
        return self.indices is None and self.step == 1

    @property
    def is_whole(self) -> bool:
        return self.is_run and self.length == self.size

    def between(self, start: int, stop: int) -> "Range":
        return self._replace(start=start, length=stop - start)

    def in_blocks(self, count: int) -> "Range":
        """For a field that has one entry for each `count` values."""
        return self if count == 1 else self.between(self.start // count, ceil_div(self.stop, count))


class Dim(NamedTuple):
    source: int
    size: int


class Key(NamedTuple):
    ranges: tuple[Range, ...]  # One for each axis.
    dims: tuple[Dim, ...]  # Of the part. Arrays are flattened, but give as many as they had.


def read_key(key: object, q: Placement, like: Array) -> Key:
    """As the result's framework would read it. `like` is one of its arrays."""
    items, shape = list(key) if isinstance(key, tuple) else [key], q.shape
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one '...'")
    count = sum([item is not None for item in items]) - len(ellipses)
    if count > len(shape):
        raise IndexError(f"{count} indices are too many for shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at:at] = [slice(None)] * (len(shape) - count)

    ranges: list[Range] = []
    dims: list[Dim] = []
    # Arrays give their dimensions in their own place, or first if anything else parts them.
    joined: list[bool] = []
    place, integers_join = 0, q.framework.gathers_by_integers
    for item in items:
        axis, joins = len(ranges), False
        if item is None:
            dims.append(Dim(NEW, 1))
        elif isinstance(item, slice):
            ranges.append(_sliced(item, axis, shape[axis]))
            dims.append(Dim(axis, ranges[-1].length))
        elif item is not Ellipsis:
            ranges.append(_picked(item, axis, q, like))
            joins = integers_join or getattr(ranges[-1].indices, "ndim", 0) > 0
            place = len(dims) if joins and not any(joined) else place
        if joins or integers_join or item is None or isinstance(item, slice):
            joined.append(joins)
    if gathers := [each for each in ranges if each.source == GATHERED]:
        place = place if sum([joins for joins, _ in itertools.groupby(joined)]) == 1 else 0
        dims[place:place] = [Dim(GATHERED, size) for size in _flatten(q, gathers, ranges)]
    return Key(tuple(ranges), tuple(dims))


def _flatten(q: Placement, gathers: Sequence[Range], ranges: list[Range]) -> Shape:
    """Make vectors of one length of the arrays among `ranges`, and give their common shape."""
    framework, shapes = q.framework, [tuple(each.indices.shape) for each in gathers]
    if (shape := broadcast_shape(*shapes)) is None:
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast")
    for each in gathers:
        if each.size == 0 and 0 not in shape:
            raise IndexError(f"an index is out of range for axis {each.axis}, of size 0")
        vector = framework.reshape(framework.broadcast(each.indices, shape), (-1,))
        ranges[each.axis] = each._replace(indices=vector, length=vector.shape[0])
    return shape


def _picked(item: Any, axis: int, q: Placement, like: Array) -> Range:
    size = q.shape[axis]
    if not is_size(item):
        return Range(axis, size, 0, 0, GATHERED, 1, _indices(item, q, like))
    index = as_size(item)
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for axis {axis}, of size {size}")
    return Range(axis, size, index + size if index < 0 else index, 1, DROPPED)


def _indices(item: Any, q: Placement, like: Array) -> Array:
    if isinstance(item, list | tuple | range):
        item = np.array(item, None if len(item) else np.int64)
    elif not hasattr(item, "dtype"):
        raise TypeError(
            f"an index is of type {type(item).__name__}; a result takes integers, slices, None, "
            "'...' and arrays of integers"
        )
    owner, array = interop.adopt(item, "an index")
    dtype, _, _, device = owner.describe(array)
    if not dtype.startswith(("int", "uint")) or dtype in owner.mask_dtypes:
        raise TypeError(
            f"an index is an array of {dtype}; it must be of integers, such as int64. For a mask, "
            "pass the places that its nonzero() gives"
        )
    is_own = owner.name == q.framework.name
    if device != HOST and not (is_own and (device == q.device or not owner.mutable)):
        raise ValueError(
            f"an index is in {owner.name} on {interop.device_label(device)}, but the result is in "
            f"{q.framework.name} on {interop.device_label(q.device)}; they must be together"
        )
    return q.framework.as_indices(array if is_own else np.array(owner.to_numpy(array)), like)


def _sliced(item: slice, axis: int, size: int) -> Range:
    step = 1 if item.step is None else _integer(item.step)
    if step == 0:
        raise ValueError("a slice has step 0")
    ends = (0, size) if step > 0 else (-1, size - 1)
    first, last = ends if step > 0 else ends[::-1]
    start, stop = _bound(item.start, first, size, *ends), _bound(item.stop, last, size, *ends)
    distance = stop - start if step > 0 else start - stop
    if distance <= 0:
        return Range(axis, size, 0, 0, axis)
    if step == 1:
        return Range(axis, size, start, distance, axis)
    length = ceil_div(distance, abs(step))
    return Range(axis, size, start, length, axis, step if length > 1 else 1)


def _bound(given: object, default: int, size: int, least: int, most: int) -> int:
    """`slice.indices` would fix a symbolic size, and `min` would leave one that is hard to use."""
    if given is None:
        return default
    end = _integer(given)
    if end < 0:
        return end + size if end + size > least else least
    return end if end < most else most


def _integer(item: object) -> int:
    if is_size(item):  # Not an array, whose value may be on a GPU or not yet known.
        return as_size(item)
    raise TypeError(
        f"a slice holds a {type(item).__name__}; it takes integers. For a start that is an array, "
        "index by start + arange(count)"
    )
