"""Refusing memory that is gone, and outputs that would overwrite what is still needed."""

import math
from collections.abc import Sequence

import numpy as np

from lowprec.core import dtypes
from lowprec.core.layout import HOST, View, contiguous_strides, reach_of
from lowprec.core.tasks import Slots, Task
from lowprec.core.types import Array
from lowprec.interop import Framework
from lowprec.interop.numpy import array_at

_MOST_WORK = 10_000  # The exact question is NP-complete, though easy for views that people make.
_IN_PLACE = {("x", "restored"), ("x", "summed"), ("residual", "summed")}


class MemoryCheck:
    """Of the arrays of one call, whose shapes, strides and dtypes are known to be right."""

    def __init__(
        self, framework: Framework, tasks: Sequence[Task], slots: Slots, indices: Sequence[int]
    ) -> None:
        self._framework, self._tasks, self._slots, self._indices = framework, tasks, slots, indices
        arrays = [*slots.inputs, *slots.outputs]
        self._views = [_view(tasks[index], name) for index, name in arrays]
        self._bytes = [tasks[index].reach(name) for index, name in arrays]
        self._bytes_before = list(map(_reach_back, self._views))
        for index, name in slots.outputs:
            if name in tasks[index].strides:
                refuse_shared_elements(_view(tasks[index], name))
        self._cleared = [-1] * len(arrays)  # The addresses that last passed.
        self._are_at = framework.address_test(len(arrays))

    def claim(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[int]:
        """The addresses of them all, once it is safe to overwrite the caller's outputs."""
        arrays, addresses = [*inputs, *outputs], self._cleared
        if not self._are_at(arrays, addresses):  # A storage that shrinks also moves.
            addresses = list(map(self._framework.address, arrays))
            self.refuse_freed(arrays)
            self._refuse_overlaps(addresses)
            self._cleared = addresses
        self._framework.claim(outputs)
        return addresses.copy()

    def refuse_freed(self, arrays: Sequence[Array]) -> None:
        if self._framework.addresses(arrays, self._bytes) is not None:
            return
        for place, (array, nbytes) in enumerate(zip(arrays, self._bytes, strict=False)):
            if self._framework.addresses([array], [nbytes]) is None:
                raise ValueError(
                    f"the storage of {self._label(place)} was freed or shrunk, and no longer has "
                    f"the {nbytes} bytes that it needs"
                )

    def _label(self, place: int) -> str:
        index, name = self._slots.all[place]
        which = f"[{self._indices[index]}]" if self._indices else ""
        if place >= len(self._slots.inputs):
            return f"out{which}"
        return f"xs{which}" if which and name == "x" else name.removeprefix("given_")

    def _refuse_overlaps(self, addresses: list[int]) -> None:
        ranges = zip(addresses, self._bytes_before, self._bytes, strict=True)
        spans = sorted([(at - back, at + on, n) for n, (at, back, on) in enumerate(ranges) if on])
        open_spans: list[tuple[int, int]] = []
        for start, end, place in spans:
            open_spans = [span for span in open_spans if span[0] > start]
            for _, other in open_spans:
                if max(place, other) >= len(self._slots.inputs):
                    self._refuse_pair(min(place, other), max(place, other), addresses)
            open_spans.append((end, place))

    def _refuse_pair(self, first: int, second: int, addresses: list[int]) -> None:
        """`second` is an output, and the two lie in the same stretch of memory."""
        (index, name), (out_index, out_name) = self._slots.all[first], self._slots.all[second]
        one, out = (array_at(addresses[n], self._views[n]) for n in (first, second))
        is_same = addresses[first] == addresses[second] and _walk(one) == _walk(out)
        # Each value is read before it is written, and both directions agree on a tensor's scale.
        is_in_place = (name, out_name) in _IN_PLACE
        is_one_scale = out_name == f"second_{name}" and not out.ndim
        is_one_scale = is_one_scale and not self._tasks[index].plans[0].scheme.hadamard
        if is_same and index == out_index and (is_in_place or is_one_scale):
            return
        if not _share_memory(one, out):
            return
        label, out_label = self._label(first), self._label(second)
        if label == out_label:
            raise ValueError(f"the fields of {label} overlap; each needs memory of its own")
        if first >= len(self._slots.inputs):
            relation = "has the same data as" if is_same else "overlaps"
            raise ValueError(f"{out_label} {relation} {label}; each of xs needs its own")
        raise ValueError(
            f"{out_label} overlaps {label}, so values would be overwritten before they are read; "
            f"pass {f'{name} itself or ' * is_in_place}separate memory"
        )


def _view(task: Task, name: str) -> View:
    shape, dtype = task.fields[name]
    return View(dtype, shape, task.strides.get(name) or contiguous_strides(shape), HOST)


def _reach_back(view: View) -> int:
    """How many bytes an array goes back from its address, by negative strides."""
    backwards = tuple([-step for step in view.strides])
    return max(reach_of(view.shape, backwards) - 1, 0) * dtypes.itemsize(view.dtype)


# The arrays below have real addresses, perhaps a GPU's. They are reasoned about and never read.


def _walk(array: np.ndarray) -> tuple[np.dtype, list[int]]:
    steps = zip(array.shape, array.strides, strict=True)
    return array.dtype, [step for size, step in steps if size > 1]


def _share_memory(one: np.ndarray, other: np.ndarray) -> bool:
    try:
        return np.shares_memory(one, other, _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def refuse_shared_elements(view: View) -> None:
    """If any two elements meet, so do two that first differ in being at 0 along some axis."""
    array = array_at(1 << 40, view)
    for _ in range(array.ndim if math.prod(view.shape) else 0):
        if _share_memory(array[:1], array[1:]):
            raise ValueError(
                "out is a broadcast or windowed view, whose elements share memory; pass a copy"
            )
        array = array[0, ...]
