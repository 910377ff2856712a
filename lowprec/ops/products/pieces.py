"""Working out a product a bounded piece at a time, so that no operand is dequantized whole."""

import math
from collections.abc import Callable
from typing import Any

from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.cuts import grains
from lowprec.core.layout import HOST, Field, Shape, ceil_div, round_up
from lowprec.core.types import Array
from lowprec.ops.products.problem import Problem

_HOST_VALUES, _GPU_VALUES = 1 << 21, 1 << 26
_TIDY = 256  # Matrix libraries are fastest on multiples of it.


def spans(problem: Problem, q: QuantizedArray, axis: int, values_each: int) -> list[slice]:
    """Even parts of the first or last axis, each index of which takes so many values of memory."""
    # Sizes may be symbols, and slices would move a sharded weight between devices.
    if problem.framework.is_traced or problem.framework.may_be_sharded:
        return [slice(None)]
    size, grain = q.shape[axis], grains(q._header.scheme, q.ndim, q.axis)[axis]
    most = _HOST_VALUES if problem.device == HOST else _GPU_VALUES
    step = ceil_div(size, ceil_div(size * values_each, most) or 1) or 1
    step = round_up(step, math.lcm(grain, _TIDY if step > 4 * _TIDY else 1))
    return [slice(start, start + step) for start in range(0, size or 1, step)]


def joined(
    problem: Problem,
    shape: Shape,
    axis: int,
    parts: list[slice],
    work: Callable[[slice, Any], Array],
) -> Array:
    """`work` gives the product's part for a slice of axis 0 or 1. It may fill the array given."""
    framework = problem.framework
    if len(parts) == 1:
        return work(parts[0], None)
    if not framework.mutable:
        return framework.concatenate([work(part, None) for part in parts], axis)
    (product,) = framework.allocator([Field(shape, problem.dtype)], problem.device)()
    for part in parts:
        index = (slice(None),) * axis + (part,)
        target = product[index]
        if (values := work(part, target)) is not target:
            framework.write(product, index, values)
    return product
