"""Quantizing what an activation or a norm gives, without writing that tensor.

Each function gives what `quantize` would for the tensor that eager PyTorch computes in the input's
dtype, of which a value may differ in its last place.
"""

from typing import Any

from lowprec.ops import FormatLike, engine

__all__ = ["gated", "rms_norm"]


def gated(
    gate: Any,
    up: Any,
    format: FormatLike,
    *,
    activation: str = "silu",
    both: bool = False,
    **options: Any,
) -> Any:
    """Quantize `activation(gate) * up`.

    Args:
        gate: A float16, bfloat16 or float32 array, with any strides.
        up: An array of the same shape and dtype. The two may be the halves of one array.
        format: A format, a name or a `DelayedScaling`.
        activation: "silu", "gelu" or "gelu_tanh".
        both: Whether to give a pair, as `quantize_both` does.
        options: Those of `quantize`.
    """
    return engine.gated(gate, up, format, activation, both, options)


def rms_norm(
    x: Any,
    weight: Any,
    format: FormatLike,
    *,
    eps: float = 1e-6,
    residual: Any = None,
    both: bool = False,
    **options: Any,
) -> Any:
    """Quantize `x / sqrt(mean(x²) + eps) * weight`, with the mean along the last axis.

    Args:
        x: A float16, bfloat16 or float32 array, with any strides.
        weight: A float for each position along the last axis.
        format: A format, a name or a `DelayedScaling`.
        eps: A number, 0 or more.
        residual: An array like x, to add to it first. The return value is then
            `(result, x + residual)`, and so is any `out`, whose sum may be x or residual itself.
        both: Whether to give a pair, as `quantize_both` does.
        options: Those of `quantize`.
    """
    return engine.rms_norm(x, weight, residual, format, eps, both, options)
