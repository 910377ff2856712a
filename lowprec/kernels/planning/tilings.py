"""How the tensor-core kernel divides a product, chosen by a model of its time and not by trials."""

import functools
import math
from typing import Any, NamedTuple

from lowprec.core import dtypes
from lowprec.core.elements import E2M1, E4M3, E5M2, IntElement
from lowprec.core.layout import ceil_div, round_up
from lowprec.core.operations import Multiply
from lowprec.kernels.planning.gpu import Gpu

FEEDERS = 128  # The threads that only copy stages to shared memory.
LONGEST = 1 << 30  # Positions along x are 32-bit counts of bytes.
_PAIRED_ELEMENTS = IntElement(4), IntElement(8), E2M1, E4M3, E5M2  # See `cuda.products.pairs`.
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
]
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


class Staging(NamedTuple):
    """How a row's scales, or its offsets, are copied for one stage."""

    pitch: int = 0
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


def group_of(operation: Multiply) -> int:
    """A block's length, or 0 where one scale for each row can wait until the end."""
    scheme = operation.b.scheme
    return min(scheme.block_columns or LONGEST * scheme.has_offset, LONGEST)


def suits_tensor_cores(operation: Multiply, length: int, gpu: Gpu) -> bool:
    scheme = operation.b.scheme
    has_whole_steps = group_of(operation) % 32 == 0 or scheme.has_global_scale
    return (
        gpu.capability >= 80
        and dtypes.itemsize(operation.dtype) == 2
        and operation.b.axis == -2
        and scheme.element in _PAIRED_ELEMENTS
        and has_whole_steps
        and length < LONGEST
    )


class Fitted(NamedTuple):
    """A tiling as it suits one operation and GPU."""

    tiling: Tiling
    shared_bytes: int
    resident_blocks: int
    constants: tuple[tuple[str, Any], ...]


def _scales_weights(operation: Multiply, tokens: int) -> bool:
    """Whether scales multiply the weights, and not the sums.

    A one-byte scale times a code is exact, unless it is subnormal in bfloat16. int4's is rounded,
    so it needs a result that is rounded as much, and too many tokens for a second set of sums.
    """
    scheme = operation.b.scheme
    if scheme.scale_storage == "uint8":
        return operation.dtype == "bfloat16" or scheme.has_global_scale
    is_rounded = operation.dtype == operation.product == "bfloat16"
    return is_rounded and scheme.element.bits == 4 and group_of(operation) > 0 and tokens >= 32


def most_packed_tokens(operation: Multiply, gpu: Gpu) -> int:
    """The count of tokens beyond which dequantizing for a dense 16-bit product is quicker."""
    is_best_case = operation.b.scheme.element.bits == 4 and _scales_weights(operation, 128)
    return 768 if gpu.has_warpgroups and is_best_case else 320


class _Stages(NamedTuple):
    depth: int
    number: int
    scales: Staging
    offsets: Staging
    shared_bytes: int  # The size of the CUDA text's `Shared`.


def _stages(
    operation: Multiply, tiling: Tiling, depth: int, gpu: Gpu, groups: int | None
) -> _Stages:
    """As many pipeline stages of this depth as fit in shared memory."""
    scheme, group = operation.b.scheme, group_of(operation)
    is_compact = operation.b.scale_layout == "compact" or not scheme.has_gemm_layout

    def staged(size: int) -> Staging:
        alignment = 0 if groups is None else math.gcd(16, groups * size) if is_compact else 4
        return Staging.of(size, group, depth, alignment)

    scales = staged(dtypes.itemsize(scheme.scale_storage)) if group else Staging()
    offsets = staged(4) if scheme.has_offset else Staging()
    unit = 1024 if tiling.by_warpgroups else 128
    row_bytes = depth * scheme.element.bits // 8 + scales.pitch + offsets.pitch
    stage = round_up(tiling.tokens * depth * 2 + tiling.rows * row_bytes + (not group), unit)
    sums = round_up(4 * tiling.warps_deep * tiling.tokens * (tiling.rows + 4), unit)
    for number in range(tiling.stages, 0, -1):
        shared = max(number * stage, sums) + round_up(8 * tiling.rows + 12 * number, unit)
        if shared <= gpu.shared_bytes:
            break
    return _Stages(depth, number, scales, offsets, shared)


