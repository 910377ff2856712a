"""FP8 products on Hopper, handed straight to the cuBLASLt that the caller's framework has loaded.

PyTorch calls the same kernels, but needs a typed view of each array and chooses the kernel anew at
every call. That is a quarter of a small layer's time. The numbers below are from cublasLt.h.
"""

import ctypes
import functools
import math
import struct
import sys
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from lowprec.core.elements import E4M3, E5M2, Element
from lowprec.core.scheme import Block
from lowprec.core.tasks import Task
from lowprec.kernels.runtime.availability import import_cupy
from lowprec.kernels.runtime.launcher import Scratch

ALIGNMENT = 16  # cuBLAS wants this multiple of rows, of bytes in a row and of an address.

_DTYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_CODES: dict[Element, int] = {E4M3: 28, E5M2: 29}
_SCALE_MODES: dict[Block, int] = {"tensor": 0, "row": 3, (1, 128): 4, (128, 128): 5}
_COMPUTE_FLOAT32, _NOT_SUPPORTED = 68, 15
_TRANSPOSE_A, _A_SCALES, _B_SCALES, _A_SCALE_MODE, _B_SCALE_MODE = 3, 17, 18, 31, 32
_MOST_WORKSPACE, _REDUCTIONS, _A_ALIGNMENT, _B_ALIGNMENT = 1, 3, 5, 6
_IN_FLOAT32 = 2  # Of the ways to add up a split sum, the one that neither rounds nor races.
_ONE, _ZERO = c_float(1), c_float(0)
_pack_addresses = struct.Struct("7P").pack_into


class Cublas(NamedTuple):
    """What decides which products a framework's cuBLAS has for a GPU."""

    capability: tuple[int, int]
    cuda: tuple[int, ...]  # The version that the framework was built with.
    has_own_rows: bool = True  # Whether the framework adds a kernel for row scales, to bfloat16.

    @property
    def has_every_fp8_kernel(self) -> bool:
        return self.capability[0] == 9 and self.cuda >= (12, 9)


class Misaligned(Exception):
    """An operand does not start at a multiple of ALIGNMENT, and nothing was launched."""


