"""How a dense x and packed weights become the 16-bit floats that the tensor cores multiply."""

import functools
import math
from typing import NamedTuple

import numpy as np

from lowprec.core.elements import E2M1, Element, TableElement, emax_of
from lowprec.core.operations import Multiply
from lowprec.kernels.planning.text import Constants, dtype_constant

LONGEST = 1 << 29  # Positions along a line are 32-bit counts of bytes.
MANY_TOKENS = 32  # From here on, the second set of sums that scaling them takes is dear.
MOST_TOKENS = 256  # A tile of these has no registers for one.
_DIGITS = {"bfloat16": 1, "float16": 2, "float32": 3}  # The bfloat16s whose sum holds any value.


class Arithmetic(NamedTuple):
    """The constants of `cuda.products.pairs`."""

    operand: str
    x_digits: int
    weight_digits: int
    scales_weights: bool
    scales_sums: bool
    code_power: int = 0

    @property
    def passes(self) -> int:
        """How many times the work of a 16-bit product the tensor cores do."""
        return self.x_digits * self.weight_digits

    def constants(self, operation: Multiply) -> Constants:
        element = operation.b.scheme.element
        levels = np.zeros(16, self.operand)
        if isinstance(element, TableElement) and element.bits == 4:
            levels = np.ldexp(element.levels, self.code_power).astype(self.operand)
        return {
            "OPERAND": dtype_constant(self.operand),
            "X_DIGITS": self.x_digits,
            "WEIGHT_DIGITS": self.weight_digits,
            "SCALES_WEIGHTS": self.scales_weights,
            # A second part of each step would cost a third more instructions.
            "ROUNDS_SCALES": self.operand == "float16" or is_across(operation),
            "CODE_POWER": self.code_power,
            **table_constants(levels),
        }


def table_constants(levels: np.ndarray) -> Constants:
    """Four words for the lowest byte of 16 levels, and four more for any next byte."""
    planes = levels.view(np.uint8).reshape(16, -1).T.copy().view(np.uint32)
    return {f"TABLE_{n}": f"{word:#x}u" for n, word in enumerate(planes.flat)}


@functools.cache
def holds(dtype: str, element: Element, power: int = 0) -> bool:
    """Whether it has each of the element's finite values, times 2^power."""
    values = np.ldexp([value for value in element.values if math.isfinite(value)], power)
    with np.errstate(all="ignore"):
        return bool((values.astype(dtype).astype(float) == values).all())


def is_across(operation: Multiply) -> bool:
    """Whether the blocks of b run across the sum, so that its lines are what is summed."""
    return operation.b.axis == -1


def shares_tensor_scale(operation: Multiply) -> bool:
    """Whether the lines that are summed have one, which can then wait until the end."""
    return not is_across(operation) or operation.b.stacked_dims < operation.b_rank - 1


def group_of(operation: Multiply) -> int:
    """A block's length, or 0 where a scale can wait until the end."""
    scheme = operation.b.scheme
    waits = scheme.is_per_tensor or not (scheme.has_offset or is_across(operation))
    return min(scheme.block_columns or LONGEST * (not waits), LONGEST)


def shortest_run(bits: int) -> int:
    """The fewest codes, in eights, that fill whole words."""
    return max(32 // math.gcd(32, bits), 8)


@functools.lru_cache(maxsize=1024)
def arithmetic_for(operation: Multiply, tokens: int) -> Arithmetic:
    """For a tile of so many tokens, the quickest that is as accurate as the result's dtype.

    Weights may be rounded only to that dtype, and only if it has their range. float16 has that of
    weights which were float16, and of any levels, whose scales then go on the sums.
    """
    scheme, dtype, group = operation.b.scheme, operation.dtype, group_of(operation)
    element, has_byte_scales = scheme.element, scheme.scale_storage == "uint8"
    # 8-bit codes become float16 in a quarter of the instructions that bfloat16 takes.
    if (x := operation.casts_to) and (x.scheme.block_columns or not has_byte_scales):
        return Arithmetic("float16", 1, 1, False, bool(group or x.scheme.block_columns))
    fits_sums = not group or not (is_across(operation) or group % (4 * shortest_run(element.bits)))
    for operand in dict.fromkeys(["float16" if dtype == "float16" else "bfloat16", "bfloat16"]):
        x_digits = 1 if operand == dtype else _DIGITS[dtype]
        is_rounded = operand == dtype == operation.product
        may_round = is_rounded and operand in ("bfloat16", operation.b.dtype)
        # Codes below 2 leave a scale all of float16's range. Halved ones spare it a product.
        power = -emax_of(element) if operand == "float16" else -(element.bits < 8)
        if isinstance(element, TableElement):
            has_codes = has_lowered_codes = is_rounded and element.bits == 4
        else:
            has_codes, has_lowered_codes = holds(operand, element), holds(operand, element, power)
        has_range = operand == "bfloat16" or (scheme.has_global_scale and element == E2M1)
        if has_codes and has_byte_scales and has_range:
            return Arithmetic(operand, x_digits, 1, True, False)
        is_many = tokens >= (MANY_TOKENS if element.bits < 8 else MOST_TOKENS)
        prefers_weights = not fits_sums or (group and is_many)
        if has_lowered_codes and may_round and prefers_weights:
            return Arithmetic(operand, x_digits, 1, True, False, power)
        if has_codes and fits_sums:
            return Arithmetic(operand, x_digits, 1, False, group > 0)
    return Arithmetic("bfloat16", _DIGITS[dtype], _DIGITS["float32"], False, False)
