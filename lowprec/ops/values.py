"""The functions that give plain arrays and take no options, such as `dequantize` and `amax`."""

from lowprec import dispatch, interop
from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.placement import Placement
from lowprec.arrays.quantized import QuantizedArray, check_quantized
from lowprec.core import dtypes
from lowprec.core.hadamard import read_run
from lowprec.core.layout import View
from lowprec.core.operations import Amax, Dequantize, Rotate, SwigluGradient, interned
from lowprec.core.types import Array, ArrayT, DTypeLike
from lowprec.dispatch import Call, Request, prepared
from lowprec.interop import Framework, in_graph
from lowprec.ops import outputs


@in_graph
def dequantize(
    q: QuantizedArray[ArrayT] | QuantizedPair[ArrayT],
    dtype: DTypeLike = None,
    *,
    out: Array | None = None,
) -> ArrayT:
    """Return the values of a quantized array or pair, in its framework and on its device.

    It computes in float32, undoes any rotation, and clamps to the range of the output's dtype.

    Args:
        q: A `QuantizedArray`, or a `QuantizedPair`, whose rowwise half is used if it has one.
        dtype: A float dtype. The default is that of the array that was quantized. In JAX, float64
            needs `jax_enable_x64`; without that, ask for "float32".
        out: A float array of q's shape, with any strides. It sets the dtype.
    """
    if not isinstance(q, QuantizedArray):
        if isinstance(q, QuantizedPair):
            return q.dequantize(dtype, out=out)
        check_quantized(q)
    placement = q._placed()
    framework, name = placement.framework, None if dtype is None else dtypes.float_name(dtype)
    prepare = _prepare_dequantize[framework.is_traced]
    if out is None:
        return prepare(framework, placement, name, None).run(q._arrays)[0]
    array, view = outputs.plain_array(out, placement.shape, framework, placement.device)
    prepare(framework, placement, name, view).run(q._arrays, [array])
    return out  # type: ignore[return-value]


@in_graph
def amax(x: ArrayT, *, hadamard: int | None = None) -> ArrayT:
    """Return the largest magnitude in x, as a float32 scalar array on x's device.

    It is NaN if x holds one. With `hadamard`, it measures a copy rotated along the last axis in
    runs of that length, which is what `quantize` means by `amax` for a rotated format.
    """
    framework, x = interop.adopt(x)
    if x.ndim == 0:
        x = x.reshape(1)
    if hadamard is not None and (run := read_run(hadamard)):
        x = rotate(framework, x, run)
    prepare = _prepare_on_values[framework.is_traced]
    return prepare(framework, framework.describe(x), Amax).run([x])[0]


def rotate(
    framework: Framework, x: ArrayT, run: int, dtype: str | None = None, is_inverse: bool = False
) -> ArrayT:
    """Along the last axis. With no `dtype`, the values that a format with `hadamard=run` sees."""
    prepare, view = _prepare_on_values[framework.is_traced], framework.describe(x)
    return prepare(framework, view, Rotate, run, dtype, is_inverse).run([x])[0]


def swiglu_gradient(gate_up: ArrayT, gradient: Array) -> ArrayT:
    """That of the matrix `[gate, up]`, given that of `silu(gate) · up`."""
    framework, gradient = interop.adopt(gradient)
    dtype, shape, _, device = framework.describe(gradient)
    arrays = map(framework.contiguous, (gate_up, gradient))
    return dispatch.run(framework, device, interned(SwigluGradient, dtype), shape, *arrays)[0]


@prepared
def _prepare_dequantize(
    framework: Framework, q: Placement, dtype: str | None, out: View | None
) -> Call:
    header, strides = q.header, () if out is None else (out.strides,)
    if out is not None:
        if dtype not in (None, dtypes.float_name(out.dtype, "the dtype of out")):
            raise ValueError(f"dtype is {dtype}, but out is {out.dtype}; out alone sets the dtype")
        dtype = out.dtype
    settings = header.axis, header.scale_layout, dtype or header.dtype, q.stacked_dims
    operation = interned(Dequantize, header.scheme, *settings)
    return dispatch.prepare(framework, q.device, [Request(operation, q.shape, strides)])


@prepared
def _prepare_on_values(framework: Framework, x: View, kind: type, *settings: object) -> Call:
    operation = interned(kind, dtypes.float_name(x.dtype, "the dtype of x"), *settings)
    return dispatch.prepare(framework, x.device, [Request(operation, x.shape, (x.strides,))])
