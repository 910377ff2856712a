"""Launching programs through CuPy, on the caller's stream and with no synchronization."""

import functools
import itertools
import math
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol

import numpy as np

from lowprec.core.operations import Amax, Operation
from lowprec.kernels.planning.programs import Program, program_for
from lowprec.kernels.planning.source import Kernel
from lowprec.kernels.planning.task import Launch
from lowprec.kernels.runtime import compiler
from lowprec.kernels.runtime.availability import driver_version, import_cupy

_WIDELY_ACCESSED = ("x", "restored", "data", "second_data")
_JOBS_PER_LAUNCH = (1, 8, 32, 128)  # Each is a kernel to compile, and a size of parameters to send.


class Allocator(Protocol):
    def scratch(self, words: int, device: int) -> Any: ...

    @property
    def address(self) -> Callable[[Any], int]: ...


@functools.cache
def _load(kernel: Kernel, jobs: int, device: int) -> Any:
    """The loaded function of a RawKernel. `device` must be the current one."""
    cupy, architecture = import_cupy(), compiler.architecture_for(device)
    path = compiler.compiled_file(kernel.source(architecture, jobs), architecture)
    return cupy.RawModule(path=str(path)).get_function(kernel.name).kernel


def forget_kernels() -> None:
    """Load kernels afresh from now on, as after a change to LOWPREC_ARCH."""
    _load.cache_clear()
    program_for.cache_clear()
    for prepared in list(_Prepared.everything):
        prepared.programs.clear()
        prepared.shortcuts.clear()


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


class _Prepared:
    """What is known of an operation's launches before its pointers are."""

    everything: ClassVar[weakref.WeakSet["_Prepared"]] = weakref.WeakSet()

    def __init__(self, operation: Operation) -> None:
        wide = [at for at, name in enumerate(operation.operands) if name in _WIDELY_ACCESSED]
        # The pointers whose alignment decides how wide accesses can be, always as a tuple.
        self.wide_pointers = operator.itemgetter(*wide, wide[0]) if wide else lambda words: ()
        self.programs: dict[bool, Program] = {}  # By whether those are aligned.
        self.shortcuts: dict[int, Callable[[Sequence[int], int], bool]] = {}  # By device.
        self.everything.add(self)

    @classmethod
    def of(cls, operation: Operation) -> "_Prepared":
        return operation.prepared.get("cuda") or operation.prepared.setdefault(
            "cuda", cls(operation)
        )

    def program(self, operation: Operation, words: Sequence[int]) -> Program:
        aligned = math.gcd(16, *self.wide_pointers(words)) == 16
        if aligned not in self.programs:
            self.programs[aligned] = program_for(operation, aligned)
        return self.programs[aligned]

    def add_shortcut(self, launch: Launch, device: int) -> None:
        """Repeat a lone aligned launch with the least Python, which is most of a small call."""
        function, grid, block = _load(launch.kernel, 1, device), (launch.blocks,), (launch.threads,)
        rest = launch.geometry + _first_blocks([launch], 1)
        pack = struct.Struct(f"{len(launch.operands)}Q").pack
        dtype = np.dtype(f"V{8 * len(launch.operands) + len(rest)}")
        wide_pointers, current_device = self.wide_pointers, _runtime().getDevice
        is_only_device = _runtime().getDeviceCount() == 1
        gcd, frombuffer = math.gcd, np.frombuffer

        def shortcut(words: Sequence[int], stream: int) -> bool:
            if gcd(16, *wide_pointers(words)) != 16:
                return False
            if not is_only_device and current_device() != device:
                return False
            function(grid, block, (frombuffer(pack(*words) + rest, dtype),), 0, _stream(stream))
            return True

        self.shortcuts[device] = shortcut


def run(
    operation: Operation, words: Sequence[int], device: int, stream: int, allocator: Allocator
) -> None:
    """Launch an operation. `words` are its operands: pointers, then numbers."""
    prepared = operation.prepared.get("cuda")
    shortcut = prepared and prepared.shortcuts.get(device)
    if not shortcut or not shortcut(words, stream):
        run_many([(operation, words)], device, stream, allocator)


def run_many(
    jobs: Sequence[tuple[Operation, Sequence[int]]], device: int, stream: int, allocator: Allocator
) -> None:
    """Launch independent operations, with one launch for those that need the same kernel."""
    if _runtime().getDevice() != device:
        with import_cupy().cuda.Device(device):
            return run_many(jobs, device, stream, allocator)

    programs = [_Prepared.of(operation).program(operation, words) for operation, words in jobs]
    address = 0
    if total := sum(program.scratch_words for program in programs):
        scratch = allocator.scratch(total, device)  # Held until the launches are queued.
        address = allocator.address(scratch)
        _runtime().memsetAsync(address, 0, 4 * total, stream)

    # Statistics passes go first: each stage is counted back from a program's last launch.
    stages: dict[tuple[int, Kernel], list[tuple[Launch, bytes]]] = {}
    for (operation, words), program in zip(jobs, programs, strict=True):
        if isinstance(operation, Amax):  # Its output takes the place of scratch.
            _runtime().memsetAsync(words[-1], 0, 4, stream)
        words = [*words, address]
        address += 4 * program.scratch_words
        for stage, launch in enumerate(program.launches, -len(program.launches)):
            packed = struct.pack(f"{len(launch.operands)}Q", *[words[at] for at in launch.operands])
            stages.setdefault((stage, launch.kernel), []).append((launch, packed + launch.geometry))
    for key in sorted(stages, key=operator.itemgetter(0)):
        _launch_alike(stages[key], device, stream)

    if len(jobs) == 1 and len(programs[0].launches) == 1 and not isinstance(jobs[0][0], Amax):
        prepared = _Prepared.of(jobs[0][0])
        if device not in prepared.shortcuts and programs[0] is prepared.programs.get(True):
            prepared.add_shortcut(programs[0].launches[0], device)


def _launch_alike(alike: Sequence[tuple[Launch, bytes]], device: int, stream: int) -> None:
    first, size = alike[0][0], len(alike[0][1])
    fitting = [n for n in _JOBS_PER_LAUNCH if n * (size + 4) <= _parameter_limit()]
    most = fitting[-1] if first.is_job else 1
    for start in range(0, len(alike), most):
        launches, packed = zip(*alike[start : start + most], strict=True)
        room = next(count for count in fitting if count >= len(launches))
        parameters = b"".join(packed).ljust(room * size, b"\0") + _first_blocks(launches, room)
        # CuPy passes a NumPy array of one element as that element's bytes.
        by_value = np.frombuffer(parameters, f"V{len(parameters)}")
        grid, block = (sum(launch.blocks for launch in launches),), (first.threads,)
        _load(first.kernel, room, device)(grid, block, (by_value,), 0, _stream(stream))


def _first_blocks(launches: Sequence[Launch], room: int) -> bytes:
    """The table of each job's first block, padded as the CUDA text's `Launch` is."""
    if not launches[0].is_job:
        return b""
    starts = list(itertools.accumulate((launch.blocks for launch in launches[:-1]), initial=0))
    starts += [0xFFFFFFFF] * (room + room % 2 - len(starts))
    return struct.pack(f"{len(starts)}I", *starts)
