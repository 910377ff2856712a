"""The passes of quantizing, dequantizing and rotating, and the sizes of their pieces."""

import math
from typing import Any

from lowprec.core import operations as ops
from lowprec.core import search
from lowprec.core.layout import (
    FIELD_NAMES,
    Plan,
    Shape,
    ceil_div,
    contiguous_strides,
    make_plan,
    move_to_end,
    round_up,
)
from lowprec.core.operands import field_operand
from lowprec.core.tasks import Task
from lowprec.cpu.reference.elements import code_values
from lowprec.cpu.simd import libraries, structs
from lowprec.cpu.simd.layouts import (
    LONGEST_SPAN,
    Pass,
    given_dtype,
    grid_of,
    layout_of,
    operand,
    strided,
)
from lowprec.cpu.simd.libraries import CASTS
from lowprec.cpu.simd.structs import TURNED_ROWS, Cut

PIECE_VALUES = 2048  # As float32 and as codes, they stay in the nearest cache.
ITEM_VALUES = 1 << 16  # Some tens of microseconds of work.
_TURNED_VALUES = 1 << 16  # A transposed piece is taller, to take whole cache lines.
_TURNED_WIDTH = 128  # In blocks of 8, TURNED_ROWS of these make the MOST_SPANS.
_MEASURED, _MEASURED_AGAIN = {"measured": "first_measured"}, {"measured": "second_measured"}
_SECOND = {name: field_operand(name, 1) for name in FIELD_NAMES}


