"""Whether two views of one device's memory have bytes in common."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from lowprec.core import dtypes
from lowprec.core.operations import HOST
from lowprec.interop.base import Description, Framework

_MOST_WORK = 10_000  # The exact question is NP-complete, though easy for views that people make.


def overlap_out_of_step(framework: Framework, first: Any, second: Any) -> bool:
    """Whether float arrays of one shape surely share memory, other than element for element."""
    if first is second or 0 in first.shape:
        return False
    one, other = framework.describe(first), framework.describe(second)
    if one[3] == HOST:
        views = [framework.to_numpy(first), framework.to_numpy(second)]
        distance = views[1].ctypes.data - views[0].ctypes.data
    else:
        distance = framework.address(second) - framework.address(first)
        if abs(distance) >= _extent(one) + _extent(other):
            return False
        views = [_stand_in(framework.address(first), one)]
        views.append(_stand_in(framework.address(second), other))
    if distance == 0 and one[0] == other[0] and _steps(views[0]) == _steps(views[1]):
        return False
    try:
        return np.shares_memory(views[0], views[1], _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return distance == 0


@functools.lru_cache(maxsize=4096)
def _extent(description: Description) -> int:
    dtype, shape, strides, _ = description
    elements = 1 + sum(abs((n - 1) * step) for n, step in zip(shape, strides, strict=True))
    return elements * dtypes.itemsize(dtype)


def _steps(view: np.ndarray) -> list[int]:
    return [step for n, step in zip(view.shape, view.strides, strict=True) if n > 1]


def _stand_in(address: int, description: Description) -> np.ndarray:
    """A NumPy array with a GPU array's addresses, to be reasoned about and never read."""
    dtype, shape, strides, _ = description
    size = dtypes.itemsize(dtype)
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"=u{size}",
        "shape": tuple(shape),
        "strides": tuple(step * size for step in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
