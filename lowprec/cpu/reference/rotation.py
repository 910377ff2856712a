"""The Hadamard rotation, as sums and differences of neighbours, then of pairs, and so on."""

import functools
from typing import Any

import numpy as np

from lowprec.core.hadamard import SIGNS_OF_SIXTEENS, SIGNS_WITHIN_16
from lowprec.core.operations import Rotate
from lowprec.core.tasks import Task
from lowprec.cpu.reference.pieces import Piece, as_matrices, cut_array, for_each, load


@functools.cache
def _factors(run: int) -> np.ndarray:
    sixteen, place = np.divmod(np.arange(run)[:, None], 16)
    is_negated = (SIGNS_WITHIN_16 >> place ^ SIGNS_OF_SIXTEENS >> sixteen) & 1
    return ((1 - 2 * is_negated) * run**-0.5).astype(np.float32)


def rotate(values: np.ndarray, run: int, is_inverse: bool = False) -> None:
    """Rotate float32 in place. The last axis starts with a run, and a short last run is left."""
    whole = values[..., : values.shape[-1] // run * run]
    lanes = whole.reshape(-1, run).T.copy()  # With the runs side by side, NumPy's loops are long.
    if not is_inverse:
        lanes *= _factors(run)
    for power in range(run.bit_length() - 1):
        low, high = lanes.reshape(run >> (power + 1), 2, lanes.shape[1] << power).swapaxes(0, 1)
        low[...], high[...] = low + high, low - high
    if is_inverse:
        lanes *= _factors(run)
    whole[...] = lanes.T.reshape(whole.shape)


def load_rotated(x: np.ndarray, piece: Piece, run: int) -> np.ndarray:
    """A float32 copy of a piece: with a `run`, rotated and rounded to x's dtype where it fits."""
    values = load(x, piece)
    if not run:
        return values
    rotate(values, run)
    if x.itemsize > 2:
        return values
    rounded = load(values.astype(x.dtype), ())
    return np.where(np.isinf(rounded), values, rounded) if x.dtype == np.float16 else rounded


def rotate_array(task: Task, operands: dict[str, Any]) -> None:
    operation = task.operation
    assert isinstance(operation, Rotate)
    x, restored = as_matrices(operands["x"]), as_matrices(operands["restored"])

    def rotate_piece(piece: Piece) -> None:
        if operation.restored:
            values = load(x, piece)
            rotate(values, operation.hadamard, operation.is_inverse)
        else:
            values = load_rotated(x, piece, operation.hadamard)
        restored[piece] = values

    for_each(rotate_piece, cut_array(x, (1, operation.hadamard)))
