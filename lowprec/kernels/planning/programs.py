"""From a task to the launches that carry it out: kernels that were chosen once, and its sizes."""

import dataclasses
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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
    launches: Sequence[Launch]
    scratch_bytes: int = 0  # For "statistics", where that is no output, and "row_factors".


def program_for(task: Task, off: frozenset[str] = frozenset(), gpu: Gpu = ANY_GPU) -> Program:
    """`off` names the operation's wide operands that do not start at a multiple of 16 bytes."""
    if isinstance(task.operation, ops.Multiply):  # No other kernel is chosen for its GPU.
        return Program(products.launches_for(task.operation, task, off, gpu))
    return _BUILDERS[type(task.operation)](task.operation, task, not off)


def _launch(chosen: Pass, framing: Framing) -> Launch:
    assert chosen.walk
    grid = chosen.walk.grid(framing.matrices, framing.extents[0])
    return Launch(chosen, grid[0], framing.pack(grid))


def _amax(operation: ops.Amax | ops.Quantize, task: Task, aligned: bool) -> Program:
    frame = in_memory_order(task.shape, task.strides["x"], operation.stacked_dims)
    framing = Framing(task, frame, aligned)
    return Program([_launch(choice.tensor_amax(operation, framing.traits), framing)])


def _views(task: Task) -> Iterable[Shape]:
    """The strides of each array of values, with a norm's weight broadcast to the shape of x."""
    if "weight" not in task.strides:
        return task.strides.values()
    return [(0,) * (len(task.shape) - len(each)) + each for each in task.strides.values()]


def _framing(task: Task, aligned: bool, needs_tiles: bool, may_turn: bool = True) -> Framing:
    """For values on their way to or from results."""
    operation, shape, plan = task.operation, task.shape, task.plans[0]
    scheme, axis = plan.scheme, plan.axis
    keep_matrices = needs_tiles or scheme.is_square or not plan.is_compact
    frame = frame_of(shape, _views(task), axis, keep_matrices)
    if scheme.is_per_tensor and not (needs_tiles or operation.stacked_dims):
        # Under one scale rows merge, unless bytes, runs, noise or a norm start anew with each.
        unit = max(scheme.hadamard, 16 if "tensor_index" in operation.numbers else 1)
        is_seamless = shape[axis] % unit == 0 and shape[axis] * scheme.element.bits % 8 == 0
        if is_seamless and "weight" not in operation.inputs:
            frame = flattened(frame)
    return Framing(task, frame, aligned, task.plans, keep_matrices, needs_tiles, may_turn)


def _quantize(operation: ops.Quantize, task: Task, aligned: bool) -> Program:
    framing = _framing(task, aligned, len(task.plans) > 1 or operation.scheme.is_square)
    is_norm = "weight" in task.strides and "row_factors" not in task.strides
    if is_norm and not choice.holds_rows(operation, framing.traits):
        return _factor_then_quantize(operation, task, aligned)
    if framing.traits.is_tiled and not choice.fits_tiles(operation, framing.traits):
        directions = range(len(operation.axes))
        program = Program([_cast_by_rows(operation, task, aligned, each) for each in directions])
    else:
        program = _cast(operation, task, aligned, framing)
    if "random_state" not in operation.inputs:
        return program
    return Program([Launch(choice.draw(operation), 1, b""), *program.launches], program[1])


def _factor_then_quantize(operation: ops.Quantize, task: Task, aligned: bool) -> Program:
    """A first pass writes any sum, and each row's factor. The others read those, by any walk."""
    framing = Framing(task, frame_of(task.shape, _views(task), -1, False), aligned)
    first = _launch(choice.row_factors(operation, framing.traits), framing)

    source = "summed" if "summed" in task.strides else "x"
    weight, *others = (given for given in operation.given if given[0] != "residual")
    operation = dataclasses.replace(operation, given=(weight, ("row_factors", None), *others))
    backwards = (*(-step for step in contiguous_strides(task.shape[:-1])), 0)
    strides = task.strides[source], task.strides["weight"], backwards
    launches, scratch_bytes = _quantize(operation, Task(operation, task.shape, strides), aligned)
    launches = [first, *(_renamed(launch, {"x": source}) for launch in launches)]
    return Program(launches, scratch_bytes + 4 * max(math.prod(task.shape[:-1]), 1))


def _renamed(launch: Launch, names: dict[str, str]) -> Launch:
    """With other operands in some of its kernel's slots."""
    operands = tuple([names.get(name, name) for name in launch.step.operands])
    return launch._replace(step=launch.step._replace(operands=operands))


