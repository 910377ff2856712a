"""How a product with a dense x is divided, chosen by a model of its time and not by trials."""

import functools
import math
from typing import Any, NamedTuple

from lowprec.core import dtypes
from lowprec.core.elements import TableElement
from lowprec.core.layout import ceil_div, round_up
from lowprec.core.operations import Multiply
from lowprec.kernels.cuda.products.instructions import queue_product
from lowprec.kernels.planning.gpu import Gpu
from lowprec.kernels.planning.products.arithmetic import (
    LONGEST,
    MANY_TOKENS,
    Arithmetic,
    arithmetic_for,
    group_of,
    is_across,
    shares_tensor_scale,
    shortest_run,
)
from lowprec.kernels.planning.products.pairings import PTX_TYPES
from lowprec.kernels.planning.products.sizes import Sizes

FEEDERS = 128  # The threads that only copy stages to shared memory.
_SHARED_REGISTERS = (88, 208)  # What feeders keep, and what each of two warpgroups can then take.


class Tiling(NamedTuple):
    """The constants of `cuda.products.tensor_cores`. `depth` and `stages` are upper limits."""

    tokens: int
    rows: int
    warps_down: int
    warps_deep: int
    depth: int
    stages: int
    by_warpgroups: bool = False
    has_one_set_of_sums: bool = False  # It would spill the second, which scaling sums takes.
    longest: int = LONGEST  # Of the lines that it suits.

    @property
    def threads(self) -> int:
        return FEEDERS + 32 * self.warps_down * self.warps_deep


# The fastest of some hundreds on an H100. Tall tiles read x less often; short ones fill the GPU.
# Of two that the model cannot tell apart, the first is taken if its registers and memory fit.
_FOR_FEW_TOKENS = [
    Tiling(1, 16, 1, 4, 1024, 3),
    Tiling(1, 64, 2, 4, 512, 4),
    Tiling(1, 224, 7, 2, 512, 5),
    *(Tiling(tokens, 32, 1, 4, 512, 4) for tokens in (8, 16)),
    *(Tiling(tokens, 64, 2, 2, 512, 3) for tokens in (8, 16)),
    Tiling(8, 64, 2, 2, 512, 2),
    Tiling(16, 128, 4, 2, 512, 2),
    Tiling(16, 224, 14, 1, 512, 4, has_one_set_of_sums=True),
    *(Tiling(tokens, 224, 7, 2, 512, 5) for tokens in (8, 16)),
    Tiling(16, 224, 7, 1, 512, 5),
    Tiling(8, 128, 8, 1, 128, 2, longest=128),  # As for keys: blocks overlap, where stages cannot.
]
# Stages of 8-bit codes are half as deep, so where each multiprocessor has one tile it needs more.
_FOR_BYTES = [Tiling(tokens, 64, 2, 2, 512, 5) for tokens in (8, 16)]
_BY_WARPGROUPS = [
    Tiling(32, 64, 4, 2, 512, 4, True),
    Tiling(32, 128, 8, 1, 256, 5, True),
    Tiling(32, 256, 8, 1, 256, 4, True),
    Tiling(64, 64, 4, 2, 256, 5, True),
    Tiling(64, 128, 8, 1, 256, 4, True),
    Tiling(64, 256, 16, 1, 256, 3, True),
    Tiling(64, 256, 8, 1, 256, 4, True),
    Tiling(128, 128, 8, 1, 128, 5, True),
    Tiling(128, 256, 8, 1, 128, 4, True),
]
_BY_WARPS = [Tiling(32, 64, 2, 2, 256, 4), Tiling(64, 128, 4, 1, 128, 4)]
# Where x has digits, and so each token several columns.
_FOR_DIGITS = [
    Tiling(16, 128, 8, 1, 256, 4, True),
    Tiling(16, 256, 8, 1, 256, 4, True),
    Tiling(8, 64, 4, 2, 256, 4),
    Tiling(8, 128, 8, 1, 256, 4),
    Tiling(16, 128, 8, 1, 128, 4),
]
# Where blocks run across the rows, so that a tile should take long pieces of its lines.
_ACROSS = [
    *(Tiling(tokens, 128, 4, 4, 256, 5) for tokens in (1, 8, 16)),
    *(Tiling(tokens, 256, 8, 2, 256, 4) for tokens in (8, 16)),
    Tiling(8, 128, 4, 2, 128, 4),
    Tiling(32, 128, 4, 2, 128, 4),
    *(Tiling(tokens, 128, 4, 2, 128, 5, True) for tokens in (32, 64, 128)),
    *(Tiling(tokens, 256, 8, 1, 128, 4, True) for tokens in (32, 64, 128)),
]


