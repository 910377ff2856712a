"""CuPy arrays, and GPU arrays of any other DLPack producer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowprec import kernels
from lowprec.core.layout import Shape
from lowprec.core.operations import HOST
from lowprec.interop.base import Description, Framework
from lowprec.interop.numpy import dtype_name

cupy = kernels.import_cupy()


class CuPy(Framework):
    name = "cupy"

    def __init__(self) -> None:
        self._captured_scratch: list[Any] = []

    def owns(self, array: Any) -> bool:
        return isinstance(array, cupy.ndarray)

    def describe(self, array: Any) -> Description:
        size = array.itemsize
        strides = tuple([stride // size for stride in array.strides])
        return dtype_name(array.dtype), array.shape, strides, array.data.device_id

    def is_contiguous(self, array: Any) -> bool:
        return array.flags.c_contiguous

    def contiguous(self, array: Any) -> Any:
        with array.device:
            return array if array.flags.c_contiguous else array.copy(order="C")

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        with arrays[0].device:
            return self.contiguous(cupy.concatenate(arrays, axis))

    def reinterpret(self, array: Any, dtype: str) -> Any:
        if dtype not in ("int8", "uint8"):
            raise TypeError(f"CuPy has no dtype {dtype}")
        return array.view(dtype)

    def to_numpy(self, array: Any) -> np.ndarray:
        with array.device:
            return array.get()

    def from_numpy(self, array: np.ndarray, device: int) -> Any:
        result = self.empty(array.shape, array.dtype.name, device)
        self.assign(result, array)
        return result

    def from_dlpack(self, producer: Any) -> Any:
        # The producer orders its work before the current stream of its own device.
        with cupy.cuda.Device(int(producer.__dlpack_device__()[1])):
            return cupy.from_dlpack(producer)

    def default_device(self, device: int) -> int:
        return cupy.cuda.runtime.getDevice() if device == HOST else device

    def check_device(self, device: int) -> None:
        if device == HOST:
            raise ValueError("CuPy arrays cannot be on the cpu; use numpy, torch or jax")

    def empty(self, shape: Shape, dtype: str, device: int) -> Any:
        if device == cupy.cuda.runtime.getDevice():
            return cupy.empty(shape, np.dtype(dtype))
        with cupy.cuda.Device(device):
            return cupy.empty(shape, np.dtype(dtype))

    def assign(self, array: Any, values: np.ndarray) -> None:
        with array.device:
            array.set(np.asarray(values, array.dtype, order="C"))

    @staticmethod
    def address(array: Any) -> int:
        return array.data.ptr

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    def scratch(self, words: int, device: int) -> Any:
        scratch = super().scratch(words, device)
        if kernels.is_capturing(self.stream(device)):
            # A graph keeps writing here, and CuPy's pool would hand the memory out again.
            self._captured_scratch.append(scratch)
        return scratch


FRAMEWORK = CuPy()
