"""DeepSpeed's `(data, params)`: int8 bytes, and a row of parameters for each group."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from lowprec import interop
from lowprec.arrays.quantized import QuantizedArray, check_quantized
from lowprec.core.arguments import is_integer
from lowprec.core.layout import ceil_div
from lowprec.core.types import Array, ArrayT, DTypeLike
from lowprec.formats import Int, Int4, Int8
from lowprec.interop import Framework

# The dtype and width of params, and the rule and symmetry that they stand for.
_KINDS = {
    ("float32", 1): ("deepspeed", True),
    ("float32", 2): ("deepspeed", False),
    ("int32", 1): ("integer", True),
}


@interop.in_graph
def to_deepspeed(q: QuantizedArray[ArrayT]) -> tuple[ArrayT, ArrayT]:
    """Return the `(data, params)` that DeepSpeed dequantizes to q's values, in q's framework.

    DeepSpeed packs the first of two int4 values in the high bits, and keeps a row of parameters for
    each group. q is int4 or int8 under any rule, unrotated, along the last axis, in whole groups or
    rows. The "integer" rule's parameters and 16-bit scales are converted on the host, which waits
    for the device.
    """
    check_quantized(q)
    format, length = q.format, q.shape[-1]
    if not isinstance(format, Int) or format.bits not in (4, 8):
        raise ValueError(f"q is in {format}; DeepSpeed's arrays hold only int4 and int8")
    if format.hadamard:
        raise ValueError(
            f"q is in {format}, and DeepSpeed would not undo the rotation; drop "
            f"-had{format.hadamard}"
        )
    if format.group_size == "tensor":
        raise ValueError(f"q is in {format}; DeepSpeed's scales are those of groups or of rows")
    if q.axis != -1:
        raise ValueError(f"q has axis {q.axis}; DeepSpeed's groups run along axis -1")
    step = 8 // format.bits if format.group_size == "row" else format.group_size
    if length % step:
        raise ValueError(
            f"q has rows of {length}; DeepSpeed has no partial groups or bytes, so in {format} "
            f"they must be a multiple of {step}"
        )
    framework, scale = q._placed().framework, q.scale
    if format.rule == "integer":
        scale = _on_host(framework, scale, lambda d: _group_limits(d, format.bits))
    elif format.scale_dtype != "float32":
        scale = _on_host(framework, scale, lambda d: d.astype(np.float32))
    groups = math.prod(scale.shape)
    columns = [field.reshape(groups, 1) for field in (scale, q.offset) if field is not None]
    data = _swap_nibbles(q.data) if format.bits == 4 else q.data
    return framework.reinterpret(data, "int8"), framework.concatenate(columns, 1)


@interop.in_graph
def from_deepspeed(
    data: Array, params: Array, bits: int, dtype: DTypeLike = "float16"
) -> QuantizedArray:
    """Return the `QuantizedArray` that DeepSpeed's `data` and `params` stand for.

    `bits` is 4 or 8, and `params` gives the group size and the rule. lowprec's groups stay within a
    row, so where DeepSpeed's run across rows, pass `data.reshape(groups, -1)`. The "integer" rule's
    int32 parameters are converted on the host, which waits for the device.
    """
    if not is_integer(bits) or bits not in (4, 8):
        raise ValueError(f"bits is {bits!r}; it must be 4 or 8")
    framework, data = interop.adopt(data, "data")
    owner, params = interop.adopt(params, "params")
    data_dtype, data_shape, *_ = framework.describe(data)
    if data_dtype not in ("int8", "uint8") or not data_shape:
        raise ValueError(f"data is {data_dtype} {tuple(data_shape)}; it must be an array of int8")
    params_dtype, params_shape, *_ = owner.describe(params)
    if len(params_shape) != 2 or (params_dtype, params_shape[1]) not in _KINDS:
        raise ValueError(
            f"params is {params_dtype} {tuple(params_shape)}; it must be float32 [groups, 1], "
            "float32 [groups, 2] or int32 [groups, 1]"
        )
    rule, symmetric = _KINDS[params_dtype, params_shape[1]]
    *leading, length = shape = (*data_shape[:-1], data_shape[-1] * 8 // bits)
    size = _group_size(shape, params_shape[0])

    if rule == "integer":
        params = _on_host(owner, params, lambda n: n.astype(np.float32) / _highest_code(bits))
    scale_shape = (*leading, 1 if size == "row" else ceil_div(length, size))
    columns = [owner.contiguous(params[:, at]).reshape(scale_shape) for at in range(2 - symmetric)]
    data = framework.reinterpret(framework.contiguous(data), "uint8" if bits == 4 else "int8")
    return QuantizedArray(
        data=_swap_nibbles(data) if bits == 4 else data,
        scale=columns[0],
        offset=None if symmetric else columns[1],
        format=(Int4 if bits == 4 else Int8)(size, symmetric, rule),
        shape=shape,
        dtype=dtype,
    )


def _group_size(shape: tuple[int, ...], groups: int) -> int | Literal["row"]:
    count = math.prod(shape)
    if count == groups == 0:
        return 128  # Any size describes an empty array.
    if groups == math.prod(shape[:-1]) and (shape[-1] % 8 or not count):
        return "row"
    if not 0 < groups <= count or count % groups or count // groups % 8:
        raise ValueError(
            f"params has {groups} groups for {count} values; each must have a multiple of 8"
        )
    if shape[-1] % (count // groups):
        raise ValueError(
            f"groups of {count // groups} run across rows of {shape[-1]}; pass "
            f"data.reshape({groups}, -1), and reshape again after dequantizing"
        )
    return count // groups


def _swap_nibbles(data: Any) -> Any:
    """Swap each byte's halves, since DeepSpeed puts the first element in the high bits."""
    return data << 4 | data >> 4


def _highest_code(bits: int) -> np.float32:
    return np.float32((1 << (bits - 1)) - 1)


def _group_limits(scale: np.ndarray, bits: int) -> np.ndarray:
    """The integer rule's n, which is what DeepSpeed stores."""
    limits = np.rint(scale.astype(np.float64) * _highest_code(bits))
    if not (abs(limits) < 1 << 31).all():
        raise ValueError("q has a group with NaN, infinity or values past int32, DeepSpeed's limit")
    if not np.array_equal(limits.astype(np.float32) / _highest_code(bits), scale):
        raise ValueError(
            "q has a scale that is not that of a whole number, which is all that DeepSpeed stores "
            "for the integer rule; use the standard rule for scales that are searched or given"
        )
    return limits.astype(np.int32)


def _on_host(framework: Framework, array: Any, convert: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Convert an array in NumPy: frameworks cast differently, and some divide inexactly."""
    return framework.from_numpy(
        convert(framework.to_numpy(array)), framework.describe(array).device
    )
