"""Working on a large tensor one band of rows at a time, so that float32 copies stay small."""

import math
from collections.abc import Iterable

import numpy as np

from lowprec.arrays.quantized import QuantizedArray, in_layout
from lowprec.checkpoints.weight import Value
from lowprec.core import cuts
from lowprec.files.manifest import Record
from lowprec.formats import Format


def spans(
    value: Value, most_values: int, formats: Iterable[Format] = (), axis: int = 0
) -> list[tuple[int, int]]:
    """Ranges of an axis that cut no block, be it the value's own or one of `formats`."""
    rank, length = value.ndim, value.shape[axis]
    if rank == 1 and axis == 0:  # A vector is one row.
        return [(0, length)]
    grains = [cuts.grains(format._scheme, rank)[axis] for format in formats]
    grain = math.lcm(_grain(value, axis), *grains)
    step = max(most_values * length // max(math.prod(value.shape), 1) // grain, 1) * grain
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def cut(value: Value, start: int, stop: int, axis: int = 0) -> Value:
    """A range of an axis. It stays quantized unless a block is cut."""
    index = (slice(None),) * (axis % value.ndim) + (slice(start, stop),)
    if isinstance(value, np.ndarray):
        return value[index]
    if not cuts.is_clean(start, stop, value.shape[axis], _grain(value, axis)):
        return value.dequantize("float32")[index]
    return in_layout(value, "compact")[index]


def _grain(value: Value, axis: int) -> int:
    if isinstance(value, np.ndarray):
        return 1
    return cuts.grains(value.format._scheme, value.ndim, value.axis)[axis]


def join(parts: Iterable[QuantizedArray], record: Record, batch_dims: int) -> QuantizedArray:
    """Join bands again. Unlike `stack` and `concatenate`, it holds one part at a time.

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
