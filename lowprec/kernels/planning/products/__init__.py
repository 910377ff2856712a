"""The launch of a product, by one of the kernels in `cuda.products`."""

import math

from lowprec.core import dtypes
from lowprec.core.layout import Shape, ceil_div, round_up
from lowprec.core.operations import Factor, Multiply
from lowprec.core.tasks import Task
from lowprec.kernels.planning.gpu import Gpu
from lowprec.kernels.planning.passes import Launch, Pass
from lowprec.kernels.planning.products import persistent, tilings
from lowprec.kernels.planning.products.arithmetic import is_across
from lowprec.kernels.planning.products.pairings import NATIVE, pairings_of
from lowprec.kernels.planning.products.sizes import Sizes, define, pack_product, token_stride
from lowprec.kernels.planning.walks import THREADS

# Counts of one matrix's tokens, as measured on an H100.
MOST_AS_X = 16  # Up to it, the codes of a are quicker through the kernel for a dense x.
FEWEST_PERSISTENT = 256  # From it on, a dense x may be quicker through the persistent kernel.
_MOST_BY_SHORT_SPANS = 32  # Beyond it, scaling every step's sum takes longer than dequantizing a.
_MOST_CAST = 8  # Every thread block casts them all, which soon takes longer than a launch.
_MOST_MEASURED = 1 << 16  # Values of a, if every thread block must find their rows' amaxes.
_MOST_UNPADDED = 128  # Beyond it, padding lines for tensor copies takes less than doing without.


def obstacle_to_both(operation: Multiply, shape: Shape) -> str | None:
    """Why Hopper cannot multiply two results as they are stored, or None if it can."""
    assert isinstance(operation.a, Factor)
    if not pairings_of(operation):
        return f"there is no kernel for {operation.a.format} times {operation.b.format}"
    return None if persistent.is_countable(operation, shape) else "they are too large"


