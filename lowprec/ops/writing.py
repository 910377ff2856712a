"""`q[index] = x` and `q.at[index].set(x)`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowprec.arrays import writing
from lowprec.arrays.parts import Part, named_part
from lowprec.arrays.placement import adopt_beside
from lowprec.arrays.quantized import QuantizedArray, Values
from lowprec.core import dtypes
from lowprec.core.layout import Field
from lowprec.core.types import Array, ArrayT
from lowprec.interop import in_graph
from lowprec.ops.outputs import WHY_NOT_WRITABLE
from lowprec.ops.quantizing import quantize


@in_graph
def write(q: QuantizedArray, key: object, x: Values) -> None:
    framework = q._placed().framework
    if not framework.mutable:
        raise TypeError("JAX arrays cannot be changed; use q = q.at[index].set(x)")
    if not q._is_writable:
        raise ValueError(
            f"this array {WHY_NOT_WRITABLE}. Index its source in one step, or write to a copy()"
        )
    _write(q, key, x, is_in_place=True)


@in_graph
def updated(q: QuantizedArray[ArrayT], key: object, x: Values) -> QuantizedArray[ArrayT]:
    return QuantizedArray._wrap(q._header, _write(q, key, x, is_in_place=False))


def _write(q: QuantizedArray, key: object, x: Values, is_in_place: bool) -> Sequence[Array]:
    placement, arrays = q._placed(), q._arrays
    framework = placement.framework
    with framework.selecting(placement.device):
        part, vectors = named_part(placement, key, arrays[0])
        fields = _fields(part, vectors, arrays, x)
        if not is_in_place and framework.mutable:
            arrays = [framework.copy(array) for array in arrays]
        elif is_in_place and not framework.is_traced:
            framework.claim(arrays)
        return writing.written(part, vectors, arrays, fields) if fields else arrays


def _fields(
    part: Part, vectors: Sequence[Array], arrays: Sequence[Array], x: Values
) -> dict[str, Array]:
    """Those to write, by name."""
    target, is_of_result = part.target, isinstance(x, QuantizedArray)
    given: Any = x if is_of_result else _as_array(part, x, arrays[0])
    while given.ndim > len(target.shape) and given.shape[0] == 1:
        given = given[0]
    writing.check_fits(part, given.shape)
    if math.prod(target.shape) == 0:
        return {}
    writing.check_shared(part, is_of_result)
    if is_of_result:
        return writing.fields_for(part, vectors, arrays, given._placed(), given._arrays)
    framework, header = target.framework, target.header
    values = framework.broadcast(given, target.shape)
    if header.axis != -1:  # As they are stored, where the stacked dimensions come first.
        values = framework.namespace.moveaxis(values, header.axis, -1)
    options: Any = {"scale_layout": header.scale_layout, "batch_dims": target.stacked_dims}
    return dict(zip(header.names, quantize(values, header.format, **options)._arrays, strict=True))


def _as_array(part: Part, x: Any, like: Array) -> Array:
    framework = part.q.framework
    if isinstance(x, numbers.Real):  # Made on the device, which a copy from the host would await.
        return framework.zeros(Field((), "float32"), like) + float(x)  # type: ignore[operator]
    array = adopt_beside(np.array(x) if isinstance(x, list | tuple) else x, "x", part.q, like)
    dtype = framework.describe(array).dtype
    if dtype.startswith(("int", "uint", "bool")):
        return framework.astype(array, "float32")
    dtypes.float_name(dtype, "the dtype of x")
    return framework.detached(array)
