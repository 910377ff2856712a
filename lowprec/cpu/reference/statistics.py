"""The largest magnitude, or the range, of each block. NaN wins over any number."""

import math
from typing import Any

import numpy as np

from lowprec.core.tasks import Task
from lowprec.cpu.reference.pieces import Piece, cut, extents, for_each, is_traced, whole
from lowprec.cpu.reference.rotation import load_rotated
from lowprec.cpu.reference.rules import NAN, Statistics


def _block_max(blocks: np.ndarray) -> np.ndarray:
    if is_traced(blocks):
        return blocks.max(axis=(-3, -1))
    *leading, rows, count, columns = blocks.shape
    blocks = blocks.max(axis=-3) if rows > 1 else blocks
    # Both are faster than max(axis=-1), which has a large cost for each run.
    largest = blocks.ravel()
    if columns in (8, 16):
        for _ in range(columns.bit_length() - 1):
            largest = np.maximum(largest[::2], largest[1::2])
    else:
        largest = np.maximum.reduceat(largest, np.arange(0, blocks.size, columns))
    return largest.reshape(*leading, count)


def measure(blocks: np.ndarray, with_range: bool = False) -> Statistics:
    """The statistics of values that `Blocking` has split."""
    if with_range:
        return _block_max(blocks), _block_max(-blocks)
    # Magnitudes order as their bit patterns do, and integers compare faster.
    return (_block_max(blocks.view(np.int32) & 0x7FFFFFFF).view(np.float32),)


def tensor_amax(x: np.ndarray, stacked_dims: int = 0, hadamard: int = 0) -> np.ndarray:
    """The largest magnitude under each index of the first `stacked_dims` dimensions, flattened."""
    inner = sorted(range(stacked_dims, x.ndim), key=lambda axis: -abs(x.strides[axis]))
    x = np.atleast_2d(x if hadamard else x.transpose(*range(stacked_dims), *inner))

    def measure_piece(piece: Piece) -> tuple[Piece, np.ndarray]:
        counts = extents(piece[:stacked_dims])
        values = load_rotated(x, piece, hadamard)
        (largest,) = measure(values.reshape(math.prod(counts), 1, 1, -1))
        return piece[:stacked_dims], largest.reshape(counts)

    amax = np.zeros(x.shape[:stacked_dims], np.float32, like=x)
    for tensors, largest in for_each(measure_piece, cut(whole(x.shape), (1, hadamard or 1))):
        amax[tensors] = np.maximum(amax[tensors], largest)
    return np.where(np.isnan(amax), NAN, amax).reshape(-1)


def amax(task: Task, operands: dict[str, Any]) -> None:
    operands["statistics"][()] = tensor_amax(operands["x"])[0]
