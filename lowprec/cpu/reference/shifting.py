"""bfloat16 to MX in 16-bit integers alone: faster than by way of float32, and the same bytes.

An MX scale is a power of two, so scaling a value is adding to its exponent field.
"""

import functools

import ml_dtypes
import numpy as np

from lowprec.core.elements import FloatElement, emax_of
from lowprec.core.scheme import Scheme
from lowprec.cpu.reference.elements import nearest_codes, sticky_bits
from lowprec.cpu.reference.pieces import is_traced

_BIAS, _MANTISSA_BITS, _SIGN = 127, 7, 0x8000
# Zeros and subnormals have no exponent to add to. Shifted this far, they still round to zero.
_LARGEST_SHIFT = 100


def applies(scheme: Scheme, x: np.ndarray) -> bool:
    element = scheme.element
    is_narrow = isinstance(element, FloatElement) and element.exponent_bits <= 5
    is_plain_mx = scheme.rule == "mx" and is_narrow and not scheme.hadamard
    return is_plain_mx and x.dtype == ml_dtypes.bfloat16 and not is_traced(x)


def measure(blocks: np.ndarray) -> np.ndarray:
    """The amax of each block of bit patterns, as float32."""
    *leading, _, count, columns = blocks.shape
    largest, covered = blocks.ravel() & (_SIGN - 1), 1
    while covered < columns:  # Sliding maxima do spare work, but in long vectorized runs.
        reach = min(covered, columns - covered)
        largest, covered = np.maximum(largest[:-reach], largest[reach:]), covered + reach
    amax = np.left_shift(largest[::columns], 16, dtype=np.uint32).view(np.float32)
    return amax.reshape(*leading, count)


def can_shift(amax: np.ndarray, element: FloatElement) -> bool:
    return not np.any((amax > 0) & (amax < 2.0 ** (emax_of(element) - _LARGEST_SHIFT)))


def encode(blocks: np.ndarray, scale_bytes: np.ndarray, element: FloatElement) -> np.ndarray:
    shifts = np.minimum(_BIAS - scale_bytes.astype(np.int16), _LARGEST_SHIFT) << _MANTISSA_BITS
    shifted = shifts.view(np.uint16).repeat(blocks.shape[-1]).reshape(blocks.shape)
    shifted += blocks
    return _codes(element).take(shifted, mode="wrap")


@functools.cache
def _codes(element: FloatElement) -> np.ndarray:
    """The code of each shifted bfloat16. An underflow borrows from the sign; its code is zero."""
    codes = nearest_codes(element)[:: 1 << (16 - sticky_bits(element))].copy()
    first = (_BIAS + 1 + emax_of(element)) << _MANTISSA_BITS
    codes[first:_SIGN], codes[_SIGN + first :] = codes[_SIGN], codes[0]
    return codes
