"""Rounding a model's chosen weights one at a time, on the devices where they are."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lowprec import ops
from lowprec.arrays.joining import stack
from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.planning.steps import Step
from lowprec.torch.serving import kinds, parts
from lowprec.torch.serving.choosing import Choice
from lowprec.torch.serving.modules import unfilled
from lowprec.torch.serving.weights import PackedWeight

Hessians = Callable[[int], Tensor | None]  # Of a weight's nth matrix; None if no token reached it.


def pieces_of(step: Step, values: Tensor) -> tuple[Tensor, ...]:
    """Experts' gate and up are stored apart, so no square block may span both."""
    assert step.target is not None
    side_axis, rows = -3 - step.axis, step.record.format._scheme.block_rows
    is_stored_apart = step.target.splits_experts and step.weight.name.endswith("gate_up_proj")
    if is_stored_apart and step.batch_dims and values.shape[side_axis] // 2 % rows:
        return values.chunk(2, side_axis)
    return (values,)


class Packer:
    def __init__(self, choice: Choice) -> None:
        self._places = choice.places
        self.waiting = dict(choice.steps)
        self._amaxes: dict[str, float] = {}

    def measure(self, paths: Iterable[str]) -> None:
        """Raises for a weight that is not finite."""
        for path in paths:
            if path not in self._amaxes and not self._places[path].weight.is_meta:
                self._amaxes[path] = self.waiting[path].finite_amax(self._values(path))

    def _is_done(self, path: str) -> bool:
        """Whether it is in its format already, so that rounding again could only lose."""
        weight, format = self._places[path].weight, self.waiting[path].record.format
        return isinstance(weight, PackedWeight) and all(q.format == format for q in weight.parts)

    def fellows(self, path: str) -> list[str]:
        """The weights, itself included, that must be measured before it is packed."""
        return [weight.name for weight in self.waiting[path].joined] or [path]

    def pack(self, path: str, hessians: Hessians | None = None) -> None:
        step, place, fellows = self.waiting[path], self._places[path], self.fellows(path)
        if not self._is_done(path):
            self.measure(each for each in fellows if each in self.waiting)
            amax = max(self._amaxes.get(each, 0) for each in fellows) if step.joined else None
            values = self._values(path)
            rounded = [_rounded(step, each, amax, hessians) for each in pieces_of(step, values)]
            kinds.pack(*place, PackedWeight(tuple(rounded), place.weight.dtype))
        del self.waiting[path]

    def pack_the_rest(self) -> None:
        self.measure(self.waiting)
        for path in [*self.waiting]:
            self.pack(path)

    def _values(self, path: str) -> Tensor:
        weight = self._places[path].weight
        if isinstance(weight, PackedWeight):
            return parts.values_of(weight.parts, torch.float32)
        return weight.detach()


def _rounded(step: Step, values: Tensor, amax: Any, hessians: Hessians | None) -> QuantizedArray:
    format, axis = step.record.format, step.axis
    if values.is_meta:
        return unfilled(values, format, axis, step.batch_dims)
    if hessians is None:
        options: Any = {"search": step.search, "batch_dims": step.batch_dims}
        return ops.quantize(values, format, axis=axis, amax=amax, **options)
    oriented, results = values.swapaxes(axis, -1), []
    for index, matrix in enumerate(oriented if step.batch_dims else [oriented]):
        if (hessian := hessians(index)) is None:
            results.append(ops.quantize(matrix, format, amax=amax, search=step.search))
        else:
            results.append(ops.gptq(matrix, format, hessian, amax=amax))
    q = stack(results) if step.batch_dims else results[0]
    return q if axis == -1 else q.mT
