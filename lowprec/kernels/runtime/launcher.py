"""Launching programs through CuPy, on the caller's stream and with no synchronization."""

import ctypes
import functools
import itertools
import math
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from lowprec.core.tasks import Request, Slots, tasks_for
from lowprec.kernels.planning.passes import Launch, Pass, TensorMap
from lowprec.kernels.planning.programs import program_for
from lowprec.kernels.planning.source import Kernel
from lowprec.kernels.runtime import compiler, early, tensor_maps
from lowprec.kernels.runtime.availability import driver_version, import_cupy

_JOBS_PER_LAUNCH = (1, 8, 32, 128)  # Each is a kernel to compile, and a size of parameters to send.
_MOST_PARAMETER_BYTES = 32764  # From CUDA 12.1; 4096 before it.
_PARAMETERS_AT = 16  # In a thread's buffer, which starts with a pointer to them.
_NO_JOBS = b"\xff" * 4 * _JOBS_PER_LAUNCH[-1]  # As first blocks, these are beyond every block.
_PASS, _SIZES = operator.attrgetter("step"), operator.attrgetter("sizes")


class Scratch(Protocol):
    def scratch(self, nbytes: int, device: int) -> tuple[int, Any]:
        """The address of new memory, and the object that keeps it."""


@functools.cache
def _cuda() -> Any:
    return import_cupy().cuda


def is_capturing(stream: int) -> bool:
    return bool(stream) and bool(_cuda().runtime.streamIsCapturing(stream))


@functools.cache
def loaded(kernel: Kernel, jobs: int, device: int) -> Any:
    """The loaded function of a RawKernel. `device` must be the current one."""
    architecture, _, shared_bytes = compiler.gpu_of(device)
    path = compiler.compiled_file(kernel.source(architecture, jobs), architecture)
    raw_kernel = import_cupy().RawModule(path=str(path)).get_function(kernel.name)
    if "SHARED_BYTES" in kernel.constants:
        raw_kernel.max_dynamic_shared_size_bytes = shared_bytes
    return raw_kernel.kernel


@functools.cache
def _job_counts(job_bytes: int) -> list[int]:
    """The numbers of jobs of this size that a launch can be compiled for."""
    limit = _MOST_PARAMETER_BYTES if (driver_version() or 0) >= 12010 else 4096
    return [jobs for jobs in _JOBS_PER_LAUNCH if jobs * (job_bytes + 4) <= limit]