def _registers(tiling: Tiling, scales_sums: bool, has_offset: bool) -> int:
    """About how many registers a worker thread needs for its sums and weights."""
    row_tiles = tiling.rows // tiling.warps_down // 16
    sums = row_tiles * (1 + scales_sums) + (scales_sums and has_offset)
    weights = row_tiles * (32 if tiling.by_warpgroups else 16)
    return 4 * ceil_div(tiling.tokens, 8) * sums + weights + 16


def _fit(operation: Multiply, tiling: Tiling, gpu: Gpu, groups: int | None) -> Fitted | None:
    group, bits = group_of(operation), operation.b.scheme.element.bits
    scales_weights = _scales_weights(operation, tiling.tokens)
    scales_sums = group > 0 and not scales_weights
    if scales_sums and tiling.has_one_set_of_sums:
        return None
    run = math.gcd(128 // bits, group // 4 * scales_sums)

    registers = _registers(tiling, scales_sums, operation.b.scheme.has_offset)
    at_launch = min(512 // ceil_div(tiling.threads, 128) // 8 * 8, 255)
    kept, taken = _SHARED_REGISTERS if tiling.by_warpgroups and registers > 144 else (0, 0)
    if registers + 24 * (not tiling.by_warpgroups) > (taken or at_launch):  # Warps load x too.
        return None

    shallowest = max(128, 4 * run * tiling.warps_deep)
    depth = max(tiling.depth if tiling.by_warpgroups else tiling.depth * 4 // bits, shallowest)
    stages = _stages(operation, tiling, depth, gpu, groups)
    while stages.number < min(tiling.stages, 3) and stages.depth > shallowest:
        stages = _stages(operation, tiling, stages.depth // 2, gpu, groups)
    depth, number, scales, offsets, shared = stages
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
        "GROUP": group,
        "SCALES_WEIGHTS": scales_weights,
        "SCALE_PITCH": scales.pitch,
        "SCALE_ALIGNMENT": scales.alignment,
        "SKEWED": scales.is_skewed,
        "OFFSET_PITCH": offsets.pitch,
        "OFFSET_ALIGNMENT": offsets.alignment,
        "FEEDER_REGISTERS": kept,
        "WORKER_REGISTERS": taken,
    }
    return Fitted(tiling._replace(depth=depth), shared, resident, tuple(constants.items()))


@functools.lru_cache(maxsize=1024)
def fitting(operation: Multiply, gpu: Gpu, groups: int | None) -> list[Fitted]:
    """The tilings that fit. `groups` is a row's scales modulo 16, or None if misaligned."""
    tilings = _FOR_FEW_TOKENS + (_BY_WARPGROUPS if gpu.has_warpgroups else _BY_WARPS)
    return [fitted for tiling in tilings if (fitted := _fit(operation, tiling, gpu, groups))]


def choose(
    candidates: list[Fitted], bits: int, sizes: tuple[int, int, int, int], gpu: Gpu
) -> tuple[Fitted, int]:
    """The tiling with the least modelled time, and how many thread blocks split the length."""
    experts, tokens, length, rows = sizes
    busy = max(min(experts, tokens), 1)
    each = tokens if experts == 1 else min(ceil_div(3 * tokens, 2 * busy), tokens)  # Unevenly.
    reading = busy * rows * length * bits / 8 / 3.1e6

    def microseconds(choice: tuple[Fitted, int]) -> float:
        """Fitted to an H100. A token costs as much as a 4-bit row, until the products bind."""
        (tiling, _, resident, _), split = choice
        blocks = busy * ceil_div(each, tiling.tokens) * ceil_div(rows, tiling.rows) * split
        # Clusters of four leave some multiprocessors over.
        turns = math.ceil(blocks / (gpu.multiprocessors * (0.9 if split > 2 else 1)))
        positions = ceil_div(ceil_div(length, tiling.depth), split) * tiling.depth
        pace = 1.8e-5 * (1 + (tiling.tokens / 150) ** 2)
        summing = positions * (tiling.rows * bits / 4 + tiling.tokens) * pace
        ending = 0.3 + 1.1e-4 * tiling.rows * tiling.tokens + 1.2 * math.log2(split)
        # Memory is not kept busy while the first stages fill, nor as one block follows another.
        idling = tiling.rows / 200 + 1.2 * max(turns / resident - 1, 0)
        return max(turns * summing, reading) + turns * ending + idling

    useful = [fitted for fitted in candidates if fitted.tiling.tokens < max(2 * each, 16)]
    splits = (1, 2, 4) if gpu.has_warpgroups else (1,)
    choices = [(fitted, split) for split in splits for fitted in useful or candidates]
    return min(choices, key=microseconds)
