"""The verbs."""

import sys
from collections.abc import Iterable
from typing import Any

from lowprec import engine, interop, outs
from lowprec.core.arguments import check_choice, check_flag
from lowprec.core.layout import SCALE_LAYOUTS
from lowprec.formats import Format
from lowprec.options import Options, check_rounding, plain_format
from lowprec.pair import QuantizedPair
from lowprec.quantized import QuantizedArray, check_quantized
from lowprec.state import DelayedScaling

FormatLike = Format | str | DelayedScaling


def _is_compiling() -> bool:
    """Whether `torch.compile` is tracing this call. Asking must not import PyTorch."""
    try:
        return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()
    except AttributeError:  # Its import is blocked, or under way in another thread.
        return False


def _tracing() -> Any:
    import lowprec.tracing.torch as tracing

    return tracing


def quantize(
    x: Any,
    format: FormatLike,
    *,
    axis: int = -1,
    scale_layout: str = "compact",
    amax: Any = None,
    rounding: str = "nearest",
    seed: Any = None,
    out: QuantizedArray | None = None,
    noop: Any = None,
) -> QuantizedArray:
    """Quantize a float array where it lives. The result's arrays are of the same framework.

    Args:
        x: A NumPy, CuPy, PyTorch, JAX or other DLPack array, with any strides.
        format: A format, a name such as "mxfp4", or a `DelayedScaling`.
        axis: The axis that blocks run along. The result stores it last.
        scale_layout: "compact", or "gemm" for the order that matrix multiplies read.
        amax: For per-tensor FP8 and NVFP4, a number or scalar array to use as x's amax.
        rounding: "nearest" or "stochastic".
        seed: For stochastic rounding, an int, a `RandomState` or a JAX key.
        out: A matching result to overwrite and return.
        noop: With `out`, a bool or a scalar array. When true, nothing changes.
    """
    try:
        if (
            amax is seed is noop is None
            and rounding == "nearest"
            and type(axis) is int
            and scale_layout in SCALE_LAYOUTS
            and isinstance(format, (str, Format))
            and not _is_compiling()
        ):
            return engine.quantize_plainly(x, format, axis, scale_layout, out)
    except (TypeError, ValueError):  # An array cannot be compared; the full checks below say so.
        if isinstance(rounding, str) and isinstance(scale_layout, str):
            raise
    options = Options(scale_layout, amax, rounding, seed, noop)
    return _quantize(x, format, _one_axis(axis), options, out)


def _quantize(x: Any, format: FormatLike, axis: int | None, options: Options, out: Any) -> Any:
    if _is_compiling():
        if _tracing().can_trace(x, format, axis, options, out):
            return _tracing().quantize(x, format, axis, options)
        return _tracing().untraced(_quantize, x, format, axis, options, out)
    return engine.run_calls([engine.Call(x, format, axis, options, out)], options.seed)[0]


def _one_axis(axis: int) -> int:
    if axis is None:
        raise TypeError("axis is None; it must be an integer")
    return axis


def _both_axes(axis: int | None) -> None:
    if axis is not None:
        raise TypeError(f"axis is {axis!r}, but both directions are always axes -1 and -2; drop it")


def quantize_both(
    x: Any,
    format: FormatLike,
    *,
    scale_layout: str = "compact",
    amax: Any = None,
    rounding: str = "nearest",
    seed: Any = None,
    out: QuantizedPair | None = None,
    noop: Any = None,
    axis: None = None,
) -> QuantizedPair:
    """Quantize along axes -1 and -2 from one read of x. Options are those of `quantize`.

    A direction that `out` has dropped is skipped.
    """
    _both_axes(axis)
    return _quantize(x, format, None, Options(scale_layout, amax, rounding, seed, noop), out)


