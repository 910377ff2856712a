"""The tiles of Hopper's persistent kernels, chosen by a model of their time and not by trials."""

import functools
import math
from typing import NamedTuple

from lowprec.core import dtypes
from lowprec.core.layout import Plan, Shape, ceil_div, round_up
from lowprec.core.operands import field_operand
from lowprec.core.operations import Multiply
from lowprec.core.tasks import Task
from lowprec.kernels.cuda.products.instructions import queue_product
from lowprec.kernels.planning.gpu import Gpu
from lowprec.kernels.planning.passes import MAP_BYTES, Launch, Pass, TensorMap
from lowprec.kernels.planning.products.arithmetic import LONGEST, group_of
from lowprec.kernels.planning.products.pairings import PTX_TYPES, Pairing, pairings_of
from lowprec.kernels.planning.products.sizes import Sizes, define, pack_product, token_stride
from lowprec.kernels.planning.text import Constants

ALIGNMENT = 16  # Tensor copies need lines that start at multiples of these bytes.
# racecheck does not see that one lane's arrival follows its warp's barrier, so its tests set this.
EVERY_LANE_ARRIVES = False
_MAP_ALIGNMENT = 64
_LONGEST_CHAIN = (1 << 31) // 128**2 - 1  # More products of int8 could overflow an int32.
_MOST_COUNTED = 1 << 31  # Of lines, and of scales.
_WHOLE_SECTORS = 64  # Lines of another length than its multiples straddle the memory's sectors.
_WIDEST_PART = 192  # Of a tile, whose sums have registers beside its totals.
_FEWEST_FIRST_TOKENS, _LAST_TOKENS = 1024, 256  # Of two launches. The second takes at most these.
_LAUNCH_TIME, _WORTH_TWO_LAUNCHES = 4, 0.97  # In microseconds, and as a share of the time of one.
_LEAST_TIME_OF_TWO = 12  # Microseconds: `_LAUNCH_TIME`, and the least that each then takes.
_SHARED_REGISTERS = 40, 232  # What the feeding warps keep, and what two warpgroups then take.


class Tiling(NamedTuple):
    """The constants of `cuda.products.persistent`."""

    is_turned: bool
    tall: int
    wide: int
    sharers: int = 1
    split: int = 1

    @property
    def tile(self) -> tuple[int, int]:
        """The tokens and the rows of a cluster."""
        tall = self.sharers * self.tall
        return (self.wide, tall) if self.is_turned else (tall, self.wide)

    @property
    def resident(self) -> int:
        return 2 if self.tall * self.wide <= 64 * 64 else 1


# The tall and wide lines of a tile, with each way that a cluster may take it.
_ALONE, _SHARING, _HALVING, _QUARTERING = (1, 1), (2, 1), (1, 2), (1, 4)
_FOR_RESULTS = {
    **{(64, wide): (_ALONE, _HALVING, _QUARTERING) for wide in (16, 32, 64)},
    **dict.fromkeys([(64, 128), (128, 64), (128, 128)], (_ALONE, _HALVING)),
    **{(128, wide): (_ALONE, _SHARING) for wide in (192, 256)},
}
_FOR_DENSE = {(128, wide): (_ALONE, _SHARING, _HALVING) for wide in (128, 192, 256)}


def most_dense_tokens(operation: Multiply) -> int:
    """Beyond it, dequantizing is quicker. More than one load for a stage's scales slows it."""
    (pairing,), scale = pairings_of(operation), operation.b.scheme.scale_storage
    scales = pairing.depth // pairing.span
    is_one_load = scales == 1 or scales * dtypes.itemsize(scale) == 4
    if pairing.is_across:
        is_one_load = group_of(operation) % 128 == 0
    return 4096 if is_one_load else 1536


def is_countable(operation: Multiply, shape: Shape) -> bool:
    """Whether lines, scales and positions all fit 32 bits."""
    a, b = operation.operand_shapes(shape)
    lines = math.prod(a[:-1]), math.prod(b[:-2]) * b[-3 - operation.b.axis]
    scales = [math.prod(plan.scale.shape) for plan in operation.plans(shape)]
    return max(*lines, *scales) < _MOST_COUNTED and a[-1] < LONGEST


