"""One way to put NumPy data in each framework and read it back, independent of lowprec.

Nothing here does arithmetic on the GPU, where each new expression costs a compile.
"""

import ctypes
import importlib
from contextlib import contextmanager
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (teaches NumPy "bfloat16")
import numpy as np


@dataclass(frozen=True)
class Backend:
    framework: str
    on_gpu: bool

    def __str__(self):
        if self.framework in ("numpy", "cupy"):
            return self.framework
        return f"{self.framework}-{'cuda' if self.on_gpu else 'cpu'}"

    def array(self, values):
        """A contiguous copy of `values` in this framework, on this device."""
        values = np.array(values, order="C")
        module = importlib.import_module(self.framework)
        if self.framework == "torch":
            if values.dtype.name == "bfloat16":
                tensor = module.from_numpy(values.view(np.int16)).view(module.bfloat16)
            else:
                tensor = module.from_numpy(values)
            return tensor.cuda() if self.on_gpu else tensor
        if self.framework == "jax":
            return module.device_put(values, module.devices("gpu" if self.on_gpu else "cpu")[0])
        return module.asarray(values)

    def holds(self, array):
        """Whether `array` is of this framework and on this kind of device."""
        module = importlib.import_module(self.framework)
        if self.framework == "torch":
            return isinstance(array, module.Tensor) and array.is_cuda == self.on_gpu
        if self.framework == "jax":
            return isinstance(array, module.Array) and all(
                (device.platform != "cpu") == self.on_gpu for device in array.devices()
            )
        return isinstance(array, module.ndarray)


NUMPY = Backend("numpy", on_gpu=False)
CUPY = Backend("cupy", on_gpu=True)
# Turing, Ampere with and without the newer comparisons, and Ada. A newer GPU runs their PTX.
OLDER_GPUS = ["compute_75", "compute_80", "compute_86", "compute_89"]
OTHERS = [Backend(framework, on_gpu) for framework in ("torch", "jax") for on_gpu in (False, True)]


def host(array):
    """A NumPy copy of any framework's array."""
    package = type(array).__module__.partition(".")[0]
    if package == "cupy":
        return array.get()
    if package == "torch":
        import torch

        array = array.detach().cpu()
        if array.dtype == torch.bfloat16:
            return array.view(torch.int16).numpy().view("bfloat16").copy()
        return array.numpy().copy()
    return np.array(array)


def overwrite(array, values):
    """Fill a contiguous NumPy or CuPy array in place."""
    values = np.array(np.broadcast_to(values, array.shape), array.dtype, order="C")
    if isinstance(array, np.ndarray):
        array[...] = values
    elif array.size:
        array.set(values)


class Recording:
    """A graph of the calls made inside `capturing()`."""

    def __init__(self, cupy):
        self._cupy, self.stream = cupy, cupy.cuda.Stream(non_blocking=True)

    @contextmanager
    def capturing(self):
        self._cupy.cuda.Device().synchronize()
        with self.stream:
            self.stream.begin_capture()
            try:
                yield
            finally:
                self.graph = self.stream.end_capture()

    def replay(self):
        self._cupy.cuda.Device().synchronize()
        self.graph.launch(self.stream)
        self.stream.synchronize()

    def count_nodes(self):
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
        graph = ctypes.c_void_p(self.graph.graph)
        assert driver.cuGraphGetNodes(graph, None, ctypes.byref(count)) == 0
        return count.value
