"""Sorting tokens among experts, and sums and dot products of picked rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowprec.core.tasks import Task


def sort_slots(task: Task, operands: dict[str, Any]) -> None:
    (_, count, experts), chosen = task.shape, operands["choices"].ravel()
    owners = np.where((chosen >= 0) & (chosen < experts), chosen, experts)
    order = np.argsort(owners, kind="stable")
    operands["offsets"][...] = np.searchsorted(owners[order], np.arange(experts), "right")
    operands["places"].flat = np.where(owners < experts, np.argsort(order), -1)
    operands["picks"][...] = order // count


def _each_pick(operands: dict[str, Any]) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
    """The rows that have an nth pick, n, and what they pick in float32."""
    for nth, picks in enumerate(operands["picks"].T):
        (rows,) = np.nonzero(picks >= 0)
        yield rows, nth, operands["x"][picks[rows]].astype(np.float32, copy=False)


def sum_rows(task: Task, operands: dict[str, Any]) -> None:
    sums = np.zeros(operands["restored"].shape, np.float32)
    for rows, nth, values in _each_pick(operands):
        if "pick_weights" in operands:
            values *= operands["pick_weights"][rows, nth, None]
        sums[rows] += values
    operands["restored"][...] = sums


def dot_rows(task: Task, operands: dict[str, Any]) -> None:
    operands["dots"][...] = 0
    for rows, nth, values in _each_pick(operands):
        operands["dots"][rows, nth] = (values * operands["partner"][rows].astype(np.float32)).sum(1)