class Lines(NamedTuple):
    """Of b and then a: its lines with no box yet, and what they all start at a multiple of."""

    maps: list[TensorMap]
    alignments: list[int]

    @property
    def are_mapped(self) -> bool:
        """Whether tensor copies can bring both operands."""
        return min(self.alignments) == ALIGNMENT


def lines_of(task: Task, off: frozenset[str]) -> Lines:
    found = Lines([], [])
    for name in ("data", "x" if "x" in task.strides else "second_data"):
        (*leading, length), size = task.fields[name].shape, dtypes.itemsize(task.fields[name].dtype)
        lines, stride = math.prod(leading), token_stride(task) if name == "x" else length
        is_whole = name not in off and lines * length and stride >= length
        found.maps.append(TensorMap(name, size * length, lines, size * stride, 0, 0))
        found.alignments.append(math.gcd(ALIGNMENT, size * stride) if is_whole else 1)
    return found


class Fitted(NamedTuple):
    """A tiling as it suits one operation, with microseconds from a model of an H100."""

    pairing: Pairing
    tiling: Tiling
    summing: float  # For a stage, if the tensor cores always have work.
    waiting: float  # For a stage, if a thread block has them to itself.
    lines: float  # The wide lines' worth that a thread block copies for a stage.
    ending: float  # For a tile.


def _runs_freely(pairing: Pairing, tiling: Tiling) -> bool:
    """Whether its warpgroups lose by taking turns, and its tiles by not being shared."""
    folds = dict(pairing.constants)["FOLDS"]
    return folds and not pairing.wide.is_blocked and tiling.wide > _WIDEST_PART


def _fit(pairing: Pairing, tiling: Tiling) -> Fitted:
    _, tall, wide, sharers, split = tiling
    spans = 0 if pairing.is_dense else pairing.depth // pairing.span
    by_tall = spans * pairing.tall.is_blocked
    by_wide = spans * (pairing.wide.is_blocked and pairing.wide.block_rows == 1)
    each_by_wide = 0.55 + 0.1 * (wide > _WIDEST_PART)
    decoding = 110 * pairing.decodes + 15 * (sharers == 1 and _runs_freely(pairing, tiling))
    work = wide * (1 + 0.049 * by_tall + each_by_wide * by_wide) + decoding
    waiting = 0.1 + 0.044 * (by_tall + by_wide) + 8.2e-4 * work
    lines = tall * pairing.tall.bits / pairing.wide.bits + wide / sharers
    ending = 2.1 + tall * wide * (5.5e-5 + 2.4e-4 * math.log2(split))
    return Fitted(pairing, tiling, 1.9e-5 * tall * work, waiting, lines, ending)


@functools.lru_cache(maxsize=1024)
def fitting(operation: Multiply, is_mapped: bool) -> list[Fitted]:
    may_split = operation.divides_length or not operation.has_offsets
    return [
        _fit(pairing, Tiling(pairing.is_turned, *tile, sharers, split))
        for pairing in pairings_of(operation)
        for tile, ways in (_FOR_DENSE if pairing.is_dense else _FOR_RESULTS).items()
        for sharers, split in ways
        if (sharers == 1 or is_mapped) and (split == 1 or may_split)
    ]


def _microseconds(sizes: Sizes, gpu: Gpu, fitted: Fitted) -> float:
    """Limits that are near each other add up in part."""
    (busy, each), (pairing, tiling, summing, waiting, lines, ending) = sizes.spread, fitted
    b = pairing.tall if pairing.is_turned else pairing.wide
    reading = busy * sizes.rows * sizes.length * b.bits / 8 / 3e6
    copying = 3.2e-3 if sizes.length % _WHOLE_SECTORS else 9e-4  # For each line.
    (tokens, rows), sharers, split = tiling.tile, tiling.sharers, tiling.split
    blocks = busy * ceil_div(each, tokens) * ceil_div(sizes.rows, rows) * sharers * split
    turns = ceil_div(blocks, gpu.multiprocessors)
    missing = -each % tokens * (sizes.experts == 1)  # Such lines are slower than real ones.
    waiting /= tiling.resident if turns > 1 else 1
    stage = (summing**4 + waiting**4 + (lines * copying + 2e-3 * missing / turns) ** 4) ** 0.25
    working = turns * ceil_div(sizes.length, pairing.depth * split) * stage
    return (working**4 + reading**4) ** 0.25 + turns * ending + 0.81 * (sharers - 1)


