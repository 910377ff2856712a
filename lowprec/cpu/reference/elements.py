"""Float32 values to element codes and back, and codes to packed bytes and back."""

import functools
import math

import numpy as np

from lowprec.core.elements import Element, FloatElement, IntElement, TableElement
from lowprec.core.layout import packed_bytes, round_up


def look_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.asarray(table, like=indices).take(indices)


@functools.cache
def code_values(element: Element) -> np.ndarray:
    """The value of every code, with any infinities."""
    values = np.array(element.values, np.float32)
    if isinstance(element, FloatElement):
        mantissas = np.arange(values.size) % (1 << element.mantissa_bits)
        is_infinite = np.isnan(values) & (mantissas == 0)
        values[is_infinite] = np.copysign(np.inf, values[is_infinite])
    return values


def sticky_bits(element: FloatElement) -> int:
    """How many of a float32's low bits matter to its rounding only by whether any is set."""
    return min(21 - element.mantissa_bits, 16)


@functools.cache
def nearest_codes(element: FloatElement) -> np.ndarray:
    """The nearest code to every float32 whose sticky bits are zero."""
    low = sticky_bits(element)
    values = (np.arange(1 << (32 - low), dtype=np.uint32) << low).view(np.float32)
    sign = 1 << (element.bits - 1)
    grid = code_values(element)[:sign]
    grid = grid[grid <= element.largest]
    midpoints = (grid[:-1] + grid[1:]) / 2
    below = np.searchsorted(midpoints, np.abs(values), side="left")
    above = np.searchsorted(midpoints, np.abs(values), side="right")
    codes = np.where(below % 2 == 0, below, above) + sign * np.signbit(values)
    return np.where(np.isnan(values), sign - 1, codes).astype(np.uint8)


def _spacing(magnitude: np.ndarray, element: FloatElement) -> np.ndarray:
    binade = (magnitude.view(np.uint32) & 0x7F800000).view(np.float32)
    return np.maximum(binade, 2.0 ** (1 - element.bias)) * 2.0**-element.mantissa_bits


def _encode_floats(
    values: np.ndarray, element: FloatElement, noise: np.ndarray | None
) -> np.ndarray:
    if noise is not None:
        magnitude = np.minimum(np.abs(values), np.float32(element.largest))
        step = _spacing(magnitude, element)
        steps = (magnitude + noise * step) / step
        if not element.mantissa_bits:  # The exponent then says which of two codes is even.
            steps[(steps == 1.5) & ((np.frexp(step)[1] + element.bias) % 2 == 1)] = 1
        values = np.copysign(np.rint(steps) * step, values)
    # The top bits decide the rounding, once the lowest of them says whether any below is set.
    bits, low = values.view(np.uint32), sticky_bits(element)
    index = bits & ((1 << low) - 1)
    index += (1 << low) - 1
    index |= bits
    index >>= low
    return look_up(nearest_codes(element), index)


def _round_to_integers(
    values: np.ndarray, element: IntElement, noise: np.ndarray | None, zero: np.ndarray | None
) -> np.ndarray:
    if element.mantissa_bits:
        values = values * (1 << element.mantissa_bits)
    rounded = np.rint(values if noise is None else values + noise)
    if zero is not None:
        rounded += zero
    sign = 1 << (element.bits - 1)
    return np.clip(rounded, -sign, sign - 1, out=rounded)


def _encode_levels(
    values: np.ndarray, element: TableElement, noise: np.ndarray | None
) -> np.ndarray:
    """A binary search among the midpoints. A tie goes down."""
    midpoints, gaps = np.array(element.midpoints, np.float32), np.diff(code_values(element))
    codes = np.zeros(values.shape, np.uint8, like=values)
    for power in reversed(range(element.bits)):
        probe = codes + np.uint8((1 << power) - 1)
        moved = values if noise is None else values + noise * look_up(gaps, probe)
        codes += (moved > look_up(midpoints, probe)) * np.uint8(1 << power)
    return codes


def encode(
    values: np.ndarray,
    element: Element,
    noise: np.ndarray | None = None,
    zero: np.ndarray | None = None,
) -> np.ndarray:
    """Round to the nearest code, saturating. `noise` is in steps, and `zero` is the code of 0."""
    if isinstance(element, FloatElement):
        return _encode_floats(values, element, noise)
    if isinstance(element, TableElement):
        return _encode_levels(values, element, noise)
    codes = _round_to_integers(values, element, noise, zero).astype(np.int8).view(np.uint8)
    return codes & ((1 << element.bits) - 1)


def nearest(values: np.ndarray, element: Element, zero: np.ndarray | None) -> np.ndarray:
    """Round to the element's nearest value. It is faster than encoding and then decoding."""
    if isinstance(element, TableElement):
        return decode(_encode_levels(values, element, None), element)
    if isinstance(element, FloatElement):
        values = np.clip(values, -element.largest, element.largest)
        step = _spacing(values, element)
        return np.rint(values / step) * step
    steps = _round_to_integers(values, element, None, zero)
    if zero is not None:
        steps -= zero
    return steps / (1 << element.mantissa_bits) if element.mantissa_bits else steps


def decode(codes: np.ndarray, element: Element) -> np.ndarray:
    if element == IntElement(8):
        return codes.view(np.int8).astype(np.float32)
    return look_up(code_values(element), codes)


def _regroup(items: np.ndarray, bits: int, new_bits: int) -> np.ndarray:
    """Read each row as a little-endian stream of `bits` per item, and cut it every `new_bits`."""
    word_bits = math.lcm(bits, new_bits)
    old, new = word_bits // bits, word_bits // new_bits
    if spare := round_up(items.shape[-1], old) - items.shape[-1]:
        items = np.concatenate([items, np.zeros((*items.shape[:-1], spare), np.uint8)], axis=-1)
    word_dtype = np.min_scalar_type((1 << word_bits) - 1).type
    words: np.ndarray = items[..., ::old].astype(word_dtype)
    for place in range(1, old):
        words |= items[..., place::old] * word_dtype(1 << (place * bits))
    if new == 1:
        return words
    result = np.empty((*words.shape[:-1], words.shape[-1] * new), np.uint8, like=words)
    for place in range(new):
        result[..., place::new] = (words >> (place * new_bits)) & ((1 << new_bits) - 1)
    return result


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return codes
    return _regroup(codes, bits, 8)[..., : packed_bytes(codes.shape[-1], bits)]


def unpack(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    return data if bits == 8 else _regroup(data, 8, bits)[..., :count]
