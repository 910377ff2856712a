"""Describing arrays and results to the C++ text, and what a step is before it has its slots."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from lowprec.core import dtypes
from lowprec.core.layout import Plan, ScaleGrid, Shape, contiguous_strides, move_to_end, round_up
from lowprec.core.tasks import Task
from lowprec.cpu.simd import libraries
from lowprec.cpu.simd.structs import Grid, Layout, Strided, Work, dims_of
from lowprec.kernels.cuda.instructions import DTYPES, ORDERS
from lowprec.kernels.planning.text import dtype_constant

LONGEST_SPAN = 128


class Pass(NamedTuple):
    work: Work
    plan: tuple
    items: int = 1
    most_threads: int = 1
    renamed: Mapping[str, str] = {}  # The task's operands that stand for others.


def dtype_number(name: str | None) -> int:
    return DTYPES.index(dtype_constant(name))


def given_dtype(task: Task, name: str) -> int:
    return dtype_number(dict(task.operation.given).get(name))


def strided(dtype: str, shape: Shape, strides: Shape) -> Strided:
    *row_steps, column_step = (step * dtypes.itemsize(dtype) for step in strides)
    rows = dims_of(shape[:-1], row_steps)
    _, count, row_step, *_ = rows
    is_turned = count > 1 and shape[-1] > 1 and 0 < abs(row_step) < abs(column_step)
    return Strided(dtype_number(dtype), column_step, is_turned, rows)


def operand(task: Task, name: str, axis: int = -1) -> Strided:
    """An operand of floats, with this axis last."""
    shape, dtype = task.fields[name]
    strides = task.strides.get(name) or contiguous_strides(shape)
    return strided(dtype, move_to_end(shape, axis), move_to_end(strides, axis))


def grid_of(grid: ScaleGrid) -> Grid:
    return Grid(
        ORDERS.index(grid.order.upper()), grid.padded_rows, grid.padded_columns, grid.height
    )


def layout_of(plan: Plan, stacked_dims: int, decodes: bool = True) -> Layout:
    """Matrices that nothing tells apart count as one."""
    scheme, (*leading, length) = plan.scheme, plan.stored_shape
    is_flat = plan.is_compact and not scheme.is_square
    group = scheme.block_columns or round_up(length + 1, LONGEST_SPAN)
    decoding = libraries.decoding(scheme) if decodes else libraries.UNUSED
    return Layout(
        math.prod(leading if is_flat else leading[-1:]),
        length,
        math.prod(leading[stacked_dims:]),
        scheme.element.bits,
        plan.data.shape[-1],
        group,
        math.gcd(group, LONGEST_SPAN),
        scheme.hadamard,
        scheme.is_per_tensor,
        scheme.has_offset,
        dtypes.itemsize(scheme.scale_storage),
        grid_of(plan.grid),
        decoding["unpack"],
        decoding["decode"],
        decoding["decode_scales"],
    )
