"""Dequantizing, a piece at a time."""

from typing import Any

import numpy as np

from lowprec.core import dtypes
from lowprec.core.layout import Plan
from lowprec.core.scheme import Scheme
from lowprec.core.tasks import Task
from lowprec.cpu.reference import elements, rotation, rules
from lowprec.cpu.reference.pieces import (
    PIECE_VALUES,
    Blocking,
    Piece,
    as_matrices,
    cut,
    extents,
    for_each,
    spread,
    unit_of,
    whole,
    widest_for,
)
from lowprec.cpu.reference.rearrange import ScalePlaces, byte_range


def restored_values(
    codes: np.ndarray, scheme: Scheme, step: np.ndarray, offset: Any, piece: Piece, dtype: np.dtype
) -> np.ndarray:
    """A piece's values in float32, within the range of `dtype`, from codes split into blocks."""
    values = elements.decode(codes, scheme.element)
    values *= spread(step)
    if offset is not None:
        values += spread(offset)
    values = Blocking.join(values, piece)
    if scheme.hadamard:
        rotation.rotate(values, scheme.hadamard, is_inverse=True)
    largest = dtypes.LARGEST[dtype.name]
    return np.clip(values, -largest, largest, out=values)


class Restorer:
    """Dequantizes any region of a result, as it is stored, that starts where a block does."""

    def __init__(self, plan: Plan, fields: dict[str, Any]) -> None:
        self._plan, self._fields = plan, fields
        self._data = np.atleast_2d(fields["data"]).view(np.uint8)
        self._shape = (*self._data.shape[:-1], plan.stored_shape[-1])
        self.blocking = Blocking.of(plan.scheme, self._shape[-1])

    def fill(self, target: np.ndarray, region: Piece) -> None:
        """Write a region's values to `target`. The region may also lie within one block."""
        scheme, is_long = self._plan.scheme, self.blocking.columns > PIECE_VALUES

        def restore(piece: Piece) -> None:
            for part in cut(piece, unit_of(scheme)) if is_long else [piece]:
                ends = zip(part, region, strict=True)
                place = [slice(own.start - at.start, own.stop - at.start) for own, at in ends]
                target[*place] = self._piece(part, target.dtype)

        for_each(restore, cut(region, unit_of(scheme, self.blocking), widest_for(target)))

    def values(self, region: Piece, dtype: np.dtype) -> np.ndarray:
        values = np.empty(extents(region), dtype)
        self.fill(values, region)
        return values

    def _piece(self, piece: Piece, dtype: np.dtype) -> np.ndarray:
        scheme, fields, shape = self._plan.scheme, self._fields, self._shape
        blocking, bits = self.blocking, scheme.element.bits
        packed = self._data[*piece[:-1], byte_range(piece[-1], bits)]
        codes = blocking.split(elements.unpack(packed, bits, extents(piece)[-1]))
        offset = None
        if scheme.is_per_tensor:
            step = blocking.entries(fields["scale"], piece, shape)
        else:
            places = ScalePlaces(self._plan.grid, blocking, piece, self._data)
            global_scale = blocking.entries(fields.get("global_scale"), piece, shape)
            step = rules.step_of(places.read(fields["scale"]), scheme, global_scale)
            offset = places.read(fields["offset"]) if scheme.has_offset else None
        return restored_values(codes, scheme, step, offset, piece, dtype)


def dequantize(task: Task, operands: dict[str, Any]) -> None:
    restored = as_matrices(operands["restored"], task.plans[0].axis)
    Restorer(task.plans[0], operands).fill(restored, whole(restored.shape))
