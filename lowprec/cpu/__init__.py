"""The NumPy backend: the readable definition of the bytes. It fills the arrays it is handed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowprec.core import operations as ops
from lowprec.cpu import blocks, rearrange, state

_STEPS: dict[type, Callable[[Any, dict[str, Any]], None]] = {
    ops.Quantize: blocks.quantize,
    ops.Dequantize: blocks.dequantize,
    ops.Amax: blocks.amax,
    ops.RearrangeScales: rearrange.rearrange_scales,
    ops.TransposeCodes: rearrange.transpose_codes,
    ops.UpdateScale: state.update_scale,
    ops.CountCall: state.count_call,
}


def run(operation: ops.Operation, operands: Sequence[np.ndarray | int]) -> None:
    named = dict(zip(operation.operands, operands, strict=True))
    if named.get("noop"):
        return
    with np.errstate(all="ignore"):  # Overflow and NaN have defined results.
        _STEPS[type(operation)](operation, named)
