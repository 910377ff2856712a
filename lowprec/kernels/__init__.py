"""The CUDA backend. Importing it imports no CUDA library."""

from lowprec.kernels.availability import device_name, import_cupy, why_unavailable
from lowprec.kernels.launcher import is_capturing, run, run_many
from lowprec.kernels.programs import scratch_words

__all__ = [
    "device_name",
    "import_cupy",
    "is_capturing",
    "run",
    "run_many",
    "scratch_words",
    "why_unavailable",
]
