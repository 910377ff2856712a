"""The functions that quantize one tensor."""

from collections.abc import Sequence
from typing import Any

from lowprec import interop, registry
from lowprec.arrays.derived import broadcast
from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.placement import Placement
from lowprec.arrays.quantized import QuantizedArray, wrap
from lowprec.core import dtypes
from lowprec.core.arguments import read_shape
from lowprec.core.layout import Field, View
from lowprec.core.tasks import Task
from lowprec.core.types import Array, ArrayT, DTypeLike
from lowprec.dispatch import Request
from lowprec.interop import WrappedArray, in_graph
from lowprec.ops import outputs
from lowprec.ops.casts import BOTH, cast, plan_cast
from lowprec.ops.options import FormatLike, Options, Seed, both_axes, one_axis, plain_format


@in_graph
def quantize(
    x: ArrayT,
    format: FormatLike,
    *,
    axis: int = -1,
    scale_layout: str = "compact",
    batch_dims: int = 0,
    amax: float | Array | None = None,
    search: bool = False,
    importance: Array | None = None,
    scale: Array | None = None,
    offset: Array | None = None,
    rounding: str = "nearest",
    seed: Seed | None = None,
    out: QuantizedArray | None = None,
    noop: bool | Array | None = None,
) -> QuantizedArray[ArrayT]:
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
    axes, outs = (axis if type(axis) is int else one_axis(axis),), None if out is None else [out]
    framework, x = interop.adopt(x)
    arrays, placements = cast(framework, x, framework.describe(x), format, axes, options, outs)
    return wrap(placements, arrays)[0] if out is None else out


@in_graph
def quantize_both(
    x: ArrayT,
    format: FormatLike,
    *,
    scale_layout: str = "compact",
    batch_dims: int = 0,
    amax: float | Array | None = None,
    search: bool = False,
    importance: Array | None = None,
    scale: Array | None = None,
    offset: Array | None = None,
    rounding: str = "nearest",
    seed: Seed | None = None,
    out: QuantizedPair | None = None,
    noop: bool | Array | None = None,
    axis: None = None,
) -> QuantizedPair[ArrayT]:
    """Quantize along axes -1 and -2 from one read of x. Options are those of `quantize`.

    A direction that `out` has dropped is skipped. `importance`, and a `scale` that is not the whole
    tensor's, belong to one axis and are refused.
    """
    both_axes(axis)
    options = Options(
        scale_layout, amax, rounding, seed, noop, batch_dims, search, importance, scale, offset
    )
    halves = None if out is None else outputs.kept_halves(out)
    axes = BOTH if halves is None else tuple([half.axis for half in halves])
    framework, x = interop.adopt(x)
    arrays, placements = cast(framework, x, framework.describe(x), format, axes, options, halves)
    return QuantizedPair._wrap(*wrap(placements, arrays)) if out is None else out


@in_graph
def fake_quantize(
    x: ArrayT,
    format: FormatLike,
    *,
    axis: int = -1,
    scale_layout: str = "compact",
    batch_dims: int = 0,
    amax: float | Array | None = None,
    search: bool = False,
    importance: Array | None = None,
    scale: Array | None = None,
    offset: Array | None = None,
    rounding: str = "nearest",
    seed: Seed | None = None,
    out: Array | None = None,
    noop: bool | Array | None = None,
) -> ArrayT:
    """`quantize(x, ...).dequantize()` in one pass, with the identity as its gradient.

    `out` is a plain array, which sets the dtype and may be x itself.
    """
    options = Options(
        scale_layout, amax, rounding, seed, noop, batch_dims, search, importance, scale, offset
    )
    axes = (one_axis(axis),)
    try:
        framework, x = interop.adopt(x)
    except WrappedArray as refusal:
        bridge = registry.bridge(refusal.framework)
        return bridge.fake_quantize_wrapped(x, format, axes[0], options, out)
    view = framework.describe(x)
    if scale is not None:
        wanting = [field for field in (scale, offset) if getattr(field, "requires_grad", False)]
        if wanting and framework.is_followed(*wanting):
            raise ValueError(
                "scale or offset requires a gradient, but fake_quantize gives one only to x; "
                "detach it"
            )
    array, restored = None, View(view.dtype, view.shape, (), view.device)
    if out is not None:
        array, restored = outputs.plain_array(out, view.shape, framework, view.device)

    def round_trip(array: Array | None) -> Any:
        target = None if array is None else [array]
        arrays, _ = cast(framework, x, view, format, axes, options, target, restored)
        return arrays[0] if array is None else array

    result = framework.straight_through(round_trip, x, array)
    return result if out is None else out  # type: ignore[return-value]


@in_graph
def empty(
    shape: Sequence[int],
    format: FormatLike,
    *,
    like: ArrayT | QuantizedArray[ArrayT],
    dtype: DTypeLike = None,
    axis: int = -1,
    scale_layout: str = "compact",
    batch_dims: int = 0,
) -> QuantizedArray[ArrayT]:
    """A result with no values yet, to use as `out=`. Options are those of `quantize`.

    `like` is an array or a result. It gives the framework and the device, and by default the dtype.
    """
    request, placements, array = _planned(
        shape, format, like, dtype, axis, scale_layout, batch_dims
    )
    return wrap(placements, placements[0].framework.allocate(Task(*request).outputs, array))[0]


@in_graph
def zeros(
    shape: Sequence[int],
    format: FormatLike,
    *,
    like: ArrayT | QuantizedArray[ArrayT],
    dtype: DTypeLike = None,
    axis: int = -1,
    scale_layout: str = "compact",
    batch_dims: int = 0,
) -> QuantizedArray[ArrayT]:
    """As `empty`, but with the bytes of quantizing zeros. No dense array of that shape is made."""
    _, (target,), array = _planned(shape, format, like, dtype, axis, scale_layout, batch_dims)
    header, framework = target.header, target.framework
    line = Field((header.length, *[1] * (-1 - header.axis)), "float32")
    with framework.selecting(target.device):
        one = quantize(framework.zeros(line, array), header.format, axis=0)
        return wrap([target], broadcast(one._placed(), one._arrays, target))[0]


def _planned(
    shape: Sequence[int],
    format: FormatLike,
    like: Array | QuantizedArray,
    dtype: DTypeLike,
    axis: int,
    scale_layout: str,
    batch_dims: int,
) -> tuple[Request, tuple[Placement, ...], Array]:
    """A cast that would give such a result, and an array on its device."""
    options = Options(scale_layout, batch_dims=batch_dims)
    options.check()
    framework, array = interop.adopt(
        like.data if isinstance(like, QuantizedArray) else like, "like"
    )
    view = framework.describe(array)
    if dtype is None:
        own = like.dtype if isinstance(like, QuantizedArray) else view.dtype
        dtype = dtypes.float_name(own, "dtype is not given, and that of like")
    x = View(dtypes.float_name(dtype), read_shape(shape), (), view.device)
    settings = (one_axis(axis),), scale_layout, (), None, options.batch_dims
    return *plan_cast(framework, x, plain_format(format), *settings), array
