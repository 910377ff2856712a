"""Reading any DLPack producer. NumPy's own importer refuses bfloat16 and float8."""

import ctypes
from typing import Any

import numpy as np

from lowprec.core.layout import HOST, View, contiguous_strides
from lowprec.interop.numpy import array_at

_HOST_DEVICES = (1, 3)  # Ordinary and pinned memory.
_CUDA_DEVICES = (2, 13)  # Device and managed memory.
_SIZED_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_KINDS = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def address(self) -> int:
        return (self.data or 0) + self.byte_offset


def is_on_host(producer: Any) -> bool:
    kind = int(producer.__dlpack_device__()[0])
    if kind not in _HOST_DEVICES + _CUDA_DEVICES:
        raise TypeError(f"the array is on DLPack device type {kind}; move it to the CPU or to CUDA")
    return kind in _HOST_DEVICES


def host_array(producer: Any) -> np.ndarray:
    try:
        return np.from_dlpack(producer)
    except (RuntimeError, BufferError, TypeError):
        return _read_capsule(producer.__dlpack__())


def address(producer: Any) -> int:
    """Where an array starts, for as long as its producer keeps it. An empty one may be at 0."""
    capsule = producer.__dlpack__()
    return _tensor_in(capsule).address


def _tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def _read_capsule(capsule: Any) -> np.ndarray:
    tensor = _tensor_in(capsule)
    name = _BYTE_KINDS.get(tensor.kind) or f"{_SIZED_KINDS.get(tensor.kind)}{tensor.bits}"
    if name not in np.sctypeDict or tensor.lanes != 1:
        raise TypeError(f"DLPack type {tensor.kind} of {tensor.bits} bits is not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous_strides(shape)
    # The capsule is never marked as consumed, so it frees the tensor when the array lets go of it.
    return array_at(tensor.address, View(name, shape, strides, HOST), capsule)
