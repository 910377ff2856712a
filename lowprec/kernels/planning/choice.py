"""Choosing kernels, from an operation and its traits but never from its sizes."""

import functools
import math

from lowprec.core import operations as ops
from lowprec.core import search
from lowprec.core.layout import ceil_div
from lowprec.kernels.planning.geometry import Traits
from lowprec.kernels.planning.passes import WORKLOADS, Pass, PassBuilder
from lowprec.kernels.planning.source import SLOT_OF, Kernel
from lowprec.kernels.planning.text import Constants, format_constants, rule_constants
from lowprec.kernels.planning.walks import LONGEST_ROW_BLOCK, THREADS, TILE, RowWalk, TileWalk

_cached = functools.lru_cache(maxsize=4096)
# Once a delayed scale is set, the pass that measures for it ends at once, so its grid is its cost.
_DELAYED_ROUNDS = 16


def _measuring_operands(operation: ops.Operation) -> list[str]:
    values = [name for name in operation.strided if name in operation.inputs]
    others = ("noop", "multiplier", "picks", "pick_weights")
    return [*values, "statistics", *(name for name in others if name in operation.inputs)]


@_cached
def tensor_amax(operation: ops.Amax | ops.Quantize, traits: Traits) -> Pass:
    """The pass that finds a tensor's amax, which is the same whatever the format."""
    noop = tuple(given for given in operation.given if given[0] == "noop")
    builder = PassBuilder(ops.Amax(operation.dtype, noop), traits)
    walk = builder.walk_rows("measure", 8, 0)
    if "multiplier" in operation.inputs:
        walk = walk._replace(rounds=_DELAYED_ROUNDS)
    return builder.define("measure", walk, 8, _measuring_operands(operation), {})


