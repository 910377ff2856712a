"""Launching a kernel before the one in front of it ends, or in clusters. CuPy can do neither.

The numbers and layouts below are from cuda.h.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from lowprec.kernels.runtime.availability import driver_version, load_driver

_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_pack_attribute = struct.Struct("I4x3I52x").pack
_pack_config = struct.Struct("7IPPI4x").pack


def attributes_for(cluster: int) -> list[bytes]:
    """Each is a CUlaunchAttribute."""
    wanted = [_pack_attribute(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
    if (driver_version() or 0) >= 12030:  # Older drivers cannot capture it in a graph.
        wanted.append(_pack_attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    return wanted


@functools.cache
def launcher(cluster: int) -> Callable[..., None]:
    """A function like cuLaunchKernel, for clusters of this many thread blocks."""
    wanted = attributes_for(cluster)
    attributes = ctypes.create_string_buffer(b"".join(wanted))
    launch_kernel, pointer = load_driver().cuLaunchKernelEx, ctypes.c_void_p

    @functools.lru_cache(maxsize=4096)
    def converted(function: int, *arguments: int) -> tuple[Any, ...]:
        *sizes_and_stream, parameters, _ = arguments
        config = _pack_config(*sizes_and_stream, ctypes.addressof(attributes), len(wanted))
        return config, pointer(function), pointer(parameters), None

    def launch(*arguments: int) -> None:
        if status := launch_kernel(*converted(*arguments)):
            raise RuntimeError(f"cuLaunchKernelEx failed with CUDA error {status}")

    return launch