class _Choice(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


@functools.cache
def _library(major: int) -> ctypes.CDLL | None:
    name = f"cublasLt64_{major}.dll" if sys.platform == "win32" else f"libcublasLt.so.{major}"
    try:
        library = ctypes.CDLL(name)
    except OSError:
        return None
    return library if library.cublasLtGetVersion() >= 120900 else None


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLASLt failed with status {status}")


@functools.cache
def _handle(library: ctypes.CDLL, device: int) -> c_void_p:
    handle = c_void_p()
    _check(library.cublasLtCreate(byref(handle)))
    return handle


class Gemm:
    """The launcher of a `Multiply` of two matrices whose sizes and scales suit cuBLAS."""

    def __init__(self, library: ctypes.CDLL, task: Task, device: int) -> None:
        self._library, self._device, self._runtime = library, device, import_cupy().cuda.runtime
        self._addresses, self._lock = (c_void_p * 7)(), threading.Lock()
        (rows, length, columns), (b, a) = task.shape, [plan.scheme for plan in task.plans]
        # Its matrices are column-major, so cuBLAS is asked for the transpose, and b is its A.
        self._plan = self._create("MatmulDesc", _COMPUTE_FLOAT32, _DTYPES["float32"])
        modes = {_A_SCALE_MODE: _SCALE_MODES[b.block], _B_SCALE_MODE: _SCALE_MODES[a.block]}
        for attribute, value in {_TRANSPOSE_A: 1, **modes}.items():
            self._set("MatmulDesc", self._plan, attribute, c_int(value))
        for attribute in (_A_SCALES, _B_SCALES):  # Choosing looks only at their alignment.
            self._set("MatmulDesc", self._plan, attribute, c_void_p(ALIGNMENT))
        shapes = [
            (_CODES[b.element], length, columns),
            (_CODES[a.element], length, rows),
            (_DTYPES[task.fields["product"].dtype], columns, rows),
        ]
        self._layouts = [
            self._create("MatrixLayout", kind, c_uint64(m), c_uint64(n), c_int64(m))
            for kind, m, n in shapes
        ]
        wishes = self._create("MatmulPreference")
        self._set("MatmulPreference", wishes, _MOST_WORKSPACE, c_uint64(32 << 20))
        self._set("MatmulPreference", wishes, _REDUCTIONS, c_uint32(_IN_FLOAT32))
        for attribute in (_A_ALIGNMENT, _B_ALIGNMENT):
            self._set("MatmulPreference", wishes, attribute, c_uint32(ALIGNMENT))

        self._handle, self._choice, count = _handle(library, device), _Choice(), c_int()
        problem = (self._handle, self._plan, *self._layouts, self._layouts[2], wishes)
        status = self._library.cublasLtMatmulAlgoGetHeuristic(
            *problem, 1, byref(self._choice), byref(count)
        )
        _check(0 if status == _NOT_SUPPORTED else status)
        self.has_kernel, self.workspace_bytes = count.value > 0, self._choice.workspace

        # Arguments are converted once. Those that change are cells of `_addresses`.
        b_layout, a_layout, out_layout = self._layouts
        a_data, a_scales, b_data, b_scales, out, workspace, stream = (
            c_void_p.from_buffer(self._addresses, 8 * cell) for cell in range(7)
        )
        self._set_a = self._plan, c_int(_A_SCALES), byref(b_scales), c_size_t(8)
        self._set_b = self._plan, c_int(_B_SCALES), byref(a_scales), c_size_t(8)
        self._multiply = (
            *(self._handle, self._plan, byref(_ONE), b_data, b_layout, a_data, a_layout),
            *(byref(_ZERO), out, out_layout, out, out_layout, byref(self._choice)),
            *(workspace, c_size_t(self.workspace_bytes), stream),
        )

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        _check(getattr(self._library, f"cublasLt{kind}Create")(byref(made), *arguments))
        weakref.finalize(
            self, getattr(self._library, f"cublasLt{kind}Destroy"), made
        ).atexit = False
        return made

    def _set(self, kind: str, target: c_void_p, attribute: int, value: Any) -> None:
        function = getattr(self._library, f"cublasLt{kind}SetAttribute")
        _check(function(target, attribute, byref(value), c_size_t(ctypes.sizeof(value))))

    def run(self, row: list[int], stream: int, memory: Scratch) -> None:
        """As `Launcher.run`."""
        if math.gcd(ALIGNMENT, *row) != ALIGNMENT:
            raise Misaligned
        if self._runtime.getDevice() != self._device:
            with import_cupy().cuda.Device(self._device):
                return self.run(row, stream, memory)
        nbytes = self.workspace_bytes
        workspace, _kept_until_queued = memory.scratch(nbytes, self._device) if nbytes else (0, 0)
        self.launch((*row, workspace, stream))

    def launch(self, addresses: Sequence[int]) -> None:
        """Those of a, its scales, b, its scales, the product, the workspace and the stream."""
        library = self._library
        if not _thread.has_context:  # cuBLAS gives a thread none.
            self._runtime.setDevice(self._device)
            _thread.has_context = True
        with self._lock:
            _pack_addresses(self._addresses, 0, *addresses)
            status = (
                library.cublasLtMatmulDescSetAttribute(*self._set_a)
                or library.cublasLtMatmulDescSetAttribute(*self._set_b)
                or library.cublasLtMatmul(*self._multiply)
            )
        if status:
            _check(status)


def gemm_for(task: Task, cublas: Cublas, device: int) -> Gemm | None:
    """None where there is no such library, or it has no such kernel."""
    if not cublas.has_every_fp8_kernel or (library := _library(cublas.cuda[0])) is None:
        return None
    with import_cupy().cuda.Device(device):
        gemm = Gemm(library, task, device)
    return gemm if gemm.has_kernel else None
