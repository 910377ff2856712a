"""Integers as compressed-tensors packs them: raised by 2^(bits−1), in rows padded to int32."""

import numpy as np

from lowprec.core.layout import ceil_div, packed_bytes
from lowprec.cpu.reference import elements

# Flipping the sign bit of a two's complement code adds 2^(bits−1) to it.
_SIGN_BITS = {4: 0x88, 8: 0x80}


def length(count: int, bits: int) -> int:
    """How many int32 values hold `count` codes."""
    return ceil_div(count * bits, 32)


def pack(data: np.ndarray, count: int, bits: int) -> np.ndarray:
    """Pack lowprec's `data`, which has `count` codes in each row."""
    padded = np.zeros((len(data), 4 * length(count, bits)), np.uint8)
    np.bitwise_xor(data.view(np.uint8), _SIGN_BITS[bits], out=padded[:, : data.shape[1]])
    _clear_spare_bits(padded, count * bits)
    return padded.view(np.int32)


def unpack(packed: np.ndarray, count: int, bits: int) -> np.ndarray:
    data = packed.view(np.uint8)[:, : packed_bytes(count, bits)] ^ _SIGN_BITS[bits]
    _clear_spare_bits(data, count * bits)
    return data.view(np.int8) if bits == 8 else data


def _clear_spare_bits(rows: np.ndarray, used_bits: int) -> None:
    if used_bits % 8:
        rows[:, used_bits // 8] &= 0x0F


def pack_zero_points(zero_points: np.ndarray, bits: int) -> np.ndarray:
    """Pack zero points, which unlike codes run down each column."""
    codes = np.ascontiguousarray(zero_points.T, np.int8).view(np.uint8) & ((1 << bits) - 1)
    return pack(elements.pack(codes, bits), len(zero_points), bits).T


def unpack_zero_points(packed: np.ndarray, rows: int, bits: int) -> np.ndarray:
    raised = elements.unpack(np.ascontiguousarray(packed.T).view(np.uint8), bits, rows)[:, :rows]
    return raised.T.astype(np.float32) - (1 << (bits - 1))
