"""The NumPy backend: the readable definition of the bytes. It fills the arrays it is handed.

JAX also traces it, with stand-ins that follow NumPy's protocols. So it makes new arrays `like=`
those that it was handed, reads tables by `look_up`, and decides by values only for real arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowprec.core import operations as ops
from lowprec.core.tasks import Task
from lowprec.cpu.reference import (
    feedback,
    fusion,
    picking,
    products,
    quantizing,
    rearrange,
    restoring,
    rotation,
    state,
)
from lowprec.cpu.reference.statistics import amax

_STEPS: dict[type, Callable[[Task, dict[str, Any]], None]] = {
    ops.Quantize: quantizing.quantize,
    ops.Dequantize: restoring.dequantize,
    ops.Multiply: products.multiply,
    ops.Amax: amax,
    ops.Rotate: rotation.rotate_array,
    ops.SortSlots: picking.sort_slots,
    ops.SumRows: picking.sum_rows,
    ops.DotRows: picking.dot_rows,
    ops.SwigluGradient: fusion.swiglu_gradient,
    ops.RoundWithFeedback: feedback.round_with_feedback,
    ops.RearrangeScales: rearrange.rearrange_scales,
    ops.TransposeCodes: rearrange.transpose_codes,
    ops.UpdateScale: state.update_scale,
}


def run(
    tasks: Sequence[Task], operands_of_each: Sequence[dict[str, Any]], matmul: Callable = np.matmul
) -> None:
    shared: dict[str, Any] = {"matmul": matmul}
    for task, operands in zip(tasks, operands_of_each, strict=True):
        if operands.get("noop"):
            continue
        if "random_state" in operands:
            shared["draw"] = state.draw(operands["random_state"])
        with np.errstate(all="ignore"):  # Overflow and NaN have defined results.
            _STEPS[type(task.operation)](task, operands | shared)
