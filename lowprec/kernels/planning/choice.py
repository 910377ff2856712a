"""Choosing kernels, from an operation and its traits but never from its sizes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec.core import dtypes, hadamard, search
from lowprec.core import operations as ops
from lowprec.core.elements import Element, FloatElement, TableElement, emax_of
from lowprec.core.layout import FIELD_NAMES, Plan, ceil_div
from lowprec.core.operands import Given, field_operand
from lowprec.core.scheme import Scheme
from lowprec.core.tasks import Task
from lowprec.kernels.planning.geometry import Framing, Traits
from lowprec.kernels.planning.source import Kernel, dtype_constant
from lowprec.kernels.planning.walks import (
    LONGEST_ROW_BLOCK,
    THREADS,
    TILE,
    RowWalk,
    TileWalk,
    team_for,
)

# 16-bit values for each thread, and threads in each block, as measured on an H100.
_WORKLOADS = {
    "measure": (64, THREADS),
    "convert": (16, THREADS),
    "small": (16, 128),
    "search": (64, 128),  # Much of a candidate's cost is for each thread, not for each value.
}

_remembered = functools.lru_cache(maxsize=4096)


class Pass(NamedTuple):
    """One kernel's trip over a tensor."""

    kernel: Kernel
    operands: tuple[str, ...]
    walk: RowWalk | TileWalk | None = None  # With one, alike tensors can share a launch.
    threads: int = THREADS
    starts_early: bool = False  # Before the kernel in front has ended, which it then waits for.
    cluster: int = 1  # Only one that starts early can have more blocks in each.


class Launch(NamedTuple):
    step: Pass
    blocks: int
    sizes: bytes  # The arguments after the operands.
    shared_bytes: int = 0


