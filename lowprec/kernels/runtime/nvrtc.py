"""Finding and calling NVIDIA's compiler library.

cuda-bindings is not used: PyTorch pins it to its own CUDA, and it loads the newest NVRTC that it
finds, whether or not the driver can run that one's code.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

MAJORS = (13, 12)
_ON_WINDOWS = sys.platform == "win32"
_NAME = "nvrtc64_{}0_0.dll" if _ON_WINDOWS else "libnvrtc.so.{}"
_BUILTINS = "nvrtc-builtins64_*.dll" if _ON_WINDOWS else "libnvrtc-builtins.so.*"
_FOLDERS = ("bin", "bin/*", "Library/bin") if _ON_WINDOWS else ("lib", "lib64")


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.version = 1000 * major.value + 10 * minor.value  # As the driver gives its own.

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvrtc{function}")(*arguments):
            reason = self._library.nvrtcGetErrorString(status).decode()
            raise RuntimeError(f"nvrtc{function} failed: {reason}")

    def capabilities(self) -> list[int]:
        """The compute capabilities that it can compile for, as in 90."""
        count = ctypes.c_int()
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        found = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", found)
        return list(found)

    def compile(self, source: str, architecture: str, options: Sequence[str]) -> bytes:
        words = [option.encode() for option in (*options, f"--gpu-architecture={architecture}")]
        program, text = ctypes.c_void_p(), source.encode()
        self._call("CreateProgram", ctypes.byref(program), text, b"lowprec.cu", 0, None, None)
        try:
            array = (ctypes.c_char_p * len(words))(*words)
            if self._library.nvrtcCompileProgram(program, len(words), array):
                log = self._fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
                raise RuntimeError(f"NVRTC could not compile a kernel for {architecture}:\n{log}")
            return self._fetch("CUBIN" if architecture.startswith("sm_") else "PTX", program)
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _fetch(self, kind: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{kind}Size", program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        self._call(f"Get{kind}", program, result)
        return result.raw


def find(majors: Sequence[int]) -> Nvrtc | None:
    """The first NVRTC that loads, for one of these major versions of CUDA."""
    for path in _candidates([_NAME.format(major) for major in majors]):
        with contextlib.suppress(OSError):
            if path.is_absolute():  # It opens these by name, and their folder is on no search path.
                for builtins in path.parent.glob(_BUILTINS):
                    ctypes.CDLL(str(builtins))
            return Nvrtc(ctypes.CDLL(str(path)))
    return None


def _candidates(names: list[str]) -> Iterator[Path]:
    """Paths in NVIDIA's wheels, a conda environment, the system and a CUDA toolkit, in order."""
    wheels = [os.path.join(on, "nvidia", own) for on in sys.path for own in ("cu13", "cuda_nvrtc")]
    yield from _under([*wheels, os.environ.get("CONDA_PREFIX")], names)
    yield from map(Path, names)
    yield from _under([*map(os.environ.get, ("CUDA_PATH", "CUDA_HOME")), "/usr/local/cuda"], names)


def _under(roots: list[str | None], names: list[str]) -> Iterator[Path]:
    for root in filter(os.path.isdir, filter(None, roots)):
        for pattern in (f"{folder}/{name}" for name in names for folder in _FOLDERS):
            yield from Path(root).absolute().glob(pattern)
