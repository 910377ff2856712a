"""Where the work on a checkpoint runs, and how arrays get there and back."""

import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from lowprec import interop, kernels, ops
from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.weight import Value
from lowprec.core import dtypes
from lowprec.core.layout import Shape

Result = TypeVar("Result")


class Cpu:
    is_gpu = False
    name = label = "cpu"
    band_values = 1 << 22  # How many values to take at a time, where they need float32 copies.

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Run a function that uses this device, from any thread."""
        return function(*arguments)

    def empty(self, shape: Shape, dtype: str) -> np.ndarray:
        """Host memory that suits transfers to and from this device."""
        return np.empty(shape, dtype)

    def upload(self, value: Value) -> Any:
        return value

    def download(self, array: Any) -> np.ndarray:
        return array

    def synchronize(self) -> None:
        pass


class Gpu:
    """A GPU, which is used only in worker threads where it stays the current device.

    Selecting it for a while would end by selecting the caller's GPU again, and that makes a
    context there.
    """

    is_gpu = True
    band_values = 1 << 26

    def __init__(self, ordinal: int) -> None:
        self._cupy = kernels.import_cupy()
        self._ordinal = ordinal
        self.name = f"cuda:{ordinal}"
        self.label = f"{self.name} ({kernels.device_name(ordinal)})"
        self._worker = ThreadPoolExecutor(1)

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        def selected() -> Result:
            self._cupy.cuda.runtime.setDevice(self._ordinal)
            return function(*arguments)

        return self._worker.submit(selected).result()

    def empty(self, shape: Shape, dtype: str) -> np.ndarray:
        self._cupy.cuda.runtime.setDevice(self._ordinal)  # The reading thread calls this too.
        size = math.prod(shape) * dtypes.itemsize(dtype)
        pinned = self._cupy.cuda.alloc_pinned_memory(max(size, 1))
        return np.frombuffer(pinned, np.uint8)[:size].view(dtype).reshape(shape)

    def upload(self, value: Value) -> Any:
        if isinstance(value, QuantizedArray):
            uploaded = value.to("cupy", self._ordinal)
        else:
            uploaded = interop.convert(value, "cupy", self._ordinal)
        self.synchronize()  # Once `value` is dropped, the reading thread may reuse its memory.
        return uploaded

    def download(self, array: Any) -> np.ndarray:
        host = self.empty(array.shape, array.dtype.name)
        array.get(out=host)
        return host

    def synchronize(self) -> None:
        self._cupy.cuda.runtime.deviceSynchronize()


Device = Cpu | Gpu


def gpu_ordinal(name: str) -> int:
    """The GPU number in "cuda:N", and 0 for "auto", "cpu" or "cuda"."""
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,6}))?", name)
    if match is None:
        raise ValueError(f"--device is {name!r}; it must be auto, cpu, cuda or cuda:N")
    return int(match[1] or 0)


def choose_device(name: str) -> Device:
    """The device that `--device` names. Only "auto" falls back to the CPU."""
    ordinal = gpu_ordinal(name)
    if name == "cpu":
        return Cpu()
    if (reason := kernels.why_unavailable(ordinal)) is None:
        return Gpu(ordinal)
    if name == "auto":
        return Cpu()
    raise RuntimeError(f"--device {name} cannot be used: {reason}")


def finite_amax(name: str, values: Any, hadamard: int | None = None) -> float:
    """The largest magnitude, after any rotation of the last axis. It raises unless finite."""
    amax = float(ops.amax(values, hadamard=hadamard))
    if not math.isfinite(amax):
        if hadamard:
            largest = finite_amax(name, values)
            raise ValueError(f"{name} holds {largest:g}, which is too large to rotate in float32")
        raise ValueError(f"{name} holds {'NaN' if math.isnan(amax) else 'infinity'}")
    return amax
