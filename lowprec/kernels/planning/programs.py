"""From a task to the launches that carry it out: kernels that were chosen once, and its sizes."""

import dataclasses
import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowprec.core import dtypes
from lowprec.core import operations as ops
from lowprec.core.layout import FIELD_NAMES, Shape, ceil_div, contiguous_strides
from lowprec.core.operands import field_operand
from lowprec.core.tasks import Task
from lowprec.kernels.planning import choice, products
from lowprec.kernels.planning.geometry import Framing, divisor, flattened, frame_of, in_memory_order
from lowprec.kernels.planning.gpu import ANY_GPU, Gpu
from lowprec.kernels.planning.passes import Launch, Pass
from lowprec.kernels.planning.walks import THREADS


class Program(NamedTuple):
    """The launches of one task, in order."""

    launches: Sequence[Launch]
    scratch_bytes: int = 0  # For "statistics", where that is no output, and "row_factors".


def program_for(task: Task, off: frozenset[str] = frozenset(), gpu: Gpu = ANY_GPU) -> Program:
    """`off` names the operation's wide operands that do not start at a multiple of 16 bytes."""
    operation, shape, aligned = task.operation, task.shape, not off
    match operation:
        case ops.Quantize():
            return _quantize(operation, task, aligned)
        case ops.Multiply():  # No other kernel is chosen for its GPU.
            return Program(products.launches_for(operation, task, off, gpu))
        case ops.Dequantize():
            framing = _framing(task, aligned, needs_tiles=False)
            launch = _launch(choice.dequantize(operation, framing.traits), framing)
        case ops.Amax():
            launch = _amax(operation, task, aligned)
        case ops.Rotate():
            framing = Framing(task, frame_of(shape, _views(task), -1, False), aligned)
            launch = _launch(choice.rotate(operation, framing.traits), framing)
        case ops.SumRows() | ops.DotRows() | ops.SwigluGradient():
            framing = Framing(task, frame_of(shape[-2:], _views(task), -1, False), aligned)
            launch = _launch(choice.by_chunks(operation, framing.traits), framing)
        case ops.TransposeCodes():
            frame = frame_of(shape, [contiguous_strides(shape)], operation.axes[0], True)
            framing = Framing(
                task, frame, aligned, task.plans, keep_matrices=True, needs_tiles=True
            )
            launch = _launch(choice.transpose_codes(operation, framing.traits), framing)
        case ops.RoundWithFeedback():
            sizes = shape[0], task.plans[0].grid.columns, shape[2]
            launch = _plain_launch(choice.round_with_feedback(operation), shape[0], sizes)
        case ops.SortSlots():
            slots = shape[0] * shape[1]
            chosen = choice.plain_pass("sort_slots", operation, 3, {"THREADS": THREADS})
            launch = _plain_launch(chosen, slots + shape[2], (slots, *shape[1:]))
        case ops.RearrangeScales():
            return Program(_rearrange_scales(operation, task))
        case ops.UpdateScale():
            launch = _update_scale(operation, task)
        case _:
            raise NotImplementedError(f"no kernel carries out {operation}")
    return Program([launch])


def _launch(chosen: Pass, framing: Framing) -> Launch:
    assert chosen.walk
    grid = chosen.walk.grid(framing.matrices, framing.extents[0])
    return Launch(chosen, grid[0], framing.pack(grid))


def _plain_launch(chosen: Pass, threads: int, sizes: Sequence[int]) -> Launch:
    return Launch(chosen, ceil_div(threads, chosen.threads), struct.pack(f"{len(sizes)}Q", *sizes))


def _amax(operation: ops.Amax | ops.Quantize, task: Task, aligned: bool) -> Launch:
    frame = in_memory_order(task.shape, task.strides["x"], operation.stacked_dims)
    framing = Framing(task, frame, aligned)
    return _launch(choice.tensor_amax(operation, framing.traits), framing)


def _views(task: Task) -> Iterable[Shape]:
    """The strides of each array of values, with a norm's weight broadcast to the shape of x."""
    if "weight" not in task.strides:
        return task.strides.values()
    return [(0,) * (len(task.shape) - len(each)) + each for each in task.strides.values()]


def _framing(task: Task, aligned: bool, needs_tiles: bool, may_turn: bool = True) -> Framing:
    """The framing of a task that quantizes or dequantizes."""
    operation, plan = task.operation, task.plans[0]
    scheme, shape, axis = plan.scheme, plan.shape, plan.axis
    keep_matrices = needs_tiles or scheme.is_square or not plan.is_compact
    frame = frame_of(shape, _views(task), axis, keep_matrices)
    if scheme.is_per_tensor and not (needs_tiles or operation.stacked_dims):
        # Under one scale rows merge, unless bytes, runs, noise, a norm or a pick start anew.
        unit = max(scheme.hadamard, 16 if "tensor_index" in operation.numbers else 1)
        is_seamless = shape[axis] % unit == 0 and shape[axis] * scheme.element.bits % 8 == 0
        if is_seamless and "weight" not in task.strides and "picks" not in task.fields:
            frame = flattened(frame)
    return Framing(task, frame, aligned, task.plans, keep_matrices, needs_tiles, may_turn)


