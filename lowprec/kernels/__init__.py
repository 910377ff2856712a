"""The CUDA backend. Importing it imports no CUDA library."""

from lowprec.kernels.planning.programs import scratch_words
from lowprec.kernels.runtime.availability import device_name, import_cupy, why_unavailable
from lowprec.kernels.runtime.launcher import is_capturing, run, run_many

__all__ = [
    "device_name",
    "import_cupy",
    "is_capturing",
    "run",
    "run_many",
    "scratch_words",
    "why_unavailable",
]
