"""Multiplying by packed weights: a dense product, on one dequantized panel at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowprec.core.operations import Multiply
from lowprec.core.tasks import Task
from lowprec.cpu.restoring import Restorer

# A tile of the product is SIDE × SIDE, and its panels of x and of weights take 16 MiB each.
_SIDE, _PANEL_ROW_BYTES = 1024, 16384


def _spans(size: int, block: int, most: int) -> list[slice]:
    """Each is made of whole blocks, or lies within one."""
    if block <= most:
        starts = list(range(0, size, most // block * block))
    else:
        blocks = [range(first, min(first + block, size)) for first in range(0, size, block)]
        starts = [start for each in blocks for start in each[::most]]
    return [slice(*ends) for ends in itertools.pairwise([*starts, size])]


def _shares(operands: dict[str, Any], tokens: int) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Each expert's index and range of tokens. An end before an earlier one counts as that one."""
    if "offsets" not in operands:
        yield (), 0, tokens
        return
    ends = np.maximum.accumulate(np.clip(operands["offsets"].astype(np.int64), 0, tokens))
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        yield (expert,), start, end
    operands["product"][ends.max(initial=0) :] = 0


def multiply(task: Task, operands: dict[str, Any]) -> None:
    operation = task.operation
    assert isinstance(operation, Multiply)
    _, tokens, length, rows = operation.sizes(task.shape)
    x, product = np.atleast_2d(operands["x"]), operands["product"].reshape(tokens, rows)
    dtype = np.dtype("float64" if operation.dtype == "float64" else "float32")
    weights, order = Restorer(task.plans[0], operands), 1 if operation.b.axis == -2 else -1
    row_block, length_block = weights.blocking[::order]
    along = _spans(length, length_block, _PANEL_ROW_BYTES // dtype.itemsize)

    def panel(expert: tuple[int, ...], columns: slice, part: slice) -> np.ndarray:
        region = (*[slice(index, index + 1) for index in expert], *(columns, part)[::order])
        stored = weights.values(region, dtype)[(0,) * len(expert)]
        return stored.T if order == 1 else stored

    for expert, start, end in _shares(operands, tokens):
        for first, columns in itertools.product(
            range(start, end, _SIDE), _spans(rows, row_block, _SIDE)
        ):
            own = slice(first, min(first + _SIDE, end))
            places: Any = np.unravel_index(np.arange(own.start, own.stop), x.shape[:-1])
            sums = np.zeros(product[own, columns].shape, dtype)
            for part in along:
                left = x[*places, part].astype(dtype, copy=False)
                sums += operands["matmul"](left, panel(expert, columns, part))
            if "bias" in operands:
                sums += operands["bias"][*expert * operation.is_bias_stacked, columns].astype(dtype)
            product[own, columns] = sums
