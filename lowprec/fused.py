"""Quantize a gated activation or an RMSNorm without writing it to GPU memory.

Both functions take every format and row length, and any strides, in every framework. Inputs are
float16, bfloat16 or float32. float64 is refused, because the step is computed in float32.

The activation, its product with `up`, the sum and the weighted norm are each rounded to the input's
dtype. The sum is exactly PyTorch's. Any other value may differ from PyTorch's, or between the CPU
and a GPU, in the last place of a 16-bit float or the last few of float32, so a code may differ too.

On the CPU the intermediate tensor is written and then quantized, which saves no memory. JAX copies
a slice before a kernel can read it, and gathers a sharded array outside `shard_map`.
"""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

from lowprec import interop
from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.quantized import wrap
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice, check_flag
from lowprec.core.fusion import ACTIVATIONS
from lowprec.core.layout import View
from lowprec.core.types import Array
from lowprec.interop import Framework, in_graph
from lowprec.ops import outputs
from lowprec.ops.array_options import Expected, checked
from lowprec.ops.casts import BOTH, Fused, cast
from lowprec.ops.options import FormatLike, Options, as_float, both_axes, one_axis

__all__ = ["gated", "rms_norm"]

_DTYPES = ("float16", "bfloat16", "float32")
_OPTIONS = ("axis", "out", *(field.name for field in dataclasses.fields(Options)))


class _Wanted:
    """What the keywords of `quantize`, or of `quantize_both`, ask for."""

    def __init__(self, both: bool, keywords: dict[str, Any], out: Any) -> None:
        check_flag("both", both)
        for name in keywords:
            if name not in _OPTIONS:
                raise TypeError(f"{name} is not an option; the options are {', '.join(_OPTIONS)}")
        shared = {name: value for name, value in keywords.items() if name not in ("axis", "out")}
        self.both, self.out, self.options = both, out, Options(**shared)
        self.outs = None if out is None else outputs.kept_halves(out) if both else [out]
        self.axes: tuple[int, ...] = BOTH
        if not both:
            self.axes = (one_axis(keywords.get("axis", -1)),)
            return
        both_axes(keywords.get("axis"))
        if self.outs:
            self.axes = tuple([half.axis for half in self.outs])

    def run(
        self, framework: Framework, x: Array, view: View, format: FormatLike, fused: Fused
    ) -> tuple[Any, Sequence[Any]]:
        """The result or the pair, and all of the call's outputs."""
        arrays, placements = cast(
            framework, x, view, format, self.axes, self.options, self.outs, None, fused
        )
        if self.out is not None:
            return self.out, arrays
        results = wrap(placements, arrays)
        return QuantizedPair._wrap(*results) if self.both else results[0], arrays


def _adopt(x: object, argument: str) -> tuple[Framework, Any, View]:
    framework, x = interop.adopt(x, argument)
    view = framework.describe(x)
    if view.dtype not in _DTYPES:
        raise TypeError(
            f"the dtype of {argument} is {view.dtype}; a fused function computes in float32, so it "
            f"must be one of {', '.join(_DTYPES)}"
        )
    return framework, x, view


def _alike(
    value: object, argument: str, framework: Framework, x: View, beside: str = "x"
) -> tuple[Any, View]:
    expected = Expected(tuple(x.shape), (x.dtype,))
    return checked(value, argument, expected, framework, x.device, beside)


@in_graph
def gated(
    gate: Array,
    up: Array,
    format: FormatLike,
    *,
    activation: str = "silu",
    both: bool = False,
    **options: Any,
) -> Any:
    """Quantize `activation(gate) * up`.

    For GELU of a gate below about −3, `1 + erf` and `1 + tanh` cancel, as they do in PyTorch, so
    those tiny values agree with PyTorch's only to 2^−21 of the gate.

    Args:
        gate: A float16, bfloat16 or float32 array.
        up: An array of the same shape and dtype. The two may be the halves of one array.
        format: A format, its name, or a `DelayedScaling`.
        activation: "silu", "gelu" or "gelu_tanh".
        both: Whether to return a pair, as `quantize_both` does.
        options: Those of `quantize`.
    """
    wanted = _Wanted(both, options, options.get("out"))
    check_choice("activation", activation, ACTIVATIONS)
    framework, gate, view = _adopt(gate, "gate")
    up, up_view = _alike(up, "up", framework, view, "gate")
    step = (activation, 0.0), (("up", None),), (up_view.strides,), ()
    return wanted.run(framework, gate, view, format, Fused(step, [up]))[0]


