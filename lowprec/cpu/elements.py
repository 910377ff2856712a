"""Float32 values to element codes and back, and codes to packed bytes and back."""

import functools
import math

import numpy as np

from lowprec.core.elements import Element, FloatElement, IntElement
from lowprec.core.layout import packed_bytes, round_up


@functools.cache
def code_values(element: Element) -> np.ndarray:
    """The value of every code."""
    codes = np.arange(1 << element.bits)
    sign = 1 << (element.bits - 1)
    if isinstance(element, IntElement):
        return ((codes ^ sign) - sign).astype(np.float32)
    exponent, mantissa = np.divmod(codes % sign, 1 << element.mantissa_bits)
    significand = (exponent > 0) + mantissa / (1 << element.mantissa_bits)
    magnitude = np.ldexp(significand, np.maximum(exponent, 1) - element.bias)
    beyond = magnitude > element.largest
    magnitude[beyond] = np.where(mantissa[beyond] == 0, np.inf, np.nan)
    return np.where(codes < sign, magnitude, -magnitude).astype(np.float32)


@functools.cache
def nearest_codes(element: FloatElement) -> np.ndarray:
    """The nearest code to every float32 whose low 16 bits are zero."""
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    sign = 1 << (element.bits - 1)
    grid = code_values(element)[:sign]
    grid = grid[grid <= element.largest]
    midpoints = (grid[:-1] + grid[1:]) / 2
    below = np.searchsorted(midpoints, np.abs(values), side="left")
    above = np.searchsorted(midpoints, np.abs(values), side="right")
    codes = np.where(below % 2 == 0, below, above) + sign * np.signbit(values)
    return np.where(np.isnan(values), sign - 1, codes).astype(np.uint8)


def encode_floats(
    values: np.ndarray, element: FloatElement, noise: np.ndarray | None = None
) -> np.ndarray:
    """Round to the nearest code, saturating. `noise`, in steps, is added to each magnitude."""
    if noise is not None:
        magnitude = np.minimum(np.abs(values), np.float32(element.largest))
        binade = (magnitude.view(np.uint32) & 0x7F800000).view(np.float32)
        step = np.maximum(binade, 2.0 ** (1 - element.bias)) * 2.0**-element.mantissa_bits
        values = np.copysign(np.rint((magnitude + noise * step) / step) * step, values)
    # The top 16 bits decide the rounding, once the lowest of them says whether any below is set.
    bits = values.view(np.uint32)
    index = bits & 0xFFFF
    index += 0xFFFF
    index |= bits
    index >>= 16
    return nearest_codes(element).take(index)


def encode_integers(
    values: np.ndarray, element: IntElement, noise: np.ndarray | None, zero: np.ndarray | None
) -> np.ndarray:
    rounded = np.rint(values if noise is None else values + noise)
    if zero is not None:
        rounded += zero
    np.clip(rounded, element.lowest, element.largest, out=rounded)
    return rounded.astype(np.int8).view(np.uint8) & ((1 << element.bits) - 1)


def decode(codes: np.ndarray, element: Element) -> np.ndarray:
    if element == IntElement(8):
        return codes.view(np.int8).astype(np.float32)
    return code_values(element).take(codes)


def _regroup(items: np.ndarray, bits: int, new_bits: int) -> np.ndarray:
    """Read each row as a little-endian stream of `bits` per item, and cut it every `new_bits`."""
    word_bits = math.lcm(bits, new_bits)
    old, new = word_bits // bits, word_bits // new_bits
    if spare := round_up(items.shape[-1], old) - items.shape[-1]:
        items = np.concatenate([items, np.zeros((*items.shape[:-1], spare), np.uint8)], axis=-1)
    word_dtype = np.uint8 if word_bits == 8 else np.uint32
    words: np.ndarray = items[..., ::old].astype(word_dtype)
    for place in range(1, old):
        words |= items[..., place::old] * word_dtype(1 << (place * bits))
    if new == 1:
        return words
    result = np.empty((*words.shape[:-1], words.shape[-1] * new), np.uint8)
    for place in range(new):
        result[..., place::new] = (words >> (place * new_bits)) & ((1 << new_bits) - 1)
    return result


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return codes
    return _regroup(codes, bits, 8)[..., : packed_bytes(codes.shape[-1], bits)]


def unpack(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    return data if bits == 8 else _regroup(data, 8, bits)[..., :count]
