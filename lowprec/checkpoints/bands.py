"""Taking a value apart along its first axis, so that float32 copies stay small."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lowprec.checkpoints.weight import Value
from lowprec.core.layout import FIELD_NAMES, Shape, ceil_div, round_up
from lowprec.files.manifest import Record
from lowprec.quantized import QuantizedArray

_TALLEST_BLOCK = 128


def fields_of(q: QuantizedArray) -> dict[str, Any]:
    return {name: array for name in FIELD_NAMES if (array := getattr(q, name)) is not None}


def spans(value: Value, most_values: int) -> Iterator[tuple[int, int]]:
    """Ranges of the first axis that cut no block of any format."""
    shape = value.shape
    if len(shape) < 2 or (isinstance(value, QuantizedArray) and value.axis == -len(shape)):
        yield 0, shape[0]
        return
    step = max(most_values // max(math.prod(shape[1:]), 1), 1)
    step = round_up(step, _TALLEST_BLOCK) if len(shape) == 2 else step
    for start in range(0, shape[0], step):
        yield start, min(start + step, shape[0])


def cut(value: Value, start: int, stop: int) -> Value:
    """`value[start:stop]`, which stays quantized unless that would cut a block."""
    if isinstance(value, np.ndarray):
        return value[start:stop]
    if (start, stop) == (0, value.shape[0]):
        return value
    height = value.format._scheme.block_rows if len(value.shape) == 2 else 1
    ends_inside = stop % height and stop != value.shape[0]
    if value.axis == -len(value.shape) or start % height or ends_inside:
        return value.dequantize("float32")[start:stop]
    fields = fields_of(value.with_scale_layout("compact"))
    for name, array in fields.items():
        rows = 1 if name == "data" else height
        fields[name] = array[start // rows : ceil_div(stop, rows)] if array.ndim else array
    return _like(value, (stop - start, *value.shape[1:]), value.axis, fields)


def join(parts: Iterable[QuantizedArray], record: Record, batch_dims: int) -> QuantizedArray:
    """The inverse of cutting. Without `batch_dims`, the parts have one tensor-wide scale."""
    arrays = {name: np.empty(*field) for name, field in record.fields(batch_dims).items()}
    filled = dict.fromkeys(arrays, 0)
    for part in parts:
        for name, array in fields_of(part).items():
            start = filled[name] if arrays[name].ndim else 0
            filled[name] = start + array.size
            arrays[name].reshape(-1)[start : filled[name]] = array.reshape(-1)
    return record.assemble(**arrays)


def as_matrix(value: Value, transposed: bool) -> Value:
    """`value[0]` of a `[1, M, K]` value, or its transpose."""
    if isinstance(value, np.ndarray):
        return value[0].T if transposed else value[0]
    fields = fields_of(value.with_scale_layout("compact"))
    fields = {name: array.reshape(array.shape[1:]) for name, array in fields.items()}
    if transposed:  # The blocked axis is stored last, so no array changes.
        return _like(value, value.shape[:0:-1], -3 - value.axis, fields)
    return _like(value, value.shape[1:], value.axis, fields)


def _like(q: QuantizedArray, shape: Shape, axis: int, fields: dict[str, Any]) -> QuantizedArray:
    return Record(q.format, shape, q.dtype, axis).assemble(**fields)
