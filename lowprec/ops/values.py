"""The functions that give plain arrays and take no options: `dequantize`, `amax` and `rotate`."""

from typing import Any

from lowprec import dispatch, interop
from lowprec.arrays.quantized import Placement, QuantizedArray
from lowprec.core import dtypes
from lowprec.core.hadamard import read_run
from lowprec.core.layout import View
from lowprec.core.operations import Amax, Dequantize, Rotate
from lowprec.dispatch import Call, Request
from lowprec.dispatch.caching import constant, prepared
from lowprec.formats import Format, as_format
from lowprec.interop import Framework, is_compiling, leaves_graph, untraced
from lowprec.ops import outputs


@constant
def _dequantizing(format: Format | str, *settings: Any) -> Dequantize:
    return Dequantize(as_format(format)._scheme, *settings)


@prepared
def _prepare_dequantize(framework: Framework, q: Placement, dtype: str | None, out: Any) -> Call:
    header, strides = q.header, () if out is None else (out.strides,)
    if out is not None:
        if dtype not in (None, dtypes.float_name(out.dtype, "the dtype of out")):
            raise ValueError(f"dtype is {dtype}, but out is {out.dtype}; out alone sets the dtype")
        dtype = out.dtype
    settings = header.axis, header.scale_layout, dtype or header.dtype, q.stacked_dims
    request = Request(_dequantizing(header.format, *settings), q.shape, strides)
    return dispatch.prepare(framework, q.device, [request])


def dequantize(q: QuantizedArray, dtype: Any, out: Any) -> Any:
    if is_compiling() and leaves_graph(q.data):
        return untraced(dequantize, q, dtype, out)
    placement = q._placed()
    framework, name = placement.framework, None if dtype is None else dtypes.float_name(dtype)
    if out is None:
        return _prepare_dequantize(framework, placement, name, None).run(q._arrays)[0]
    array, view = outputs.plain_array(out, placement.shape, framework, placement.device)
    _prepare_dequantize(framework, placement, name, view).run(q._arrays, [array])
    return out


@constant
def _measuring(dtype: str) -> Amax:
    return Amax(dtypes.float_name(dtype, "the dtype of x"))


@prepared
def _prepare_amax(framework: Framework, x: View) -> Call:
    request = Request(_measuring(x.dtype), x.shape, (x.strides,))
    return dispatch.prepare(framework, x.device, [request])


def amax(x: Any, hadamard: int | None = None) -> Any:
    if is_compiling() and leaves_graph(x):
        return untraced(amax, x, hadamard)
    framework, x = interop.adopt(x)
    if x.ndim == 0:
        x = x.reshape(1)
    if run := read_run(hadamard):
        x = rotate(framework, x, run)
    return _prepare_amax(framework, framework.describe(x)).run([x])[0]


@constant
def _rotating(run: int, dtype: str, restored: str | None, is_inverse: bool) -> Rotate:
    return Rotate(run, dtypes.float_name(dtype, "the dtype of x"), restored, is_inverse)


@prepared
def _prepare_rotate(framework: Framework, x: View, run: int, *settings: Any) -> Call:
    request = Request(_rotating(run, x.dtype, *settings), x.shape, (x.strides,))
    return dispatch.prepare(framework, x.device, [request])


def rotate(
    framework: Framework, x: Any, run: int, dtype: str | None = None, is_inverse: bool = False
) -> Any:
    """Along the last axis. With no `dtype`, the values that a format with `hadamard=run` sees."""
    return _prepare_rotate(framework, framework.describe(x), run, dtype, is_inverse).run([x])[0]
