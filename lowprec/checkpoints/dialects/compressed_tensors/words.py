"""Packed integers: each code is raised by 2^(bits−1), and rows are padded to 32-bit words."""

import numpy as np

from lowprec.core.layout import ceil_div, packed_bytes
from lowprec.cpu import elements

# Flipping the sign bit of a two's complement code adds 2^(bits−1) to it.
_SIGN_BITS = {4: 0x88, 8: 0x80}


def word_count(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def to_words(data: np.ndarray, count: int, bits: int) -> np.ndarray:
    """From lowprec's `data`, with `count` codes in each row."""
    padded = np.zeros((len(data), 4 * word_count(count, bits)), np.uint8)
    np.bitwise_xor(data.view(np.uint8), _SIGN_BITS[bits], out=padded[:, : data.shape[1]])
    _clear_spare_bits(padded, count * bits)
    return padded.view(np.int32)


def from_words(words: np.ndarray, count: int, bits: int) -> np.ndarray:
    data = words.view(np.uint8)[:, : packed_bytes(count, bits)] ^ _SIGN_BITS[bits]
    _clear_spare_bits(data, count * bits)
    return data.view(np.int8) if bits == 8 else data


def _clear_spare_bits(rows: np.ndarray, used_bits: int) -> None:
    if used_bits % 8:
        rows[:, used_bits // 8] &= 0x0F


def zero_points_to_words(zero_points: np.ndarray, bits: int) -> np.ndarray:
    """Unlike codes, zero points are packed down each column."""
    codes = np.ascontiguousarray(zero_points.T, np.int8).view(np.uint8) & ((1 << bits) - 1)
    return to_words(elements.pack(codes, bits), len(zero_points), bits).T


def zero_points_from_words(words: np.ndarray, rows: int, bits: int) -> np.ndarray:
    raised = elements.unpack(np.ascontiguousarray(words.T).view(np.uint8), bits, rows)[:, :rows]
    return raised.T.astype(np.float32) - (1 << (bits - 1))
