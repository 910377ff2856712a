"""Quantizing one tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec import dispatch, interop
from lowprec.arrays.placement import Header, Placement, check_axis, field_names, negative_axis
from lowprec.arrays.quantized import QuantizedArray
from lowprec.arrays.state import DelayedScaling, unbind
from lowprec.core import dtypes
from lowprec.core.arguments import read_shape
from lowprec.core.fusion import Fusion
from lowprec.core.layout import Shape, View, most_stacked_dims
from lowprec.core.operands import Given
from lowprec.core.operations import Quantize
from lowprec.dispatch import Call, Request
from lowprec.dispatch.caching import constant, format_of, prepared
from lowprec.formats import Format, as_format
from lowprec.interop import Framework, is_compiling, untraced
from lowprec.ops import outputs
from lowprec.ops.graphs import must_leave
from lowprec.ops.options import NO_OPERANDS, Operands, Options, plain_format, read_operands

BOTH = (-1, -2)


class Cast(NamedTuple):
    """One tensor's part in a call."""

    request: Request
    placements: tuple[Placement, ...]  # One for each axis; none where values are restored.


class FusedStep(NamedTuple):
    """A `Fusion` in plain values, with its operands and their strides."""

    name: str
    eps: float
    given: Given
    strides: tuple[Shape, ...]


class Fused(NamedTuple):
    step: FusedStep
    inputs: Sequence[Any]
    outputs: Sequence[Any] = ()  # Those that the caller gave, beside `out`.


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
    step: FusedStep | None = None,
) -> Cast:
    dtype, shape = dtypes.float_name(x.dtype, "the dtype of x"), tuple(x.shape)
    if len(shape) < len(axes):
        needed = "both directions need two" if len(axes) > 1 else "it needs one"
        raise ValueError(f"x has shape {shape}; {needed} or more dimensions")
    if axes not in ((-1,), BOTH):
        axes = tuple([negative_axis(axis, shape) for axis in axes])
    dims = _stacked_dims(format, len(shape), axes, batch_dims) if batch_dims else 0
    restored_dtype = restored and restored.dtype
    fusion: tuple[str, float] | None = None
    strides: tuple[Shape, ...] = (x.strides,)
    if step is not None:
        fusion, given, strides = (step.name, step.eps), step.given + given, strides + step.strides
    settings = scale_layout, given, restored_dtype, dims, search, fusion
    operation = _operation(format, dtype, axes, *settings)
    if restored:
        return Cast(Request(operation, shape, (x.strides, restored.strides)), ())
    placements: tuple[Placement, ...] = ()
    for axis in axes:
        header = _header(framework, format, dtype, axis, scale_layout, shape[axis])
        placements += (Placement(header, shape, framework, x.device, dims),)
    return Cast(Request(operation, shape, strides), placements)


@prepared
def _header(
    framework: Framework, format: Format | str, dtype: str, axis: int, layout: str, length: int
) -> Header:
    return Header(format_of(format), dtype, axis, layout, length, field_names(format))


@constant
def _stacked_dims(format: Format | str, rank: int, axes: tuple[int, ...], batch_dims: int) -> int:
    """A format with no tensor-wide scale takes the same `batch_dims`, and has no use for them."""
    scheme = as_format(format)._scheme
    most = min(rank + min(axes), most_stacked_dims(rank, scheme.is_square))
    if not 0 <= batch_dims <= most:
        raise ValueError(
            f"batch_dims is {batch_dims}; it must be from 0 to {most}, the number of dimensions "
            "before any that blocks run along"
        )
    return batch_dims if scheme.needs_tensor_amax else 0


@constant
def _operation(
    format: Format | str,
    dtype: str,
    axes: tuple[int, ...],
    scale_layout: str,
    given: Given,
    restored: str | None,
    stacked_dims: int,
    search: bool,
    fusion: tuple[str, float] | None,
) -> Quantize:
    format = as_format(format)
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
    step = Fusion(*fusion) if fusion else None
    return Quantize(scheme, dtype, axes, scale_layout, given, restored, stacked_dims, search, step)


@prepared
def _prepare(framework: Framework, x: View, *settings: Any) -> tuple[Call, tuple[Placement, ...]]:
    request, placements = plan_cast(framework, x, *settings)
    return dispatch.prepare(framework, x.device, [request]), placements


