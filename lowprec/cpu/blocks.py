"""Quantizing and dequantizing, a piece at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowprec.core import dtypes
from lowprec.core.elements import FloatElement, IntElement
from lowprec.core.layout import Plan, Shape, round_up
from lowprec.core.operands import field_operand
from lowprec.core.operations import Quantize
from lowprec.core.scheme import Scheme
from lowprec.core.tasks import Task
from lowprec.cpu import elements, rules, shifting, statistics
from lowprec.cpu.noise import Noise
from lowprec.cpu.pieces import (
    PIECE_VALUES,
    Blocking,
    Piece,
    as_matrices,
    cut,
    extents,
    for_each,
    row_numbers,
    whole,
)
from lowprec.cpu.rearrange import ScalePlaces, byte_range
from lowprec.cpu.rules import Scale

spread = Blocking.spread


def amax(task: Task, operands: dict[str, Any]) -> None:
    operands["statistics"][()] = statistics.tensor_amax(operands["x"])[0]


def quantize(task: Task, operands: dict[str, Any]) -> None:
    assert isinstance(task.operation, Quantize)
    scheme = task.operation.scheme
    tensor_amax = tensor_scale = None
    if "history" in operands:
        tensor_scale = _delayed_scale(operands)
    elif scheme.needs_tensor_amax:
        tensor_amax = _tensor_amax(operands, task.operation.stacked_dims)
        if scheme.is_per_tensor:
            tensor_scale = rules.scale_for(scheme, (tensor_amax,), None)
    for direction, plan in enumerate(task.plans):
        fields = {name: operands.get(field_operand(name, direction)) for name in plan.fields}
        _Quantizer(plan, operands, fields, tensor_amax, tensor_scale).run()


def _tensor_amax(operands: dict[str, Any], stacked_dims: int) -> np.ndarray:
    """Like all that is tensor-wide, it is a vector with an entry for each stacked tensor."""
    if "amax_bits" in operands:
        tensors = math.prod(operands["x"].shape[:stacked_dims])
        return np.full(tensors, operands["amax_bits"], np.uint32).view(np.float32)
    if "amax" in operands:
        return np.abs(operands["amax"].astype(np.float32).reshape(-1))
    return statistics.tensor_amax(operands["x"], stacked_dims)


def _delayed_scale(operands: dict[str, Any]) -> Scale:
    latest = operands["history"][:1].view(np.uint32)
    np.maximum(latest, statistics.tensor_amax(operands["x"]).view(np.uint32), out=latest)
    multiplier = operands["multiplier"].reshape(1)
    return Scale(multiplier, 1 / multiplier)


def _for_blocks(tensor_wide: Any, piece: Piece, shape: Shape, blocking: Blocking) -> Any:
    """The entries that belong to each row of a piece's blocks; None stays None."""
    if tensor_wide is None or tensor_wide.size == 1:
        return None if tensor_wide is None else tensor_wide.reshape(1, 1)
    rows = row_numbers(piece[:-1], shape[:-1])[..., :: blocking.rows, None]
    return tensor_wide.reshape(-1)[rows // (math.prod(shape[:-1]) // tensor_wide.size)]


def _noise(operands: dict[str, Any], axis: int) -> Noise | None:
    if "draw" in operands:
        seed, call = np.frombuffer(operands["draw"].tobytes(), np.uint64).tolist()
        return Noise(seed, call, operands["tensor_index"], axis)
    return (
        Noise(operands["seed"], 0, operands["tensor_index"], axis) if "seed" in operands else None
    )


def _blocking(scheme: Scheme, length: int) -> Blocking:
    whole_row = round_up(max(length, 1), 8)
    return Blocking(scheme.block_rows, min(scheme.block_columns or whole_row, whole_row))


def _widest(values: np.ndarray) -> int:
    """Pieces of a transposed array are kept narrow, so that they cover whole cache lines."""
    is_transposed = values.shape[-2] > 1 and abs(values.strides[-2]) < abs(values.strides[-1])
    return 256 if is_transposed else PIECE_VALUES


def _cut_for(values: np.ndarray, unit: tuple[int, int]) -> Iterator[Piece]:
    return cut(whole(values.shape), unit, _widest(values))


def _restore(
    codes: np.ndarray, scheme: Scheme, step: np.ndarray, offset: np.ndarray | None, dtype: np.dtype
) -> np.ndarray:
    values = elements.decode(codes, scheme.element)
    values *= spread(step)
    if offset is not None:
        values += spread(offset)
    largest = dtypes.LARGEST[dtype.name]
    return np.clip(values, -largest, largest, out=values)


class _Quantizer:
    """Quantizes one tensor along one axis."""

    def __init__(
        self,
        plan: Plan,
        operands: dict[str, Any],
        fields: dict[str, Any],
        tensor_amax: np.ndarray | None,
        tensor_scale: Scale | None,
    ) -> None:
        self.scheme, self.grid, self.fields = plan.scheme, plan.grid, fields
        self.x = as_matrices(operands["x"], plan.axis)
        self.restored = None
        if "restored" in operands:
            self.restored = as_matrices(operands["restored"], plan.axis)
        self.blocking = _blocking(plan.scheme, self.x.shape[-1])
        self.noise = _noise(operands, plan.axis)
        self.tensor_amax, self.tensor_scale = tensor_amax, tensor_scale
        self.global_scale = None
        if tensor_amax is not None and plan.scheme.has_global_scale:
            self.global_scale = rules.global_scale_for(plan.scheme, tensor_amax)

    def run(self) -> None:
        if self.restored is None:
            self._prefill()
        if self.tensor_scale is not None:
            for_each(self._under_tensor_scale, _cut_for(self.x, (1, 8)))
        elif self.blocking.columns > PIECE_VALUES:
            for_each(self._long_block, _cut_for(self.x, self.blocking))
        elif self.noise is None and shifting.applies(self.scheme, self.x):
            for_each(self._by_shifting, _cut_for(self.x, self.blocking))
        else:
            for_each(self._short_blocks, _cut_for(self.x, self.blocking))

    def _prefill(self) -> None:
        """Write what no piece covers: tensor-wide scales, padding, and scales of empty rows."""
        if self.global_scale is not None:
            self.fields["global_scale"].flat = self.global_scale
        if self.tensor_scale is not None:
            self.fields["scale"].flat = self.tensor_scale.stored
        elif self.grid.size != self.grid.rows * self.grid.columns:
            self.fields["scale"][...] = 0
        elif self.x.shape[-1] == 0 and self.fields["scale"].size:
            zeros = np.zeros((1, 1), np.float32)
            scale = rules.scale_for(self.scheme, (zeros, zeros), None)
            self.fields["scale"][...] = scale.stored
            if scale.offset is not None:
                self.fields["offset"][...] = scale.offset

    def _own(self, tensor_wide: np.ndarray | None, piece: Piece) -> Any:
        return _for_blocks(tensor_wide, piece, self.x.shape, self.blocking)

    def _load(self, piece: Piece) -> np.ndarray:
        return self.blocking.split(statistics.load(self.x, piece))

    def _measure(self, blocks: np.ndarray) -> rules.Statistics:
        return statistics.measure(blocks, self.scheme.has_offset)

    def _under_tensor_scale(self, piece: Piece) -> None:
        assert self.tensor_scale is not None
        scale = Scale(*(self._own(member, piece) for member in self.tensor_scale))
        self._write(piece, self._load(piece), scale)

    def _short_blocks(self, piece: Piece) -> None:
        blocks = self._load(piece)
        self._write(piece, blocks, self._settle_scale(piece, self._measure(blocks)))

    def _by_shifting(self, piece: Piece) -> None:
        element = self.scheme.element
        assert isinstance(element, FloatElement)
        blocks = self.blocking.split(np.ascontiguousarray(self.x[piece].view(np.uint16)))
        amax = shifting.measure(blocks)
        if not shifting.can_shift(amax, element):
            return self._short_blocks(piece)
        scale = self._settle_scale(piece, (amax,))
        self._store(piece, shifting.encode(blocks, scale.stored, element), scale)

    def _long_block(self, block: Piece) -> None:
        parts = list(cut(block, (1, 8)))
        merged = statistics.merge(self._measure(self._load(part)) for part in parts)
        scale = self._settle_scale(block, merged)
        for part in parts:
            self._write(part, self._load(part), scale)

    def _settle_scale(self, piece: Piece, measured: rules.Statistics) -> Scale:
        scale = rules.scale_for(self.scheme, measured, self._own(self.tensor_amax, piece))
        if self.restored is None:
            places = ScalePlaces(self.grid, self.blocking, piece, self.x.shape)
            places.write(self.fields["scale"], scale.stored)
            if scale.offset is not None:
                places.write(self.fields["offset"], scale.offset)
        return scale

    def _write(self, piece: Piece, blocks: np.ndarray, scale: Scale) -> None:
        self._store(piece, self._encode(piece, blocks, scale), scale)

    def _store(self, piece: Piece, codes: np.ndarray, scale: Scale) -> None:
        if scale.broken is not None:
            codes *= ~spread(scale.broken)
        if self.restored is None:
            bits = self.scheme.element.bits
            data = np.atleast_2d(self.fields["data"]).view(np.uint8)
            packed = elements.pack(Blocking.join(codes, piece), bits)
            data[*piece[:-1], byte_range(piece[-1], bits)] = packed
        else:
            step = rules.step_of(scale.stored, self.scheme, self._own(self.global_scale, piece))
            values = _restore(codes, self.scheme, step, scale.offset, self.restored.dtype)
            self.restored[piece] = Blocking.join(values, piece)

    def _encode(self, piece: Piece, blocks: np.ndarray, scale: Scale) -> np.ndarray:
        if scale.center is not None:
            blocks -= spread(scale.center)
        blocks *= spread(scale.multiplier)
        noise = None
        if self.noise is not None:
            noise = self.blocking.split(self.noise.over(piece, self.x.shape))
        element = self.scheme.element
        if isinstance(element, IntElement):
            zero = None if scale.zero is None else spread(scale.zero)
            return elements.encode_integers(blocks, element, noise, zero)
        return elements.encode_floats(blocks, element, noise)


class Restorer:
    """Dequantizes any region of a result, as it is stored, that starts where a block does."""

    def __init__(self, plan: Plan, fields: dict[str, Any]) -> None:
        self._plan, self._fields = plan, fields
        self._data = np.atleast_2d(fields["data"]).view(np.uint8)
        self._shape = (*self._data.shape[:-1], plan.stored_shape[-1])
        self.blocking = _blocking(plan.scheme, self._shape[-1])

    def fill(self, target: np.ndarray, region: Piece) -> None:
        """The region may also lie within one block."""

        def restore(piece: Piece) -> None:
            for part in cut(piece, (1, 8)) if self.blocking.columns > PIECE_VALUES else [piece]:
                ends = zip(part, region, strict=True)
                place = [slice(own.start - at.start, own.stop - at.start) for own, at in ends]
                target[*place] = self._piece(part, target.dtype)

        for_each(restore, cut(region, self.blocking, _widest(target)))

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
            step = _for_blocks(fields["scale"], piece, shape, blocking)
        else:
            places = ScalePlaces(self._plan.grid, blocking, piece, shape)
            global_scale = _for_blocks(fields.get("global_scale"), piece, shape, blocking)
            step = rules.step_of(places.read(fields["scale"]), scheme, global_scale)
            offset = places.read(fields["offset"]) if scheme.has_offset else None
        return Blocking.join(_restore(codes, scheme, step, offset, dtype), piece)


def dequantize(task: Task, operands: dict[str, Any]) -> None:
    restored = as_matrices(operands["restored"], task.plans[0].axis)
    Restorer(task.plans[0], operands).fill(restored, whole(restored.shape))
