"""The functions that quantize, dequantize and multiply."""

from collections.abc import Iterable, Sequence
from typing import Any

from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.quantized import QuantizedArray, check_quantized
from lowprec.arrays.state import DelayedScaling
from lowprec.core.arguments import check_flag
from lowprec.dispatch.caching import format_of
from lowprec.formats import Format
from lowprec.ops import engine, feedback, products
from lowprec.ops.engine import BOTH, Options
from lowprec.ops.options import both_axes, one_axis, plain_format
from lowprec.ops.outputs import kept_halves

FormatLike = Format | str | DelayedScaling


def quantize(
    x: Any,
    format: FormatLike,
    *,
    axis: int = -1,
    scale_layout: str = "compact",
    batch_dims: int = 0,
    amax: Any = None,
    search: bool = False,
    importance: Any = None,
    scale: Any = None,
    offset: Any = None,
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
        batch_dims: Each index of this many first dimensions gets its own tensor-wide scale.
        amax: For per-tensor formats and NVFP4, a number or scalar array to use as x's amax. With
            `batch_dims`, an array has the shape of those dimensions.
        search: Whether each block takes, of a few scales, the one with the least squared error.
        importance: With `search`, a weight for the squared error at each position along the axis.
        scale: Scales to use as they are, shaped and typed as those of a compact result.
        offset: The same for the offsets of an asymmetric format, which needs both.
        rounding: "nearest" or "stochastic".
        seed: For stochastic rounding, an int, a `RandomState` or a JAX key.
        out: A matching result to overwrite and return.
        noop: With `out`, a bool or a scalar array. When true, nothing changes.
    """
    options = Options(
        scale_layout, amax, rounding, seed, noop, batch_dims, search, importance, scale, offset
    )
    outs = None if out is None else [out]
    return engine.quantize(x, format, (one_axis(axis),), options, outs)[0]


def quantize_both(
    x: Any,
    format: FormatLike,
    *,
    scale_layout: str = "compact",
    batch_dims: int = 0,
    amax: Any = None,
    search: bool = False,
    importance: Any = None,
    scale: Any = None,
    offset: Any = None,
    rounding: str = "nearest",
    seed: Any = None,
    out: QuantizedPair | None = None,
    noop: Any = None,
    axis: None = None,
) -> QuantizedPair:
    """Quantize along axes -1 and -2 from one read of x. Options are those of `quantize`.

    A direction that `out` has dropped is skipped. `importance`, and a `scale` that is not the whole
    tensor's, belong to one axis and are refused.
    """
    both_axes(axis)
    options = Options(
        scale_layout, amax, rounding, seed, noop, batch_dims, search, importance, scale, offset
    )
    if out is None:
        return QuantizedPair._wrap(*engine.quantize(x, format, BOTH, options))
    halves = kept_halves(out)
    engine.quantize(x, format, tuple([half.axis for half in halves]), options, halves)
    return out


def quantize_many(
    xs: Iterable[Any],
    formats: FormatLike | Iterable[FormatLike],
    *,
    both: bool = False,
    axis: int | None = None,
    scale_layout: str = "compact",
    batch_dims: int = 0,
    amax: Iterable[Any] | None = None,
    search: bool = False,
    importance: Iterable[Any] | None = None,
    scale: Iterable[Any] | None = None,
    offset: Iterable[Any] | None = None,
    rounding: str = "nearest",
    seed: Any = None,
    out: Iterable[Any] | None = None,
    noop: Any = None,
) -> list[Any]:
    """Quantize several arrays in a few launches, to results or, with `both`, to pairs.

    `formats` is one format or one for each array; `amax`, `importance`, `scale`, `offset` and `out`
    have an entry for each. Other options are those of `quantize`.
    """
    check_flag("both", both)
    if both:
        both_axes(axis)
    axes = BOTH if both else (-1 if axis is None else one_axis(axis),)
    xs = _listed(xs, "xs")
    if isinstance(formats, str) or not isinstance(formats, Iterable):
        format_of(plain_format(formats))  # So that even an empty list refuses a bad one.
        formats = [formats]
    else:
        formats = _listed(formats, "formats", len(xs))
    given = {"amax": amax, "importance": importance, "scale": scale, "offset": offset}
    own = {name: _listed(each, name, len(xs)) for name, each in given.items() if each is not None}
    out = None if out is None else _listed(out, "out", len(xs))
    options = Options(scale_layout, None, rounding, seed, noop, batch_dims, search)
    return engine.quantize_many(xs, formats, axes, options, own, out)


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
    batch_dims: int = 0,
    amax: Any = None,
    search: bool = False,
    importance: Any = None,
    scale: Any = None,
    offset: Any = None,
    rounding: str = "nearest",
    seed: Any = None,
    out: Any = None,
    noop: Any = None,
) -> Any:
    """`quantize(x, ...).dequantize()` in one pass, with the identity as its gradient.

    `out` is a plain array, which sets the dtype and may be x itself.
    """
    options = Options(
        scale_layout, amax, rounding, seed, noop, batch_dims, search, importance, scale, offset
    )
    if hasattr(x, "placements") or hasattr(x, "trigger_wait"):
        import lowprec.torch.distributed.dtensors as dtensors

        return dtensors.fake_quantize(x, format, one_axis(axis), options, out)
    return engine.fake_quantize(x, format, one_axis(axis), options, out)


def dequantize(q: QuantizedArray | QuantizedPair, dtype: Any = None, *, out: Any = None) -> Any:
    """The values of a result, in its framework and on its device.

    The dtype is the input's, unless `dtype` or `out` (a plain array to fill) gives another.
    """
    if isinstance(q, QuantizedPair):
        return q.dequantize(dtype, out=out)
    check_quantized(q)
    return engine.dequantize(q, dtype, out)


def empty(
    shape: Sequence[int],
    format: FormatLike,
    *,
    like: Any,
    dtype: Any = None,
    axis: int = -1,
    scale_layout: str = "compact",
    batch_dims: int = 0,
) -> QuantizedArray:
    """A result with no values yet, to use as `out=`. Options are those of `quantize`.

    `like` is an array or a result. It gives the framework and the device, and by default the dtype.
    """
    options = Options(scale_layout, batch_dims=batch_dims)
    return engine.empty(shape, format, one_axis(axis), options, like, dtype)


def matmul(
    a: Any, b: Any, *, bias: Any = None, offsets: Any = None, out_dtype: Any = None, out: Any = None
) -> Any:
    """`a @ b + bias`, where either or both are quantized. `x @ q.T` applies a weight `[N, K]`.

    The result is the product of their values, summed in float32, and the gradient flows to a dense
    operand and to the bias.

    Args:
        a: `[..., K]`, or `[T, K]` with `offsets`.
        b: `[K, N]` or `[K]`, or `[E, K, N]` with `offsets`.
        bias: `[N]`, or with `offsets` also `[E, N]`.
        offsets: E running ends, as integers beside `a`. Rows `offsets[e - 1]:offsets[e]` use
            `b[e]`, and rows past the last end are zero.
        out_dtype: By default the dense operand's dtype, or else that of `a`.
        out: A plain array to fill and return, which sets the dtype.
    """
    return products.matmul(a, b, bias, offsets, out_dtype, out)


def gptq(
    w: Any, format: Format | str, hessian: Any, *, damping: float = 0.01, amax: Any = None
) -> QuantizedArray:
    """Quantize a weight so that `x @ w.T` changes least, by feeding each column's error forward.

    The result is an ordinary one along axis -1. This cannot be traced, and waits for the device.

    Args:
        w: A matrix `[N, K]`.
        format: A format or a name.
        hessian: `x.T @ x` at any scale, `[K, K]`, in the framework of w and on its device.
        damping: The part of its mean diagonal to add to the diagonal. It is raised if the Hessian
            is too near to singular.
        amax: As for `quantize`.
    """
    return feedback.gptq(w, format, hessian, damping, amax)


def amax(x: Any, *, hadamard: int | None = None) -> Any:
    """The largest magnitude in x, as a float32 scalar array on x's device; NaN if x holds one.

    With `hadamard` it is that of a copy rotated along the last axis, as such a format's `amax=` is.
    """
    return engine.amax(x, hadamard)
