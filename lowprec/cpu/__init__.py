"""The NumPy backend: the readable definition of the bytes. It fills the arrays it is handed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lowprec.core import operations as ops
from lowprec.core.tasks import Task
from lowprec.cpu import blocks, rearrange, state

_STEPS: dict[type, Callable[[Task, dict[str, Any]], None]] = {
    ops.Quantize: blocks.quantize,
    ops.Dequantize: blocks.dequantize,
    ops.Amax: blocks.amax,
    ops.RearrangeScales: rearrange.rearrange_scales,
    ops.TransposeCodes: rearrange.transpose_codes,
    ops.UpdateScale: state.update_scale,
    ops.Draw: state.draw,
}


def run(task: Task, operands: dict[str, Any]) -> None:
    if operands.get("noop"):
        return
    with np.errstate(all="ignore"):  # Overflow and NaN have defined results.
        _STEPS[type(task.operation)](task, operands)
