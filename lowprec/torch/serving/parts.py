"""A packed weight as results that lie side by side, along the axis that has no blocks.

Most weights have one part. Projections that were stored apart, each under a tensor-wide scale of
its own, stay several, since joining them would mean rounding again.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lowprec.arrays.joining import concatenate
from lowprec.arrays.quantized import QuantizedArray, map_arrays

Parts = tuple[QuantizedArray, ...]


def side_axis(parts: Parts) -> int:
    """The axis along which the parts lie side by side."""
    return -2 if parts[0].axis == -1 else -1


def shape_of(parts: Parts) -> tuple[int, ...]:
    shape, axis = list(parts[0].shape), side_axis(parts)
    for q in parts[1:]:
        shape[axis] += q.shape[axis]
    return tuple(shape)


def values_of(parts: Parts, dtype: torch.dtype) -> Tensor:
    if parts[0].data.is_meta:
        return torch.empty(shape_of(parts), dtype=dtype, device="meta")
    values = [q.dequantize(dtype) for q in parts]
    return values[0] if len(values) == 1 else torch.cat(values, side_axis(parts))


def transposed(parts: Parts) -> Parts:
    """Unlike `mT`, this looks at no array, so it serves on the meta device."""
    return tuple([QuantizedArray._wrap(q._header.transposed(), q._arrays) for q in parts])


def with_arrays(parts: Parts, function: Callable[[Tensor], Tensor]) -> Parts:
    return tuple(map_arrays(function, q) for q in parts)


def joined(parts: Sequence[QuantizedArray]) -> Parts:
    """The same values in as few parts as need no new rounding."""
    runs = [parts[0]]
    for q in parts[1:]:
        try:
            runs[-1] = concatenate([runs[-1], q], side_axis((q,)))
        except ValueError:  # Their formats or tensor-wide scales differ, or a block would be cut.
            runs.append(q)
    return tuple(runs)


def cut(parts: Parts, axis: int, start: int, stop: int) -> Parts:
    """A range of a negative axis. It raises `ValueError` where that would cut a block."""
    after = (slice(None),) * (-1 - axis)
    if axis != side_axis(parts):
        return tuple(q[(..., slice(start, stop), *after)] for q in parts)
    ends = itertools.accumulate(q.shape[axis] for q in parts)
    return tuple(
        q[(..., slice(max(start - first, 0), stop - first), *after)]
        for q, end in zip(parts, ends, strict=True)
        if start < end and stop > (first := end - q.shape[axis])
    )
