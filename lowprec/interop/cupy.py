"""CuPy arrays, and GPU arrays of any other DLPack producer."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from lowprec import kernels
from lowprec.core.layout import HOST, Field, View
from lowprec.interop.base import Framework
from lowprec.interop.numpy import dtype_name

cupy = kernels.import_cupy()
CuPyArray: TypeAlias = Any  # CuPy ships no types.


def _as_bits(array: CuPyArray) -> CuPyArray:
    """CuPy's kernels for bfloat16 need CUDA's headers, which copying it should not."""
    return array.view(np.uint16) if dtype_name(array.dtype) == "bfloat16" else array


class CuPy(Framework[CuPyArray]):
    name = "cupy"
    namespace = cupy

    def __init__(self) -> None:
        self._captured_scratch: list[Any] = []

    def adapter_for(self, array: object) -> Framework | None:
        return self if isinstance(array, cupy.ndarray) else None

    def describe(self, array: CuPyArray) -> View:
        size = array.itemsize
        strides = tuple([stride // size for stride in array.strides])
        return View(dtype_name(array.dtype), array.shape, strides, array.data.device_id)

    def contiguous(self, array: CuPyArray) -> CuPyArray:
        return array if array.flags.c_contiguous else self.copy(array)

    def copy(self, array: CuPyArray) -> CuPyArray:
        with array.device:
            return _as_bits(array).copy(order="C").view(array.dtype)

    def take(self, array: CuPyArray, key: object) -> CuPyArray:
        return _as_bits(array)[key].view(array.dtype)

    def astype(self, array: CuPyArray, dtype: str) -> CuPyArray:
        if dtype_name(array.dtype) == dtype:
            return array
        with array.device:
            return array.astype(np.dtype(dtype))

    def product(self, a: CuPyArray, b: CuPyArray, bias: Any = None, out: Any = None) -> CuPyArray:
        """CuPy has no product in bfloat16."""
        if dtype_name(a.dtype) != "bfloat16":
            return super().product(a, b, bias)
        wide = [None if each is None else self.astype(each, "float32") for each in (a, b, bias)]
        return self.astype(super().product(*wide), "bfloat16")

    def cholesky(self, matrix: CuPyArray) -> CuPyArray:
        with importlib.import_module("cupyx").errstate(linalg="raise"):  # Or a failure is silent.
            return super().cholesky(matrix)

    def write(self, array: CuPyArray, index: Any, values: CuPyArray) -> CuPyArray:
        with array.device:
            _as_bits(array)[index] = _as_bits(values)
        return array

    def reshape(self, array: CuPyArray, shape: Sequence[int]) -> CuPyArray:
        return _as_bits(array).reshape(tuple(shape)).view(array.dtype)

    def concatenate(self, arrays: Sequence[CuPyArray], axis: int) -> CuPyArray:
        with arrays[0].device:
            if any(array.dtype != arrays[0].dtype for array in arrays):  # CuPy promotes them.
                return self.contiguous(cupy.concatenate(arrays, axis))
            joined = cupy.concatenate(list(map(_as_bits, arrays)), axis)
        return self.contiguous(joined.view(arrays[0].dtype))

    def repeat(self, vector: CuPyArray, times: int) -> CuPyArray:
        with vector.device:
            return vector.repeat(times)

    def reinterpret(self, array: CuPyArray, dtype: str) -> CuPyArray:
        if dtype not in ("int8", "uint8"):
            raise TypeError(f"CuPy has no dtype {dtype}")
        return array.view(dtype)

    def to_numpy(self, array: CuPyArray) -> np.ndarray:
        with array.device:
            return array.get()

    def from_numpy(self, array: np.ndarray, device: int) -> CuPyArray:
        (result,) = self.allocator([Field(array.shape, array.dtype.name)], device)()
        self.assign(result, array)
        return result

    def from_dlpack(self, producer: Any) -> CuPyArray:
        # The producer orders its work before the current stream of its own device.
        with self.selecting(int(producer.__dlpack_device__()[1])):
            return cupy.from_dlpack(producer)

    def selecting(self, device: int) -> AbstractContextManager:
        return cupy.cuda.Device(device)

    def default_device(self, device: int) -> int:
        return cupy.cuda.runtime.getDevice() if device == HOST else device

    def check_device(self, device: int) -> None:
        if device == HOST:
            raise ValueError("CuPy arrays cannot be on the cpu; use numpy, torch or jax")

    def allocator(self, fields: Sequence[Field], device: int) -> Callable[[], list[CuPyArray]]:
        wanted = [(shape, np.dtype(dtype)) for shape, dtype in fields]

        def allocate() -> list[Any]:
            if device != cupy.cuda.runtime.getDevice():
                with self.selecting(device):
                    return allocate()
            return [cupy.empty(shape, dtype) for shape, dtype in wanted]

        return allocate

    def assign(self, array: CuPyArray, values: np.ndarray) -> None:
        with array.device:
            array.set(np.asarray(values, array.dtype, order="C"))

    @staticmethod
    def address(array: CuPyArray) -> int:
        return array.data.ptr

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    def scratch(self, nbytes: int, device: int) -> tuple[int, Any]:
        scratch = super().scratch(nbytes, device)
        if kernels.is_capturing(self.stream(device)):
            # A graph keeps writing here, and CuPy's pool would hand the memory out again.
            self._captured_scratch.append(scratch)
        return scratch


FRAMEWORK = CuPy()
