"""Whether the GPU can be used, and what to do when it cannot."""

import ctypes
import importlib
import sys
from typing import Any

OLDEST_ARCHITECTURE = 75


def load_driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, as in 12080; None without a driver."""
    try:
        driver = load_driver()
    except OSError:
        return None
    version = ctypes.c_int()
    return version.value if driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def import_for_gpu(module: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = "cuda13" if (driver_version() or 0) >= 13000 else "cuda12"
        raise ImportError(
            f"lowprec needs {what} to work on the GPU. In lowprec's source folder, run: "
            f'pip install ".[{extra}]" (the extra cuda12 or cuda13, whichever the driver supports)'
        ) from error


def import_cupy() -> Any:
    return import_for_gpu("cupy", "CuPy")


def import_nvrtc() -> Any:
    return import_for_gpu("cuda.bindings.nvrtc", "NVRTC (cuda-bindings)")


def compute_capability(device: int) -> int:
    capability = int(import_cupy().cuda.Device(device).compute_capability)
    if capability < OLDEST_ARCHITECTURE:
        raise RuntimeError(
            f"{device_name(device)} is sm_{capability}; lowprec needs sm_{OLDEST_ARCHITECTURE} or "
            "later. Move the array to the CPU"
        )
    return capability


def device_name(device: int) -> str:
    return import_cupy().cuda.runtime.getDeviceProperties(device)["name"].decode()


def why_unavailable() -> str | None:
    """The reason that kernels cannot run here, or None if they can."""
    if driver_version() is None:
        return "no NVIDIA driver was found"
    try:
        compute_capability(import_cupy().cuda.runtime.getDevice())
        import_nvrtc().nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        return str(error)
    return None
