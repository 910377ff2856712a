"""A task's launches as plain data, for native code to repeat on other buffers."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from lowprec.core.operations import Factor, Multiply
from lowprec.core.tasks import Task
from lowprec.kernels.planning.passes import MAP_BYTES, Launch
from lowprec.kernels.planning.programs import program_for
from lowprec.kernels.runtime import compiler, early, tensor_maps
from lowprec.kernels.runtime.availability import device_name, import_cupy
from lowprec.kernels.runtime.launcher import loaded

ACTIONS = (
    "START",  # The parameters become `data`.
    "ADDRESS",  # The buffer's address, plus `number`, goes `at` that place in them.
    "MAP",  # So does its tensor map. `data` has the driver's other arguments.
    "ZERO",  # The buffer's first `number` bytes.
    "LAUNCH",  # The kernel at address `number`. `data` has its sizes and attributes.
    "RUN",  # The CPU's program in `data`, by the function at `number`, on `at` threads.
)
_ONE_JOB = struct.pack("2I", 0, 0xFFFFFFFF)  # The first blocks of a `JobTable`.


class Action(NamedTuple):
    kind: str
    buffer: int = 0  # Among the inputs, the outputs and then the scratch.
    at: int = 0
    number: int = 0
    data: bytes = b""


def scratch_bytes(task: Task) -> int:
    """On any GPU."""
    return 0 if isinstance(task.operation, Multiply) else program_for(task).scratch_bytes


def script_for(
    task: Task, numbers: Mapping[str, int], misaligned: frozenset[str], device: int
) -> list[Action]:
    """What a `Launcher` of this one task does."""
    operation, gpu = task.operation, compiler.gpu_of(device)
    is_of_results = isinstance(operation, Multiply) and isinstance(operation.a, Factor)
    if is_of_results and not gpu.has_warpgroups:
        raise RuntimeError(
            f"{device_name(device)} cannot multiply two quantized arrays; trace it there"
        )
    arrays = (*operation.inputs, *operation.outputs)
    launches, nbytes = program_for(task, misaligned & set(operation.wide), gpu)
    places = {"statistics": (len(arrays), 0), "row_factors": (len(arrays), nbytes)}
    places |= {name: (buffer, 0) for buffer, name in enumerate(arrays)}
    actions = [Action("ZERO", len(arrays), number=nbytes)] * bool(nbytes)
    if "statistics" in arrays:
        actions.append(Action("ZERO", arrays.index("statistics"), number=4))
    with import_cupy().cuda.Device(device):
        for launch in launches:
            actions += [*_parameters(launch, places, numbers), _launch(launch, device)]
    return actions


def _parameters(
    launch: Launch, places: Mapping[str, tuple[int, int]], numbers: Mapping[str, int]
) -> list[Action]:
    names = launch.step.operands
    job = struct.pack(f"{len(names)}Q", *[numbers.get(name, 0) for name in names]) + launch.sizes
    actions = [Action("START", data=job.ljust(launch.step.kernel.argument_bytes, b"\0") + _ONE_JOB)]
    for slot, name in enumerate(names):
        if name not in numbers:
            actions.append(Action("ADDRESS", places[name][0], 8 * slot, places[name][1]))
    for index, own in enumerate(launch.maps):
        if own:
            data = struct.pack("16s8s8s8s4I", *tensor_maps.arguments_for(own))
            at = len(job) + index * MAP_BYTES
            actions.append(Action("MAP", places[own.operand][0], at, data=data))
    return actions


def _launch(launch: Launch, device: int) -> Action:
    step = launch.step
    is_early = step.starts_early and compiler.gpu_of(device).starts_early
    attributes = early.attributes_for(step.cluster) if is_early else []
    sizes = struct.pack("4I", launch.blocks, step.threads, launch.shared_bytes, len(attributes))
    function = loaded(step.kernel, 1, device).ptr
    return Action("LAUNCH", number=function, data=b"".join([sizes, *attributes]))
