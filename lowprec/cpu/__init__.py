"""The CPU's two backends: `simd`, which is compiled, and the NumPy `reference` for all else."""

import functools
import os
import warnings
from collections.abc import Sequence

from lowprec.core.tasks import Slots, Task
from lowprec.cpu.reference import run
from lowprec.cpu.simd import compiler, libraries
from lowprec.cpu.simd.launcher import Launcher, has_kernel
from lowprec.cpu.simd.products import is_in_integers
from lowprec.cpu.threads import thread_count

__all__ = [
    "Launcher",
    "backend_name",
    "is_in_integers",
    "launcher_for",
    "run",
    "thread_count",
    "why_not_compiled",
]


class SlowBackend(RuntimeWarning):
    """A compiler that works could not build one of the libraries."""


@functools.cache
def why_not_compiled() -> str | None:
    """None if the compiled backend runs."""
    if (chosen := os.environ.get("LOWPREC_CPU_BACKEND", "")) == "numpy":
        return "LOWPREC_CPU_BACKEND is numpy"
    if chosen:
        raise ValueError(f"LOWPREC_CPU_BACKEND is {chosen!r}; it must be 'numpy', or not set")
    try:
        libraries.runner()
    except (compiler.Unavailable, OSError) as error:
        return str(error)
    return None


def backend_name() -> str:
    return "NumPy" if why_not_compiled() else f"compiled for {libraries.chosen_compiler()}"


def launcher_for(tasks: Sequence[Task], slots: Slots) -> Launcher | None:
    """None where the reference is to `run` them."""
    if not all(has_kernel(task.operation) for task in tasks) or why_not_compiled():
        return None
    try:
        return Launcher(tasks, slots)
    except (compiler.Unavailable, OSError) as error:
        warnings.warn(f"lowprec falls back to NumPy, because {error}", SlowBackend, stacklevel=2)
        return None
