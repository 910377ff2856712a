"""Quantizing, a piece at a time."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from lowprec.core.elements import FloatElement
from lowprec.core.layout import Plan, ScaleGrid, make_plan
from lowprec.core.operands import field_operand
from lowprec.core.operations import Quantize
from lowprec.core.tasks import Task
from lowprec.cpu.reference import elements, fusion, rotation, rules, shifting, statistics
from lowprec.cpu.reference.noise import Noise
from lowprec.cpu.reference.pieces import (
    PIECE_VALUES,
    Blocking,
    Piece,
    as_matrices,
    cut,
    cut_array,
    for_each,
    spread,
    unit_of,
)
from lowprec.cpu.reference.rearrange import ScalePlaces, byte_range
from lowprec.cpu.reference.restoring import restored_values
from lowprec.cpu.reference.rules import Scale
from lowprec.cpu.reference.search import Search

_Parts = Iterable[tuple[Piece, np.ndarray]]  # All the values of some blocks, loaded.


def quantize(task: Task, operands: dict[str, Any]) -> None:
    operation = task.operation
    assert isinstance(operation, Quantize)
    if operation.fusion:
        operands = operands | {"x": fusion.fused(operation.fusion, operands)}
    for direction, plan in enumerate(task.plans):
        if direction == 0 or plan.scheme.hadamard:  # Each direction has its own rotated values.
            tensor_wide = _tensor_wide(operation, plan, operands)
        fields = {name: operands.get(field_operand(name, direction)) for name in plan.fields}
        _Quantizer(operation, plan, operands, fields, *tensor_wide).run()


def _tensor_wide(operation: Quantize, plan: Plan, operands: dict[str, Any]) -> tuple[Any, Any]:
    """For each stacked tensor: the amax behind its global scale, or else its one `Scale`."""
    scheme, dims, x = plan.scheme, operation.stacked_dims, operands["x"]
    if "multiplier" in operands:
        return None, _delayed_scale(operation, operands)
    measured: rules.Statistics = ()
    if operation.measures_tensor:
        measured = (statistics.tensor_amax(np.moveaxis(x, plan.axis, -1), dims, scheme.hadamard),)
    amax = measured[0] if measured else None
    if "amax_bits" in operands:
        count = math.prod(x.shape[:dims])
        amax = np.full(count, operands["amax_bits"], np.uint32, like=x).view(np.float32)
    elif "amax" in operands:
        amax = np.abs(operands["amax"].astype(np.float32).reshape(-1))
    if not scheme.is_per_tensor:
        return amax, None
    if "given_scale" in operands:
        stored = operands["given_scale"].reshape(-1)
        return None, rules.from_stored(scheme, stored, None, None, measured)
    assert amax is not None
    return None, rules.scale_for(scheme, (amax,), measured[0] if measured else None)


def _delayed_scale(operation: Quantize, operands: dict[str, Any]) -> Scale:
    amax, multiplier = statistics.tensor_amax(operands["x"]), operands["multiplier"].reshape(1)
    if operation.is_of_delayed_layer:
        operands["statistics"][:] = amax
    else:
        latest = operands["history"][:1].view(np.uint32)
        np.maximum(latest, amax.view(np.uint32), out=latest)
    if multiplier != 0 or "headroom_bits" not in operands:
        return Scale(multiplier, 1 / multiplier)
    if "amax" in operands:  # Of all the ranks that share the tensor.
        amax = operands["amax"].astype(np.float32).reshape(1)
    headroom = np.uint32(operands["headroom_bits"]).view(np.float32)
    return rules.first_delayed_scale(operation.scheme, amax, headroom)


def _noise(operands: dict[str, Any], axis: int) -> Noise | None:
    if "draw" in operands:
        seed, call = operands["draw"].view(np.uint64)[:2]  # A shard may be handed several.
    else:
        seed, call = operands.get("seed"), 0
    return None if seed is None else Noise(seed, call, operands["tensor_index"], axis)


class _Quantizer:
    """Quantizes one tensor along one axis."""

    def __init__(
        self,
        operation: Quantize,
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
        self.blocking = Blocking.of(plan.scheme, self.x.shape[-1])
        self.noise = _noise(operands, plan.axis)
        self.tensor_amax, self.tensor_scale = tensor_amax, tensor_scale
        self.searches, self.importance = operation.search, operands.get("importance")
        self.shows_infinity = operation.is_of_delayed_layer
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
        unit = unit_of(self.scheme, self.blocking)
        if self.tensor_scale is not None:
            for_each(self._under_tensor_scale, cut_array(self.x, unit_of(self.scheme)))
        elif self.blocking.columns > PIECE_VALUES:
            for_each(self._long_block, cut_array(self.x, unit))
        elif is_plain and shifting.applies(self.scheme, self.x):
            for_each(self._by_shifting, cut_array(self.x, unit))
        else:
            for_each(self._short_blocks, cut_array(self.x, unit))

    def _prefill(self) -> None:
        """Write what no piece covers: tensor-wide scales, padding, and scales of empty rows."""
        if self.global_scale is not None:
            self.fields["global_scale"].flat = self.global_scale
        if self.tensor_scale is not None:
            self.fields["scale"].flat = self.tensor_scale.stored
        elif self.grid.size != self.grid.rows * self.grid.columns:
            self.fields["scale"][...] = 0
        elif self.x.shape[-1] == 0 and self.fields["scale"].size:
            zeros = np.zeros((1, 1), np.float32, like=self.x)
            scale = rules.scale_for(self.scheme, (zeros, zeros), None)
            if self.given_grid:
                scale = rules.from_stored(self.scheme, *self.given, None)
            self.fields["scale"][...] = scale.stored
            if scale.offset is not None:
                self.fields["offset"][...] = scale.offset

    def _entries(self, tensor_wide: np.ndarray | None, piece: Piece) -> Any:
        return self.blocking.entries(tensor_wide, piece, self.x.shape)

    def _load(self, piece: Piece) -> np.ndarray:
        return self.blocking.split(rotation.load_rotated(self.x, piece, self.scheme.hadamard))

    def _measure(self, blocks: np.ndarray) -> rules.Statistics:
        return statistics.measure(blocks, self.scheme.has_offset)

    def _under_tensor_scale(self, piece: Piece) -> None:
        assert self.tensor_scale is not None
        scale = Scale(*(self._entries(member, piece) for member in self.tensor_scale))
        self._write(piece, self._load(piece), scale)

    def _short_blocks(self, piece: Piece) -> None:
        blocks = self._load(piece)
        scale = self._choose_scale(piece, self._measure(blocks), [(piece, blocks)])
        self._write(piece, blocks, scale)

    def _by_shifting(self, piece: Piece) -> None:
        element = self.scheme.element
        assert isinstance(element, FloatElement)
        blocks = self.blocking.split(np.ascontiguousarray(self.x[piece].view(np.uint16)))
        amax = shifting.measure(blocks)
        if not shifting.can_shift(amax, element):
            return self._short_blocks(piece)
        scale = self._choose_scale(piece, (amax,), [])
        self._store(piece, shifting.encode(blocks, scale.stored, element), scale)

    def _long_block(self, block: Piece) -> None:
        parts = list(cut(block, unit_of(self.scheme)))
        measured = zip(*[self._measure(self._load(part)) for part in parts], strict=True)
        merged = tuple([functools.reduce(np.maximum, each) for each in measured])
        scale = self._choose_scale(block, merged, ((part, self._load(part)) for part in parts))
        for part in parts:
            self._write(part, self._load(part), scale)

    def _choose_scale(self, piece: Piece, measured: rules.Statistics, parts: _Parts) -> Scale:
        """Choose the scales of a piece's blocks, and store them."""
        tensor_amax = self._entries(self.tensor_amax, piece)
        global_scale = self._entries(self.global_scale, piece)
        if self.given_grid:
            places = ScalePlaces(self.given_grid, self.blocking, piece, self.x)
            stored, offset = self.given
            stored, offset = places.read(stored), None if offset is None else places.read(offset)
            scale = rules.from_stored(self.scheme, stored, offset, global_scale, measured)
        elif self.searches:
            search = Search(self.scheme, measured, tensor_amax, global_scale)
            for part, blocks in parts:
                search.add(part, blocks, self.importance)
            scale = search.best()
        else:
            scale = rules.scale_for(self.scheme, measured, tensor_amax)
        if self.restored is None:
            places = ScalePlaces(self.grid, self.blocking, piece, self.x)
            places.write(self.fields["scale"], scale.stored)
            if scale.offset is not None:
                places.write(self.fields["offset"], scale.offset)
        return scale

    def _store(self, piece: Piece, codes: np.ndarray, scale: Scale) -> None:
        if scale.broken is not None:
            codes *= ~spread(scale.broken)
        if self.restored is None:
            bits = self.scheme.element.bits
            data = np.atleast_2d(self.fields["data"]).view(np.uint8)
            packed = elements.pack(Blocking.join(codes, piece), bits)
            data[*piece[:-1], byte_range(piece[-1], bits)] = packed
        else:
            step = rules.step_of(scale.stored, self.scheme, self._entries(self.global_scale, piece))
            offset, dtype = scale.offset, self.restored.dtype
            self.restored[piece] = restored_values(codes, self.scheme, step, offset, piece, dtype)

    def _write(self, piece: Piece, blocks: np.ndarray, scale: Scale) -> None:
        if self.shows_infinity:
            blocks[np.isinf(blocks)] = np.nan
        if scale.center is not None:
            blocks -= spread(scale.center)
        blocks *= spread(scale.multiplier)
        noise = None
        if self.noise is not None:
            noise = self.blocking.split(self.noise.over(piece, self.x))
        zero = None if scale.zero is None else spread(scale.zero)
        self._store(piece, elements.encode(blocks, self.scheme.element, noise, zero), scale)
