"""NF4, FP4 and int8 as bitsandbytes stores them. Read only.

Its 4-bit blocks run through the flattened matrix, and a byte has its first code in the high nibble.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.dialects.parts import take, take_matrix
from lowprec.checkpoints.weight import Value, Weight
from lowprec.core import dtypes
from lowprec.core.layout import ceil_div
from lowprec.cpu.reference import elements
from lowprec.files.container import Stored
from lowprec.files.documents import blaming, entry, parse_json
from lowprec.files.manifest import Record
from lowprec.formats import FP8, NF4, Int8

_STATE = ".quant_state.bitsandbytes__"
_MOST_STATE_BYTES = 1 << 16
_FP4_TOP = 12  # Its FP4 is not e2m1, but this many times each level is a value of e4m3.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3, 0, -1 / 16, -8, -12, -4, -6, -2, -3], "float32")
_LEVELS = {"nf4": np.array(NF4()._scheme.element.values), "fp4": _FP4 / _FP4_TOP}


def read(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    for name in list(tensors):
        if _STATE in name:
            with blaming(weight := name.partition(_STATE)[0]):
                yield _four_bit_weight(tensors, weight, take(tensors, name, ["uint8"]), dtype)
        elif name.endswith(".SCB"):
            with blaming(module := name.removesuffix(".SCB")):
                yield _int8_weight(tensors, module, dtype)


def _int8_weight(tensors: dict[str, Stored], module: str, dtype: str) -> Weight:
    data, layout = take_matrix(tensors, f"{module}.weight", ["int8"]), f"{module}.weight_format"
    if layout in tensors and (number := take(tensors, layout, ["uint8"], ()).read()):
        raise ValueError(f"weight_format is {number}; lowprec reads 0, which is row-major")
    parts = {"data": data, "amax": take(tensors, f"{module}.SCB", dtypes.FLOATS, data.shape[:1])}
    record = Record(Int8("row"), data.shape, dtype)

    def assemble(data: np.ndarray, amax: np.ndarray) -> QuantizedArray:
        return record.assemble(data=data, scale=amax.astype(np.float32)[:, None] / np.float32(127))

    return Weight(data.name, data.shape, dtype, record.format, parts, assemble)


def _four_bit_weight(tensors: dict[str, Stored], name: str, stored: Stored, dtype: str) -> Weight:
    if stored.nbytes > _MOST_STATE_BYTES:
        raise ValueError(f"its quant_state has {stored.nbytes:,} bytes, which is too many")
    state = parse_json(stored.read().tobytes().decode(errors="replace"))
    kind, size = entry(state, "quant_type", str), _block_size(state, "blocksize")
    if kind not in _LEVELS:
        raise ValueError(f"quant_type is {kind!r}; lowprec reads {', '.join(_LEVELS)}")
    shape = tuple(entry(state, "shape", list))
    if len(shape) < 2 or not all(type(n) is int and n > 0 for n in shape):
        raise ValueError(f"its quant_state has the shape {list(shape)}, which is no matrix's")
    levels = take(tensors, f"{name}.quant_map", dtypes.FLOATS, (16,)).read().astype(np.float32)
    if not np.allclose(levels, _LEVELS[kind], rtol=0.01, atol=0):  # It may have been cast.
        raise ValueError(f"its quant_map does not hold the levels of {kind}")
    count, data = math.prod(shape), take(tensors, name, ["uint8", *dtypes.FLOATS])
    if data.nbytes != ceil_div(count, 2):
        raise ValueError(
            f"it has {data.nbytes:,} bytes; {list(shape)} calls for {ceil_div(count, 2):,}"
        )
    parts = {"data": data, **_scale_parts(tensors, name, state, ceil_div(count, size))}
    group = math.gcd(shape[-1], size)
    format = None if group % 8 else NF4(group) if kind == "nf4" else FP8(block=(1, group))

    def assemble(data: np.ndarray, **scale_parts: np.ndarray) -> Value:
        pairs = data.reshape(-1).view(np.uint8)
        scales = _scales(state, **scale_parts)[np.arange(0, count, group) // size]
        scales = scales.reshape(*shape[:-1], -1)
        if isinstance(format, NF4):
            data = (pairs << 4 | pairs >> 4).reshape(*shape[:-1], -1)
            return Record(format, shape, dtype).assemble(data=data, scale=scales)
        codes = elements.unpack(pairs << 4 | pairs >> 4, 4, count).reshape(shape)
        if format is None:  # No format has such short groups.
            return levels[codes] * scales.repeat(group, -1)
        data = _FP4.astype("float8_e4m3fn").view(np.uint8)[codes]
        return Record(format, shape, dtype).assemble(data=data, scale=scales / _FP4_TOP)

    return Weight(name, shape, dtype, format, parts, assemble)


def _block_size(state: Any, key: str) -> int:
    if not 0 < (size := entry(state, key, int)) < 1 << 31:
        raise ValueError(f"its {key} is {size}")
    return size


def _scale_parts(
    tensors: dict[str, Stored], name: str, state: Any, count: int
) -> dict[str, Stored]:
    if "nested_blocksize" not in state:
        return {"amax": take(tensors, f"{name}.absmax", dtypes.FLOATS, (count,))}
    if not isinstance(state.get("nested_offset"), int | float):
        raise ValueError("its nested_offset must be a number")
    outer = (ceil_div(count, _block_size(state, "nested_blocksize")),)
    return {
        "amax": take(tensors, f"{name}.absmax", ["uint8"], (count,)),
        "levels": take(tensors, f"{name}.nested_quant_map", dtypes.FLOATS, (256,)),
        "outer": take(tensors, f"{name}.nested_absmax", dtypes.FLOATS, outer),
    }


def _scales(state: Any, amax: np.ndarray, levels: Any = None, outer: Any = None) -> np.ndarray:
    """Each block's. Nested ones are themselves codes, in blocks of their own."""
    if levels is None:
        return amax.astype(np.float32)
    outer = outer.astype(np.float32)[np.arange(len(amax)) // state["nested_blocksize"]]
    return levels.astype(np.float32)[amax] * outer + np.float32(state["nested_offset"])
