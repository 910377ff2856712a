"""The backends as a target of XLA's foreign function interface, which runs with no Python.

A call holds only its step's text, so a program can be stored. The handler finds the step's script,
which is written as the program is lowered, or else when a loaded one first runs.
"""

import atexit
import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from lowprec import cpu, kernels
from lowprec.core.layout import HOST, round_up
from lowprec.core.operations import Factor, Multiply
from lowprec.core.tasks import slots_for
from lowprec.core.text import from_text, to_text
from lowprec.core.version import __version__
from lowprec.cpu.simd import compiler, libraries
from lowprec.dispatch import SIGNATURES
from lowprec.jax.bridge.handler import HANDLER
from lowprec.jax.bridge.steps import Step
from lowprec.kernels.runtime.availability import driver_version, load_driver
from lowprec.kernels.runtime.script import ACTIONS, Action, scratch_bytes, script_for

TARGET = "lowprec"
_MOST_PARAMETER_BYTES = 4096
_KINDS = ("END", *ACTIONS)
_DRIVER = "cuCtxGetDevice", "cuMemsetD8Async", "cuTensorMapEncodeTiled", "cuLaunchKernelEx"
_KEY, _ENTRY = struct.Struct("PQqQ"), struct.Struct("PQqQPQP")


@functools.cache
def library() -> ctypes.CDLL | None:
    """The handler, or None if it cannot be compiled."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    constants = f"HOST = {HOST}, MOST_PARAMETER_BYTES = {_MOST_PARAMETER_BYTES}"
    source = f"{header}\nenum {{ {', '.join(_KINDS)} }};\nconstexpr int {constants};\n{HANDLER}"
    try:
        return libraries.chosen_compiler().load(source)
    except (compiler.Unavailable, OSError):
        return None


def register() -> None:
    if (handler := library()) is None:
        return
    missing = ctypes.c_void_p.in_dll(handler, "prepare")
    missing.value = ctypes.cast(_prepare_missing, ctypes.c_void_p).value
    atexit.register(setattr, missing, "value", None)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.on_cpu), "cpu")
    if (driver_version() or 0) >= 12000:
        table = (ctypes.c_void_p * len(_DRIVER)).in_dll(handler, "driver")
        table[:] = [ctypes.cast(load_driver()[name], ctypes.c_void_p).value for name in _DRIVER]
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.on_cuda), "CUDA")


def has_kernel(step: Step, platform: str) -> bool:
    operation = step.operation
    if library() is None:
        return False
    if platform == "cpu":
        return _host_launcher(step) is not None
    if platform == "cuda" and isinstance(operation, Multiply) and isinstance(operation.a, Factor):
        return not kernels.obstacle_to_both(operation, step.shape)
    return platform == "cuda"


def call(step: Step, platform: str, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    outputs = step.output_types
    if platform == "cpu":
        nbytes, devices = 0, [HOST]
    else:  # A program can be exported for a GPU from a machine that has none.
        gpus = [own for own in jax.local_devices() if own.platform == "gpu"]
        nbytes, devices = scratch_bytes(step.task), [own.local_hardware_id for own in gpus]
    text = to_text((__version__, step, nbytes))
    for device in devices:
        _prepare(text.encode(), device, 0)
    scratch = [jax.ShapeDtypeStruct((nbytes,), np.uint8)] * bool(nbytes)
    return jax.ffi.ffi_call(TARGET, [*outputs, *scratch])(*inputs, step=text)[: len(outputs)]


def packed(actions: Sequence[Action]) -> bytes:
    parts = []
    for kind, buffer, at, number, data in [*actions, Action("END")]:
        assert kind != "START" or len(data) <= _MOST_PARAMETER_BYTES
        numbers = _KINDS.index(kind), buffer, at, number, len(data)
        parts.append(struct.pack(f"5Q{round_up(len(data), 8)}s", *numbers, data))
    return b"".join(parts)


@functools.lru_cache(SIGNATURES)
def _host_launcher(step: Step) -> cpu.Launcher | None:
    return cpu.launcher_for([step.task], slots_for((step.operation,)))


def _host_script(step: Step) -> list[Action]:
    operation = step.operation
    if not (launcher := _host_launcher(step)):
        raise RuntimeError(f"it calls the compiled CPU backend, but {cpu.why_not_compiled()}")
    count = len(operation.inputs) + len(operation.outputs)
    run = libraries.THREADS["run"]
    return [
        Action("START", data=struct.pack(f"{8 * count}x{len(step.numbers)}Q", *step.numbers)),
        *[Action("ADDRESS", buffer, 8 * buffer) for buffer in range(count)],
        Action("RUN", at=cpu.thread_count(), number=run, data=launcher.program),
    ]


@functools.cache
def _prepare(text: bytes, device: int, misaligned: int) -> None:
    version, step, nbytes = from_text(text.decode())
    if version != __version__:
        raise RuntimeError(f"it was made with lowprec {version}; trace it again with {__version__}")
    operation = step.operation
    arrays = (*operation.inputs, *operation.outputs)
    if device == HOST:
        actions = _host_script(step)
    else:
        if scratch_bytes(step.task) != nbytes:
            raise RuntimeError("it was made with other kernels; trace it again")
        off = frozenset(name for bit, name in enumerate(arrays) if misaligned >> bit & 1)
        numbers = dict(zip(operation.numbers, step.numbers, strict=True))
        actions = script_for(step.task, numbers, off, device)
    key = _for_good(text), len(text), device, misaligned
    entry = _ENTRY.pack(*key, _for_good(packed(actions)), len(arrays) + bool(nbytes), 0)
    library().add(ctypes.c_void_p(_for_good(entry)))  # type: ignore[union-attr]


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def _prepare_missing(key: int) -> int | None:
    text, length, device, misaligned = _KEY.unpack(ctypes.string_at(key, _KEY.size))
    try:
        _prepare(ctypes.string_at(text, length), device, misaligned)
    except Exception as error:
        return _for_good(f"lowprec cannot run this program: {error}".encode())
    return None


def _for_good(data: bytes) -> int:
    """The address of a copy that is never freed, since XLA may still be at work as Python exits."""
    copy = ctypes.create_string_buffer(data)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
    return ctypes.addressof(copy)