class Staging(NamedTuple):
    """How a line's scales, or its offsets, are copied for one stage."""

    reach: int = 0  # In bytes.
    alignment: int = 4
    is_skewed: bool = False

    @classmethod
    def of(cls, size: int, group: int, depth: int, row_alignment: int) -> "Staging":
        """Each scale is `size` bytes. A `row_alignment` of 0 says that the array is misaligned."""
        is_regular = depth % group == 0
        count = depth // group if is_regular else 1 if group % depth == 0 else depth // group + 2
        if not row_alignment:
            return cls(round_up(count * size, 4), 4 if size == 4 else 1)
        alignment = math.gcd(row_alignment, count * size if is_regular else size)
        if alignment >= 4:
            return cls(count * size, alignment)
        return cls(round_up(count * size + 4 - size, 4), 4, True)

    @property
    def pitch(self) -> int:
        return self.reach + 16 * (self.reach > 0 and self.reach % 64 == 0)


def suits_tensor_cores(operation: Multiply, longest: int, gpu: Gpu) -> bool:
    is_shared = shares_tensor_scale(operation)
    return gpu.capability >= 80 and operation.dtype != "float64" and is_shared and longest < LONGEST


class Fitted(NamedTuple):
    """A tiling as it suits one operation and GPU."""

    tiling: Tiling
    shared_bytes: int
    resident_blocks: int
    constants: tuple[tuple[str, Any], ...]
    instruction: str
    arithmetic: Arithmetic


def most_packed_tokens(operation: Multiply, gpu: Gpu) -> float:
    """The count of tokens beyond which dequantizing for a dense product is quicker."""
    dtype, b = operation.dtype, operation.b
    if dtype == "float32" or dtype != operation.product or dtype not in ("bfloat16", b.dtype):
        return math.inf  # That product would be in float32, which never catches up.
    arithmetic = arithmetic_for(operation, MANY_TOKENS)
    is_best_case = b.scheme.element.bits <= 4 and arithmetic.scales_weights
    most = 512 if isinstance(b.scheme.element, TableElement) else 768  # Lookups are slower.
    return (most if gpu.has_warpgroups and is_best_case else 320) // arithmetic.passes


class _Stages(NamedTuple):
    depth: int
    number: int
    code_pitch: int  # In pieces of 16 bytes.
    scales: Staging
    offsets: Staging
    shared_bytes: int  # The size of the CUDA text's `Shared`.


def _x_span(operation: Multiply, depth: int) -> int:
    """The positions in a stage that share a scale of a coded x, or 0 if none goes on the sums."""
    if not (operation.casts_to and arithmetic_for(operation, 1).scales_sums):
        return 0
    return math.gcd(depth, operation.casts_to.scheme.block_columns or 0)


