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
    """Quantize a float array, and return a `QuantizedArray` on the same device.

    It never waits for the GPU, and has no gradient. `importance`, `scale`, `offset` and an array
    given as `amax` must have x's framework and device.

    With `search`, each block tries a few scales and takes the first with the least squared error.
    Each format class lists its candidates. The format's own scale is the first, so no block gets
    worse, apart from float32 rounding of the errors. Symmetric integer scales may come out
    negative. The bytes are the same on every backend, because the sums have one order: errors of
    rounding to nearest, in float32 and in units of the power of two at or below the amax, are added
    pairwise up to 16,384 values, and those sums are added in turn. A square block is summed along
    each row and then down the rows, so its two directions may choose differently.

    With `scale`, a value's code is that of `(x − offset) · (1/d)`, where d is the step that its
    scale stands for, and values out of range saturate. Rules that derive d from the multiplier
    (FP8, "deepspeed" and "integer") can differ from this in a rare code. The output holds a copy of
    the scales, with three changes: a block with a NaN or an infinity in its values, scale or offset
    gets a NaN scale; "zero_point" offsets are rounded to whole steps; and NVFP4's scales lose their
    sign. NVFP4's global scale is still measured or set by `amax`, so scales taken from another
    tensor need that tensor's amax.

    Args:
        x: The array to quantize.
        format: A format, its name, or a `DelayedScaling`, which takes no `amax` or `scale`.
        axis: The axis that blocks run along, which is stored last. -2 is columnwise. Square blocks
            take only the last two axes.
        scale_layout: "compact", or "gemm" for the order that matrix-multiply libraries read.
        batch_dims: Each index of this many leading dimensions gets its own tensor-wide scale, as a
            stack of experts needs. They must come before any axis that blocks run along. It changes
            no byte of a format without such a scale, and a `DelayedScaling` is refused.
        amax: For per-tensor formats and NVFP4, a number or scalar array that replaces the pass that
            measures x. It is used as `abs(float32(amax))`, though a negative Python number is
            refused. Larger values saturate, and if it is not finite everything decodes to NaN. With
            `batch_dims`, an array has the shape of those dimensions.
        search: Whether to search for each block's scale. Per-tensor formats refuse it.
        importance: With `search`, a float vector whose magnitudes weigh the squared error at each
            position along the axis. For a layer's weight, pass the mean square of each input. A
            block whose weights are all zero, or hold a NaN, keeps its own scale. Under a rotation,
            each value takes the mean weight of its run.
        scale: Learned or imported scales, with the shape and dtype of the compact layout whatever
            `scale_layout` is. One-byte scales may also have their float8 dtype.
        offset: The offsets that go with `scale`. An asymmetric format needs both.
        rounding: "nearest", or "stochastic", which needs `seed`.
        seed: An int from 0 to `2**64 - 1`, which always gives the same noise; a `RandomState`; or a
            JAX key, typed or raw.
        out: A quantized array with the same format, shape, dtype, axis, scale layout, framework and
            device: an earlier output, one from `empty`, a contiguous slice of one, or one built
            over your own buffers.
        noop: With `out`, a bool or a scalar array. If it is true, neither `out` nor any state
            changes. The kernel reads an array, so it may differ between CUDA graph replays.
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
    """Quantize along axes -1 and -2 from one read of x, and return a `QuantizedPair`.

    x needs two dimensions or more. The options are those of `quantize`, with these differences:

    - `axis` is refused. So are `importance`, `scale` and `offset`, which belong to one axis, apart
      from a per-tensor scale.
    - Each direction of a rotated format has its own tensor-wide scale, so one `amax` or `scale` for
      both is refused.
    - `out` is a pair. A direction that it has dropped is not computed.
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
    """Round x to a format: the bits of `quantize(x, ...).dequantize()`, without storing codes.

    The gradient is the identity, even where values clip. None flows to `scale` or `offset`, and in
    PyTorch one that requires a gradient is refused.

    The options are those of `quantize`, except that `out` is a float array of x's shape, with any
    strides. It sets the dtype, and may be x itself.

    A PyTorch `DTensor` gives the values of rounding the whole tensor, with the same placements.
    Each rank rounds its own shard, and only a tensor-wide amax is sent. The tensor is gathered
    first where a shard would cut a block, and for stochastic rounding, a `DelayedScaling`, or
    tensor-wide scales with `batch_dims`. A `Partial` tensor is reduced, and comes back replicated.
    `out`, `noop`, `scale` and `offset` are refused for a `DTensor`.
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
    """Allocate a quantized array without filling it, to use as `out`.

    `like`, a plain or quantized array, gives the framework, the device and the default `dtype`.
    `axis`, `scale_layout` and `batch_dims` are as for `quantize`.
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
    """Allocate a quantized array with the bytes of quantizing zeros.

    The arguments are those of `empty`. No dense array of that shape is made.
    """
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
        like._views[0] if isinstance(like, QuantizedArray) else like, "like"
    )
    view = framework.describe(array)
    if dtype is None:
        own = like.dtype if isinstance(like, QuantizedArray) else view.dtype
        dtype = dtypes.float_name(own, "dtype is not given, and that of like")
    x = View(dtypes.float_name(dtype), read_shape(shape), (), view.device)
    settings = (one_axis(axis),), scale_layout, (), None, options.batch_dims
    return *plan_cast(framework, x, plain_format(format), *settings), array