class CastPasses(PassBuilder):
    """The passes that a `Quantize` may need. Each is defined when it is first asked for."""

    operation: ops.Quantize

    def __init__(self, operation: ops.Quantize, traits: Traits) -> None:
        super().__init__(operation, traits)
        self.width = self.chunk_width(operation.scheme)
        # The block length to compile for (0 for a whole row), and whether it outgrows a walk.
        length = traits.group or traits.length
        if operation.scheme.is_per_tensor:
            self.group, self.is_long = 0, False
        elif traits.is_tiled:
            self.group, self.is_long = length, not 0 < length <= TILE
        else:
            self.group, self.is_long = traits.group, length > LONGEST_ROW_BLOCK
        self.needs_block_statistics = self.is_long and not operation.search
        is_norm = "weight" in operation.inputs and "row_factors" not in operation.inputs
        self.norm_walk = self._walk_whole_rows() if is_norm else None
        self.needs_row_factors = is_norm and not self.norm_walk

    def _walk_whole_rows(self) -> RowWalk | None:
        """The walk with which the cast finds a norm's factors itself, if it can hold a row."""
        operation, traits = self.operation, self.traits
        if traits.is_tiled or operation.axes != (-1,) or operation.search:
            return None
        if traits.is_stacked and operation.measures_tensor:  # Each small team would write an amax.
            return None
        if max(traits.length, traits.group) > LONGEST_ROW_BLOCK:
            return None
        values, most_threads = WORKLOADS["norm"]
        values = WORKLOADS["small"][0] if traits.is_small else values
        walk = self.walk_rows(
            "quantize", self.width, self.group, not operation.scheme.is_per_tensor
        )
        return walk.holding_rows(traits.length, values * 2 // self.itemsize, most_threads)

    @functools.cached_property
    def row_factors(self) -> Pass:
        """A norm's own pass. A team loops along each row, so that its sum has one order."""
        chunks = 32 * 2 // self.itemsize // 8
        team = min(1 << (ceil_div(self.traits.length or 1, 8 * chunks) - 1).bit_length(), THREADS)
        walk = RowWalk(THREADS, team, chunks, 1, 8, 0, False, loops=True)
        operands = [*(name for name in self.operation.strided if name != "weight"), "row_factors"]
        return self.define("factor", walk, 8, operands, {"HADAMARD": 0})

    @functools.cached_property
    def transformed_amax(self) -> Pass:
        """The amax of rotated or fused values. It walks as the cast will, to see runs and rows."""
        operands = _measuring_operands(self.operation)
        if self.norm_walk:  # The same sums in the same order give the very same values.
            return self.define(
                "measure", self.norm_walk, self.width, operands, {"GROUP": self.group}
            )
        walk = TileWalk(TILE // 16) if self.traits.is_tiled else self.walk_rows("measure", 16, 0)
        return self.define("measure", walk, 16, operands, {})

    @functools.cached_property
    def block_statistics(self) -> Pass:
        """The pass that measures blocks which are too long for a team or a tile."""
        operands = _measuring_operands(self.operation)
        constants = {"GROUP": self.group, "LONG_BLOCKS": True}
        return self.define("measure", self._walk("measure"), self.width, operands, constants)

    @functools.cached_property
    def cast(self) -> Pass:
        operation, scheme = self.operation, self.operation.scheme
        stage, walk = "quantize", self.norm_walk or self._walk("quantize")
        if self.is_long and operation.search:  # One team loops over a block for each candidate.
            chunks = search.SUMMED_IN_PAIRS // THREADS // self.width
            stage = "search"
            walk = RowWalk(THREADS, THREADS, chunks, 1, self.width, self.group, True, loops=True)
        constants = {
            **format_constants(self.plans[0]),
            "SQUARE": scheme.is_square,
            **rule_constants(scheme),
            "SUMMED_IN_PAIRS": search.SUMMED_IN_PAIRS,
            "GROUP": self.group,
            "LONG_BLOCKS": self.needs_block_statistics,
            "SEARCHES": operation.search,
            "TURNS_RESTORED": any(self.traits.turned[1:]),
        }
        operands = [name for name in operation.operands if name != "random_state"]
        operands += ["draw"] * ("tensor_index" in operands and not {"seed", "draw"} & {*operands})
        is_measured = self.needs_block_statistics or operation.measures_tensor
        if is_measured and "statistics" not in operands:
            operands.append("statistics")
        return self.define(stage, walk, self.width, operands, constants, scheme.rule)

    @functools.cached_property
    def draw(self) -> Pass:
        """The pass that copies a `RandomState` and advances it."""
        operands = ("random_state", "draw", *["noop"] * ("noop" in self.operation.inputs))
        return plain_pass("draw", self.operation, 0, {"THREADS": THREADS}, operands)

    def _walk(self, stage: str) -> RowWalk | TileWalk:
        group, width = self.group, self.width
        if not self.traits.is_tiled:
            whole_blocks = not self.is_long and not self.operation.scheme.is_per_tensor
            return self.walk_rows(stage, width, group, whole_blocks)
        if self.is_long or not group:
            return TileWalk(math.gcd(group, TILE) // width)
        span = TILE // group * group  # How much of a tile is used along a side's blocks.
        rows, columns = (span if self.axes[side] else TILE for side in ("turned", "straight"))
        return TileWalk(group // width, rows, columns)


cast_passes = _cached(CastPasses)


@_cached
def dequantize(operation: ops.Dequantize, traits: Traits) -> Pass:
    builder = PassBuilder(operation, traits)
    width = builder.chunk_width(operation.scheme)
    walk = TileWalk() if traits.is_tiled else builder.walk_rows("dequantize", width, 0)
    constants = {**format_constants(builder.plans[0]), "GROUP": traits.group}
    return builder.define("dequantize", walk, width, operation.operands, constants)


@_cached
def rotate(operation: ops.Rotate, traits: Traits) -> Pass:
    builder = PassBuilder(operation, traits)
    walk = builder.walk_rows("rotate", 16, 0)
    constants = {"INVERSE": operation.is_inverse, "AS_QUANTIZED": not operation.restored}
    return builder.define("rotate", walk, 16, operation.operands, constants)


@_cached
def by_chunks(operation: ops.Operation, traits: Traits) -> Pass:
    """A thread has loads from several rows under way, so one chunk at a time is enough."""
    stage = {ops.SumRows: "sum", ops.DotRows: "dot", ops.SwigluGradient: "ungate"}[type(operation)]
    walk = RowWalk(THREADS // 2, 32, 1, 1, 8, 0, False, loops=stage == "dot")
    constants = {"PICK_COUNT": getattr(operation, "count", 1)}
    return PassBuilder(operation, traits).define(stage, walk, 8, operation.operands, constants)


@_cached
def transpose_codes(operation: ops.TransposeCodes, traits: Traits) -> Pass:
    builder = PassBuilder(operation, traits)
    constants = format_constants(builder.plans[0])
    return builder.define("transpose", TileWalk(), 16, operation.operands, constants)


@_cached
def round_with_feedback(operation: ops.RoundWithFeedback) -> Pass:
    """A warp to a thread block spreads a few thousand rows over all multiprocessors."""
    (plan,) = operation.plans((0, 0, 0))
    constants = format_constants(plan) | {"GROUP": plan.scheme.block_columns or 0}
    constants |= {"THREADS": 32, "MOST_COLUMNS": operation.MOST_COLUMNS}
    return plain_pass("round_with_feedback", operation, 3, constants)


def plain_pass(
    name: str,
    operation: ops.Operation,
    size_count: int,
    constants: Constants,
    operands: tuple[str, ...] = (),
) -> Pass:
    """A kernel that needs no walk. It takes all the operation's operands, unless given others."""
    operands = operands or operation.operands
    slots = [SLOT_OF.get(operand, operand) for operand in operands]
    kernel = Kernel.define(name, slots, operation.given, size_count, constants)
    return Pass(kernel, operands, threads=constants["THREADS"])
