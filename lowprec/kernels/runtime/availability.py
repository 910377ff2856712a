"""Whether the GPU can be used, and what to do when it cannot."""

import ctypes
import functools
import importlib
import os
import sys
from types import ModuleType

from lowprec.kernels.runtime import nvrtc

OLDEST_ARCHITECTURE = 75
_INSUFFICIENT_DRIVER = 35  # Of cudaError_t.


def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, as in 12080; None without a driver."""
    try:
        driver = load_driver()
    except OSError:
        return None
    version = ctypes.c_int()
    return version.value if driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _how_to_install(first: str = "") -> str:
    driver = driver_version()
    if driver and driver < 12000:
        return f"The NVIDIA driver is for CUDA {dotted(driver)}; update it to one for CUDA 12 or 13"
    extra = "cuda13" if (driver or 0) >= 13000 else "cuda12"
    command = f'{first}pip install ".[{extra}]"'
    return f"In lowprec's source folder, run: {command}"


def import_cupy() -> ModuleType:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError(f"lowprec needs CuPy to work on the GPU. {_how_to_install()}") from error


@functools.cache
def load_nvrtc() -> nvrtc.Nvrtc:
    """An NVRTC whose machine code the driver runs: of its major version, or an earlier one."""
    driver = driver_version()
    if found := nvrtc.find([n for n in nvrtc.MAJORS if not driver or n <= driver // 1000]):
        return found
    problem = "lowprec needs NVRTC to work on the GPU"
    if driver and (newer := nvrtc.find(nvrtc.MAJORS)):
        problem = f"NVRTC {dotted(newer.version)} is too new for a CUDA {dotted(driver)} driver"
    raise ImportError(f"{problem}. {_how_to_install()}")


def why_no_ptx() -> str | None:
    """Why the driver would refuse PTX, which needs NVRTC's minor version too; else None."""
    driver, version = driver_version(), load_nvrtc().version
    if not driver or version <= driver:
        return None
    package = "nvidia-cuda-nvrtc" + "-cu12" * (driver < 13000)
    return (
        f"a CUDA {dotted(driver)} driver refuses PTX from NVRTC {dotted(version)}. "
        f'Update the driver, or run: pip install "{package}=={dotted(driver)}.*"'
    )


def compute_capability(device: int) -> int:
    properties = import_cupy().cuda.runtime.getDeviceProperties(device)  # This makes no context.
    capability = 10 * properties["major"] + properties["minor"]
    if capability < OLDEST_ARCHITECTURE:
        raise RuntimeError(
            f"{device_name(device)} is sm_{capability}; lowprec needs sm_{OLDEST_ARCHITECTURE} or "
            "later. Move the array to the CPU"
        )
    return capability


def device_name(device: int) -> str:
    return import_cupy().cuda.runtime.getDeviceProperties(device)["name"].decode()


def why_unavailable(device: int | None = None) -> str | None:
    """The reason that kernels cannot run on that GPU, or on the current one; None if they can."""
    if not (driver := driver_version()):
        return "no NVIDIA driver was found"
    try:
        runtime = import_cupy().cuda.runtime
        if device is not None and device >= (count := runtime.getDeviceCount()):
            return f"there is no cuda:{device}; the last GPU is cuda:{count - 1}"
        compute_capability(runtime.getDevice() if device is None else device)
        load_nvrtc()
    except (ImportError, RuntimeError, OSError) as error:
        if getattr(error, "status", None) != _INSUFFICIENT_DRIVER:
            return str(error)
        remedy = _how_to_install("pip uninstall -y cupy-cuda12x cupy-cuda13x && ")
        return f"CuPy is built for a newer CUDA than the driver's {dotted(driver)}. {remedy}"
    if os.environ.get("LOWPREC_ARCH", "").startswith("compute_") and (reason := why_no_ptx()):
        return f"LOWPREC_ARCH asks for PTX, but {reason}"
    return None
