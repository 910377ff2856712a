"""The CUDA backend. Importing it imports no CUDA library."""

from lowprec.kernels.planning.programs import program_for
from lowprec.kernels.runtime.availability import device_name, import_cupy, why_unavailable
from lowprec.kernels.runtime.launcher import Launcher, is_capturing

__all__ = [
    "Launcher",
    "device_name",
    "import_cupy",
    "is_capturing",
    "program_for",
    "why_unavailable",
]
