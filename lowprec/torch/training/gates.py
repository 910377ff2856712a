"""A compiled layer whose input is `silu(gate) * up` casts from those two, and never writes it.

Autograd has saved both, for the product's own gradient, and that is how the layer finds them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lowprec.interop.torch.internals import is_known_equal, is_traced_and_unwritten, saved_operand
from lowprec.torch import inputs

# In values. For fewer, one more launch costs the host more than their memory is worth.
_LEAST_CAST_AGAIN = 1 << 26


def factors_of(x: Tensor) -> list[Tensor]:
    """`[gate, up]`, or nothing where x is not known to be their product."""
    # In float32 the fused cast's last few places would differ from those of an eager layer.
    if not (_is_made_by(x, "MulBackward0") and x.itemsize == 2 and is_traced_and_unwritten(x)):
        return []
    operands: Any = saved_operand(x.grad_fn, "self"), saved_operand(x.grad_fn, "other")
    if all(_is_like(each, x) for each in operands):
        for activated, up in (operands, operands[::-1]):
            if _is_made_by(activated, "SiluBackward0"):
                gate: Any = saved_operand(activated.grad_fn, "self")
                return [gate, up] if _is_like(gate, x) else []
    return []


def _is_made_by(tensor: Tensor, node: str) -> bool:
    return type(tensor.grad_fn).__name__ == node


def _is_like(tensor: Tensor, x: Tensor) -> bool:
    is_plain = is_traced_and_unwritten(tensor) and tensor.dtype == x.dtype
    return is_plain and is_known_equal(tensor.shape, x.shape)


def is_cast_again(x: Tensor) -> bool:
    """Whether the backward pass makes the columns, so that they need not be saved."""
    return statically_known_true(x.numel() >= _LEAST_CAST_AGAIN)


def cast(factors: Sequence[Tensor], format: str, *axes: int) -> list[Tensor]:
    """The arrays of the input as a matrix, along each of these axes."""
    matrices = [torch.atleast_2d(each).flatten(0, -2) for each in factors]
    results = inputs.quantize("silu", matrices, format, axes, scale_layout="gemm")
    return [array for q in results for array in q._arrays]