def _stages(
    operation: Multiply, tiling: Tiling, columns: int, run: int, gpu: Gpu, groups: int | None
) -> _Stages:
    """As many pipeline stages of the tiling's depth as fit in shared memory."""
    scheme, group, depth = operation.b.scheme, group_of(operation), tiling.depth
    is_compact = operation.b.scale_layout == "compact" or not scheme.has_gemm_layout
    lines, reach = (depth, tiling.rows) if is_across(operation) else (tiling.rows, depth)

    def staged(size: int) -> Staging:
        alignment = 0 if groups is None else math.gcd(16, groups * size) if is_compact else 4
        return Staging.of(size, group, reach, alignment)

    bits = scheme.element.bits
    pitch = reach * bits // 128
    if is_across(operation) or bits % 4:  # Padded to an odd count of what a lane reads at once.
        unit = 2 if run * bits % 64 == 0 and not is_across(operation) else 1
        pitch += (unit - pitch) % (2 * unit)
    scales = staged(dtypes.itemsize(scheme.scale_storage)) if group else Staging()
    offsets = staged(4) if scheme.has_offset else Staging()
    unit = 1024 if tiling.by_warpgroups else 128
    line_bytes = 16 * pitch + scales.pitch + offsets.pitch
    span = _x_span(operation, depth)
    x_bytes = columns * (2 * depth + (span and 8 * depth // span))
    stage = round_up(x_bytes + lines * line_bytes + (not group), unit)
    sums = round_up(4 * tiling.warps_deep * columns * (tiling.rows + 4), unit)
    for number in range(tiling.stages, 0, -1):
        rest = 8 * (tiling.rows + ceil_div(tiling.tokens, 2)) + 12 * number
        shared = max(number * stage, sums) + round_up(rest, unit)
        if shared <= gpu.shared_bytes:
            break
    return _Stages(depth, number, pitch, scales, offsets, shared)


def _registers(operation: Multiply, tiling: Tiling, arithmetic: Arithmetic) -> int:
    """About how many registers a worker thread needs for its sums and weights."""
    row_tiles = tiling.rows // tiling.warps_down // 16
    sums = row_tiles * (1 + (arithmetic.scales_sums or operation.dtype == "float32"))
    sums += arithmetic.scales_sums and operation.b.scheme.has_offset
    weights = row_tiles * (
        (32 if tiling.by_warpgroups else 16) + 16 * (arithmetic.weight_digits > 1)
    )
    return 4 * ceil_div(tiling.tokens * arithmetic.x_digits, 8) * sums + weights + 16


def _fit(operation: Multiply, tiling: Tiling, gpu: Gpu, groups: int | None) -> Fitted | None:
    group, element = group_of(operation), operation.b.scheme.element
    arithmetic = arithmetic_for(operation, tiling.tokens)
    columns = tiling.tokens * arithmetic.x_digits
    if columns > 128 or (tiling.by_warpgroups and not gpu.has_warpgroups):
        return None
    if arithmetic.scales_sums and tiling.has_one_set_of_sums:
        return None
    span = math.gcd(group * arithmetic.scales_sums, _x_span(operation, tiling.depth))
    run = math.gcd(16 if element.bits == 8 else 32, span // 4)
    if is_across(operation):
        run = 8
    elif arithmetic.weight_digits > 1:  # Its steps are long to compile.
        run = shortest_run(element.bits)

    registers = _registers(operation, tiling, arithmetic)
    at_launch = min(512 // ceil_div(tiling.threads, 128) // 8 * 8, 255)
    may_share = tiling.by_warpgroups and tiling.threads == 3 * FEEDERS
    kept, taken = _SHARED_REGISTERS if may_share and registers > 144 else (0, 0)
    if registers + 24 * (not tiling.by_warpgroups) > (taken or at_launch):  # Warps load x too.
        return None

    shallowest = max(128, 4 * run * tiling.warps_deep)
    is_halved = element.bits > 6 and not tiling.by_warpgroups
    tiling = tiling._replace(depth=max(tiling.depth // (1 + is_halved), shallowest))
    stages = _stages(operation, tiling, columns, run, gpu, groups)
    while stages.number < min(tiling.stages, 3) and stages.depth > shallowest:
        tiling = tiling._replace(depth=stages.depth // 2)
        stages = _stages(operation, tiling, columns, run, gpu, groups)
    depth, number, code_pitch, scales, offsets, shared = stages
    if number < 2:
        return None

    by_registers = 1 if tiling.by_warpgroups else at_launch // (registers + 16)
    resident = max(min(gpu.resident_blocks(shared), by_registers), 1)
    constants = {
        "THREADS": tiling.threads,
        "RESIDENT_BLOCKS": resident,
        "SHARED_BYTES": shared,
        "TOKENS": tiling.tokens,
        "ROWS": tiling.rows,
        "WARPS_DOWN": tiling.warps_down,
        "WARPS_DEEP": tiling.warps_deep,
        "BY_WARPGROUPS": tiling.by_warpgroups,
        "DEPTH": depth,
        "STAGES": number,
        "RUN": run,
        "X_SPAN": _x_span(operation, depth),
        "GROUP": group,
        "ACROSS_ROWS": is_across(operation),
        "CODE_PITCH": code_pitch,
        "SCALE_REACH": scales.reach,
        "SCALE_ALIGNMENT": scales.alignment,
        "SKEWED": scales.is_skewed,
        "OFFSET_REACH": offsets.reach,
        "OFFSET_ALIGNMENT": offsets.alignment,
        "FEEDER_REGISTERS": kept,
        "WORKER_REGISTERS": taken,
        **arithmetic.constants(operation),
    }
    kind = PTX_TYPES[arithmetic.operand]
    instruction = queue_product(columns, kind, kind, True) if tiling.by_warpgroups else ""
    return Fitted(tiling, shared, resident, tuple(constants.items()), instruction, arithmetic)


@functools.lru_cache(maxsize=1024)
def fitting(operation: Multiply, gpu: Gpu, groups: int | None) -> list[Fitted]:
    """The tilings that fit. `groups` is a line's scales modulo 16, or None if misaligned."""
    tilings = _FOR_FEW_TOKENS + (_BY_WARPGROUPS if gpu.has_warpgroups else _BY_WARPS)
    tilings = _FOR_BYTES * (operation.b.scheme.element.bits > 6) + tilings
    tilings = _FOR_DIGITS * (arithmetic_for(operation, 1).passes > 1) + tilings
    tilings = _ACROSS if is_across(operation) else tilings
    return [fitted for tiling in tilings if (fitted := _fit(operation, tiling, gpu, groups))]


def choose(candidates: list[Fitted], bits: int, sizes: Sizes, gpu: Gpu) -> tuple[Fitted, int]:
    """The tiling with the least modelled time, and how many thread blocks split the length."""
    (busy, each), length, rows = sizes.spread, sizes.length, sizes.rows
    reading = busy * rows * length * bits / 8 / 3.1e6

    def microseconds(choice: tuple[Fitted, int]) -> float:
        """Fitted to an H100. A token costs as much as a 4-bit row, until the products bind."""
        (tiling, _, resident, _, _, arithmetic), split = choice
        columns = tiling.tokens * arithmetic.x_digits
        blocks = busy * ceil_div(each, tiling.tokens) * ceil_div(rows, tiling.rows) * split
        # Clusters of four leave some multiprocessors over.
        turns = math.ceil(blocks / (gpu.multiprocessors * (0.9 if split > 2 else 1)))
        positions = ceil_div(ceil_div(length, tiling.depth), split) * tiling.depth
        pace = 1.8e-5 * (1 + (columns / 150) ** 2)
        feeding = columns * arithmetic.x_digits  # Taking digits apart is slower than copying.
        summing = positions * (tiling.rows * bits / 4 + feeding) * pace
        ending = 0.3 + 1.1e-4 * tiling.rows * columns + 1.2 * math.log2(split)
        # Memory is not kept busy while the first stages fill, nor as one block follows another.
        idling = tiling.rows / 200 + 1.2 * max(turns / resident - 1, 0)
        return max(turns * summing, reading) + turns * ending + idling

    candidates = [fitted for fitted in candidates if length <= fitted.tiling.longest] or candidates
    useful = [fitted for fitted in candidates if fitted.tiling.tokens < max(2 * each, 16)]
    splits = (1, 2, 4) if gpu.has_warpgroups else (1,)
    choices = [(fitted, split) for split in splits for fitted in useful or candidates]
    return min(choices, key=microseconds)
