"""Quantizing and dequantizing, a piece at a time."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lowprec.core import dtypes
from lowprec.core.elements import FloatElement
from lowprec.core.layout import Plan, ScaleGrid, Shape, make_plan, round_up
from lowprec.core.operands import field_operand
from lowprec.core.operations import Quantize, Rotate
from lowprec.core.scheme import Scheme
from lowprec.core.tasks import Task
from lowprec.cpu import elements, fusion, rotation, rules, shifting, statistics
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
from lowprec.cpu.search import Search

spread = Blocking.spread
_Parts = Iterable[tuple[Piece, np.ndarray]]  # All the values of some blocks, loaded.


def amax(task: Task, operands: dict[str, Any]) -> None:
    operands["statistics"][()] = statistics.tensor_amax(operands["x"])[0]


def rotate(task: Task, operands: dict[str, Any]) -> None:
    operation = task.operation
    assert isinstance(operation, Rotate)
    x, restored = as_matrices(operands["x"]), as_matrices(operands["restored"])

    def rotate_piece(piece: Piece) -> None:
        values = statistics.load(x, piece)
        rotation.rotate(values, operation.hadamard, operation.is_inverse)
        restored[piece] = values

    for_each(rotate_piece, _cut_for(x, (1, operation.hadamard)))


def quantize(task: Task, operands: dict[str, Any]) -> None:
    operation = task.operation
    assert isinstance(operation, Quantize)
    if operation.fusion:
        operands = operands | {"x": fusion.fused(operation.fusion, operands)}
    for direction, plan in enumerate(task.plans):
        if direction == 0 or plan.scheme.hadamard:  # Each direction has its own rotated values.
            tensor_wide = _tensor_wide(operation, plan, operands)
        fields = {name: operands.get(field_operand(name, direction)) for name in plan.fields}
        _Quantizer(plan, operands, fields, operation.search, *tensor_wide).run()


def _tensor_wide(operation: Quantize, plan: Plan, operands: dict[str, Any]) -> tuple[Any, Any]:
    """The amax of a global scale, or else the tensor's one scale, each with an entry for each
    stacked tensor.
    """
    scheme, dims, x = plan.scheme, operation.stacked_dims, operands["x"]
    if "history" in operands:
        return None, _delayed_scale(operands)
    measured: rules.Statistics = ()
    if operation.measures_tensor:
        measured = (statistics.tensor_amax(np.moveaxis(x, plan.axis, -1), dims, scheme.hadamard),)
    amax = measured[0] if measured else None
    if "amax_bits" in operands:
        amax = np.full(math.prod(x.shape[:dims]), operands["amax_bits"], np.uint32).view("f4")
    elif "amax" in operands:
        amax = np.abs(operands["amax"].astype(np.float32).reshape(-1))
    if not scheme.is_per_tensor:
        return amax, None
    if "given_scale" in operands:
        stored = operands["given_scale"].reshape(-1)
        return None, rules.from_stored(scheme, stored, None, None, measured)
    assert amax is not None
    return None, rules.scale_for(scheme, (amax,), measured[0] if measured else None)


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


def _unit(scheme: Scheme, block: tuple[int, int] = (1, 8)) -> tuple[int, int]:
    """What pieces are made of: whole blocks, bytes and rotated runs."""
    return block[0], round_up(block[1], scheme.hadamard or 1)


def _restore(
    codes: np.ndarray, scheme: Scheme, step: np.ndarray, offset: Any, piece: Piece, dtype: np.dtype
) -> np.ndarray:
    values = elements.decode(codes, scheme.element)
    values *= spread(step)
    if offset is not None:
        values += spread(offset)
    values = Blocking.join(values, piece)
    if scheme.hadamard:
        rotation.rotate(values, scheme.hadamard, is_inverse=True)
    largest = dtypes.LARGEST[dtype.name]
    return np.clip(values, -largest, largest, out=values)


class _Quantizer:
    """Quantizes one tensor along one axis."""

    def __init__(
        self,
        plan: Plan,
        operands: dict[str, Any],
        fields: dict[str, Any],
        searches: bool,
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
        self.searches, self.importance = searches, operands.get("importance")
        self.given: tuple[Any, Any] = operands.get("given_scale"), operands.get("given_offset")
        self.given_grid: ScaleGrid | None = None
        if "given_scale" in operands:
            self.given_grid = make_plan(plan.scheme, plan.shape, plan.axis, "compact").grid
        self.global_scale = None
        if tensor_amax is not None and plan.scheme.has_global_scale:
            self.global_scale = rules.global_scale_for(plan.scheme, tensor_amax)

    def run(self) -> None:
        if self.restored is None:
            self._prefill()
        is_plain = self.noise is None and not self.searches and self.given_grid is None
        unit = _unit(self.scheme, self.blocking)
        if self.tensor_scale is not None:
            for_each(self._under_tensor_scale, _cut_for(self.x, _unit(self.scheme)))
        elif self.blocking.columns > PIECE_VALUES:
            for_each(self._long_block, _cut_for(self.x, unit))
        elif is_plain and shifting.applies(self.scheme, self.x):
            for_each(self._by_shifting, _cut_for(self.x, unit))
        else:
            for_each(self._short_blocks, _cut_for(self.x, unit))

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
            if self.given_grid:
                scale = rules.from_stored(self.scheme, *self.given, None)
            self.fields["scale"][...] = scale.stored
            if scale.offset is not None:
                self.fields["offset"][...] = scale.offset

    def _own(self, tensor_wide: np.ndarray | None, piece: Piece) -> Any:
        return _for_blocks(tensor_wide, piece, self.x.shape, self.blocking)

    def _load(self, piece: Piece) -> np.ndarray:
        return self.blocking.split(statistics.load(self.x, piece, self.scheme.hadamard))

    def _measure(self, blocks: np.ndarray) -> rules.Statistics:
        return statistics.measure(blocks, self.scheme.has_offset)

    def _under_tensor_scale(self, piece: Piece) -> None:
        assert self.tensor_scale is not None
        scale = Scale(*(self._own(member, piece) for member in self.tensor_scale))
        self._write(piece, self._load(piece), scale)

    def _short_blocks(self, piece: Piece) -> None:
        blocks = self._load(piece)
        scale = self._settle_scale(piece, self._measure(blocks), [(piece, blocks)])
        self._write(piece, blocks, scale)

    def _by_shifting(self, piece: Piece) -> None:
        element = self.scheme.element
        assert isinstance(element, FloatElement)
        blocks = self.blocking.split(np.ascontiguousarray(self.x[piece].view(np.uint16)))
        amax = shifting.measure(blocks)
        if not shifting.can_shift(amax, element):
            return self._short_blocks(piece)
        scale = self._settle_scale(piece, (amax,), [])
        self._store(piece, shifting.encode(blocks, scale.stored, element), scale)

    def _long_block(self, block: Piece) -> None:
        parts = list(cut(block, _unit(self.scheme)))
        merged = statistics.merge(self._measure(self._load(part)) for part in parts)
        scale = self._settle_scale(block, merged, ((part, self._load(part)) for part in parts))
        for part in parts:
            self._write(part, self._load(part), scale)

    def _choose_scale(self, piece: Piece, measured: rules.Statistics, parts: _Parts) -> Scale:
        tensor_amax, global_scale = (
            self._own(n, piece) for n in (self.tensor_amax, self.global_scale)
        )
        if self.given_grid:
            places = ScalePlaces(self.given_grid, self.blocking, piece, self.x.shape)
            stored, offset = self.given
            stored, offset = places.read(stored), None if offset is None else places.read(offset)
            return rules.from_stored(self.scheme, stored, offset, global_scale, measured)
        if not self.searches:
            return rules.scale_for(self.scheme, measured, tensor_amax)
        search = Search(self.scheme, measured, tensor_amax, global_scale)
        for part, blocks in parts:
            search.add(part, blocks, self.importance)
        return search.best()

    def _settle_scale(self, piece: Piece, measured: rules.Statistics, parts: _Parts) -> Scale:
        scale = self._choose_scale(piece, measured, parts)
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
            dtype = self.restored.dtype
            self.restored[piece] = _restore(codes, self.scheme, step, scale.offset, piece, dtype)

    def _encode(self, piece: Piece, blocks: np.ndarray, scale: Scale) -> np.ndarray:
        if scale.center is not None:
            blocks -= spread(scale.center)
        blocks *= spread(scale.multiplier)
        noise = None
        if self.noise is not None:
            noise = self.blocking.split(self.noise.over(piece, self.x.shape))
        zero = None if scale.zero is None else spread(scale.zero)
        return elements.encode(blocks, self.scheme.element, noise, zero)


class Restorer:
    """Dequantizes any region of a result, as it is stored, that starts where a block does."""

    def __init__(self, plan: Plan, fields: dict[str, Any]) -> None:
        self._plan, self._fields = plan, fields
        self._data = np.atleast_2d(fields["data"]).view(np.uint8)
        self._shape = (*self._data.shape[:-1], plan.stored_shape[-1])
        self.blocking = _blocking(plan.scheme, self._shape[-1])

    def fill(self, target: np.ndarray, region: Piece) -> None:
        """The region may also lie within one block."""
        scheme, is_long = self._plan.scheme, self.blocking.columns > PIECE_VALUES

        def restore(piece: Piece) -> None:
            for part in cut(piece, _unit(scheme)) if is_long else [piece]:
                ends = zip(part, region, strict=True)
                place = [slice(own.start - at.start, own.stop - at.start) for own, at in ends]
                target[*place] = self._piece(part, target.dtype)

        for_each(restore, cut(region, _unit(scheme, self.blocking), _widest(target)))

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
        return _restore(codes, scheme, step, offset, piece, dtype)


def dequantize(task: Task, operands: dict[str, Any]) -> None:
    restored = as_matrices(operands["restored"], task.plans[0].axis)
    Restorer(task.plans[0], operands).fill(restored, whole(restored.shape))
