"""NumPy arrays."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from lowprec.core.layout import HOST, Field, View
from lowprec.interop.base import Framework, device_label


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy spends microseconds on this property.


def array_at(address: int, view: View, owner: Any = None) -> np.ndarray:
    """An array over memory that `owner` keeps."""
    dtype = np.dtype(view.dtype)
    if 0 in view.shape:
        return np.empty(view.shape, dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(view.shape),
        "strides": tuple(step * dtype.itemsize for step in view.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


class NumPy(Framework[np.ndarray]):
    name = "numpy"
    namespace = np

    def describe(self, array: np.ndarray) -> View:
        strides = tuple([stride // (array.itemsize or 1) for stride in array.strides])
        return View(dtype_name(array.dtype), array.shape, strides, HOST)

    def contiguous(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(array, dtype_name(array.dtype), order="C")

    def concatenate(self, arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
        return self.contiguous(np.concatenate(arrays, axis))

    def reinterpret(self, array: np.ndarray, dtype: str) -> np.ndarray:
        if dtype not in np.sctypeDict:
            raise TypeError(f"NumPy has no dtype {dtype}")
        return array.view(dtype)

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def from_numpy(self, array: np.ndarray, device: int) -> np.ndarray:
        return array

    def default_device(self, device: int) -> int:
        return HOST

    def check_device(self, device: int) -> None:
        if device != HOST:
            raise ValueError(
                f"NumPy arrays cannot be on {device_label(device)}; use cupy, torch or jax"
            )

    def claim(self, arrays: Sequence[np.ndarray]) -> None:
        if not all(array.flags.writeable for array in arrays):
            raise ValueError("an array that would be written is read-only; pass writable ones")

    @staticmethod
    def address(array: np.ndarray) -> int:
        return array.ctypes.data

    def are_native(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> bool:
        for array in (*inputs, *outputs):
            is_even = array.flags.aligned or not any(s % array.itemsize for s in array.strides)
            if not (is_even and array.dtype.isnative):
                return False
        return True

    def allocator(self, fields: Sequence[Field], device: int) -> Callable[[], list[np.ndarray]]:
        return lambda: [np.empty(*field) for field in fields]

    def assign(self, array: np.ndarray, values: np.ndarray) -> None:
        array[...] = values


FRAMEWORK = NumPy()