class _Chooser:
    """What the passes of one operation have in common."""

    def __init__(self, operation: ops.Operation, traits: Traits) -> None:
        self.operation, self.traits = operation, traits
        sample = Task(operation, (0, 0))  # No size changes a dtype or a layout.
        self.plans = sample.plans
        self.dtypes = {name: sample.fields[name].dtype for name in operation.strided}
        self.itemsize = max(map(dtypes.itemsize, self.dtypes.values()), default=2)
        self.searches = isinstance(operation, ops.Quantize) and operation.search
        self.run = (
            self.plans[0].scheme.hadamard if self.plans else getattr(operation, "hadamard", 0)
        )
        self.axes = {"straight": 0, "turned": 0}
        self.slots: dict[str, str] = {}
        for direction, plan in enumerate(self.plans):
            side = "turned" if traits.loads_turned != bool(direction) else "straight"
            self.axes[side] = -plan.axis
            self.slots |= {field_operand(name, direction): f"{side}_{name}" for name in FIELD_NAMES}

    def chunk_width(self, scheme: Scheme) -> int:
        """A chunk lies within one block, and its codes fill whole words if they can."""
        block, traits = scheme.block_columns or 0, self.traits
        if block % 16:
            return 8
        if 8 * scheme.element.bits % 32 or self.run or (traits.is_tiled and scheme.is_square):
            return 16
        if traits.is_small and block >= 128 and not traits.is_tiled:
            return 8  # Latency is all that counts, and two narrow chunks of a block load sooner.
        # Wide chunks of restored values fill whole sectors only if they are aligned.
        fills_sectors = self.itemsize == 2 and traits.aligned_width == 16
        return 16 if "restored" not in self.dtypes or fills_sectors else 8

    def walk_rows(self, stage: str, width: int, group: int, whole_blocks: bool = False) -> RowWalk:
        usual = "measure" if stage == "measure" else "search" if self.searches else "convert"
        values, threads = _WORKLOADS["small" if self.traits.is_small else usual]
        wanted = max(values * 2 // self.itemsize // width, 1)
        chunks = max(ceil_div(group or self.traits.length, width), 1)
        shared = min(self.run, group or self.run)  # Of a rotated run, by one team.
        team, each = team_for(
            chunks, wanted, width, whole_blocks, shared // width, not self.searches
        )
        spans = 1 if self.searches else max(wanted // each, 1)
        sizes = max(threads, team), team, each, spans, width, group
        return RowWalk(*sizes, stage == "quantize", self.run // shared if shared else 1)

    def walk_tiles(self, team: int, span: int = TILE) -> TileWalk:
        """`span` is how much of a tile is used along a side's blocks."""
        rows, columns = (span if self.axes[side] else TILE for side in ("turned", "straight"))
        return TileWalk(team, rows, columns)

    def define(
        self,
        stage: str,
        walk: RowWalk | TileWalk,
        width: int,
        operands: Sequence[str],
        constants: dict[str, Any],
        rule: str | None = None,
    ) -> Pass:
        traits = self.traits
        aligned = traits.aligned_width >= width
        # As many tiles on a multiprocessor as leave each enough registers.
        resident = 2 if self.itemsize > 2 else 4 if aligned else 3
        resident -= len(self.plans) * bool(self.run) + 2 * self.searches
        constants = {
            "THREADS": walk.threads,
            "RESIDENT_BLOCKS": max(resident, 1),
            "WIDTH": width,
            "ALIGNED": aligned,
            "INPUT": dtype_constant(self.dtypes.get("x")),
            "OUTPUT": dtype_constant(self.dtypes.get("restored")),
            "BATCH_DIMS": traits.batch_dims,
            "VIEWS": len(traits.turned),
            "SIDES": 1 + traits.is_tiled,
            "STRAIGHT_AXIS": self.axes["straight"],
            "TURNED_AXIS": self.axes["turned"],
            "HAS_OFFSET": any(plan.scheme.has_offset for plan in self.plans),
            "STACKED": traits.is_stacked,
            "GROUP": 0,
            "LONG_BLOCKS": False,
            "HADAMARD": self.run,
            "NORM": (self.run or 1) ** -0.5,
            "SIGNS_WITHIN_16": hadamard.SIGNS_WITHIN_16,
            "SIGNS_OF_SIXTEENS": hadamard.SIGNS_OF_SIXTEENS,
            **walk.constants,
            **constants,
        }
        kernel = Kernel.define(
            f"{stage}_{'tiles' if traits.is_tiled else 'rows'}",
            [self.slots.get(name, name) for name in operands],
            self.operation.given,
            Framing.size_count(traits),
            constants,
            rule,
            traits.is_wide,
        )
        return Pass(kernel, tuple(operands), walk, walk.threads)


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
    return ["x", "statistics", *["noop"] * ("noop" in operation.inputs)]


@_remembered
def tensor_amax(operation: ops.Amax | ops.Quantize, traits: Traits) -> Pass:
    """It is the same kernel whatever the format."""
    noop = tuple(given for given in operation.given if given[0] == "noop")
    chooser = _Chooser(ops.Amax(operation.dtype, noop), traits)
    walk = chooser.walk_rows("measure", 8, 0)
    return chooser.define("measure", walk, 8, _measuring_operands(operation), {})


@_remembered
def rotated_amax(operation: ops.Quantize, traits: Traits) -> Pass:
    """It walks as the cast will, since it needs whole runs."""
    chooser = _Chooser(operation, traits)
    walk = TileWalk(TILE // 16) if traits.is_tiled else chooser.walk_rows("measure", 16, 0)
    return chooser.define("measure", walk, 16, _measuring_operands(operation), {})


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
    chooser, scheme = _Chooser(operation, traits), operation.scheme
    group, is_long = _group_for(scheme, traits)
    width, loops = chooser.chunk_width(scheme), is_long and operation.search
    is_long = is_long and not loops

    def walk(stage: str) -> RowWalk | TileWalk:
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
    operands += ["statistics"] * (is_long or operation.measures_tensor)
    stage = "search" if loops else "quantize"
    cast = chooser.define(stage, walk("quantize"), width, operands, constants, scheme.rule)
    if not is_long:
        return (cast,)
    measured = _measuring_operands(operation)
    return chooser.define("measure", walk("measure"), width, measured, blocks), cast


@_remembered
def dequantize(operation: ops.Dequantize, traits: Traits) -> Pass:
    chooser = _Chooser(operation, traits)
    width = chooser.chunk_width(operation.scheme)
    walk = TileWalk() if traits.is_tiled else chooser.walk_rows("dequantize", width, 0)
    constants = {**format_constants(chooser.plans[0]), "GROUP": traits.group}
    return chooser.define("dequantize", walk, width, operation.operands, constants)


@_remembered
def rotate(operation: ops.Rotate, traits: Traits) -> Pass:
    chooser = _Chooser(operation, traits)
    walk, constants = chooser.walk_rows("rotate", 16, 0), {"INVERSE": operation.is_inverse}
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
    chooser = _Chooser(operation, traits)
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