def quantize_many(
    xs: Iterable[Any],
    formats: FormatLike | Iterable[FormatLike],
    *,
    both: bool = False,
    axis: int | None = None,
    scale_layout: str = "compact",
    amax: Iterable[Any] | None = None,
    rounding: str = "nearest",
    seed: Any = None,
    out: Iterable[Any] | None = None,
    noop: Any = None,
) -> list[Any]:
    """Quantize several arrays in a few launches, to results or, with `both`, to pairs.

    `formats` is one format or one for each array; `amax` and `out` have an entry for each. Other
    options are those of `quantize`.
    """
    if _is_compiling():
        given = Options(scale_layout, amax, rounding, seed, noop)._asdict()
        return _tracing().untraced(
            quantize_many, xs, formats, both=both, axis=axis, out=out, **given
        )
    check_flag("both", both)
    if both:
        _both_axes(axis)
    elif axis is None:
        axis = -1
    xs = _listed(xs, "xs")
    if isinstance(formats, str) or not isinstance(formats, Iterable):
        plain_format(formats)
        formats = [formats] * len(xs)
    options = Options(scale_layout, None, rounding, seed, noop)
    check_choice("scale_layout", scale_layout, SCALE_LAYOUTS)
    check_rounding(options)
    each = zip(
        xs,
        _listed(formats, "formats", len(xs)),
        [None] * len(xs) if amax is None else _listed(amax, "amax", len(xs)),
        [None] * len(xs) if out is None else _listed(out, "out", len(xs)),
        strict=True,
    )
    calls = []
    for index, (x, format, its_amax, its_out) in enumerate(each):
        its_options = options if its_amax is None else options._replace(amax=its_amax)
        try:
            calls.append(engine.Call(x, format, axis, its_options, its_out, tensor_index=index))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"xs[{index}]: {error}") from error
    if out is not None:
        outs.check_distinct([call.work for call in calls])
    return engine.run_calls(calls, seed)


def _listed(items: Any, argument: str, count: int | None = None) -> list[Any]:
    if not isinstance(items, Iterable) or hasattr(items, "shape"):
        raise TypeError(f"{argument} is of type {type(items).__name__}; it must be a list")
    items = list(items)
    if count is not None and len(items) != count:
        raise ValueError(
            f"{argument} has {len(items)} entries; it needs {count}, one for each of xs"
        )
    return items


def fake_quantize(
    x: Any,
    format: FormatLike,
    *,
    axis: int = -1,
    scale_layout: str = "compact",
    amax: Any = None,
    rounding: str = "nearest",
    seed: Any = None,
    out: Any = None,
    noop: Any = None,
) -> Any:
    """`quantize(x, ...).dequantize()` in one pass, with the identity as its gradient.

    `out` is a plain array, which sets the dtype and may be x itself.
    """
    options = Options(scale_layout, amax, rounding, seed, noop)
    return _fake_quantize(x, format, _one_axis(axis), options, out)


def _fake_quantize(x: Any, format: FormatLike, axis: int, options: Options, out: Any) -> Any:
    if _is_compiling():
        if _tracing().can_trace(x, format, axis, options, out):
            return _tracing().fake_quantize(x, format, axis, options)
        return _tracing().untraced(_fake_quantize, x, format, axis, options, out)

    def round_trip(x: Any) -> Any:
        call = engine.Call(x, format, axis, options, out, fake=True)
        return engine.run_calls([call], options.seed)[0]

    framework, x = interop.adopt(x)
    is_own = out is not None and interop.adopt(out, "out")[0] is framework
    return framework.straight_through(round_trip, x, out if is_own else None)


def dequantize(q: QuantizedArray | QuantizedPair, dtype: Any = None, *, out: Any = None) -> Any:
    """The values of a result, in its framework and on its device.

    The dtype is the input's, unless `dtype` or `out` (a plain array to fill) gives another.
    """
    if isinstance(q, QuantizedPair):
        return q.dequantize(dtype, out=out)
    check_quantized(q)
    if _is_compiling():
        return _tracing().dequantize(q, dtype, out)
    return engine.dequantize(q, dtype, out)


def amax(x: Any) -> Any:
    """The largest magnitude in x, as a float32 scalar array on x's device; NaN if x holds one."""
    return _tracing().amax(x) if _is_compiling() else engine.amax(x)
