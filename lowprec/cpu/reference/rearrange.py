"""Where scales lie in each layout, and moving scales and codes without changing them."""

from typing import Any

import numpy as np

from lowprec.core.layout import ScaleGrid, ceil_div, packed_bytes
from lowprec.core.tasks import Task
from lowprec.cpu.reference import elements
from lowprec.cpu.reference.pieces import Piece, cut, extents, row_numbers, whole


def _positions(grid: ScaleGrid, matrices: Any, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The flat index of each entry `[..., row, column]`."""
    if grid.order == "blocked":
        down = rows // 128 * 128 * grid.padded_columns + rows % 32 * 16 + rows % 128 // 32 * 4
        across = columns // 4 * 512 + columns % 4
    elif grid.order == "column_major":
        down, across = rows, columns * grid.padded_rows
    else:
        down, across = rows * grid.padded_columns, columns
    return (matrices[..., None] * grid.size + down)[..., None] + across


class ScalePlaces:
    """The entries of a scale array that belong to the blocks of one piece `of` values or codes."""

    def __init__(
        self, grid: ScaleGrid, block: tuple[int, int], piece: Piece, of: np.ndarray
    ) -> None:
        def covering(part: slice, step: int) -> np.ndarray:
            return np.arange(part.start // step, ceil_div(part.stop, step), like=of)

        matrices = row_numbers(piece[:-2], of.shape[:-2], of)
        rows, columns = covering(piece[-2], grid.height), covering(piece[-1], block[1])
        self._positions = _positions(grid, matrices, rows, columns)
        self._repeats = block[0] // grid.height

    def read(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1).take(self._positions[..., :: self._repeats, :])

    def write(self, array: np.ndarray, per_block: np.ndarray) -> None:
        if self._repeats > 1:
            per_block = per_block.repeat(self._repeats, -2)[..., : self._positions.shape[-2], :]
        array.reshape(-1)[self._positions] = per_block


def byte_range(columns: slice, bits: int) -> slice:
    """The bytes of a packed row that hold these columns, which start at a multiple of 8."""
    return slice(columns.start * bits // 8, packed_bytes(columns.stop, bits))


def rearrange_scales(task: Task, operands: dict[str, Any]) -> None:
    old, new = (plan.grid for plan in task.plans)
    source, target = operands["source"].reshape(-1), operands["target"].reshape(-1)
    target[:] = 0
    for piece in cut(whole((target.size // max(new.size, 1), new.rows, new.columns)), (1, 1)):
        matrices, rows, columns = (np.arange(part.start, part.stop, like=source) for part in piece)
        if task.plans[0].axis != task.plans[1].axis:
            origin = _positions(old, matrices, columns, rows).swapaxes(-1, -2)
        else:
            origin = _positions(old, matrices, rows * new.height // old.height, columns)
        target[_positions(new, matrices, rows, columns)] = source[origin]


def transpose_codes(task: Task, operands: dict[str, Any]) -> None:
    bits = task.plans[0].scheme.element.bits
    source, target = operands["data"].view(np.uint8), operands["second_data"].view(np.uint8)
    for piece in cut(whole(task.plans[0].stored_shape), (8, 8), widest=512):
        *batch, rows, columns = piece
        codes = elements.unpack(
            source[*batch, rows, byte_range(columns, bits)], bits, extents(piece)[-1]
        )
        target[*batch, columns, byte_range(rows, bits)] = elements.pack(codes.mT, bits)
