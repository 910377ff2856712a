"""Finding a C++ compiler and this processor's instructions, and building a library with them."""

import ctypes
import functools
import importlib.util
import os
import platform
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__

from lowprec.kernels.runtime import cache

_OPTIONS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-nostdlib", "-fvisibility=hidden", "-w"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-stack-protector"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-g0"),
    *["-lSystem"] * (platform.system() == "Darwin"),
)


class Unavailable(RuntimeError):
    """The compiled backend cannot run here."""


class Target(NamedTuple):
    """Named instructions, and never the compiler's guess, so that a library's key has them all."""

    name: str
    machine: str
    features: tuple[str, ...]  # NumPy's names.
    gnu_flags: tuple[str, ...]
    zig_cpu: str


_AVX512 = (
    "-march=x86-64",
    "-mavx512vl",
    "-mavx512bw",
    "-mavx512dq",
    "-mavx512vnni",
    "-mfma",
    "-mf16c",
)
# Gathers and scatters gain nothing, and the Bochs emulator refuses some. With its preference for
# 256 bits, clang would split even the vectors that are declared with 512.
_ZIG_AVX512 = "x86_64_v4+avx512vnni+prefer_no_gather+prefer_no_scatter-prefer_256_bit"
_AVX2 = "-march=x86-64", "-mavx2", "-mfma", "-mf16c"
TARGETS = (  # The best come first.
    Target("AVX-512", "x86_64", ("AVX512_SKX", "AVX512VNNI"), _AVX512, _ZIG_AVX512),
    Target("AVX2", "x86_64", ("AVX2", "FMA3", "F16C"), _AVX2, "x86_64+avx2+fma+f16c"),
    Target("x86-64", "x86_64", (), ("-march=x86-64",), "x86_64"),
    Target(
        "NEON with dot", "aarch64", ("ASIMDDP",), ("-march=armv8.2-a+dotprod",), "generic+dotprod"
    ),
    Target("NEON", "aarch64", (), ("-march=armv8-a",), "generic"),
)


def targets_here() -> list[Target]:
    machine = platform.machine().replace("arm64", "aarch64") if os.name == "posix" else None
    own = [target for target in TARGETS if target.machine == machine]
    return [each for each in own if all(map(__cpu_features__.get, each.features))]


class Compiler(NamedTuple):
    path: Path
    target: Target

    @property
    def is_zig(self) -> bool:
        return self.path.name == "zig"

    def __str__(self) -> str:
        return f"{self.target.name}, by {self.path.name}"

    def command(self) -> list[str]:
        if not self.is_zig:
            # GCC 13's ranges take a number whose reciprocal overflows for 0. clang ignores this.
            return [str(self.path), *self.target.gnu_flags, "-fno-tree-vrp", *_OPTIONS]
        system = "macos" if platform.system() == "Darwin" else "linux-gnu"
        flags = "-target", f"{self.target.machine}-{system}", f"-mcpu={self.target.zig_cpu}"
        return [str(self.path), "cc", *flags, *_OPTIONS]

    def build(self, source: str, fuses: bool = False) -> bytes:
        """With `fuses`, a product and a sum may be rounded once."""
        with tempfile.TemporaryDirectory(prefix="lowprec-") as folder:
            text, library = Path(folder, "lowprec.cpp"), Path(folder, "lowprec.so")
            text.write_text(source, encoding="utf-8")
            rest = f"-ffp-contract={'fast' if fuses else 'off'}", str(text), "-o", str(library)
            caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder)
            outcome = subprocess.run(
                [*self.command(), *rest],
                env=os.environ | caches,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if outcome.returncode:
                raise Unavailable(f"{self.path} failed:\n{outcome.stderr}")
            return library.read_bytes()

    def load(self, source: str, fuses: bool = False) -> ctypes.CDLL:
        status = self.path.stat()
        identity = source, fuses, self.command(), status.st_size, status.st_mtime
        build = functools.cache(lambda: self.build(source, fuses))
        try:
            return ctypes.CDLL(str(cache.file_for(_own_folder(), identity, ".so", build)))
        except OSError:  # Also for a damaged file, or a disk from which nothing may run.
            with tempfile.TemporaryDirectory(prefix="lowprec-", ignore_cleanup_errors=True) as own:
                return ctypes.CDLL(str(cache.file_for(Path(own), identity, ".so", build)))


def find() -> Compiler:
    if not (targets := targets_here()):
        raise Unavailable("it needs x86-64 or aarch64, with Linux or macOS")
    package = importlib.util.find_spec("ziglang")
    zig = package and package.origin and shutil.which("zig", path=Path(package.origin).parent)
    if not (path := zig or shutil.which("c++")):
        raise Unavailable("there is no C++ compiler; pip install ziglang, as the extra cpu does")
    return Compiler(Path(path), targets[0])


def _is_private(path: Path) -> bool:
    """Whether no one but this user and root can change it, or any folder on the way to it."""
    for step in (*reversed(path.parents), path):
        status = step.stat()
        is_shared = status.st_mode & 0o022 and not (status.st_mode & stat.S_ISVTX and step != path)
        if status.st_uid not in (0, os.getuid()) or is_shared:
            return False
        if not status.st_mode & 0o011:  # No one else can reach what is in it.
            return True
    return False


def _own_folder() -> Path:
    folder = cache.folder() / f"cpu-{os.getuid()}"
    folder.parent.mkdir(0o755, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if not _is_private(folder := folder.resolve()):
        raise PermissionError(f"another user can write {folder}")
    return folder
