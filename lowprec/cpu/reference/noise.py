"""Noise for stochastic rounding, from Philox4x32-10.

One draw gives a byte to each of 16 neighbours in a stored row. The key is the seed, and the
counter holds their position, the axis, the tensor's place in its call, and the call.
"""

from typing import NamedTuple

import numpy as np

from lowprec.core.layout import ceil_div
from lowprec.cpu.reference.pieces import Piece, row_numbers

_LOW = 0xFFFFFFFF


def philox(counter: list[np.ndarray], seed: int) -> np.ndarray:
    """Four 32-bit words, along a new last axis, for each counter of four words held as uint64."""
    a, b, c, d = counter
    key = seed & _LOW, seed >> 32
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b = (second >> 32) ^ b ^ key[0], second & _LOW
        c, d = (first >> 32) ^ d ^ key[1], first & _LOW
        key = (key[0] + 0x9E3779B9) & _LOW, (key[1] + 0xBB67AE85) & _LOW
    return np.stack([a, b, c, d], axis=-1).astype("<u4")


class Noise(NamedTuple):
    seed: int
    call: int
    tensor: int
    axis: int

    def over(self, piece: Piece, x: np.ndarray) -> np.ndarray:
        """One of 256 evenly spaced values in (−0.5, 0.5) for each position of a piece of x."""
        start, stop, shape = piece[-1].start, piece[-1].stop, x.shape
        rows = row_numbers(piece[:-1], shape[:-1], x)[..., None]
        draws = rows * ceil_div(shape[-1], 16) + np.arange(start // 16, ceil_div(stop, 16))
        position = draws.astype(np.uint64)
        labels = -self.axis << 8 | (self.call >> 32 & 0xFFFF) << 16
        words = [np.full_like(position, word & _LOW) for word in (self.tensor, self.call)]
        random = philox([position & _LOW, position >> 32 | labels, *words], self.seed)
        random = random.view(np.uint8).reshape(*position.shape[:-1], -1)
        return (random[..., start % 16 :][..., : stop - start] - np.float32(127.5)) / 256
