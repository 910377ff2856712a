"""Launching programs through CuPy, on the caller's stream and with no synchronization."""

import functools
import itertools
import math
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from lowprec.kernels import compiler
from lowprec.kernels.availability import driver_version, import_cupy
from lowprec.kernels.geometry import THREADS
from lowprec.kernels.programs import Program, program_for
from lowprec.kernels.source import Kernel
from lowprec.kernels.task import Launch
from lowprec.operations import Amax, Operation

_BLOCK = (THREADS,)
_WIDELY_ACCESSED = ("x", "restored", "data", "second_data")
_JOBS_PER_LAUNCH = (1, 8, 32, 128)  # Each is a kernel to compile, and a size of parameters to send.
_with_shortcuts: weakref.WeakValueDictionary[int, Operation] = weakref.WeakValueDictionary()


class Allocator(Protocol):
    def scratch(self, words: int, device: int) -> Any: ...

    @property
    def address(self) -> Callable[[Any], int]: ...


@functools.cache
def _load(kernel: Kernel, jobs: int, device: int) -> Any:
    """The RawKernel. `device` must be the current one."""
    cupy, architecture = import_cupy(), compiler.architecture_for(device)
    path = compiler.compiled_file(kernel.source(architecture, jobs), architecture)
    return cupy.RawModule(path=str(path)).get_function(kernel.name)


def forget_kernels() -> None:
    """Load kernels afresh from now on, as after a change to LOWPREC_ARCH."""
    _load.cache_clear()
    program_for.cache_clear()
    for operation in list(_with_shortcuts.values()):
        operation.prepared.clear()


@functools.cache
def _runtime() -> Any:
    return import_cupy().cuda.runtime


@functools.lru_cache(maxsize=256)
def _stream(handle: int) -> Any:
    streams = import_cupy().cuda.Stream
    foreign = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    return streams.from_external(foreign) if handle else streams.null


def is_capturing(stream: int) -> bool:
    return bool(stream) and bool(_runtime().streamIsCapturing(stream))


@functools.cache
def _parameter_limit() -> int:
    return 32764 if (driver_version() or 0) >= 12010 else 4096


def _by_value(packed: bytes) -> tuple[np.ndarray]:
    """CuPy passes a NumPy array of one element as that element's bytes."""
    return (np.frombuffer(packed, f"V{len(packed)}"),)


def _wide_pointers(operation: Operation) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """Picks out the operands whose alignment decides how wide a kernel's accesses can be."""
    if "wide" not in operation.prepared:
        wide = [at for at, name in enumerate(operation.operands) if name in _WIDELY_ACCESSED]
        pick = operator.itemgetter(*wide, wide[0]) if wide else lambda words: ()
        return operation.prepared.setdefault("wide", pick)
    return operation.prepared["wide"]


def _program(operation: Operation, words: Sequence[int]) -> Program:
    key = "aligned" if math.gcd(16, *_wide_pointers(operation)(words)) == 16 else "unaligned"
    program = operation.prepared.get(key)
    if program is None:
        program = operation.prepared[key] = program_for(operation, key == "aligned")
        _with_shortcuts[id(operation)] = operation
    return program


def run(
    operation: Operation, words: Sequence[int], device: int, stream: int, allocator: Allocator
) -> None:
    """Launch an operation. `words` are its operands: pointers, then numbers."""
    shortcut = operation.prepared.get(device)
    if shortcut is None or not shortcut(words, stream):
        run_many([(operation, words)], device, stream, allocator)


def _shortcut(operation: Operation, launch: Launch, device: int) -> Callable[..., bool]:
    """Repeats a lone aligned launch with the least Python; says False where it does not apply."""
    kernel, grid, tail = _load(launch.kernel, 1, device), (launch.blocks,), _tail([launch], 1)
    pack = struct.Struct(f"{len(launch.operands)}Q").pack
    dtype = np.dtype(f"V{8 * len(launch.operands) + len(launch.geometry) + len(tail)}")
    wide, current_device, rest = (
        _wide_pointers(operation),
        _runtime().getDevice,
        launch.geometry + tail,
    )

    def shortcut(words: Sequence[int], stream: int) -> bool:
        if math.gcd(16, *wide(words)) != 16 or current_device() != device:
            return False
        kernel(grid, _BLOCK, (np.frombuffer(pack(*words) + rest, dtype),), stream=_stream(stream))
        return True

    return shortcut


def run_many(
    jobs: Sequence[tuple[Operation, Sequence[int]]], device: int, stream: int, allocator: Allocator
) -> None:
    """Launch independent operations, with one launch for those that need the same kernel."""
    if _runtime().getDevice() != device:
        with import_cupy().cuda.Device(device):
            return run_many(jobs, device, stream, allocator)

    programs = [_program(operation, words) for operation, words in jobs]
    address = 0
    if total := sum(program.scratch_words for program in programs):
        scratch = allocator.scratch(total, device)  # Held until the launches are queued.
        address = allocator.address(scratch)
        _runtime().memsetAsync(address, 0, 4 * total, stream)

    # Statistics passes go first: each stage is counted back from a program's last launch.
    stages: dict[tuple[int, Kernel], list[tuple[Launch, bytes]]] = {}
    for (operation, words), program in zip(jobs, programs, strict=True):
        if isinstance(operation, Amax):
            _runtime().memsetAsync(words[-1], 0, 4, stream)
        words = [*words, address]
        address += 4 * program.scratch_words
        for stage, launch in enumerate(program.launches, -len(program.launches)):
            packed = struct.pack(f"{len(launch.operands)}Q", *[words[at] for at in launch.operands])
            stages.setdefault((stage, launch.kernel), []).append((launch, packed + launch.geometry))
    for key in sorted(stages, key=operator.itemgetter(0)):
        _launch_alike(stages[key], device, stream)

    if len(jobs) == 1:
        operation, program = jobs[0][0], programs[0]
        is_lone = len(program.launches) == 1 and not isinstance(operation, Amax)
        if (
            is_lone
            and device not in operation.prepared
            and program is operation.prepared.get("aligned")
        ):
            operation.prepared[device] = _shortcut(operation, program.launches[0], device)


def _launch_alike(alike: Sequence[tuple[Launch, bytes]], device: int, stream: int) -> None:
    first, size = alike[0][0], len(alike[0][1])
    fitting = [n for n in _JOBS_PER_LAUNCH if n * (size + 4) <= _parameter_limit()]
    most = fitting[-1] if first.is_job else 1
    for start in range(0, len(alike), most):
        launches, packed = zip(*alike[start : start + most], strict=True)
        room = next(count for count in fitting if count >= len(launches))
        parameters = b"".join(packed).ljust(room * size, b"\0") + _tail(launches, room)
        grid = (sum(launch.blocks for launch in launches),)
        _load(first.kernel, room, device)(
            grid, _BLOCK, _by_value(parameters), stream=_stream(stream)
        )


def _tail(launches: Sequence[Launch], room: int) -> bytes:
    """The table of each job's first block, padded as the CUDA text's `Launch` is."""
    if not launches[0].is_job:
        return b""
    starts = list(itertools.accumulate((launch.blocks for launch in launches[:-1]), initial=0))
    starts += [0xFFFFFFFF] * (room + room % 2 - len(starts))
    return struct.pack(f"{len(starts)}I", *starts)
