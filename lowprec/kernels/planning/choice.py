"""Choosing kernels, from an operation and its traits but never from its sizes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from lowprec.core import dtypes, search
from lowprec.core import operations as ops
from lowprec.core.elements import Element, FloatElement, TableElement, emax_of
from lowprec.core.layout import FIELD_NAMES, Plan, ceil_div
from lowprec.core.operands import Given
from lowprec.core.scheme import Scheme
from lowprec.kernels.planning.geometry import Traits
from lowprec.kernels.planning.passes import Chooser, Pass
from lowprec.kernels.planning.source import Kernel, dtype_constant
from lowprec.kernels.planning.walks import LONGEST_ROW_BLOCK, THREADS, TILE, RowWalk, TileWalk

_remembered = functools.lru_cache(maxsize=4096)
# Once a delayed scale is set, the pass that measures for it ends at once, so its grid is its cost.
_DELAYED_ROUNDS = 16


@_remembered
def _element_constants(element: Element) -> dict[str, Any]:
    constants = {
        "KIND": "INTEGER",
        "BITS": element.bits,
        "MANTISSA_BITS": element.mantissa_bits,
        "LARGEST": float(element.largest),
        **{"EXPONENT_BITS": 0, "LARGEST_CODE": 0, "LEVELS": (0,)},
    }
    if isinstance(element, FloatElement):
        fields = {"EXPONENT_BITS": element.exponent_bits, "LARGEST_CODE": element.largest_code}
        return constants | {"KIND": "FLOAT"} | fields
    if isinstance(element, TableElement):
        return constants | {"KIND": "TABLE", "LEVELS": element.levels + element.midpoints}
    return constants


def format_constants(plan: Plan) -> dict[str, Any]:
    scheme, grid = plan.scheme, plan.grid
    return {
        **_element_constants(scheme.element),
        "HAS_OFFSET": scheme.has_offset,
        "HAS_ZERO_POINT": scheme.has_zero_point,
        "PER_TENSOR": scheme.is_per_tensor,
        "HAS_GLOBAL_SCALE": scheme.has_global_scale,
        "SCALE_DTYPE": dtype_constant(scheme.scale_storage),
        "SCALE_BYTES": dtypes.itemsize(scheme.scale_storage),
        "SCALE_IS_E8M0": scheme.scale_dtype == "float8_e8m0fnu",
        "ORDER": grid.order.upper(),
        "PADDED": not plan.is_compact,
        "SCALE_HEIGHT": grid.height,
    }


def _rule_constants(scheme: Scheme) -> dict[str, Any]:
    return {
        "EMAX": emax_of(scheme.element),
        "EXPONENT_CARRY": scheme.exponent_carry,
        "EPSILON": scheme.epsilon,
        "POWER_OF_TWO": scheme.power_of_two,
        "SQUARE": scheme.is_square,
        "CANDIDATES": sum(search.candidates(scheme), ()),
        "SUMMED_IN_PAIRS": search.SUMMED_IN_PAIRS,
    }


def _measuring_operands(operation: ops.Operation) -> list[str]:
    values = [name for name in operation.strided if name in operation.inputs]
    conditions = [name for name in ("noop", "multiplier") if name in operation.inputs]
    return [*values, "statistics", *conditions]


@_remembered
def tensor_amax(operation: ops.Amax | ops.Quantize, traits: Traits) -> Pass:
    """It is the same kernel whatever the format."""
    noop = tuple(given for given in operation.given if given[0] == "noop")
    chooser = Chooser(ops.Amax(operation.dtype, noop), traits)
    walk = chooser.walk_rows("measure", 8, 0)
    if "multiplier" in operation.inputs:
        walk = walk._replace(rounds=_DELAYED_ROUNDS)
    return chooser.define("measure", walk, 8, _measuring_operands(operation), {})


@_remembered
def changed_amax(operation: ops.Quantize, traits: Traits) -> Pass:
    """Of rotated or fused values. It walks as the cast will, to see whole runs and rows."""
    chooser = Chooser(operation, traits)
    operands = _measuring_operands(operation)
    if _measures_rows(operation):  # The same sums in the same order give the very same values.
        cast = _walk_whole_rows(operation, traits)
        assert cast
        return chooser.define("measure", cast, cast.width, operands, {"GROUP": cast.group})
    walk = TileWalk(TILE // 16) if traits.is_tiled else chooser.walk_rows("measure", 16, 0)
    return chooser.define("measure", walk, 16, operands, {})


def _measures_rows(operation: ops.Quantize) -> bool:
    """Whether the cast itself must find the factors of a norm."""
    return "weight" in operation.inputs and "row_factors" not in operation.inputs


def _walk_whole_rows(operation: ops.Quantize, traits: Traits) -> RowWalk | None:
    chooser, scheme = Chooser(operation, traits), operation.scheme
    width, group = chooser.chunk_width(scheme), _group_for(scheme, traits)[0]
    walk = chooser.walk_rows("quantize", width, group, not scheme.is_per_tensor)
    return chooser.walk_whole_rows(walk)


@_remembered
def holds_rows(operation: ops.Quantize, traits: Traits) -> bool:
    """Whether a norm needs no pass of its own."""
    if traits.is_tiled or operation.axes != (-1,) or operation.search:
        return False
    if traits.is_stacked and operation.measures_tensor:  # Each small team would publish an amax.
        return False
    is_long = max(traits.length, traits.group) > LONGEST_ROW_BLOCK
    return not is_long and _walk_whole_rows(operation, traits) is not None


@_remembered
def row_factors(operation: ops.Quantize, traits: Traits) -> Pass:
    """A team loops along each row, so that its sum has one order."""
    chooser = Chooser(operation, traits)
    chunks = 32 * 2 // chooser.itemsize // 8
    team = min(1 << (ceil_div(traits.length or 1, 8 * chunks) - 1).bit_length(), THREADS)
    walk = RowWalk(THREADS, team, chunks, 1, 8, 0, False, loops=True)
    operands = [*(name for name in operation.strided if name != "weight"), "row_factors"]
    return chooser.define("factor", walk, 8, operands, {"HADAMARD": 0})


def fits_tiles(operation: ops.Quantize, traits: Traits) -> bool:
    """A search must see all of a block at once."""
    return not (operation.search and _group_for(operation.scheme, traits)[1])


def _group_for(scheme: Scheme, traits: Traits) -> tuple[int, bool]:
    """The block length to compile for (0 for a whole row), and whether it needs its own pass."""
    if scheme.is_per_tensor:
        return 0, False
    group = traits.group
    if not traits.is_tiled:
        return group, (group or traits.length) > LONGEST_ROW_BLOCK
    group = group or traits.length
    return group, not 0 < group <= TILE


@_remembered
def quantize(operation: ops.Quantize, traits: Traits) -> tuple[Pass, ...]:
    """A pass that measures blocks, if they are too long for a team or a tile, and the cast."""
    chooser, scheme = Chooser(operation, traits), operation.scheme
    group, is_long = _group_for(scheme, traits)
    width, loops = chooser.chunk_width(scheme), is_long and operation.search
    is_long = is_long and not loops

    def walk(stage: str) -> RowWalk | TileWalk:
        if _measures_rows(operation) and (whole_rows := _walk_whole_rows(operation, traits)):
            return whole_rows
        if loops:
            chunks = search.SUMMED_IN_PAIRS // THREADS // width
            return RowWalk(THREADS, THREADS, chunks, 1, width, group, True, loops=True)
        if not traits.is_tiled:
            return chooser.walk_rows(stage, width, group, not is_long and not scheme.is_per_tensor)
        if is_long or not group:
            return chooser.walk_tiles(math.gcd(group, TILE) // width)
        return chooser.walk_tiles(group // width, TILE // group * group)

    blocks = {"GROUP": group, "LONG_BLOCKS": is_long}
    constants = {
        **format_constants(chooser.plans[0]),
        **_rule_constants(scheme),
        **blocks,
        "SEARCHES": operation.search,
        "TURNS_RESTORED": any(traits.turned[1:]),
    }
    operands = [name for name in operation.operands if name != "random_state"]
    operands += ["draw"] * ("tensor_index" in operands and not {"seed", "draw"} & {*operands})
    if (is_long or operation.measures_tensor) and "statistics" not in operands:
        operands.append("statistics")
    stage = "search" if loops else "quantize"
    cast = chooser.define(stage, walk("quantize"), width, operands, constants, scheme.rule)
    if not is_long:
        return (cast,)
    measured = _measuring_operands(operation)
    return chooser.define("measure", walk("measure"), width, measured, blocks), cast


@_remembered
def dequantize(operation: ops.Dequantize, traits: Traits) -> Pass:
    chooser = Chooser(operation, traits)
    width = chooser.chunk_width(operation.scheme)
    walk = TileWalk() if traits.is_tiled else chooser.walk_rows("dequantize", width, 0)
    constants = {**format_constants(chooser.plans[0]), "GROUP": traits.group}
    return chooser.define("dequantize", walk, width, operation.operands, constants)


@_remembered
def rotate(operation: ops.Rotate, traits: Traits) -> Pass:
    chooser = Chooser(operation, traits)
    walk = chooser.walk_rows("rotate", 16, 0)
    constants = {"INVERSE": operation.is_inverse, "AS_QUANTIZED": not operation.restored}
    return chooser.define("rotate", walk, 16, operation.operands, constants)


@_remembered
def round_with_feedback(operation: ops.RoundWithFeedback) -> Pass:
    """A warp to a thread block spreads a few thousand rows over all multiprocessors."""
    (plan,), operands = operation.plans((0, 0, 0)), operation.operands
    constants = format_constants(plan) | {"GROUP": plan.scheme.block_columns or 0}
    constants |= {"THREADS": 32, "MOST_COLUMNS": operation.MOST_COLUMNS}
    kernel = Kernel.define("round_with_feedback", straight_slots(operands), (), 3, constants)
    return Pass(kernel, operands, threads=32)


def straight_slots(operands: Sequence[str]) -> list[str]:
    """For a kernel that knows one result."""
    return [f"straight_{name}" if name in FIELD_NAMES else name for name in operands]


@_remembered
def transpose_codes(operation: ops.TransposeCodes, traits: Traits) -> Pass:
    chooser = Chooser(operation, traits)
    constants = format_constants(chooser.plans[0])
    return chooser.define("transpose", TileWalk(), 16, operation.operands, constants)


def small_kernel(
    name: str, operands: tuple[str, ...], given: Given, size_count: int, constants: dict[str, Any]
) -> Pass:
    constants = {"THREADS": THREADS, **constants}
    return Pass(Kernel.define(name, operands, given, size_count, constants), operands)


@_remembered
def draw(operation: ops.Quantize) -> Pass:
    operands = ("random_state", "draw", *["noop"] * ("noop" in operation.inputs))
    return small_kernel("draw", operands, operation.given, 0, {})
