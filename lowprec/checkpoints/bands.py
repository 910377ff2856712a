"""Taking a value apart, so that float32 copies stay small."""

import math
from collections.abc import Iterable

import numpy as np

from lowprec.arrays.fields import Blocks
from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.weight import Value
from lowprec.core.layout import Shape
from lowprec.files.manifest import Record
from lowprec.formats import Format


def spans(value: Value, most_values: int, formats: Iterable[Format]) -> list[tuple[int, int]]:
    """Ranges of the first axis that cut no block, of its own or of `formats` along the last."""
    shape = value.shape
    if len(shape) < 2:
        return [(0, shape[0])]
    heights = [format._scheme.block_rows for format in formats] if len(shape) == 2 else []
    height = math.lcm(*heights, 1 if isinstance(value, np.ndarray) else _grain(value, 0))
    return _ranges(shape, 0, most_values, height)


def column_spans(q: QuantizedArray, most_values: int) -> list[tuple[int, int]]:
    """The same of the last axis, for where even one band is too large."""
    return _ranges(q.shape, -1, most_values, _grain(q, -1))


def _ranges(shape: Shape, axis: int, most_values: int, grain: int) -> list[tuple[int, int]]:
    length = shape[axis]
    step = max(most_values * length // max(math.prod(shape), 1) // grain, 1) * grain
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def _grain(q: QuantizedArray, axis: int) -> int:
    """Cuts of the first or the blocked axis at its multiples leave blocks, bytes and runs whole."""
    blocks = Blocks.of(q.format)
    if (axis - q.axis) % q.ndim == 0:
        return math.lcm(blocks.grain, 8)
    return blocks.rows if len(q.shape) == 2 else 1


def cut(value: Value, start: int, stop: int, axis: int = 0) -> Value:
    """A range of the first axis or the blocked one. It stays quantized unless a block is cut."""
    index = (slice(None),) * (axis % len(value.shape)) + (slice(start, stop),)
    if isinstance(value, np.ndarray):
        return value[index]
    grain = _grain(value, axis)
    if start % grain or (stop % grain and stop != value.shape[axis]):
        return value.dequantize("float32")[index]
    return value.with_scale_layout("compact")[index]


def join(parts: Iterable[QuantizedArray], record: Record, batch_dims: int) -> QuantizedArray:
    """The inverse of cutting. Unlike `stack` and `concatenate`, it holds one part at a time.

    Without `batch_dims`, the parts have one tensor-wide scale.
    """
    arrays = {name: np.empty(*field) for name, field in record.fields(batch_dims).items()}
    filled = dict.fromkeys(arrays, 0)
    for part in parts:
        for name, array in zip(arrays, part._arrays, strict=True):
            start = filled[name] if arrays[name].ndim else 0
            filled[name] = start + array.size
            arrays[name].reshape(-1)[start : filled[name]] = array.reshape(-1)
    return record.assemble(**arrays)
