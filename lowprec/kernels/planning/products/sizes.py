"""A product's sizes as the kernels count them, and the text that describes its operands."""

import functools
import itertools
import math
import struct
from typing import NamedTuple

from lowprec.core.layout import FIELD_NAMES, Plan, Shape, ceil_div, contiguous_strides, row_stride
from lowprec.core.operations import Factor, Multiply
from lowprec.core.tasks import Task
from lowprec.kernels.planning.geometry import Axis, divisor, merged
from lowprec.kernels.planning.source import SIDES, SLOT_OF, Kernel
from lowprec.kernels.planning.text import (
    Constants,
    dtype_constant,
    format_constants,
    rule_constants,
)


class Sizes(NamedTuple):
    """Each matrix of the batch is `[tokens, length]` by `[rows, length]`."""

    batch: tuple[Axis, ...]  # Each dimension, with the steps of a and of b in matrices.
    experts: int  # Those among which offsets divide the tokens, or else 1.
    tokens: int
    length: int
    rows: int

    @classmethod
    def of(cls, operation: Multiply, shape: Shape) -> "Sizes":
        a, b = operation.operand_shapes(shape)
        *leading, length = a
        if operation.has_offsets:
            batch = ((shape[0], (0, 0)),) * operation.divides_length
            return cls(batch, 1 if batch else shape[0], a[0], length, b[-1])
        # Matrices of a that meet the same one of b are only more tokens.
        pairs = [*itertools.zip_longest(leading[::-1], (1, *b[-3::-1]), fillvalue=1)][::-1]
        tokens = 1
        while pairs and pairs[-1][1] == 1:
            tokens *= pairs.pop()[0]
        if not pairs:
            return cls((), 1, tokens, length, b[-1])
        steps = zip(*map(contiguous_strides, zip(*pairs, strict=True)), strict=True)
        axes = [
            (m if n == 1 else n, (a_step * (m != 1), b_step * (n != 1)))
            for (m, n), (a_step, b_step) in zip(pairs, steps, strict=True)
        ]
        return cls(tuple(merged(axes)), 1, tokens, length, b[-1])

    @property
    def matrices(self) -> int:
        return math.prod([size for size, _ in self.batch])

    @property
    def spread(self) -> tuple[int, int]:
        """About how many matrices or experts have tokens, and how many a busy one has."""
        if self.experts == 1:
            return self.matrices, self.tokens
        busy = max(min(self.experts, self.tokens), 1)
        return busy, min(ceil_div(3 * self.tokens, 2 * busy), self.tokens)

    def tiles(self, operation: Multiply, tile_tokens: int, tile_rows: int) -> int:
        """At most, since each expert, and what lies past the last, may leave a part of a turn."""
        turns = ceil_div(self.tokens, tile_tokens)
        if operation.has_offsets and not operation.divides_length:
            turns = min(turns + self.experts, self.tokens)
        return self.matrices * turns * ceil_div(self.rows, tile_rows)


def pack_product(
    task: Task, sizes: Sizes, tile_tokens: int, tile_rows: int, tokens: range | None = None
) -> bytes:
    """The CUDA text's `Product`, after its operands. A launch may take only some `tokens`."""
    tokens = tokens or range(sizes.tokens)
    operation, plan = task.operation, task.plans[0]
    assert isinstance(operation, Multiply)
    experts = task.shape[0] if operation.has_offsets else math.prod(plan.data.shape[:-2])
    numbers = [*divisor(ceil_div(sizes.rows, tile_rows))]
    numbers += [*divisor(ceil_div(len(tokens), tile_tokens)), sizes.tokens, sizes.rows]
    numbers += [sizes.length, experts, tokens.start]
    numbers += [token_stride(task), sizes.rows * operation.is_bias_stacked]
    numbers += _extent(plan, operation.b)
    numbers += _extent(task.plans[1], operation.a) if isinstance(operation.a, Factor) else [0] * 8
    for size, steps in sizes.batch[::-1] or [(1, (0, 0))]:
        numbers += [*divisor(size), *steps]
    return struct.pack(f"{len(numbers)}Q", *numbers)


def token_stride(task: Task) -> int:
    if "x" not in task.strides:
        return task.plans[1].data.shape[-1]
    stride = row_stride(task.fields["x"].shape, task.strides["x"])
    assert stride is not None, "the caller copies an x whose rows are not evenly spaced"
    return stride


def _extent(plan: Plan, factor: Factor) -> list[int]:
    """The CUDA text's `Extent`. Nothing is divided by zero, even where there are no lines."""
    *leading, line_bytes = plan.data.shape
    lines, grid = [size or 1 for size in leading] or [1], plan.grid
    divisors = *divisor(lines[-1]), *divisor(math.prod(lines[factor.stacked_dims :]))
    return [*divisors, line_bytes, grid.columns, grid.padded_rows, grid.padded_columns]


def _factor_constants(plan: Plan, side: str) -> Constants:
    slots = {f"{name}_slot".upper(): f"{side}_{name}".upper() for name in FIELD_NAMES}
    return format_constants(plan) | slots | {"GROUP": plan.scheme.block_columns or 0}


@functools.lru_cache(maxsize=4096)
def define(
    name: str,
    operation: Multiply,
    batch_dims: int,
    size_bytes: int,
    constants: tuple[tuple[str, object], ...],
    instruction: str = "",
) -> Kernel:
    """`constants` add to those of the operands, or replace them."""
    a, b = operation.a, operation.b
    coded = a if isinstance(a, Factor) else operation.casts_to
    plans = [side.plan((0, 0)) for side in (b, coded or b)]  # The text always has a second.
    shared, second = map(_factor_constants, plans, SIDES)
    shared |= {
        "INPUT": dtype_constant(a if isinstance(a, str) else "bfloat16"),
        "OUTPUT": dtype_constant(operation.product),
        "BATCH_DIMS": batch_dims,
        "DIVIDES_LENGTH": operation.divides_length,
        "CASTS_X": operation.casts_to is not None,
        "second": second | rule_constants(plans[1].scheme) | ({} if coded else {"GROUP": 0}),
    }
    slots = [SLOT_OF.get(operand, operand) for operand in operation.operands]
    settings = size_bytes // 8, shared | dict(constants), plans[1].scheme.rule
    kernel = Kernel.define(name, slots, operation.given, *settings)
    return kernel._replace(constants=kernel.constants + instruction)