def _read_eps(eps: float) -> float:
    if isinstance(eps, bool) or not isinstance(eps, (float, numbers.Real)):
        raise TypeError(f"eps is {eps!r}; it must be a number")
    if not 0 <= (eps := as_float(eps)) <= dtypes.FLOAT32_MAX:
        raise ValueError(f"eps is {eps}; it must be 0 or more, and finite in float32")
    return eps


def _split_out(keywords: dict[str, Any]) -> Sequence[Any]:
    """The places for the result and the sum."""
    if keywords.get("noop") is not None:
        raise ValueError("noop is given with a residual, whose sum would be skipped too; drop one")
    out = keywords.get("out")
    if out is None:
        return None, None
    if not isinstance(out, (tuple, list)) or len(out) != 2 or out[0] is None or out[1] is None:
        raise TypeError("with a residual, out must be a QuantizedArray and an array for the sum")
    return out


@in_graph
def rms_norm(
    x: Array,
    weight: Array,
    format: FormatLike,
    *,
    eps: float = 1e-6,
    residual: Array | None = None,
    both: bool = False,
    **options: Any,
) -> Any:
    """Quantize `x / sqrt(mean(x²) + eps) * weight`, with the mean along the last axis.

    transformers' `LlamaRMSNorm` also rounds before it multiplies by the weight, so its 16-bit
    values often differ in their last place. For a norm that scales by `1 + weight`, as Gemma's
    does, pass that sum in float32.

    On a GPU, blocks along rows of up to 16,384 values take no more passes than `quantize` does.
    Longer rows, a transposed x, square blocks, another `axis`, `both`, `search`, and amaxes
    measured with `batch_dims` read the input once more.

    Args:
        x: A float16, bfloat16 or float32 array.
        weight: A vector along the last axis, of any float dtype.
        format: A format, its name, or a `DelayedScaling`.
        eps: A number, 0 or more. It is compiled into the kernel.
        residual: An array with x's shape and dtype, to add to it first. The call then returns
            `(quantized, x + residual)`. `out` is such a tuple too, whose sum may be x or `residual`
            itself, and `noop` is refused. The sum carries a gradient, which in eager PyTorch costs
            one more addition.
        both: Whether to return a pair, as `quantize_both` does.
        options: Those of `quantize`. `axis` says where blocks run, and does not affect the norm.
    """
    out, sum_out = (options.get("out"), None) if residual is None else _split_out(options)
    wanted = _Wanted(both, options, out)
    fusion = "rms_norm", _read_eps(eps)
    framework, x, view = _adopt(x, "x")
    expected = Expected(tuple(view.shape)[-1:], dtypes.FLOATS)
    weight, weight_view = checked(weight, "weight", expected, framework, view.device)
    given, strides = ("weight", weight_view.dtype), [weight_view.strides]
    if residual is None:
        fused = Fused((fusion, (given,), tuple(strides), ()), [weight])
        return wanted.run(framework, x, view, format, fused)[0]

    residual, residual_view = _alike(residual, "residual", framework, view)
    strides.append(residual_view.strides)
    target = None
    if sum_out is not None:
        outputs.check_mutable(framework)
        target, target_view = _alike(sum_out, "the sum in out", framework, view)
        strides.append(target_view.strides)
    step = fusion, (given, ("residual", None)), tuple(strides), ()
    results = []

    def add(target: Any) -> Any:
        fused = Fused(step, [weight, residual], [] if target is None else [target])
        result, arrays = wanted.run(framework, x, view, format, fused)
        results.append(result)
        return arrays[-1]

    if framework.is_followed(x, residual, target):  # A compiler keeps only this sum's gradient.
        summed = framework.straight_through(add, x + residual, target)
    else:
        summed = add(target)
    return results[0], summed if sum_out is None else sum_out