class _Thread(threading.local):
    """Each thread puts parameters in a buffer of its own, since launching releases the GIL."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_PARAMETERS_AT + _MOST_PARAMETER_BYTES)
        address = ctypes.addressof(buffer)
        struct.pack_into("P", buffer, 0, address + _PARAMETERS_AT)
        # The last says whether the thread has a context.
        self.parts = memoryview(buffer).cast("B")[_PARAMETERS_AT:], address, False


_thread = _Thread()


# One launch, of one job or many, with no sizes: a function like cuLaunchKernel, the kernel, its
# threads, the function that packs its parameters, and the one that picks them from the row.
_Step = tuple[Callable[..., None], int, int, Callable[..., bytes], Callable[..., Any]]


@functools.lru_cache(maxsize=1024)
def _steps_for(
    slots: Slots, device: int, *programs: tuple[Pass, ...]
) -> list[tuple[_Step, list[int]]]:
    """The steps of some programs, each with the indices of the launches that it merges.

    Steps pick from one row. After the slots it has `_NO_JOBS`, each launch's sizes and each step's
    first blocks; at its end, the address of each of a schedule's scratch offsets.
    """
    sizes_at = len(slots.all) + 1
    # Statistics passes go first: each stage is counted back from a program's last launch.
    stages: dict[tuple[int, Kernel], list[tuple[Pass, int, list[int]]]] = {}
    members = itertools.count()
    for index, passes in enumerate(programs):
        places = {"draw": -2 - len(programs), "statistics": index - len(programs) - 1}
        places["row_factors"] = places["statistics"] + 1  # They count back from the scratch's end.
        places |= slots.places[index]
        for stage, each in enumerate(passes, -len(passes)):
            job = each, next(members), [places[name] for name in each.operands]
            stages.setdefault((stage, each.kernel), []).append(job)

    steps: list[tuple[_Step, list[int]]] = []
    tables_at = sizes_at + next(members)
    for key in sorted(stages, key=operator.itemgetter(0)):
        alike, (first, *_) = stages[key], stages[key][0]
        job_bytes, operands = first.kernel.argument_bytes, len(first.operands)
        rooms = _job_counts(job_bytes) if first.walk else [1]
        for start in range(0, len(alike), rooms[-1]):
            jobs = alike[start : start + rooms[-1]]
            room = next(n for n in rooms if n >= len(jobs))
            # The CUDA text's `JobTable`: its jobs, used or not, and then each one's first block.
            # A size_t packs in a third of the time of any other 64-bit integer.
            layout = f"{operands}N{job_bytes - 8 * operands}s" * len(jobs)
            layout += f"{(room - len(jobs)) * job_bytes}x{4 * len(jobs)}s"
            layout += f"{4 * (room + room % 2 - len(jobs))}s"
            picks = [place for _, n, places in jobs for place in (*places, sizes_at + n)]
            launch = _cuda().driver.launchKernel
            if first.starts_early and compiler.gpu_of(device).starts_early:
                launch = early.launcher(first.cluster)
            function, pack = loaded(first.kernel, room, device).ptr, struct.Struct(layout).pack
            pick = operator.itemgetter(*picks, tables_at + len(steps), sizes_at - 1)
            steps.append(((launch, function, first.threads, pack, pick), [n for _, n, _ in jobs]))
    return steps


_Misaligned = tuple[frozenset[str], ...]  # Each task's such operands; empty if there are none.
# Each step with its count of blocks and their shared memory; the constants that follow the slots;
# the scratch offsets of the draw, of each task's statistics, and of the end; and for each tensor
# map, the places of its launch's sizes and of its operand, and the map.
_Maps = Sequence[tuple[int, int, TensorMap | None]]
_Schedule = tuple[Sequence[tuple[_Step, int, int]], Sequence[bytes], Sequence[int], _Maps]


@functools.lru_cache(maxsize=1024)
def _special_places(slots: Slots) -> tuple[list[dict[str, int]], Callable, list[int], int]:
    """Each task's widely accessed operands, a getter of them all, outputs that start as 0, and the
    bytes of any draw.
    """
    tasks = zip(slots.operations, slots.places, strict=True)
    wide = [{name: places[name] for name in operation.wide} for operation, places in tasks]
    every = [place for places in wide for place in places.values()]
    all_wide = operator.itemgetter(*every, every[0]) if every else lambda row: ()
    zeroed = [places["statistics"] for places in slots.places if "statistics" in places]
    return wide, all_wide, zeroed, 16 * ("random_state" in slots.places[0])


# A `_Step`'s first two, its blocks, threads and shared memory, and its parameters.
_Packed = tuple[Callable[..., None], int, int, int, int, bytes]


def _packed(schedule: _Schedule, row: list[Any], scratch: int) -> Sequence[_Packed]:
    steps, constants, offsets, maps = schedule
    row, launches = [*row, *constants], []
    for sizes, operand, tensor_map in maps:
        row[sizes] += tensor_maps.encoded(row[operand], tensor_map)
    if offsets[-1]:
        row += map(scratch.__add__, offsets)
    for (launch, function, threads, pack, pick), blocks, shared_bytes in steps:
        launches.append((launch, function, blocks, threads, shared_bytes, pack(*pick(row))))
    return launches


class Launcher:
    """Launches independent tasks, with one launch for those that need the same kernel."""

    def __init__(self, requests: tuple[Request, ...], slots: Slots, device: int) -> None:
        self._requests, self._slots, self._device = requests, slots, device
        self._wide, self._all_wide, self._zeroed, self._draw_bytes = _special_places(slots)
        self._runtime = _cuda().runtime
        self._schedules: dict[_Misaligned, _Schedule] = {}
        self._has_run = False
        # The last row, its schedule, its scratch's address and their launches. With `out`, or an
        # allocator that hands the same memory out again, the next call needs no packing.
        self._last: tuple[list[int] | None, Any, int, Sequence[_Packed]] = None, None, 0, ()

    def run(self, row: list[Any], stream: int, memory: Scratch) -> None:
        """Launch every task. `row` has the slots' addresses and numbers, and may be kept."""
        runtime, (buffer, pointers, with_context) = self._runtime, _thread.parts
        if runtime.getDevice() != self._device:
            with _cuda().Device(self._device):
                return self.run(row, stream, memory)
        if not with_context:  # The driver, unlike the runtime, does not give a thread one.
            runtime.setDevice(self._device)
            _thread.parts = buffer, pointers, True

        known, schedule, packed_for, launches = self._last
        if is_new := row != known:
            schedule = self._schedule_for(row)
        _, _, scratch_offsets, _ = schedule
        scratch = 0
        if nbytes := scratch_offsets[-1]:
            scratch, _kept_until_queued = memory.scratch(nbytes, self._device)
            if nbytes > self._draw_bytes:
                runtime.memsetAsync(scratch, 0, nbytes, stream)
        if is_new or scratch != packed_for:
            launches = _packed(schedule, row, scratch)
            if self._has_run:  # Many shapes come only once, and what each keeps slows the next.
                self._last = row, schedule, scratch, launches
            self._has_run = True
        for place in self._zeroed:
            runtime.memsetAsync(row[place], 0, 4, stream)
        for launch, function, blocks, threads, shared_bytes, parameters in launches:
            buffer[: len(parameters)] = parameters
            launch(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, pointers, 0)

    def _schedule_for(self, row: list[Any]) -> _Schedule:
        offs: _Misaligned = ()
        if math.gcd(16, *self._all_wide(row)) != 16:
            offs = tuple([frozenset([n for n in own if row[own[n]] % 16]) for own in self._wide])
        return self._schedules.get(offs) or self._schedule(offs)

    def _schedule(self, offs: _Misaligned) -> _Schedule:
        launches, maps = list[Launch](), []
        programs, offsets, gpu = [], [0, self._draw_bytes], compiler.gpu_of(self._device)
        for index, task in enumerate(tasks_for(self._requests)):
            own, scratch_bytes = program_for(task, offs[index] if offs else frozenset(), gpu)
            for sizes, launch in enumerate(own, len(self._slots.all) + 1 + len(launches)):
                for each in launch.maps:
                    maps.append(
                        (sizes, self._slots.places[index][each.operand] if each else 0, each)
                    )
            launches += own
            programs.append(tuple(map(_PASS, own)))
            offsets.append(offsets[-1] + scratch_bytes)
        steps, constants = [], [_NO_JOBS, *map(_SIZES, launches)]
        for step, members in _steps_for(self._slots, self._device, *programs):
            firsts, count = b"", 0
            for member in members:
                _, blocks, _, shared_bytes, _ = launches[member]
                firsts, count = firsts + count.to_bytes(4, "little"), count + blocks
            constants.append(firsts)
            steps.append((step, count, shared_bytes))
        # Unlike lists, tuples of numbers cost the garbage collector nothing.
        schedule = self._schedules[offs] = (*steps,), (*constants,), (*offsets,), (*maps,)
        return schedule