def _cut(shape: Shape, rows: int, unit: int, is_turned: bool, height: int = 0) -> Cut:
    """Matrices of so many rows, in pieces whose width is a multiple of `unit`."""
    total, length = math.prod(shape[:-1]), shape[-1]
    widest = PIECE_VALUES // height if height else _TURNED_WIDTH if is_turned else PIECE_VALUES
    width = min(max(widest // unit, 1), ceil_div(length, unit) or 1) * unit
    if not height:
        turned_rows = min(max(_TURNED_VALUES // width, 8), TURNED_ROWS)
        height = max(min(turned_rows if is_turned else PIECE_VALUES // width, rows), 1)
    pieces = total and total // rows * ceil_div(rows, height) * (ceil_div(length, width) or 1)
    least = ceil_div(ITEM_VALUES, height * width)
    # What a thread fetches beyond its item is wasted, so a large array has longer ones.
    return Cut(rows, length, height, width, pieces, least * min(pieces // (32 * least) or 1, 4))


def _pass(function: str, plan: Any) -> Pass:
    items = ceil_div(plan.cut.pieces, plan.cut.pieces_each)
    return Pass(CASTS[function], plan, items, max(items // 2, 1))


def _measure(task: Task, axis: int = -1, stacked_dims: int = 0, run: int = 0) -> Pass:
    (shape, dtype), strides = task.fields["x"], task.strides["x"]
    axes = list(move_to_end(tuple(zip(shape, strides, strict=True)), axis)) or [(1, 1)]
    if not run:  # Then any order will do, and that of memory is the quickest.
        axes[stacked_dims:] = sorted(axes[stacked_dims:], key=lambda a: (a[0] > 1, -abs(a[1])))
        while len(axes) > stacked_dims + 1 and axes[-2][1] == math.prod(axes[-1]):
            axes[-2:] = [(axes[-2][0] * axes[-1][0], axes[-1][1])]
    shape, strides = zip(*axes, strict=True)
    x = strided(dtype, shape, strides)
    cut = _cut(shape, math.prod(shape[stacked_dims:-1]), run or 8, x.is_turned)
    return _pass("measure", structs.Measuring(cut, x, run))._replace(renamed=_MEASURED)


def _record(measuring: Pass) -> Pass:
    return Pass(CASTS["record"], measuring.plan, renamed=measuring.renamed)


def amax(task: Task) -> list[Pass]:
    return [measuring := _measure(task), _record(measuring)]


def _as_one_row(task: Task) -> Task:
    """Where rows mean nothing to the format, since a short row costs as much as a longer one."""
    operation, (plan, *others) = task.operation, task.plans
    is_plain = not (others or operation.stacked_dims or "tensor_index" in operation.operands)
    is_stream = plan.axis == -1 and task.shape[-1] * plan.scheme.element.bits % 8 == 0
    is_dense = all(each == contiguous_strides(task.shape) for each in task.strides.values())
    has_one_block = plan.scheme.is_per_tensor and not plan.scheme.hadamard
    is_one_row = has_one_block and is_plain and is_stream and is_dense
    return Task(operation, (math.prod(task.shape),)) if is_one_row else task


def _quantizing(task: Task, plan: Plan) -> structs.Quantizing:
    operation: Any = task.operation
    scheme, shape, names = plan.scheme, plan.stored_shape, operation.operands
    layout = layout_of(plan, operation.stacked_dims, decodes=bool(operation.restored))
    x = operand(task, "x", plan.axis)
    restored = operand(task, "restored", plan.axis) if operation.restored else x
    block = 8 if scheme.is_per_tensor else min(layout.group, round_up(shape[-1], 8) or 8)
    rows = layout.rows if scheme.is_square else min(layout.rows, layout.rows_per_tensor)
    unit = round_up(block, scheme.hadamard or 1)
    height = scheme.block_rows * scheme.is_square
    cut = _cut(shape, rows, unit, x.is_turned or restored.is_turned, height)
    is_stochastic = "tensor_index" in names
    encoding = libraries.encoding(scheme, is_stochastic)
    searching = libraries.searching(scheme) if operation.search else libraries.UNUSED
    is_padded = plan.grid.size != plan.grid.rows * plan.grid.columns
    return structs.Quantizing(
        cut=cut,
        part=min(cut.width, search.SUMMED_IN_PAIRS),
        x=x,
        restored=restored,
        restores=bool(operation.restored),
        layout=layout,
        given=grid_of(make_plan(scheme, plan.shape, plan.axis, "compact").grid),
        axis=-plan.axis,
        is_square=scheme.is_square,
        is_stochastic=is_stochastic,
        shows_infinity=operation.is_of_delayed_layer,
        has_amax_bits="amax_bits" in names,
        has_headroom="headroom_bits" in names,
        amax_dtype=given_dtype(task, "amax"),
        importance_dtype=given_dtype(task, "importance"),
        tensors=math.prod(shape[: operation.stacked_dims]) * scheme.needs_tensor_amax,
        padded_bytes=plan.scale.nbytes * is_padded,
        choose=encoding["choose"],
        encode=encoding["encode"],
        pack=encoding["pack"],
        candidates=operation.search * len(search.candidates(scheme)),
        propose=searching["propose"],
        square=searching["square"],
    )


def quantize(task: Task) -> list[Pass]:
    task, operation, passes = _as_one_row(task), task.operation, []
    assert isinstance(operation, ops.Quantize)
    scheme, is_delayed = operation.scheme, "multiplier" in operation.inputs
    for direction, plan in enumerate(task.plans):
        renamed = _SECOND if direction else {}
        if operation.measures_tensor or is_delayed:
            renamed = renamed | (_MEASURED_AGAIN if direction and scheme.hadamard else _MEASURED)
            if direction == 0 or scheme.hadamard:  # Each direction has its own rotated values.
                measuring = _measure(task, plan.axis, operation.stacked_dims, scheme.hadamard)
                passes += [measuring._replace(renamed=renamed), *[_record(measuring)] * is_delayed]
        own = _quantizing(task, plan)
        if not own.restores and (own.tensors or own.padded_bytes):
            passes.append(Pass(CASTS["prefill"], own, renamed=renamed))
        passes.append(_pass("quantize", own)._replace(renamed=renamed))
    return passes


def dequantize(task: Task) -> list[Pass]:
    (plan,) = (task := _as_one_row(task)).plans
    layout = layout_of(plan, task.operation.stacked_dims)
    if not (length := layout.length):
        return []
    layout = layout._replace(span=min(layout.span, round_up(length, 8)))
    restored = operand(task, "restored", plan.axis)
    unit = min(round_up(length, layout.span), LONGEST_SPAN)
    cut = _cut(plan.stored_shape, layout.rows, unit, restored.is_turned)
    is_final = not (layout.hadamard or math.inf in code_values(plan.scheme.element))
    return [_pass("dequantize", structs.Dequantizing(cut, layout, restored, is_final))]


def rotate(task: Task) -> list[Pass]:
    operation = task.operation
    assert isinstance(operation, ops.Rotate)
    x, restored, run = operand(task, "x"), operand(task, "restored"), operation.hadamard
    cut = _cut(task.shape, math.prod(task.shape[:-1]), run, x.is_turned or restored.is_turned)
    plan = structs.Rotating(cut, x, restored, run, not operation.restored, operation.is_inverse)
    return [_pass("rotate_array", plan)]
