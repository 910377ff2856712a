"""CuPy arrays, and GPU arrays of any other DLPack producer."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowprec import kernels
from lowprec.core.layout import HOST, Field, View
from lowprec.interop.base import Framework
from lowprec.interop.numpy import dtype_name

cupy = kernels.import_cupy()


def _as_bits(array: Any) -> Any:
    """CuPy's kernels for bfloat16 need CUDA's headers, which copying it should not."""
    return array.view(np.uint16) if dtype_name(array.dtype) == "bfloat16" else array


class CuPy(Framework):
    name = "cupy"
    namespace = cupy

    def __init__(self) -> None:
        self._captured_scratch: list[Any] = []

    def adapter_for(self, array: Any) -> Framework | None:
        return self if isinstance(array, cupy.ndarray) else None

    def describe(self, array: Any) -> View:
        size = array.itemsize
        strides = tuple([stride // size for stride in array.strides])
        return View(dtype_name(array.dtype), array.shape, strides, array.data.device_id)

    def contiguous(self, array: Any) -> Any:
        if array.flags.c_contiguous:
            return array
        with array.device:
            return _as_bits(array).copy(order="C").view(array.dtype)

    def astype(self, array: Any, dtype: str) -> Any:
        if dtype_name(array.dtype) == dtype:
            return array
        with array.device:
            return array.astype(np.dtype(dtype))

    def product(self, a: Any, b: Any, bias: Any = None, out: Any = None) -> Any:
        """CuPy has no product in bfloat16."""
        if dtype_name(a.dtype) != "bfloat16":
            return super().product(a, b, bias)
        wide = [None if each is None else self.astype(each, "float32") for each in (a, b, bias)]
        return self.astype(super().product(*wide), "bfloat16")

    def cholesky(self, matrix: Any) -> Any:
        with importlib.import_module("cupyx").errstate(linalg="raise"):  # Or a failure is silent.
            return super().cholesky(matrix)

    def write(self, array: Any, index: Any, values: Any) -> None:
        with array.device:
            _as_bits(array)[index] = _as_bits(values)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        with arrays[0].device:
            return self.contiguous(cupy.concatenate(arrays, axis))

    def repeat(self, vector: Any, times: int) -> Any:
        with vector.device:
            return vector.repeat(times)

    def reinterpret(self, array: Any, dtype: str) -> Any:
        if dtype not in ("int8", "uint8"):
            raise TypeError(f"CuPy has no dtype {dtype}")
        return array.view(dtype)

    def to_numpy(self, array: Any) -> np.ndarray:
        with array.device:
            return array.get()

    def from_numpy(self, array: np.ndarray, device: int) -> Any:
        (result,) = self.allocator([Field(array.shape, array.dtype.name)], device)()
        self.assign(result, array)
        return result

    def from_dlpack(self, producer: Any) -> Any:
        # The producer orders its work before the current stream of its own device.
        with self.selecting(int(producer.__dlpack_device__()[1])):
            return cupy.from_dlpack(producer)

    def selecting(self, device: int) -> Any:
        return cupy.cuda.Device(device)

    def default_device(self, device: int) -> int:
        return cupy.cuda.runtime.getDevice() if device == HOST else device

    def check_device(self, device: int) -> None:
        if device == HOST:
            raise ValueError("CuPy arrays cannot be on the cpu; use numpy, torch or jax")

    def allocator(self, fields: Sequence[Field], device: int) -> Callable[[], list[Any]]:
        wanted = [(shape, np.dtype(dtype)) for shape, dtype in fields]

        def allocate() -> list[Any]:
            if device != cupy.cuda.runtime.getDevice():
                with self.selecting(device):
                    return allocate()
            return [cupy.empty(shape, dtype) for shape, dtype in wanted]

        return allocate

    def assign(self, array: Any, values: np.ndarray) -> None:
        with array.device:
            array.set(np.asarray(values, array.dtype, order="C"))

    @staticmethod
    def address(array: Any) -> int:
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