def choose(candidates: list[Fitted], sizes: Sizes, gpu: Gpu) -> Fitted:
    """The one with the least modelled time."""
    most = max(2 * sizes.spread[1], 32)
    useful = [fitted for fitted in candidates if fitted.tiling.tile[0] < most]
    return min(useful or candidates, key=functools.partial(_microseconds, sizes, gpu))


@functools.lru_cache(maxsize=4096)
def _chosen(operation: Multiply, is_mapped: bool, gpu: Gpu, sizes: Sizes) -> tuple[Fitted, float]:
    fitted = choose(fitting(operation, is_mapped), sizes, gpu)
    return fitted, _microseconds(sizes, gpu, fitted)


def _shares(
    operation: Multiply, is_mapped: bool, gpu: Gpu, sizes: Sizes
) -> list[tuple[Fitted, range]]:
    """Each launch's tiling and tokens. A second, of small tiles, replaces a nearly empty wave."""
    coarse, chosen = _coarse(sizes), functools.partial(_chosen, operation, is_mapped, gpu)
    (whole, time), cut = chosen(coarse), (sizes.tokens - 1) // _LAST_TOKENS * _LAST_TOKENS
    may_gain = cut >= _FEWEST_FIRST_TOKENS and time > _LEAST_TIME_OF_TWO
    if may_gain and not (sizes.batch or operation.has_offsets):
        first, first_time = chosen(coarse._replace(tokens=cut))
        last, last_time = chosen(coarse._replace(tokens=coarse.tokens - cut))
        if first_time + last_time + _LAUNCH_TIME < _WORTH_TWO_LAUNCHES * time:
            return [(first, range(cut)), (last, range(cut, sizes.tokens))]
    return [(whole, range(sizes.tokens))]


def _coarse(sizes: Sizes) -> Sizes:
    """Sizes that the model hardly tells apart share a choice, which is most of the planning."""
    batch, experts, tokens, length, rows = sizes
    length = round_up(length, 128) - (length % _WHOLE_SECTORS > 0)
    return Sizes(batch, experts, round_up(tokens, 64 if tokens > 512 else 1), length, rows)


def _words(plan: Plan, depth: int) -> int:
    """If a stage's scales are one word in each line, those of how many stages a load can bring."""
    size, grid = dtypes.itemsize(plan.scale.dtype), plan.grid
    if 4 * (plan.scheme.block_columns or 0) != depth * size:
        return 0
    return math.gcd(16, size * grid.padded_columns) // 4 if grid.order == "row_major" else 1


