"""Compiling with NVRTC.

CuPy's own compiler is not used because it always flushes subnormals to zero.
"""

import functools
import os
import tempfile
from pathlib import Path

from lowprec.kernels.planning.gpu import Gpu
from lowprec.kernels.runtime import cache
from lowprec.kernels.runtime.availability import compute_capability, import_cupy, load_nvrtc

_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false", "--device-as-default-execution-space")


def _architecture_for(device: int) -> str:
    """What to compile for. LOWPREC_ARCH overrides it: "compute_75" runs the software paths."""
    if chosen := os.environ.get("LOWPREC_ARCH"):
        return chosen
    capability, known = compute_capability(device), load_nvrtc().capabilities()
    if capability not in known:  # The driver compiles PTX for a GPU that is newer than NVRTC.
        return f"compute_{max(each for each in known if each < capability)}"
    return f"sm_{capability}{'a' if capability >= 90 else ''}"


@functools.cache
def gpu_of(device: int) -> Gpu:
    properties = import_cupy().cuda.runtime.getDeviceProperties(device)
    sizes = properties["multiProcessorCount"], properties["sharedMemPerBlockOptin"]
    return Gpu(_architecture_for(device), *sizes)


def compile_source(source: str, architecture: str) -> bytes:
    """Machine code for "sm_*", or PTX for "compute_*". No GPU is needed."""
    return load_nvrtc().compile(source, architecture, _OPTIONS)


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lowprec-", ignore_cleanup_errors=True)


def compiled_file(source: str, architecture: str) -> Path:
    """A file that holds the compiled source: in the cache, or else in a temporary folder."""
    identity = source, architecture, _OPTIONS, load_nvrtc().version
    suffix = ".cubin" if architecture.startswith("sm_") else ".ptx"
    build = functools.cache(lambda: compile_source(source, architecture))
    try:
        return cache.file_for(cache.folder(), identity, suffix, build)
    except OSError:
        return cache.file_for(Path(_private_folder().name), identity, suffix, build)