def _quantize(operation: ops.Quantize, task: Task, aligned: bool) -> Program:
    framing = _framing(task, aligned, len(task.plans) > 1 or operation.scheme.is_square)
    passes = choice.cast_passes(operation, framing.traits)
    if passes.needs_row_factors:
        return _factor_then_quantize(operation, task, aligned)
    launches = [Launch(passes.draw, 1, b"")] if "random_state" in operation.inputs else []
    if operation.search and passes.is_long and framing.traits.is_tiled:
        # A search must see all of a block at once, which a tile cannot.
        launches += (_cast_by_rows(operation, task, aligned, n) for n in range(len(task.plans)))
        return Program(launches)

    statistics = 0  # The count of 4-byte entries that a measuring pass writes.
    if passes.needs_block_statistics:
        launches.append(_launch(passes.block_statistics, framing))
        blocks = sum(rows * groups for rows, _, groups, _, _ in framing.extents)
        statistics = max(framing.matrices * blocks * (1 + operation.scheme.has_offset), 1)
    elif operation.measures_tensor and (operation.scheme.hadamard or operation.fusion):
        launches.append(_launch(passes.transformed_amax, framing))
        statistics = max(framing.tensors, 1) * len(task.plans)
    elif operation.measures_tensor:
        launches.append(_amax(operation, task, aligned))
        statistics = max(framing.tensors, 1)
    cast = _launch(passes.cast, framing)
    if operation.stacked_dims:  # A thread stores each tensor's scale, however small the tensor.
        cast = cast._replace(blocks=max(cast.blocks, ceil_div(framing.tensors, cast.step.threads)))
    return Program([*launches, cast], 0 if "statistics" in operation.outputs else 4 * statistics)


def _factor_then_quantize(operation: ops.Quantize, task: Task, aligned: bool) -> Program:
    """A first pass writes any sum, and each row's factor. The others read those, by any walk."""
    framing = Framing(task, frame_of(task.shape, _views(task), -1, False), aligned)
    first = _launch(choice.cast_passes(operation, framing.traits).row_factors, framing)

    source = "summed" if "summed" in task.strides else "x"
    weight, *others = (given for given in operation.given if given[0] != "residual")
    operation = dataclasses.replace(operation, given=(weight, ("row_factors", None), *others))
    backwards = (*(-step for step in contiguous_strides(task.shape[:-1])), 0)
    strides = task.strides[source], task.strides["weight"], backwards
    launches, scratch_bytes = _quantize(operation, Task(operation, task.shape, strides), aligned)
    launches = [first, *(_renamed(launch, {"x": source}) for launch in launches)]
    return Program(launches, scratch_bytes + 4 * max(math.prod(task.shape[:-1]), 1))


def _renamed(launch: Launch, names: dict[str, str]) -> Launch:
    """The same launch, with other operands in some of its kernel's slots."""
    operands = tuple([names.get(name, name) for name in launch.step.operands])
    return launch._replace(step=launch.step._replace(operands=operands))


def _cast_by_rows(operation: ops.Quantize, task: Task, aligned: bool, direction: int) -> Launch:
    """Quantize one direction with the row kernel, whatever the strides."""
    operation = dataclasses.replace(operation, axes=(operation.axes[direction],))
    task = Task(operation, task.shape, tuple(task.strides.values()))
    framing = _framing(task, aligned, operation.scheme.is_square, may_turn=False)
    cast = choice.cast_passes(operation, framing.traits).cast
    names = {name: field_operand(name, direction) for name in FIELD_NAMES}
    return _renamed(_launch(cast, framing), names)


def _rearrange_scales(operation: ops.RearrangeScales, task: Task) -> list[Launch]:
    (source, target), result = (plan.grid for plan in task.plans), task.fields["target"]
    if not (entries := math.prod(result.shape)):
        return []
    matrices, across = entries // target.size, ceil_div(target.padded_columns, 4)
    constants = {
        "THREADS": THREADS,
        "ENTRY_BYTES": dtypes.itemsize(result.dtype),
        "SOURCE_ORDER": source.order.upper(),
        "TARGET_ORDER": target.order.upper(),
        "SOURCE_HEIGHT": source.height,
        "TARGET_HEIGHT": target.height,
        "TRANSPOSE": operation.axes[0] != operation.axes[1],
    }
    sizes = [*divisor(across), *divisor(target.padded_rows), matrices]
    for grid in (source, target):
        sizes += [grid.rows, grid.columns, grid.padded_rows, grid.padded_columns]
    chosen = choice.plain_pass("rearrange_scales", operation, len(sizes), constants)
    return [_plain_launch(chosen, matrices * target.padded_rows * across, sizes)]


def _update_scale(operation: ops.UpdateScale, task: Task) -> Launch:
    constants = {
        "THREADS": THREADS,
        "MOST_RECENT": operation.most_recent,
        "HEADROOM": operation.headroom,
        "EPSILON": operation.epsilon,
        "POWER_OF_TWO": operation.power_of_two,
    }
    return _plain_launch(choice.plain_pass("update_scale", operation, 1, constants), 1, task.shape)
