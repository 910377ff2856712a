"""Compiling with NVRTC, and the cache of compiled kernels on disk.

CuPy's own compiler is not used because it always flushes subnormals to zero.
"""

import functools
import hashlib
import os
import tempfile
from pathlib import Path

from lowprec.kernels.planning.gpu import Gpu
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
    identity = repr((source, architecture, _OPTIONS, load_nvrtc().version))
    suffix = ".cubin" if architecture.startswith("sm_") else ".ptx"
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("LOWPREC_CACHE_DIR") or caches / "lowprec")
    path = folder / (hashlib.sha256(identity.encode()).hexdigest()[:32] + suffix)
    if os.access(path, os.R_OK) and path.stat().st_size:
        return path
    code = compile_source(source, architecture)
    try:
        return _write_whole(path, code)
    except OSError:
        return _write_whole(Path(_private_folder().name) / path.name, code)


def _write_whole(path: Path, content: bytes) -> Path:
    """Write a file atomically, however many processes write it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    return path
