"""Preparing and running the cast of one tensor, for all the functions that quantize."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec import dispatch
from lowprec.arrays.placement import Header, Placement, check_axis, negative_axis
from lowprec.arrays.state import DelayedScaling, Fresh, unbind
from lowprec.core import dtypes
from lowprec.core.fusion import Fusion
from lowprec.core.layout import Shape, View, most_stacked_dims
from lowprec.core.operands import Given
from lowprec.core.operations import Quantize
from lowprec.core.types import Array
from lowprec.dispatch import SIGNATURES, Call, Request, prepared
from lowprec.formats import Format, as_format
from lowprec.interop import Framework
from lowprec.ops import outputs
from lowprec.ops.options import NO_OPERANDS, FormatLike, Options, plain_format, read_operands

BOTH = (-1, -2)


class Cast(NamedTuple):
    """One tensor's part in a call."""

    request: Request
    placements: tuple[Placement, ...]  # One for each axis; none where values are restored.


# The arguments of a `Fusion`, which are quicker to hash; its operands; their strides; and any sizes
# that its task has in front of the shape of the values.
FusedSignature = tuple[tuple[str, float], Given, tuple[Shape, ...], Shape]


class Fused(NamedTuple):
    """The float step before a cast."""

    signature: FusedSignature
    inputs: Sequence[Array]
    outputs: Sequence[Array] = ()  # Those that the caller gave, beside `out`.


def plan_cast(
    framework: Framework,
    x: View,
    format: Format | str,
    axes: tuple[int, ...],
    scale_layout: str,
    given: Given,
    restored: View | None = None,
    batch_dims: int = 0,
    search: bool = False,
    fused: FusedSignature | None = None,
) -> Cast:
    dtype, shape = dtypes.float_name(x.dtype, "the dtype of x"), tuple(x.shape)
    if len(shape) < len(axes):
        needed = "both directions need two" if len(axes) > 1 else "it needs one"
        raise ValueError(f"x has shape {shape}; {needed} or more dimensions")
    if axes not in ((-1,), BOTH):
        axes = tuple([negative_axis(axis, shape) for axis in axes])
    format = as_format(format)
    fusion, fused_operands, fused_strides, sizes = fused or (None, (), (), ())
    dims = _stacked_dims(format, len(shape), axes, batch_dims) if batch_dims else 0
    settings = scale_layout, fused_operands + given, restored and restored.dtype, dims, search
    operation, headers = _operation(format, dtype, axes, *settings, fusion)
    if restored:
        return Cast(Request(operation, shape, (x.strides, restored.strides)), ())
    placements = [
        Placement(header.along(header.axis, shape[header.axis]), shape, framework, x.device, dims)
        for header in headers
    ]
    return Cast(Request(operation, sizes + shape, (x.strides, *fused_strides)), tuple(placements))


def _stacked_dims(format: Format, rank: int, axes: tuple[int, ...], batch_dims: int) -> int:
    """A format with no tensor-wide scale takes the same `batch_dims`, and has no use for them."""
    scheme = format._scheme
    most = min(rank + min(axes), most_stacked_dims(rank, scheme.is_square))
    if not 0 <= batch_dims <= most:
        raise ValueError(
            f"batch_dims is {batch_dims}; it must be from 0 to {most}, the number of dimensions "
            "before any that blocks run along"
        )
    return batch_dims if scheme.needs_tensor_amax else 0


@functools.lru_cache(SIGNATURES)
def _operation(
    format: Format,
    dtype: str,
    axes: tuple[int, ...],
    scale_layout: str,
    given: Given,
    restored: str | None,
    stacked_dims: int,
    search: bool,
    fusion: tuple[str, float] | None,
) -> tuple[Quantize, list[Header]]:
    """With the header of each result, but for its length."""
    check_axis(axes[0], format)
    scheme, names = format._scheme, dict(given).keys()
    if {"amax", "amax_bits"} & names:
        if not scheme.needs_tensor_amax:
            raise ValueError(
                f"amax is given for {format}; only per-tensor formats and NVFP4 take one"
            )
        if scheme.is_per_tensor and "given_scale" in names:
            raise ValueError(f"amax and scale are both given, but {format} has one scale; drop one")
    if scheme.hadamard and len(axes) > 1 and {"amax", "amax_bits", "given_scale"} & names:
        raise ValueError(
            f"one amax or scale is given, but each direction of {format} has its own rotated "
            "values; drop it, or call quantize for each"
        )
    if search and scheme.is_per_tensor:
        raise ValueError(f"search needs blocks or rows to choose for, and {format} has one scale")
    restored = restored and dtypes.float_name(restored, "the dtype of out")
    settings = scale_layout, given, restored, stacked_dims, search, fusion and Fusion(*fusion)
    headers = [Header(format, dtype, axis, scale_layout, 0, scheme.field_names) for axis in axes]
    return Quantize(scheme, dtype, axes, *settings), headers


@prepared
def prepare_cast(
    framework: Framework, x: View, *settings: Any
) -> tuple[Call, tuple[Placement, ...]]:
    request, placements = plan_cast(framework, x, *settings)
    return dispatch.prepare(framework, x.device, [request]), placements


def check_noop(options: Options, framework: Framework, out: object) -> None:
    if options.noop is not None and out is None:
        outputs.check_mutable(framework)
        raise ValueError("noop needs out=, the array to leave as it is")


def cast(
    framework: Framework,
    x: Array,
    view: View,
    format: FormatLike,
    axes: tuple[int, ...],
    options: Options,
    out: Sequence[Any] | None,
    restored: View | None = None,
    fused: Fused | None = None,
) -> tuple[Sequence[Any], tuple[Placement, ...]]:
    """`out` has a result for each axis, or the one array that `restored` describes."""
    operands = NO_OPERANDS
    fresh: Fresh = []
    try:
        if options.check() or isinstance(format, DelayedScaling):
            check_noop(options, framework, out)
            operands = read_operands(options, format, framework, view, axes, 0, fresh)
        given, arrays, numbers, is_skipped = operands
        layout = "compact" if restored else options.scale_layout
        plain = format if type(format) is str else plain_format(format)
        dims, search, step = options.batch_dims, options.search, fused.signature if fused else None
        call, placements = prepare_cast[framework.is_traced](
            framework, view, plain, axes, layout, given, restored, dims, search, step
        )
        if out is not None and not restored:
            results, out = out, []
            for own in map(outputs.result_arrays, results, placements):
                out += own
        if is_skipped:
            return (), placements
        if fused is not None:
            arrays, out = [*fused.inputs, *arrays], None if out is None else [*out, *fused.outputs]
        return call.run([x, *arrays], out, numbers), placements
    except Exception:
        unbind(fresh)
        raise
