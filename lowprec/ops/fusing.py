"""Checking the arrays of a fused cast, which is otherwise quantized as any tensor is."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

from lowprec import interop
from lowprec.arrays.pair import QuantizedPair
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice, check_flag
from lowprec.core.fusion import ACTIVATIONS
from lowprec.core.layout import View
from lowprec.interop import Framework, is_compiling, untraced
from lowprec.ops import outputs
from lowprec.ops.graphs import must_leave
from lowprec.ops.operands import Expected, checked
from lowprec.ops.options import Options, as_float, both_axes, one_axis
from lowprec.ops.quantizing import BOTH, Fused, FusedStep, cast, wrap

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
        self, framework: Framework, x: Any, view: View, format: Any, fused: Fused
    ) -> tuple[Any, Sequence[Any]]:
        """The result or the pair, and all of the call's outputs."""
        arrays, placements = cast(
            framework, x, view, format, self.axes, self.options, self.outs, None, fused
        )
        if self.out is not None:
            return self.out, arrays
        results = wrap(placements, arrays)
        return QuantizedPair._wrap(*results) if self.both else results[0], arrays


def _adopt(x: Any, argument: str) -> tuple[Framework, Any, View]:
    framework, x = interop.adopt(x, argument)
    view = framework.describe(x)
    if view.dtype not in _DTYPES:
        raise TypeError(
            f"the dtype of {argument} is {view.dtype}; a fused function computes in float32, so it "
            f"must be one of {', '.join(_DTYPES)}"
        )
    return framework, x, view


def _alike(
    value: Any, argument: str, framework: Framework, x: View, beside: str = "x"
) -> tuple[Any, View]:
    expected = Expected(tuple(x.shape), (x.dtype,))
    return checked(value, argument, expected, framework, x.device, beside)


def gated(
    gate: Any, up: Any, format: Any, activation: str, both: bool, keywords: dict[str, Any]
) -> Any:
    wanted = _Wanted(both, keywords, keywords.get("out"))
    if is_compiling() and must_leave([gate, up], [format], wanted.options, wanted.outs):
        return untraced(gated, gate, up, format, activation, both, keywords)
    check_choice("activation", activation, ACTIVATIONS)
    framework, gate, view = _adopt(gate, "gate")
    up, up_view = _alike(up, "up", framework, view, "gate")
    step = FusedStep(activation, 0.0, (("up", None),), (up_view.strides,))
    return wanted.run(framework, gate, view, format, Fused(step, [up]))[0]


def _read_eps(eps: Any) -> float:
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
        raise TypeError("with a residual, out must be a tuple of a result and an array for the sum")
    return out


def rms_norm(
    x: Any, weight: Any, residual: Any, format: Any, eps: Any, both: bool, keywords: dict[str, Any]
) -> Any:
    out, sum_out = (keywords.get("out"), None) if residual is None else _split_out(keywords)
    wanted = _Wanted(both, keywords, out)
    if is_compiling() and must_leave([x, weight], [format], wanted.options, wanted.outs):
        return untraced(rms_norm, x, weight, residual, format, eps, both, keywords)
    eps = _read_eps(eps)
    framework, x, view = _adopt(x, "x")
    expected = Expected(tuple(view.shape)[-1:], dtypes.FLOATS)
    weight, weight_view = checked(weight, "weight", expected, framework, view.device)
    given, strides = ("weight", weight_view.dtype), [weight_view.strides]
    if residual is None:
        step = FusedStep("rms_norm", eps, (given,), tuple(strides))
        return wanted.run(framework, x, view, format, Fused(step, [weight]))[0]

    residual, residual_view = _alike(residual, "residual", framework, view)
    strides.append(residual_view.strides)
    target = None
    if sum_out is not None:
        outputs.check_mutable(framework)
        target, target_view = _alike(sum_out, "the sum in out", framework, view)
        strides.append(target_view.strides)
    step = FusedStep("rms_norm", eps, (given, ("residual", None)), tuple(strides))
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
