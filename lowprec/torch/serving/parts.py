"""A packed weight as results that lie side by side, along the axis that has no blocks.

Most weights have one part. Projections that were stored apart, each under a tensor-wide scale of
its own, stay several, since joining them would mean rounding again.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.devices import map_arrays
from lowprec.core.cuts import grains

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
        runs[-1:] = _joined_pair(runs[-1], q)
    return tuple(runs)


def _joined_pair(first: QuantizedArray, second: QuantizedArray) -> Parts:
    """Fields have the blocked axis last. One with fewer axes is tensor-wide, and must be equal."""
    if first._header != second._header or first.data.shape[-2] % grains(first.format._scheme, 2)[0]:
        return first, second
    pairs = [*zip(first._arrays, second._arrays, strict=True)]
    if not all(a.ndim == first.ndim or torch.equal(a, b) for a, b in pairs):
        return first, second
    arrays = [torch.cat([a, b], -2) if a.ndim == first.ndim else a for a, b in pairs]
    return (QuantizedArray._wrap(first._header, arrays),)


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
