"""Moving on the state of delayed scaling and of stochastic rounding."""

from typing import Any

import numpy as np

from lowprec.core.operations import CountCall, UpdateScale
from lowprec.cpu.rules import MAX, SMALLEST_NORMAL, clear_mantissa


def update_scale(operation: UpdateScale, operands: dict[str, Any]) -> None:
    history = operands["history"]
    considered = history[:1] if operation.most_recent else history
    amax = considered.max(where=np.isfinite(considered), initial=0)
    if amax > 0:
        multiplier = np.float32(operation.headroom) / max(amax, np.float32(operation.epsilon))
        multiplier = np.clip(multiplier, SMALLEST_NORMAL, MAX)
        operands["multiplier"][()] = (
            clear_mantissa(multiplier) if operation.power_of_two else multiplier
        )
    history[:] = np.roll(history, -1)
    history[0] = 0


def count_call(operation: CountCall, operands: dict[str, Any]) -> None:
    operands["random_state"][1:] += 1