def _cast_by_rows(operation: ops.Quantize, task: Task, aligned: bool, direction: int) -> Launch:
    """One direction, with its values gathered from wherever the strides put them."""
    operation = dataclasses.replace(operation, axes=(operation.axes[direction],))
    task = Task(operation, task.shape, tuple(task.strides.values()))
    framing = _framing(task, aligned, operation.scheme.is_square, may_turn=False)
    (cast,) = choice.quantize(operation, framing.traits)
    names = {name: field_operand(name, direction) for name in FIELD_NAMES}
    return _renamed(_launch(cast, framing), names)


def _cast(operation: ops.Quantize, task: Task, aligned: bool, framing: Framing) -> Program:
    scheme = operation.scheme
    launches = [_launch(each, framing) for each in choice.quantize(operation, framing.traits)]
    if operation.stacked_dims:  # A thread stores each tensor's scale, however small the tensor.
        step, blocks, sizes, _ = launches.pop()
        launches.append(Launch(step, max(blocks, ceil_div(framing.tensors, step.threads)), sizes))
    statistics = 0
    if len(launches) > 1:
        blocks = sum(rows * groups for rows, _, groups, _, _ in framing.extents)
        statistics = max(framing.matrices * blocks * (1 + scheme.has_offset), 1)
    elif operation.measures_tensor and (scheme.hadamard or operation.fusion):
        launches.insert(0, _launch(choice.changed_amax(operation, framing.traits), framing))
        statistics = max(framing.tensors, 1) * len(task.plans)
    elif operation.measures_tensor:
        launches = [*_amax(operation, task, aligned).launches, *launches]
        statistics = max(framing.tensors, 1)
    return Program(launches, 0 if "statistics" in operation.outputs else 4 * statistics)


def _dequantize(operation: ops.Dequantize, task: Task, aligned: bool) -> Program:
    framing = _framing(task, aligned, needs_tiles=False)
    return Program([_launch(choice.dequantize(operation, framing.traits), framing)])


def _rotate(operation: ops.Rotate, task: Task, aligned: bool) -> Program:
    framing = Framing(task, frame_of(task.shape, _views(task), -1, False), aligned)
    return Program([_launch(choice.rotate(operation, framing.traits), framing)])


def _round_with_feedback(operation: ops.RoundWithFeedback, task: Task, aligned: bool) -> Program:
    chosen, (rows, _, count) = choice.round_with_feedback(operation), task.shape
    sizes = struct.pack("3Q", rows, task.plans[0].grid.columns, count)
    return Program([Launch(chosen, ceil_div(rows, chosen.threads), sizes)])


def _transpose_codes(operation: ops.TransposeCodes, task: Task, aligned: bool) -> Program:
    frame = frame_of(task.shape, [contiguous_strides(task.shape)], operation.axes[0], True)
    framing = Framing(task, frame, aligned, task.plans, keep_matrices=True, needs_tiles=True)
    return Program([_launch(choice.transpose_codes(operation, framing.traits), framing)])


def _small_kernel(
    name: str, operation: ops.Operation, constants: dict[str, Any], *sizes: int, threads: int = 1
) -> Program:
    chosen = choice.small_kernel(name, operation.operands, operation.given, len(sizes), constants)
    packed = struct.pack(f"{len(sizes)}Q", *sizes)
    return Program([Launch(chosen, ceil_div(threads, THREADS), packed)])


def _rearrange_scales(operation: ops.RearrangeScales, task: Task, aligned: bool) -> Program:
    (source, target), result = (plan.grid for plan in task.plans), task.fields["target"]
    if not (entries := math.prod(result.shape)):
        return Program(())
    matrices, across = entries // target.size, ceil_div(target.padded_columns, 4)
    constants = {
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
    threads = matrices * target.padded_rows * across
    return _small_kernel("rearrange_scales", operation, constants, *sizes, threads=threads)


def _update_scale(operation: ops.UpdateScale, task: Task, aligned: bool) -> Program:
    constants = {
        "MOST_RECENT": operation.most_recent,
        "HEADROOM": operation.headroom,
        "EPSILON": operation.epsilon,
        "POWER_OF_TWO": operation.power_of_two,
    }
    return _small_kernel("update_scale", operation, constants, *task.shape)


_BUILDERS: dict[type, Any] = {
    ops.Quantize: _quantize,
    ops.Dequantize: _dequantize,
    ops.Amax: _amax,
    ops.Rotate: _rotate,
    ops.RoundWithFeedback: _round_with_feedback,
    ops.TransposeCodes: _transpose_codes,
    ops.RearrangeScales: _rearrange_scales,
    ops.UpdateScale: _update_scale,
}
