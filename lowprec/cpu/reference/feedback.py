"""GPTQ's inner loop: rounding a few columns in turn, each making up for those before it."""

from typing import Any

import numpy as np

from lowprec.core.tasks import Task
from lowprec.cpu.reference import elements, rules


def round_with_feedback(task: Task, operands: dict[str, Any]) -> None:
    scheme, (rows, length, _) = task.plans[0].scheme, task.shape
    targets, errors, feedback = operands["target"], operands["errors"], operands["feedback"]
    groups = operands["columns"] // (scheme.block_columns or length)

    def for_each_value(field: np.ndarray | None) -> Any:
        if field is None or not field.ndim:
            return field if field is None else np.broadcast_to(field, targets.shape)
        return field.T[groups].repeat(scheme.block_rows, 1)[:, :rows]

    stored, offset = (for_each_value(operands.get(name)) for name in ("scale", "offset"))
    scale = rules.from_stored(scheme, stored, offset, operands.get("global_scale"))
    steps = rules.step_of(scale.stored, scheme, operands.get("global_scale"))
    for k in reversed(range(len(groups))):
        pushed = operands["matmul"](feedback[None, k + 1 :, k], errors[k + 1 :])[0]
        wanted = operands["source"][k] + pushed
        if scale.center is not None:
            wanted -= scale.center[k]
        zero = None if scale.zero is None else scale.zero[k]
        codes = elements.encode(wanted * scale.multiplier[k], scheme.element, None, zero)
        targets[k] = elements.decode(codes, scheme.element) * steps[k]
        if scale.offset is not None:
            targets[k] += scale.offset[k]
        np.clip(targets[k], -rules.MAX, rules.MAX, out=targets[k])
        error = operands["originals"][k] - targets[k]
        errors[k] = np.where(np.isfinite(error), error, 0)