def wrap(placements: Sequence[Placement], arrays: Sequence[Any]) -> list[QuantizedArray]:
    """A result for each placement, out of the arrays of them all."""
    results, end = [], 0
    for placement in placements:
        header, start = placement.header, end
        end += len(header.names)
        known = None if placement.framework.is_traced else placement
        results.append(QuantizedArray._wrap(header, arrays[start:end], known))
    return results


def check_noop(options: Options, framework: Framework, out: Any) -> None:
    if options.noop is not None and out is None:
        outputs.check_mutable(framework)
        raise ValueError("noop needs out=, the result to leave as it is")


def cast(
    framework: Framework,
    x: Any,
    view: View,
    format: Any,
    axes: tuple[int, ...],
    options: Options,
    out: Sequence[Any] | None,
    restored: View | None = None,
    fused: Fused | None = None,
) -> tuple[Sequence[Any], tuple[Placement, ...]]:
    """`out` has a result for each axis, or the one array that `restored` describes."""
    operands: Operands = NO_OPERANDS
    fresh: list[Any] = []
    try:
        if options.check() or isinstance(format, DelayedScaling):
            check_noop(options, framework, out)
            operands = read_operands(options, format, framework, view, axes, 0, fresh)
        given, arrays, numbers, is_skipped = operands
        layout = "compact" if restored else options.scale_layout
        plain = format if type(format) is str else plain_format(format)
        call, placements = _prepare(
            framework,
            view,
            plain,
            axes,
            layout,
            given,
            restored,
            options.batch_dims,
            options.search,
            None if fused is None else fused.step,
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


def quantize(
    x: Any, format: Any, axes: tuple[int, ...], options: Options, out: Sequence[Any] | None = None
) -> Sequence[QuantizedArray]:
    """A result for each axis, from one read of x."""
    if is_compiling() and must_leave([x], [format], options, out):
        return untraced(quantize, x, format, axes, options, out)
    framework, x = interop.adopt(x)
    arrays, placements = cast(framework, x, framework.describe(x), format, axes, options, out)
    return wrap(placements, arrays) if out is None else out


def _refuse_gradient(framework: Framework, *fields: Any) -> None:
    wanting = [field for field in fields if getattr(field, "requires_grad", False)]
    if wanting and framework.is_followed(*wanting):
        raise ValueError(
            "scale or offset requires a gradient, but fake_quantize gives one only to x; detach it"
        )


def fake_quantize(x: Any, format: Any, axis: int, options: Options, out: Any) -> Any:
    if is_compiling() and must_leave([x], [format], options, None):
        return untraced(fake_quantize, x, format, axis, options, out)
    framework, x = interop.adopt(x)
    view = framework.describe(x)
    if options.scale is not None:
        _refuse_gradient(framework, options.scale, options.offset)
    array, restored = None, View(view.dtype, view.shape, (), view.device)
    if out is not None:
        array, restored = outputs.plain_array(out, view.shape, framework, view.device)

    def round_trip(array: Any) -> Any:
        target = None if array is None else [array]
        arrays, _ = cast(framework, x, view, format, (axis,), options, target, restored)
        return arrays[0] if array is None else array

    result = framework.straight_through(round_trip, x, array)
    return result if out is None else out


def empty(
    shape: Any, format: Any, axis: int, options: Options, like: Any, dtype: Any
) -> QuantizedArray:
    """What quantizing would allocate."""
    array = like.data if isinstance(like, QuantizedArray) else like
    if is_compiling() and interop.leaves_graph(array):
        return untraced(empty, shape, format, axis, options, like, dtype)
    options.check()
    framework, array = interop.adopt(array, "like")
    view = framework.describe(array)
    if dtype is None:
        own = like.dtype if isinstance(like, QuantizedArray) else view.dtype
        dtype = dtypes.float_name(own, "dtype is not given, and that of like")
    x = View(dtypes.float_name(dtype), read_shape(shape), (), view.device)
    settings = (axis,), options.scale_layout, (), None, options.batch_dims
    request, placements = plan_cast(framework, x, plain_format(format), *settings)
    return wrap(placements, dispatch.allocate(framework, x.device, request, array))[0]
