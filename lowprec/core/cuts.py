"""The one rule of where quantized values may be cut.

A grain is a step along an axis, at whose multiples a cut splits no block, rotated run or byte.
"""

import math

from lowprec.core.layout import Shape, make_plan
from lowprec.core.scheme import Scheme


def grains(scheme: Scheme, rank: int, axis: int = -1) -> Shape:
    """The grain of each axis of a result that is blocked along the negative `axis`.

    Both sides of a cut keep any scale of a row or of the tensor.
    """
    steps = [1] * rank
    codes_in_bytes = 8 // math.gcd(8, scheme.element.bits)
    steps[axis] = math.lcm(scheme.block_columns or 1, scheme.hadamard or 1, codes_in_bytes)
    if scheme.is_square and rank > 1 and axis >= -2:
        steps[-3 - axis] = scheme.block_rows
    return tuple(steps)


def shard_grains(
    scheme: Scheme, shape: Shape, axis: int = -1, scale_layout: str = "compact"
) -> Shape:
    """The grains of shards that are quantized apart, and whose fields join to those of the whole.

    They must be given the amax of the whole. An axis that cannot be cut has its size as its grain.
    """
    steps = list(grains(scheme, len(shape), axis))
    plan = make_plan(scheme, shape, axis, scale_layout)
    across = -1 if axis != -1 else -2  # The rows of a stored matrix.
    is_tiled = plan.grid.order == "blocked"
    if scheme.block == "row" or is_tiled or (not plan.is_compact and len(shape) == 1):
        steps[axis] = shape[axis] or 1
    elif not plan.is_compact and scheme.is_square:  # Their scales lie in fours.
        steps[axis] = math.lcm(steps[axis], 4 * scheme.block_rows)
    if len(shape) > 1 and plan.grid.order != "row_major":
        steps[across] = math.lcm(steps[across], 128 if is_tiled else 4)
    return tuple(steps)


def is_clean(start: int, stop: int, size: int, grain: int) -> bool:
    """Whether a range of an axis starts and stops on its grain, or stops at its end."""
    return grain == 1 or (start % grain == 0 and (stop == size or stop % grain == 0))


def has_free_codes(scheme: Scheme) -> bool:
    """Whether each code is a byte that belongs to no block, so any axis may be stored last."""
    return scheme.is_per_tensor and grains(scheme, 1) == (1,)


def grain_name(scheme: Scheme, is_blocked_axis: bool = True) -> str:
    """What a cut off the grain would split, for an error to name."""
    if is_blocked_axis and scheme.hadamard > (scheme.block_columns or 0):
        return "rotated run"
    return "block" if scheme.block_columns else "byte"
