"""A product's input, as the step that makes it from other tensors. A GPU's cast takes that step.

| Step | Tensors |
|---|---|
| "" | The input itself |
| "gather" | A matrix, the rows to pick from it, and perhaps a weight for each |
| An activation | A gate, and what it multiplies |
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lowprec import fused, ops
from lowprec.arrays.quantized import QuantizedArray
from lowprec.formats import Format
from lowprec.ops.options import Options
from lowprec.ops.picking import quantize_rows

# Each activation, and its input's gradient given its output's and that input.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (functional.silu, torch.ops.aten.silu_backward),
    "gelu": (functional.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": (
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


def can_fuse(x: Tensor) -> bool:
    """On a CPU, fused casts run in NumPy, and take longer than their steps do apart."""
    return x.is_cuda and x.dtype != torch.float64


def values_of(step: str, tensors: Sequence[Any]) -> Tensor:
    """With its gradient. Here every pick must be a row, and have no weight."""
    if step == "gather":
        return tensors[0].index_select(0, tensors[1])
    return ACTIVATIONS[step][0](tensors[0]) * tensors[1] if step else tensors[0]


def quantize(
    step: str,
    tensors: Sequence[Tensor],
    format: Format | str,
    axes: tuple[int, ...],
    **options: Any,
) -> list[QuantizedArray]:
    """Along one axis, or along -1 and -2."""
    if step == "gather":
        return quantize_rows(tensors, format, axes, Options(**options))
    is_both, axis = len(axes) > 1, None if len(axes) > 1 else axes[0]
    if step and can_fuse(tensors[0]):
        gate, up = tensors
        result = fused.gated(gate, up, format, activation=step, both=is_both, axis=axis, **options)
    else:
        cast: Any = ops.quantize_both if is_both else ops.quantize
        result = cast(values_of(step, tensors), format, axis=axis, **options)
    return list(result) if is_both else [result]
