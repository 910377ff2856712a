"""The launch that multiplies by packed weights: on the tensor cores, or else the plain kernel."""

import functools
import math
import struct
from typing import Any

from lowprec.core.layout import ceil_div, row_stride
from lowprec.core.operations import Multiply
from lowprec.core.tasks import Task
from lowprec.kernels.planning import tilings
from lowprec.kernels.planning.choice import format_constants, straight_slots
from lowprec.kernels.planning.geometry import divisor
from lowprec.kernels.planning.gpu import Gpu
from lowprec.kernels.planning.passes import Launch, Pass
from lowprec.kernels.planning.source import Kernel, dtype_constant
from lowprec.kernels.planning.walks import THREADS

_SIZES = struct.Struct("15Q")  # The CUDA text's `Product`, after its operands.


def is_quicker_packed(operation: Multiply, tokens: int, length: int, gpu: Gpu) -> bool:
    """Than dequantizing for a dense product, whose cost enough tokens make up for."""
    is_few = tokens <= tilings.most_packed_tokens(operation, gpu)
    return is_few and tilings.suits_tensor_cores(operation, length, gpu)


@functools.lru_cache(maxsize=4096)
def _define(name: str, operation: Multiply, constants: tuple[tuple[str, Any], ...]) -> Kernel:
    (plan,) = operation.plans((0,) * 4)  # No size changes a layout.
    shared = {
        **format_constants(plan),
        "INPUT": dtype_constant(operation.dtype),
        "OUTPUT": dtype_constant(operation.product),
    }
    slots = straight_slots(operation.operands)
    return Kernel.define(name, slots, operation.given, _SIZES.size // 8, shared | dict(constants))


def launches_for(operation: Multiply, task: Task, off: frozenset[str], gpu: Gpu) -> list[Launch]:
    experts, tokens, length, rows = sizes = operation.sizes(task.shape)
    if not tokens * rows:
        return []
    (plan,), stride = task.plans, row_stride(task.fields["x"].shape, task.strides["x"])
    assert stride is not None, "the caller copies an x whose rows are not evenly spaced"
    *_, lines, line_bytes = plan.data.shape

    def grid(tile_tokens: int, tile_rows: int) -> tuple[int, bytes]:
        row_tiles, turns = ceil_div(rows, tile_rows), ceil_div(tokens, tile_tokens)
        if operation.has_offsets:  # Each expert, and what lies past the last, may leave a part.
            turns = min(turns + experts, tokens)
        tensors = math.prod(plan.data.shape[: operation.b.stacked_dims])
        packed = _SIZES.pack(
            *divisor(row_tiles),
            *divisor(experts * lines // (tensors or 1) or 1),
            *(tokens, rows, length, experts, stride, rows * operation.is_bias_stacked),
            *(lines, line_bytes, plan.grid.columns, plan.grid.padded_rows),
            plan.grid.padded_columns,
        )
        return row_tiles * turns, packed

    constants: dict[str, Any]
    if not tilings.suits_tensor_cores(operation, max(length, stride), gpu):
        side = 16 if tokens <= 16 * experts else 64
        constants = {"THREADS": THREADS, "TOKENS": side, "ROWS": side}
        constants |= {"GROUP": plan.scheme.block_columns or 0, "ACROSS_ROWS": plan.axis == -1}
        kernel = _define("multiply_plainly", operation, tuple(constants.items()))
        return [Launch(Pass(kernel, operation.operands), *grid(side, side))]

    groups = None if off & {"scale", "offset"} else plan.grid.columns % 16
    candidates = tilings.fitting(operation, gpu, groups)
    fitted, split = tilings.choose(candidates, plan.scheme.element.bits, sizes, gpu)
    constants = {
        "SPLIT": split,
        "CODE_ALIGNMENT": 1 if "data" in off else math.gcd(16, line_bytes),
        "X_ALIGNMENT": 2 if "x" in off else 2 * math.gcd(8, length, stride),
        "PRODUCT_ALIGNED": "product" not in off and rows % 4 == 0,
    }
    kernel = _define("multiply_tiles", operation, (*fitted.constants, *constants.items()))
    tiles, packed = grid(fitted.tiling.tokens, fitted.tiling.rows)
    shared = fitted.shared_bytes
    if gpu.starts_early:  # Blocks would otherwise crowd onto the first multiprocessors to be free.
        each = ceil_div(tiles * split, gpu.multiprocessors)
        shared = max(shared, gpu.shared_bytes_to_admit(each))
    step = Pass(kernel, operation.operands, None, fitted.tiling.threads, True, split)
    return [Launch(step, tiles * split, packed, shared)]
