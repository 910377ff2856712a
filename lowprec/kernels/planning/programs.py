"""From an operation to the launches that carry it out. Nothing here touches a GPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec.core import dtypes
from lowprec.core import operations as ops
from lowprec.core.elements import FloatElement
from lowprec.core.layout import Plan, ceil_div
from lowprec.core.operations import View
from lowprec.kernels.planning import geometry
from lowprec.kernels.planning.geometry import THREADS, TILE, Frame, Walk
from lowprec.kernels.planning.source import Kernel, dtype_constant
from lowprec.kernels.planning.task import Launch, Task


class Program(NamedTuple):
    launches: tuple[Launch, ...]
    scratch_words: int = 0  # The operand "statistics", which starts as zeros.


@functools.lru_cache(maxsize=4096)
def program_for(operation: Any, aligned: bool) -> Program:
    """`aligned` says that the arrays of values and of codes start at multiples of 16 bytes."""
    return _BUILDERS[type(operation)](operation, aligned)


def scratch_words(operation: ops.Operation) -> int:
    """How many 4-byte words of scratch memory the operation will ask for."""
    return program_for(operation, True).scratch_words if type(operation) is ops.Quantize else 0


def _format_constants(plan: Plan) -> dict[str, Any]:
    scheme, element, grid = plan.scheme, plan.scheme.element, plan.grid
    return {
        "BITS": element.bits,
        "EXPONENT_BITS": element.exponent_bits if isinstance(element, FloatElement) else 0,
        "MANTISSA_BITS": element.mantissa_bits if isinstance(element, FloatElement) else 0,
        "LARGEST": float(element.largest),
        "PER_TENSOR": scheme.is_per_tensor,
        "HAS_GLOBAL_SCALE": scheme.has_global_scale,
        "SCALE_DTYPE": dtype_constant(scheme.scale_storage),
        "SCALE_BYTES": dtypes.itemsize(scheme.scale_storage),
        "SCALE_IS_E8M0": scheme.scale_dtype == "float8_e8m0fnu",
        "ORDER": grid.order.upper(),
        "PADDED": not plan.is_compact,
        "SCALE_HEIGHT": grid.height,
    }


def _rule_constants(plan: Plan) -> dict[str, Any]:
    scheme = plan.scheme
    return {
        "EMAX": math.frexp(scheme.element.largest)[1] - 1,
        "EXPONENT_CARRY": scheme.exponent_carry,
        "EPSILON": scheme.epsilon,
        "POWER_OF_TWO": scheme.power_of_two,
        "SQUARE": scheme.is_square,
    }


def _keeps_matrices(plans: Sequence[Plan]) -> bool:
    return len(plans) > 1 or plans[0].scheme.is_square or not plans[0].is_compact


def _measuring(operation: Any) -> tuple[list[str], dict[str, Any]]:
    """The operands and constants of a statistics pass."""
    noop = operation.extras.noop if isinstance(operation, ops.Quantize) else None
    return ["x", "statistics", *["noop"] * bool(noop)], {"NOOP_DTYPE": dtype_constant(noop)}


def _tensor_amax(operation: ops.Amax | ops.Quantize, aligned: bool) -> Launch:
    task = Task(operation, Frame.in_memory_order(operation.x), aligned)
    task.add_view("x", operation.x)
    return task.launch("measure", task.walk_rows("measure", 8, 0), 8, *_measuring(operation))


def _quantize_task(operation: ops.Quantize, aligned: bool) -> tuple[Task, bool]:
    """The task, and whether restored values are turned again before they are stored."""
    plans, restored = operation.plans, operation.restored
    keep_matrices = _keeps_matrices(plans)
    frame = Frame.of([operation.x, *filter(None, [restored])], plans[0].axis, keep_matrices)
    # Noise is drawn for 16 values at a time, counted from the start of each row.
    noise_allows = not operation.extras.seed or frame.columns.size % 16 == 0
    if plans[0].scheme.is_per_tensor and len(plans) == 1 and noise_allows:
        frame = frame.flattened()
    x_is_turned = frame.runs_down_columns(0)
    restored_is_turned = restored is not None and frame.runs_down_columns(1)

    task = Task(operation, frame, aligned)
    if len(plans) > 1 or plans[0].scheme.is_square or x_is_turned or restored_is_turned:
        task.use_tiles(x_is_turned)
    task.add_view("x", operation.x, x_is_turned)
    if restored:
        task.add_view("restored", restored, restored_is_turned)
    for direction, plan in enumerate(plans):
        task.add_result(plan, direction, x_is_turned != bool(direction), keep_matrices)
    return task, restored_is_turned


def _group_for(task: Task, plan: Plan) -> tuple[int, bool]:
    """The block length to compile for (0 for a whole row), and whether it needs its own pass."""
    group = plan.scheme.block_columns or 0
    lengths = [e.length for e, axis in zip(task.extents, task.axes.values(), strict=False) if axis]
    if group > TILE and min(lengths) > 0 and group >= max(lengths):
        group = 0
    if plan.scheme.is_per_tensor:
        return 0, False
    if not task.is_tiled:
        return group, (group or lengths[0]) > geometry.LONGEST_ROW_BLOCK
    if group == 0 and min(lengths) > 0 and max(lengths) <= TILE:
        return TILE, False
    return group, not 0 < group <= TILE


def _quantize(operation: ops.Quantize, aligned: bool) -> Program:
    plan, scheme, extras = operation.plans[0], operation.plans[0].scheme, operation.extras
    task, turns_restored = _quantize_task(operation, aligned)
    group, is_long = _group_for(task, plan)
    width = task.chunk_width(scheme)
    blocks = {"GROUP": group, "LONG_BLOCKS": is_long}

    def walk(stage: str) -> Walk:
        if not task.is_tiled:
            return task.walk_rows(stage, width, group, not is_long and not scheme.is_per_tensor)
        if is_long or not group:
            return task.walk_tiles(math.gcd(group, TILE) // width)
        return task.walk_tiles(group // width, TILE // group * group)

    first, scratch = [], 0
    if is_long:
        operands, constants = _measuring(operation)
        first = [task.launch("measure", walk("measure"), width, operands, constants | blocks)]
        per_matrix = sum(extent.rows * extent.groups for extent in task.extents)
        scratch = max(task.frame.matrices * per_matrix * (1 + scheme.has_offset), 1)
    elif scheme.needs_tensor_amax and not extras.amax and not extras.delayed:
        first, scratch = [_tensor_amax(operation, aligned)], 1
    constants = {
        **_format_constants(plan),
        **_rule_constants(plan),
        **blocks,
        "TURNS_RESTORED": turns_restored,
        "AMAX_DTYPE": dtype_constant(None if extras.amax == "number" else extras.amax),
        "NOOP_DTYPE": dtype_constant(extras.noop),
    }
    operands = [*operation.operands, *["statistics"] * bool(scratch)]
    cast = task.launch("quantize", walk("quantize"), width, operands, constants, scheme.rule)
    return Program((*first, cast), scratch)


def _dequantize(operation: ops.Dequantize, aligned: bool) -> Program:
    plan, keep_matrices = operation.plan, _keeps_matrices([operation.plan])
    frame = Frame.of([operation.restored], plan.axis, keep_matrices)
    if plan.scheme.is_per_tensor and operation.tensors == 1:
        frame = frame.flattened()
    task, turned = Task(operation, frame, aligned), frame.runs_down_columns(0)
    task.tensors = operation.tensors
    if turned:
        task.use_tiles(False)
    task.add_view("restored", operation.restored, turned)
    task.add_result(plan, 0, False, keep_matrices)
    width = task.chunk_width(plan.scheme)
    walk = task.walk_tiles() if turned else task.walk_rows("dequantize", width, 0)
    constants = {**_format_constants(plan), "GROUP": plan.scheme.block_columns or 0}
    return Program((task.launch("dequantize", walk, width, operation.operands, constants),))


def _transpose_codes(operation: ops.TransposeCodes, aligned: bool) -> Program:
    plan = operation.plan
    task = Task(
        operation, Frame.of([View.contiguous("uint8", plan.stored_shape)], -1, True), aligned
    )
    task.use_tiles(False)
    for direction in (0, 1):
        task.add_result(plan, direction, bool(direction), True)
    constants = _format_constants(plan)
    return Program(
        (task.launch("transpose", task.walk_tiles(), 16, operation.operands, constants),)
    )


def _housekeeping(
    name: str, operation: ops.Operation, constants: dict[str, Any], *words: int, threads: int = 1
) -> Program:
    kernel = Kernel.define(name, operation.operands, {"THREADS": THREADS, **constants})
    operands = tuple(range(len(operation.operands)))
    packed = geometry.pack_words(*words)
    blocks = ceil_div(threads, THREADS)
    return Program((Launch(kernel, blocks, THREADS, operands, packed, is_job=False),))


def _rearrange_scales(operation: ops.RearrangeScales, aligned: bool) -> Program:
    source, target = operation.source, operation.target
    if not (entries := math.prod(operation.result.shape)):
        return Program(())
    matrices, across = entries // target.size, ceil_div(target.padded_columns, 4)
    constants = {
        "ENTRY_BYTES": dtypes.itemsize(operation.result.dtype),
        "SOURCE_ORDER": source.order.upper(),
        "TARGET_ORDER": target.order.upper(),
        "SOURCE_HEIGHT": source.height,
        "TARGET_HEIGHT": target.height,
        "TRANSPOSE": operation.transpose,
    }
    words = [*geometry.divisor(across), *geometry.divisor(target.padded_rows), matrices]
    for grid in (source, target):
        words += [grid.rows, grid.columns, grid.padded_rows, grid.padded_columns]
    threads = matrices * target.padded_rows * across
    return _housekeeping("rearrange_scales", operation, constants, *words, threads=threads)


def _update_scale(operation: ops.UpdateScale, aligned: bool) -> Program:
    constants = {
        "MOST_RECENT": operation.most_recent,
        "HEADROOM": operation.headroom,
        "EPSILON": operation.epsilon,
        "POWER_OF_TWO": operation.power_of_two,
    }
    return _housekeeping("update_scale", operation, constants, operation.length)


def _count_call(operation: ops.CountCall, aligned: bool) -> Program:
    return _housekeeping("count_call", operation, {"NOOP_DTYPE": dtype_constant(operation.noop)})


def _amax(operation: ops.Amax, aligned: bool) -> Program:
    return Program((_tensor_amax(operation, aligned),))


_BUILDERS: dict[type, Any] = {
    ops.Quantize: _quantize,
    ops.Dequantize: _dequantize,
    ops.Amax: _amax,
    ops.TransposeCodes: _transpose_codes,
    ops.RearrangeScales: _rearrange_scales,
    ops.UpdateScale: _update_scale,
    ops.CountCall: _count_call,
}
