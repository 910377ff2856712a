"""Launching programs through CuPy, on the caller's stream and with no synchronization."""

import ctypes
import functools
import itertools
import math
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from lowprec.core.operands import OPERANDS
from lowprec.core.tasks import Slots, Task
from lowprec.kernels.planning.programs import Launch, program_for
from lowprec.kernels.planning.source import Kernel
from lowprec.kernels.runtime import compiler
from lowprec.kernels.runtime.availability import driver_version, import_cupy

_JOBS_PER_LAUNCH = (1, 8, 32, 128)  # Each is a kernel to compile, and a size of parameters to send.
_MOST_PARAMETER_BYTES = 32764  # From CUDA 12.1; 4096 before it.
_PARAMETERS_AT = 16  # In a thread's buffer, which starts with a pointer to them.


class Scratch(Protocol):
    def scratch(self, nbytes: int, device: int) -> tuple[int, Any]:
        """The address of new memory, and the object that keeps it."""


@functools.cache
def _cuda() -> Any:
    return import_cupy().cuda


def is_capturing(stream: int) -> bool:
    return bool(stream) and bool(_cuda().runtime.streamIsCapturing(stream))


@functools.cache
def _load(kernel: Kernel, jobs: int, device: int) -> Any:
    """The loaded function of a RawKernel. `device` must be the current one."""
    architecture = compiler.architecture_for(device)
    path = compiler.compiled_file(kernel.source(architecture, jobs), architecture)
    return import_cupy().RawModule(path=str(path)).get_function(kernel.name).kernel


@functools.cache
def _rooms(job_bytes: int) -> list[int]:
    """The numbers of jobs of this size that a launch can be compiled for."""
    limit = _MOST_PARAMETER_BYTES if (driver_version() or 0) >= 12010 else 4096
    return [jobs for jobs in _JOBS_PER_LAUNCH if jobs * (job_bytes + 4) <= limit]


class _Thread(threading.local):
    """Each thread packs parameters in a buffer of its own, since launching releases the GIL."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(_PARAMETERS_AT + _MOST_PARAMETER_BYTES)
        self.address = ctypes.addressof(self.buffer)
        struct.pack_into("P", self.buffer, 0, self.address + _PARAMETERS_AT)
        self.has_context = False


_thread = _Thread()


class _Step(NamedTuple):
    """One launch, of one job or many."""

    function: int
    blocks: int
    threads: int
    layout: str  # Of its parameters, for `struct`.
    pick: Callable[[list[Any]], tuple[Any, ...]]  # Finds them in the row.


class _Schedule(NamedTuple):
    """Its steps pick from one row: the slots, then `constants`, then addresses in scratch."""

    steps: list[_Step]
    constants: list[bytes]
    scratch_offsets: list[int]
    scratch_bytes: int


@functools.lru_cache(maxsize=4096)
def _special_places(slots: Slots) -> tuple[list[list[int]], Callable, list[int]]:
    """Each task's widely accessed operands, a getter of them all, and outputs that start as 0."""
    wide = [
        [place for name, place in places.items() if OPERANDS[name].kind in ("values", "codes")]
        for places in slots.places
    ]
    every = [place for places in wide for place in places]
    zeroed = [places["statistics"] for places in slots.places if "statistics" in places]
    return wide, operator.itemgetter(*every, every[0]) if every else lambda row: (), zeroed


class Launcher:
    """Launches independent tasks, with one launch for those that need the same kernel."""

    def __init__(self, tasks: Sequence[Task], slots: Slots, device: int) -> None:
        self._tasks, self._slots, self._device = tasks, slots, device
        self._wide, self._all_wide, self._zeroed = _special_places(slots)
        self._runtime, self._launch = _cuda().runtime, _cuda().driver.launchKernel
        self._schedules: dict[tuple[bool, ...], _Schedule] = {}  # By which tasks are aligned.

    def run(self, row: list[Any], stream: int, memory: Scratch) -> None:
        """`row` has the slots: addresses, then numbers. It is used up."""
        runtime, thread = self._runtime, _thread
        if runtime.getDevice() != self._device:
            with _cuda().Device(self._device):
                return self.run(row, stream, memory)
        if not thread.has_context:  # The driver, unlike the runtime, does not give a thread one.
            runtime.setDevice(self._device)
            thread.has_context = True

        aligned: tuple[bool, ...] = ()
        if math.gcd(16, *self._all_wide(row)) != 16:
            aligned = tuple([all(row[at] % 16 == 0 for at in places) for places in self._wide])
        schedule = self._schedules.get(aligned) or self._schedule(aligned)
        steps, constants, scratch_offsets, scratch_bytes = schedule

        row += constants
        if scratch_bytes:
            address, _kept_until_queued = memory.scratch(scratch_bytes, self._device)
            runtime.memsetAsync(address, 0, scratch_bytes, stream)
            row += [address + offset for offset in scratch_offsets]
        for place in self._zeroed:
            runtime.memsetAsync(row[place], 0, 4, stream)
        for function, blocks, threads, layout, pick in steps:
            struct.pack_into(layout, thread.buffer, _PARAMETERS_AT, *pick(row))
            self._launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, thread.address, 0)

    def _schedule(self, aligned: tuple[bool, ...]) -> _Schedule:
        # Statistics passes go first: each stage is counted back from a program's last launch.
        stages: dict[tuple[int, Kernel], list[tuple[Launch, list[int]]]] = {}
        offsets, scratch_bytes = [], 0
        for index, task in enumerate(self._tasks):
            program = program_for(task, not aligned or aligned[index])
            places, in_scratch = self._slots.places[index], index - len(self._tasks)
            offsets.append(scratch_bytes)
            scratch_bytes += program.scratch_bytes
            for stage, launch in enumerate(program.launches, -len(program.launches)):
                picked = [places.get(name, in_scratch) for name in launch.operands]
                stages.setdefault((stage, launch.kernel), []).append((launch, picked))

        schedule = _Schedule([], [], offsets, scratch_bytes)
        for key in sorted(stages, key=operator.itemgetter(0)):
            self._add_steps(schedule, stages[key])
        self._schedules[aligned] = schedule
        return schedule

    def _add_steps(self, schedule: _Schedule, alike: list[tuple[Launch, list[int]]]) -> None:
        kernel, _, threads, operands, sizes, is_job = alike[0][0]
        job_bytes = 8 * len(operands) + len(sizes)
        rooms = _rooms(job_bytes) if is_job else [1]

        def place_of(constant: bytes) -> int:
            schedule.constants.append(constant)
            return len(self._slots.all) + len(schedule.constants) - 1

        for start in range(0, len(alike), rooms[-1]):
            jobs, picks, first_blocks = alike[start : start + rooms[-1]], [], [0]
            for launch, picked in jobs:
                picks += [*picked, place_of(launch.sizes)]
                first_blocks.append(first_blocks[-1] + launch.blocks)
            room, blocks = next(n for n in rooms if n >= len(jobs)), first_blocks.pop()
            # The rest of the CUDA text's `JobTable`: unused jobs, and each job's first block.
            first_blocks += itertools.repeat(0xFFFFFFFF, room + room % 2 - len(jobs))
            table = struct.pack(f"{len(first_blocks)}I", *first_blocks)
            layout = f"{len(operands)}Q{len(sizes)}s" * len(jobs)
            layout += f"{(room - len(jobs)) * job_bytes}x{len(table)}s"
            pick = operator.itemgetter(*picks, place_of(table))
            function = _load(kernel, room, self._device).ptr
            schedule.steps.append(_Step(function, blocks, threads, layout, pick))
