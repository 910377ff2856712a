"""A compiled layer whose input is `silu(gate) * up` casts from those two, and never writes it.

Autograd has saved both, for the product's own gradient, and that is how the layer finds them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from lowprec.ops import engine

# In values. For fewer, one more launch costs the host more than their memory is worth.
_LEAST_CAST_AGAIN = 1 << 26


def factors_of(x: Tensor) -> list[Tensor]:
    """`[gate, up]`, or nothing where x is not known to be their product."""
    product: Any = x.grad_fn
    # In float32 the fused cast's last few places would differ from those of an eager layer.
    if not (_is(product, "MulBackward0") and x.itemsize == 2 and _is_untouched(x)):
        return []
    operands = _saved(product, "self"), _saved(product, "other")
    if all(_is_like(each, x) for each in operands):
        for activated, up in (operands, operands[::-1]):
            if _is(activated.grad_fn, "SiluBackward0"):
                gate = _saved(activated.grad_fn, "self")
                return [gate, up] if _is_like(gate, x) else []
    return []


def _is(node: Any, name: str) -> bool:
    return type(node).__name__ == name


def _is_untouched(tensor: Any) -> bool:
    """Only the compiler's own tensors know of writes through `.data`."""
    return isinstance(tensor, FunctionalTensor) and not (
        torch._functionalize_has_data_mutation(tensor.elem)  # type: ignore[attr-defined]
        or torch._functionalize_was_storage_changed(tensor.elem)  # type: ignore[attr-defined]
    )


def _is_like(tensor: Any, x: Tensor) -> bool:
    if not _is_untouched(tensor) or tensor.dtype != x.dtype:
        return False
    return statically_known_true(sym_eq(tensor.shape, x.shape))


def _saved(node: Any, name: str) -> Any:
    """None if it is not there as it was. A hook is not run, since it may recompute a block."""
    if getattr(node, f"_raw_saved_{name}").unpack_hook is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}")
    except RuntimeError:  # It was changed in place.
        return None


def cast_again(x: Tensor) -> bool:
    """Whether the backward pass makes the columns, so that they need not be saved."""
    return statically_known_true(x.numel() >= _LEAST_CAST_AGAIN)


def cast(factors: Sequence[Tensor], format: str, axis: int | None) -> list[Tensor]:
    """The arrays of the input as a matrix, along an axis, or with None its rows and its columns."""
    gate, up = [torch.atleast_2d(each).flatten(0, -2) for each in factors]
    options = {"axis": axis, "scale_layout": "gemm"}
    result = engine.gated(gate, up, format, "silu", axis is None, options)
    return [array for q in (result if axis is None else [result]) for array in q._arrays]
