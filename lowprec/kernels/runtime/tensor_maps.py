"""The driver's descriptions of arrays, for Hopper's tensor copies. The numbers are from cuda.h."""

import ctypes
import functools
import struct
from collections.abc import Callable

from lowprec.kernels.planning.passes import MAP_BYTES, TensorMap
from lowprec.kernels.runtime.availability import load_driver

_UINT8, _RANK, _NO_INTERLEAVE, _FILL_WITH_ZEROS = 0, 2, 0, 0
_L2_FETCHES_128, _L2_FETCHES_256 = 2, 3
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # By the bytes of a box's line.
_EVERY_ELEMENT = struct.pack("2I", 1, 1)


@functools.cache
def _encoder() -> Callable[..., int]:
    return load_driver().cuTensorMapEncodeTiled


def arguments_for(tensor_map: TensorMap) -> tuple[bytes, bytes, bytes, bytes, int, int, int, int]:
    """Those of cuTensorMapEncodeTiled that follow the address."""
    _, line_bytes, lines, pitch, box_bytes, box_lines = tensor_map
    sizes = struct.pack("2Q", line_bytes, lines), struct.pack("Q", pitch)
    box = struct.pack("2I", box_bytes, box_lines), _EVERY_ELEMENT
    fetches = _L2_FETCHES_128 if pitch % 64 else _L2_FETCHES_256  # Such boxes straddle two.
    return *sizes, *box, _NO_INTERLEAVE, _SWIZZLES[box_bytes], fetches, _FILL_WITH_ZEROS


@functools.lru_cache(maxsize=4096)
def encoded(address: int, tensor_map: TensorMap | None) -> bytes:
    """It depends on nothing but its arguments, so it serves any later array at that address."""
    if tensor_map is None:
        return bytes(MAP_BYTES)
    room = ctypes.create_string_buffer(2 * MAP_BYTES)
    skip = -ctypes.addressof(room) % MAP_BYTES
    target, source = ctypes.byref(room, skip), ctypes.c_void_p(address)
    status = _encoder()(target, _UINT8, _RANK, source, *arguments_for(tensor_map))
    if status:
        raise RuntimeError(f"cuTensorMapEncodeTiled failed with CUDA error {status}")
    return room.raw[skip : skip + MAP_BYTES]
