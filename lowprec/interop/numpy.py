"""NumPy arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowprec.core.layout import Shape
from lowprec.core.operations import HOST
from lowprec.interop import dlpack
from lowprec.interop.base import Description, Framework, device_label


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy spends microseconds on this property.


class NumPy(Framework):
    name = "numpy"

    def owns(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def describe(self, array: Any) -> Description:
        strides = tuple(stride // (array.itemsize or 1) for stride in array.strides)
        return dtype_name(array.dtype), array.shape, strides, HOST

    def is_contiguous(self, array: Any) -> bool:
        return array.flags.c_contiguous and array.dtype.isnative

    def contiguous(self, array: Any) -> Any:
        return np.asarray(array, array.dtype.name, order="C")

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return self.contiguous(np.concatenate(arrays, axis))

    def reinterpret(self, array: Any, dtype: str) -> Any:
        if dtype not in np.sctypeDict:
            raise TypeError(f"NumPy has no dtype {dtype}")
        return array.view(dtype)

    def to_numpy(self, array: Any) -> np.ndarray:
        return array

    def from_numpy(self, array: np.ndarray, device: int) -> Any:
        return array

    def from_dlpack(self, producer: Any) -> Any:
        return dlpack.host_array(producer)

    def default_device(self, device: int) -> int:
        return HOST

    def check_device(self, device: int) -> None:
        if device != HOST:
            raise ValueError(
                f"NumPy arrays cannot be on {device_label(device)}; use cupy, torch or jax"
            )

    def claim(self, arrays: Sequence[Any]) -> None:
        if not all(array.flags.writeable for array in arrays):
            raise ValueError("out is read-only; pass writable arrays")

    def empty(self, shape: Shape, dtype: str, device: int) -> Any:
        return np.empty(shape, dtype)

    def assign(self, array: Any, values: np.ndarray) -> None:
        array[...] = values


FRAMEWORK = NumPy()
