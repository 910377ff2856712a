"""Multiplying by packed weights: a dense product, on one dequantized panel at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lowprec.core.operands import field_operand
from lowprec.core.operations import Multiply
from lowprec.core.tasks import Task
from lowprec.cpu.reference.pieces import whole
from lowprec.cpu.reference.restoring import Restorer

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


class _Share(NamedTuple):
    """Some tokens of x by one matrix of b, over part of the length."""

    expert: tuple[int, ...]
    x: np.ndarray
    product: np.ndarray  # A matrix, with a row for every token of x.
    tokens: range
    positions: range


def _shares(task: Task, x: np.ndarray, operands: dict[str, Any]) -> Iterator[_Share]:
    """An end before an earlier one counts as that one."""
    product, leading = operands["product"], task.plans[0].shape[:-2]
    tokens, positions = range(math.prod(x.shape[:-1])), range(x.shape[-1])
    if "offsets" in operands:
        count = len(tokens if leading else positions)
        ends = np.maximum.accumulate(np.clip(operands["offsets"].astype(np.int64), 0, count))
        if leading:
            product[ends.max(initial=0) :] = 0
        for expert, own in enumerate(
            itertools.starmap(range, itertools.pairwise([0, *ends.tolist()]))
        ):
            if leading:
                yield _Share((expert,), x, product, own, positions)
            else:
                yield _Share((), x, product[expert], tokens, own)
    elif leading:
        x = np.broadcast_to(x, (*product.shape[:-1], x.shape[-1]))
        for index in np.ndindex(x.shape[:-2]):
            matrix = tuple(np.remainder(index[-len(leading) :], leading).tolist())
            yield _Share(matrix, x[index], product[index], range(x.shape[-2]), positions)
    else:
        yield _Share((), x, product.reshape(len(tokens), task.shape[-1]), tokens, positions)


def _values_of_a(task: Task, operands: dict[str, Any]) -> np.ndarray:
    if "x" in operands:
        return np.atleast_2d(operands["x"])
    plan = task.plans[1]
    values = np.atleast_2d(np.empty(plan.shape, np.float32))
    fields = {name: operands[field_operand(name, 1)] for name in plan.fields}
    Restorer(plan, fields).fill(values, whole(values.shape))
    return values


def multiply(task: Task, operands: dict[str, Any]) -> None:
    operation = task.operation
    assert isinstance(operation, Multiply)
    *_, length, rows = task.shape
    dtype = np.dtype("float64" if operation.a == "float64" else "float32")
    weights, order = Restorer(task.plans[0], operands), 1 if operation.b.axis == -2 else -1
    row_block, length_block = weights.blocking[::order]
    along = _spans(length, length_block, _PANEL_ROW_BYTES // dtype.itemsize)

    def panel(expert: tuple[int, ...], columns: slice, part: slice) -> np.ndarray:
        region = (*[slice(index, index + 1) for index in expert], *(columns, part)[::order])
        stored = weights.values(region, dtype)[(0,) * len(expert)]
        return stored.T if order == 1 else stored

    for expert, x, product, tokens, positions in _shares(
        task, _values_of_a(task, operands), operands
    ):
        for first, columns in itertools.product(tokens[::_SIDE], _spans(rows, row_block, _SIDE)):
            own = slice(first, min(first + _SIDE, tokens.stop))
            places: Any = np.unravel_index(np.arange(own.start, own.stop), x.shape[:-1])
            sums = np.zeros(product[own, columns].shape, dtype)
            for part in along:
                start, stop = max(part.start, positions.start), min(part.stop, positions.stop)
                if start < stop:
                    left = x[*places, start:stop].astype(dtype, copy=False)
                    right = panel(expert, columns, part)[start - part.start : stop - part.start]
                    sums += operands["matmul"](left, right)
            if "bias" in operands:
                sums += operands["bias"][*expert * operation.is_bias_stacked, columns].astype(dtype)
            product[own, columns] = sums
