"""Advancing the state of delayed scaling and of stochastic rounding."""

import os
import threading
from typing import Any

import numpy as np

from lowprec.core.operations import UpdateScale
from lowprec.core.tasks import Task
from lowprec.cpu.reference.rules import delayed_multiplier

_DRAWING = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit it from a thread that it lacks.
    os.register_at_fork(
        before=_DRAWING.acquire, after_in_parent=_DRAWING.release, after_in_child=_DRAWING.release
    )


def update_scale(task: Task, operands: dict[str, Any]) -> None:
    operation, history = task.operation, operands["history"]
    assert isinstance(operation, UpdateScale)
    if history[0] == 0:  # Nothing was cast, as when an expert sits out.
        return
    considered = history[:1] if operation.most_recent else history
    amax = considered.max(where=np.isfinite(considered), initial=0)
    if amax > 0:
        rule = operation.headroom, operation.epsilon, operation.power_of_two
        operands["multiplier"][()] = delayed_multiplier(amax, *rule)
    history[:] = np.roll(history, -1)
    history[0] = 0


def draw(random_state: np.ndarray) -> np.ndarray:
    """Copy the state and advance it, as one step, so that no two calls find the same."""
    with _DRAWING:
        found = random_state.copy()
        random_state[1:] += 1
    return found
