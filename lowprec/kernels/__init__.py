"""The CUDA backend. Importing it imports no CUDA library."""

from lowprec.kernels.planning.products import (
    is_quicker_packed,
    most_cast_within,
    obstacle_to_both,
    padded_length,
)
from lowprec.kernels.runtime.availability import device_name, import_cupy, why_unavailable
from lowprec.kernels.runtime.compiler import gpu_of
from lowprec.kernels.runtime.launcher import Launcher, is_capturing
from lowprec.kernels.runtime.mirror import Mirror

__all__ = [
    "Launcher",
    "Mirror",
    "device_name",
    "gpu_of",
    "import_cupy",
    "is_capturing",
    "is_quicker_packed",
    "most_cast_within",
    "obstacle_to_both",
    "padded_length",
    "why_unavailable",
]