def most_cast_within(operation: Multiply, length: int, gpu: Gpu) -> int:
    """Up to how many tokens a product of two results can cast a bfloat16 a itself: `casts_to`."""
    a, b = operation.a, operation.b
    assert isinstance(a, Factor)
    is_plain = a.dtype == "bfloat16" and not (a.scheme.hadamard or b.scheme.hadamard)
    fits = gpu.has_warpgroups and a.scheme.element in NATIVE and pairings_of(operation)
    if not (is_plain and fits and 0 < length <= _MOST_MEASURED):
        return 0
    if a.scheme.block == "row":
        return min(_MOST_CAST, _MOST_MEASURED // length)
    return _MOST_CAST if a.scheme.block in ((1, 32), (1, 64), (1, 128)) else 0


def padded_length(operation: Multiply, shape: Shape) -> int | None:
    """For two results, a longer length if padding their codes to it would save time.

    No block ends before it, so the scales stay as they are. Offsets could reach into the padding,
    but find zeros there.
    """
    unit = 8 * persistent.ALIGNMENT // pairings_of(operation)[0].tall.bits
    if shape[-2] % unit == 0:
        return None
    sizes = Sizes.of(operation, shape)
    is_large = min(sizes.spread[1], sizes.rows) > _MOST_UNPADDED
    return round_up(sizes.length, unit) if is_large else None


def is_quicker_packed(operation: Multiply, shape: Shape, gpu: Gpu) -> bool:
    """Than dequantizing an operand first, whose cost enough tokens make up for."""
    sizes = Sizes.of(operation, shape)
    if isinstance(operation.a, Factor):
        has_long_spans = any(each.span == each.depth for each in pairings_of(operation))
        is_few = sizes.spread[1] <= _MOST_BY_SHORT_SPANS
        return has_long_spans or is_few or operation.product != "bfloat16"
    if not tilings.suits_tensor_cores(operation, max(sizes.length, sizes.rows), gpu):
        return False
    most = tilings.most_packed_tokens(operation, gpu)
    is_aligned = math.gcd(sizes.length, sizes.rows * is_across(operation)) % 32 == 0
    if is_aligned and _suits_many_tokens(operation, sizes, gpu):
        most = persistent.most_dense_tokens(operation)
    return sizes.tokens <= most


def _suits_many_tokens(operation: Multiply, sizes: Sizes, gpu: Gpu) -> bool:
    """Whether the persistent kernel is the quicker for a dense x, if its lines are aligned."""
    busy, tokens = sizes.spread
    if tokens < FEWEST_PERSISTENT or not gpu.has_warpgroups or not pairings_of(operation):
        return False
    if operation.b.capacity:  # Its tensor map takes the matrices of b to follow each other.
        return False
    is_small = operation.b.scheme.element.bits < 8 and busy * sizes.rows < 8192
    return tokens >= FEWEST_PERSISTENT * (2 if is_small else 1)


def _persistent_lines(
    operation: Multiply, task: Task, sizes: Sizes, off: frozenset[str], gpu: Gpu
) -> persistent.Lines | None:
    """None unless a persistent kernel takes the product."""
    a, tokens = operation.a, sizes.spread[1]
    if isinstance(a, Factor):
        is_few = a.scheme.element in NATIVE and tokens <= MOST_AS_X and not operation.divides_length
        return None if is_few else persistent.lines_of(task, off)
    if _suits_many_tokens(operation, sizes, gpu) and persistent.is_countable(operation, task.shape):
        return lines if (lines := persistent.lines_of(task, off)).are_mapped else None
    return None


def launches_for(operation: Multiply, task: Task, off: frozenset[str], gpu: Gpu) -> list[Launch]:
    sizes = Sizes.of(operation, task.shape)
    if not sizes.matrices * sizes.tokens * sizes.rows:
        return []
    if lines := _persistent_lines(operation, task, sizes, off, gpu):
        return persistent.launches_for(operation, task, sizes, lines, off, gpu)
    longest = max(sizes.length, task.plans[0].stored_shape[-1], token_stride(task))
    if tilings.suits_tensor_cores(operation, longest, gpu):
        return [_on_tensor_cores(operation, task, sizes, off, gpu)]
    side = 16 if sizes.tokens <= 16 * sizes.experts else 64
    constants = {"THREADS": THREADS, "TOKENS": side, "ROWS": side}
    constants |= {"ACROSS_ROWS": is_across(operation)}
    packed, dims = pack_product(task, sizes, side, side), len(sizes.batch)
    kernel = define("multiply_plainly", operation, dims, len(packed), tuple(constants.items()))
    return [Launch(Pass(kernel, operation.operands), sizes.tiles(operation, side, side), packed)]


def _on_tensor_cores(
    operation: Multiply, task: Task, sizes: Sizes, off: frozenset[str], gpu: Gpu
) -> Launch:
    plan, x, itemsize, dense = task.plans[0], "x", dtypes.itemsize(operation.dtype), operation
    if isinstance(operation.a, Factor):  # Its codes are decoded as they are fed.
        x, itemsize, dense = "second_data", 1, operation.casting  # It has the same tilings.
    groups = None if off & {"scale", "offset"} else plan.grid.columns % 16
    candidates = tilings.fitting(dense, gpu, groups)
    fitted, split = tilings.choose(candidates, plan.scheme.element.bits, sizes, gpu)
    x_alignment = math.gcd(16, 8 * itemsize, itemsize * sizes.length, itemsize * token_stride(task))
    constants = {
        "SPLIT": split,
        "CODE_ALIGNMENT": 1 if "data" in off else math.gcd(16, plan.data.shape[-1]),
        "X_ALIGNMENT": itemsize if x in off else x_alignment,
        "PRODUCT_ALIGNED": "product" not in off and sizes.rows % 4 == 0,
    }
    tile = fitted.tiling.tokens, fitted.tiling.rows
    packed, blocks = pack_product(task, sizes, *tile), sizes.tiles(operation, *tile) * split
    settings = len(sizes.batch), len(packed), (*fitted.constants, *constants.items())
    kernel = define("multiply_tiles", operation, *settings, fitted.instruction)
    shared = fitted.shared_bytes
    if gpu.starts_early:  # Blocks would otherwise crowd onto the first multiprocessors to be free.
        shared = max(shared, gpu.shared_bytes_to_admit(ceil_div(blocks, gpu.multiprocessors)))
    step = Pass(kernel, operation.operands, None, fitted.tiling.threads, True, split)
    return Launch(step, blocks, packed, shared)