@functools.lru_cache(maxsize=1024)
def _constants(
    pairing: Pairing, tiling: Tiling, starts_at_blocks: bool, may_chain: bool, gpu: Gpu
) -> tuple[Constants, str]:
    """Those that no alignment changes, and the instruction."""
    tall, wide = pairing.tall, pairing.wide
    has_one_scale = not (tall.is_blocked or wide.is_blocked or pairing.decodes)
    chains = may_chain and wide.dtype == "int8" and has_one_scale
    part = (
        tiling.wide
        if chains or pairing.is_dense or tiling.wide <= _WIDEST_PART
        else tiling.wide // 2
    )
    height = math.gcd(wide.block_rows, tiling.wide) if starts_at_blocks else 1
    kept, taken = _SHARED_REGISTERS if min(tiling.tall, tiling.wide) >= 128 else (0, 0)
    constants = {
        "THREADS": 2 * tiling.tall + 128,
        "RESIDENT_BLOCKS": tiling.resident,
        "SHARED_BYTES": gpu.shared_bytes_of_one_in(tiling.resident),
        **dict(zip(("TOKENS", "ROWS"), tiling.tile, strict=True)),
        "TURNED": tiling.is_turned,
        "ACROSS_ROWS": pairing.is_across,
        "TALL": tiling.tall,
        "WIDE": tiling.wide,
        "PART": part,
        "SHARERS": tiling.sharers,
        "SPLIT": tiling.split,
        "SPAN": pairing.span,
        "WIDE_HEIGHT": height,
        "CHAINS": chains,
        "RUNS_FREELY": _runs_freely(pairing, tiling),
        "ARRIVING_LANES": 32 if EVERY_LANE_ARRIVES else 1,
        "FEEDER_REGISTERS": kept,
        "WORKER_REGISTERS": taken,
        **dict(pairing.constants),
    }
    types = PTX_TYPES[tall.dtype], PTX_TYPES[wide.dtype]
    return constants, queue_product(part, *types, pairing.decodes)


def launches_for(
    operation: Multiply, task: Task, sizes: Sizes, lines: Lines, off: frozenset[str], gpu: Gpu
) -> list[Launch]:
    shares = _shares(operation, lines.are_mapped, gpu, sizes)
    return [_launch(operation, task, sizes, lines, off, gpu, *share) for share in shares]


def _launch(
    operation: Multiply,
    task: Task,
    sizes: Sizes,
    lines: Lines,
    off: frozenset[str],
    gpu: Gpu,
    fitted: Fitted,
    tokens: range,
) -> Launch:
    (maps, alignments), (pairing, tiling, *_) = lines, fitted
    tall, wide = (0, 1) if tiling.is_turned else (1, 0)
    # A tile of a starts at any token if it is one of several matrices, or an expert's.
    is_a_whole = maps[1].lines == sizes.tokens == (1, *task.plans[-1].shape)[-2]
    is_a_whole &= operation.divides_length or not operation.has_offsets
    fixed, instruction = _constants(
        pairing, tiling, is_a_whole or not tiling.is_turned, sizes.length <= _LONGEST_CHAIN, gpu
    )
    words = [0, 0]
    for side, plan in enumerate(task.plans):
        if not (pairing.is_across or field_operand("scale", side) in off):
            words[side] = _words(plan, pairing.depth)
    constants = {
        "TALL_ALIGNMENT": alignments[tall],
        "WIDE_ALIGNMENT": alignments[wide],
        "TALL_WORDS": words[tall],
        "WIDE_WORDS": words[wide],
        "PRODUCT_ALIGNED": "product" not in off and sizes.rows % 8 == 0,
    }
    packed = pack_product(task, sizes, *tiling.tile, tokens)
    packed += bytes(-(len(packed) + 8 * len(operation.operands)) % _MAP_ALIGNMENT)
    tall_box = (pairing.depth, tiling.tall) if pairing.is_across else (tiling.tall, pairing.depth)
    wide_box = tiling.wide // tiling.sharers, pairing.depth
    boxes = (tall, pairing.tall, *tall_box), (wide, pairing.wide, *wide_box)
    boxed = [
        maps[index]._replace(box_bytes=length * side.bits // 8, box_lines=count)
        if alignments[index] == ALIGNMENT
        else None
        for index, side, count, length in boxes
    ]
    name = "multiply_many_tokens" if pairing.is_dense else "multiply_results"
    settings = len(sizes.batch), len(packed) + 2 * MAP_BYTES, (*fixed.items(), *constants.items())
    kernel = define(name, operation, *settings, instruction)
    cluster = tiling.sharers * tiling.split
    clusters = sizes._replace(tokens=len(tokens)).tiles(operation, *tiling.tile)
    if tiling.split == 1:
        clusters = min(clusters, gpu.multiprocessors * tiling.resident // cluster)
    step = Pass(kernel, operation.operands, None, fixed["THREADS"], True, cluster)
    return Launch(step, clusters * cluster, packed, fixed["SHARED_BYTES"], tuple(boxed))
