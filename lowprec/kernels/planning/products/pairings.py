"""Which operands Hopper's persistent kernels multiply as they are stored, and how those meet."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from lowprec.core.elements import E2M1, E4M3, E5M2, Element, IntElement, TableElement
from lowprec.core.operations import Factor, Multiply
from lowprec.core.scheme import Scheme
from lowprec.kernels.planning.products.arithmetic import (
    MOST_TOKENS,
    arithmetic_for,
    group_of,
    holds,
    is_across,
    shares_tensor_scale,
    table_constants,
)

LINE_BYTES, STEP_BYTES = 128, 32  # Of a wide line: in a stage, and in one of its four products.
PTX_TYPES = {
    **{"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "int8": "s8"},
    **{"float16": "f16", "bfloat16": "bf16"},
}
NATIVE: dict[Element, str] = {E4M3: "float8_e4m3fn", E5M2: "float8_e5m2", IntElement(8): "int8"}
_FOLDED_POWER = 13  # It takes the largest e2m1 to the top of e5m2's range.


class Side(NamedTuple):
    """The tall or the wide operand."""

    dtype: str  # As the tensor cores take it.
    bits: int  # As it is stored.
    is_blocked: bool = False
    block_rows: int = 1


class Pairing(NamedTuple):
    is_turned: bool  # Whether b is the tall one.
    tall: Side
    wide: Side
    span: int  # How many positions have one scale on each side.
    constants: tuple[tuple[str, Any], ...]
    is_across: bool = False  # Whether the blocks of the tall one run across its rows.

    @property
    def is_dense(self) -> bool:
        return self.wide.bits == 16

    @property
    def depth(self) -> int:
        return 8 * LINE_BYTES // self.wide.bits

    @property
    def decodes(self) -> bool:
        return self.tall.bits < self.wide.bits


@functools.lru_cache(maxsize=1024)
def pairings_of(operation: Multiply) -> list[Pairing]:
    """None, or one for each operand that can be the tall one."""
    a, b = operation.a, operation.b.scheme
    if b.has_offset or a == "float64":
        return []
    across = is_across(operation)
    if isinstance(a, Factor):
        pairings = [_of_results(False, a.scheme, b), _of_results(True, b, a.scheme)]
        return [pairing for pairing in pairings if pairing and a.axis == -1 and not across]
    arithmetic, bits = arithmetic_for(operation, MOST_TOKENS), b.element.bits
    span = math.gcd(LINE_BYTES // 2, b.block_columns or 0)
    if arithmetic.passes > 1 or arithmetic.scales_sums or bits % 4 or span < STEP_BYTES // 2:
        return []
    if across and (bits != 4 or not shares_tensor_scale(operation)):
        return []
    constants = arithmetic.constants(operation) | {"FOLDS": False, "LEVEL_POWER": 0}
    constants |= {"GROUP": group_of(operation)}
    tall = Side(arithmetic.operand, bits, group_of(operation) > 0)
    span = LINE_BYTES // 2 if across else span
    return [Pairing(True, tall, Side(a, 16), span, tuple(constants.items()), across)]


def _of_results(is_turned: bool, tall: Scheme, wide: Scheme) -> Pairing | None:
    for scheme in (tall, wide):
        if scheme.has_offset or scheme.has_global_scale or (scheme.block_columns or 0) % STEP_BYTES:
            return None
    if (wide_dtype := NATIVE.get(wide.element)) is None:
        return None
    element, is_integer = tall.element, wide_dtype == "int8"
    span = math.gcd(LINE_BYTES, wide.block_columns or 0)
    # A stage's four MX scales can go into its codes, which leaves one scale for the stage.
    folds = (element, tall.scale_dtype, span) == (E2M1, "float8_e8m0fnu", LINE_BYTES)
    dtype = NATIVE.get(element) or (
        "int8" if is_integer else "float8_e5m2" if folds else "float8_e4m3fn"
    )
    levels, power = np.zeros(16, np.uint8), 0
    if element not in NATIVE:
        if element.bits != 4 or isinstance(element, TableElement) or not holds(dtype, element):
            return None
        # The CUDA text's `decode_four` halves the bytes of negative codes, so those must be even.
        power = _FOLDED_POWER if folds else int(is_integer)
        levels = np.ldexp(element.values, power).astype(dtype).view(np.uint8)
        levels[8:] //= 2
    elif (dtype == "int8") != is_integer:
        return None
    constants = {"FOLDS": folds, "IS_INTEGER": is_integer, "LEVEL_POWER": power}
    return Pairing(
        is_turned,
        Side(dtype, element.bits, bool(tall.block_columns)),
        Side(wide_dtype, 8, bool(wide.block_columns), wide.block_rows),
        span if folds else math.gcd(span, tall.block_columns or 0),
        tuple((constants | table_constants(levels)).items()),
    )
