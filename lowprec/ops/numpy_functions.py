"""NumPy's functions of a result. They give plain values, and dequantize only what they need."""

import functools
import inspect
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from lowprec import interop
from lowprec.arrays.placement import adopt_beside, negative_axis
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice
from lowprec.core.cuts import grains
from lowprec.core.layout import HOST
from lowprec.ops.products import matmul

_OF_SHAPES: tuple[Callable[..., Any], ...] = np.shape, np.ndim, np.size
_IN_PLACE = ("at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask")


def call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`function` is one of NumPy's, a ufunc, or a ufunc's method."""
    named = dict(zip(_parameters(function), args, strict=False), **kwargs)
    outs = out if isinstance(out := named.get("out"), tuple) else (out,)
    firsts = [*args[:1], *map(kwargs.get, ("a", "arr", "dst"))]
    if any(map(_is_result, [*outs, *firsts] if function.__name__ in _IN_PLACE else outs)):
        raise TypeError(f"NumPy's {function.__name__} cannot write to q; use q[index] = x")
    if function is np.dot or function is np.take:
        return (dot if function is np.dot else take)(*args, **kwargs)
    if function is np.matmul and kwargs.keys() <= {"out"}:
        return _product(np.matmul, args[0], args[1], outs[0])
    convert = _outline if function in _OF_SHAPES else np.asarray
    options = {name: _replaced(value, convert) for name, value in kwargs.items()}
    return function(*_replaced(args, convert), **options)


@functools.lru_cache(maxsize=512)
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of those that may come by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Older releases of NumPy have none for functions in C.
        return ("", "", "out") if function in (np.dot, np.concatenate) else ()
    return tuple([own.name for own in parameters if own.kind < own.VAR_POSITIONAL])


def _is_result(value: object) -> bool:
    return isinstance(value, QuantizedArray)


def _outline(q: QuantizedArray) -> np.ndarray:
    return np.broadcast_to(False, q.shape)


def _replaced(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple | deque):
        items = [_replaced(item, convert) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return convert(value) if _is_result(value) else value


def _for_numpy(q: QuantizedArray) -> QuantizedArray:
    """Any result on the host counts as NumPy's, and on a GPU only CuPy's functions are alike."""
    _, _, framework, device, _ = q._placed()
    if framework.name in ("numpy", "cupy"):
        return q
    if device != HOST:
        raise TypeError("q is on a GPU; use q.to('cupy'), or copy it with q.to('numpy')")
    return q.to("numpy")


def _returned(values: Any, out: Any) -> Any:
    if out is None:
        return values[()] if values.ndim == 0 else values
    if out.shape != values.shape:
        raise ValueError(f"out is {out.shape}, but the answer is {values.shape}")
    np.copyto(out, values)
    return out


def dot(a: Any, b: Any, out: Any = None) -> Any:
    return _product(np.dot, a, b, out)


def _product(function: Callable[..., Any], a: Any, b: Any, out: Any) -> Any:
    a, b = (_for_numpy(own) if _is_result(own) else own for own in (a, b))
    q = a if _is_result(a) else b
    placement = q._placed()
    framework, space = placement.framework, placement.framework.namespace
    with framework.selecting(placement.device):
        if np.isscalar(a) or np.isscalar(b):
            return function(*_replaced((a, b), QuantizedArray.dequantize), out=out)
        if framework.name == "numpy":
            a, b = (own if _is_result(own) else np.asarray(own) for own in (a, b))
        for name, own in (("a", a), ("b", b)):
            if not _is_result(own):
                owner, array = interop.adopt(own, name)
                where, home = owner.describe(array).device, (placement.framework, placement.device)
                interop.check_together(name, owner, where, "q", *home)
        dtype = np.result_type(a.dtype, b.dtype).name
        if dtype not in dtypes.FLOATS or 0 in (a.ndim, b.ndim):
            return function(*_replaced((a, b), QuantizedArray.dequantize), out=out)
        a, b = (own if _is_result(own) else framework.astype(own, dtype) for own in (a, b))
        if function is np.matmul or a.ndim == 1 or b.ndim <= 2:
            return _returned(matmul(a, b, out_dtype=dtype), out)
        # Each matrix of a meets each one of b.
        spread = a[..., *[None] * (b.ndim - 2), :, :]
        product = space.moveaxis(matmul(spread, b, out_dtype=dtype), -2, a.ndim - 2)
        return _returned(framework.contiguous(product), out)


def take(
    a: QuantizedArray, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Any:
    check_choice("mode", mode, ("raise", "wrap", "clip"))
    q = _for_numpy(a)
    placement = q._placed()
    framework, shape = placement.framework, q.shape
    if not hasattr(indices, "shape"):
        indices = np.array(indices, np.int64)
    with framework.selecting(placement.device):
        ids: Any = adopt_beside(indices, "indices", placement, q._views[0])
        if ids.dtype.kind not in "iub":
            raise TypeError(f"indices is an array of {ids.dtype}; it must be of integers")
        ids = framework.as_indices(ids)
        at = 0 if axis is None else negative_axis(axis, shape) + q.ndim
        size = q.size if axis is None else shape[at]
        if ids.size and (
            size == 0
            or (mode == "raise" and placement.device == HOST and not _are_within(ids, size))
        ):
            raise IndexError(f"an index is out of range for size {size}")
        ids = ids.clip(0, size - 1) if mode == "clip" else ids % (size or 1)  # As CuPy wraps them.
        if axis is not None or q.ndim == 1:
            values, places = _covering(q, at, ids)
        else:
            each = math.prod(shape[1:]) or 1
            values, places = _covering(q, 0, ids // each)
            values, places = values.reshape(values.size), places * each + ids % each
        return _returned(framework.take(values, (*[slice(None)] * at, places, ...)), out)


def _are_within(ids: np.ndarray, size: int) -> bool:
    return -size <= ids.min() and ids.max() < size


def _covering(q: QuantizedArray, axis: int, ids: Any) -> tuple[Any, Any]:
    """The values of the blocks that hold these places along an axis, and the places in those."""
    framework, before = q._placed().framework, [slice(None)] * axis
    grain = grains(q._header.scheme, q.ndim, q.axis)[axis]
    if grain == 1 and ids.size <= q.shape[axis]:
        places = framework.arange(ids.size, ids).reshape(ids.shape)
        return q[*before, ids.reshape(ids.size)].dequantize(), places
    if grain == 1:
        return q.dequantize(), ids
    wanted = np.asarray(framework.to_numpy(ids))  # Which blocks there are decides the shapes.
    blocks, which = np.unique(wanted // grain, return_inverse=True)
    runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1) if ids.size else []
    spans = [slice(run[0] * grain, (run[-1] + 1) * grain) for run in runs] or [slice(0)]
    parts = [q[*before, span].dequantize() for span in spans]
    values = framework.concatenate(parts, axis) if len(parts) > 1 else parts[0]
    return values, framework.beside(np.asarray(which * grain + wanted % grain), ids)
