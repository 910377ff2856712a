"""Rounding a model's chosen weights one at a time, on the devices where they are."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lowprec import ops
from lowprec.arrays.joining import stack
from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.planning.steps import Step
from lowprec.torch.serving.choosing import Choice
from lowprec.torch.serving.modules import unfilled
from lowprec.torch.serving.weights import PackedWeight

Hessians = Callable[[int], Tensor | None]  # Of a weight's nth matrix; None if no token reached it.


def count_pieces(step: Step) -> int:
    """2 for experts' gate and up, which are stored apart, if a square block would span both."""
    assert step.target is not None
    length, rows = step.weight.shape[-3 - step.axis], step.record.format._scheme.block_rows
    is_stored_apart = step.target.splits_experts and step.weight.name.endswith("gate_up_proj")
    return 2 if is_stored_apart and step.batch_dims and length // 2 % rows else 1


class Packer:
    """Packs the weights of a choice in any order. `waiting` has those that are still to come."""

    def __init__(self, choice: Choice) -> None:
        self._places, self._steps, self._tables = choice.places, choice.steps, choice.tables
        self.waiting = {path: step for path, step in self._steps.items() if path not in choice.left}
        self._amaxes: dict[str, float] = {}

    def measure(self, paths: Iterable[str]) -> None:
        """Find the amaxes of these weights, or raise for one that is not finite."""
        for path in paths:
            if path not in self._amaxes and not self._places[path].weight.is_meta:
                self._amaxes[path] = self._steps[path].finite_amax(self._values(path))

    def fellows(self, path: str) -> list[str]:
        """The weights, itself included, that must have their values before it is packed."""
        return [weight.name for weight in self._steps[path].joined] or [path]

    def pack(self, path: str, hessians: Hessians | None = None) -> None:
        """Pack one weight, by GPTQ if there are Hessians. One in its format keeps its codes."""
        step, place, fellows = self._steps[path], self._places[path], self.fellows(path)
        self.measure(fellows)
        if {q.format for q in getattr(place.weight, "parts", ())} != {step.record.format}:
            amax = max(self._amaxes.get(each, 0) for each in fellows) if step.joined else None
            pieces = self._values(path).chunk(count_pieces(step), -3 - step.axis)
            parts = tuple(_rounded(step, piece, amax, hessians) for piece in pieces)
            weight = PackedWeight(parts, place.weight.dtype)
            for each in self._sharing(path):
                self._places[each].pack(weight)
                self._amaxes[each] = self._amaxes.get(path, 0)  # Or it would be decoded.
        del self.waiting[path]

    def pack_the_rest(self) -> None:
        for path in [*self.waiting]:
            self.pack(path)

    def _sharing(self, path: str) -> list[str]:
        """It and the weights tied to it, which then have their format when their turn comes."""
        own, tied = self._places[path].identity, self._tables.get(path, [path])
        return [each for each in tied if self._places[each].identity == own]

    def _values(self, path: str) -> Tensor:
        weight = self._places[path].weight
        if isinstance(weight, PackedWeight):
            return weight.dequantize(torch.float32)
        return weight.detach()


def _rounded(
    step: Step, values: Tensor, amax: float | None, hessians: Hessians | None
) -> QuantizedArray:
    format, axis, dims, search = step.record.format, step.axis, step.batch_dims, step.search
    if values.is_meta:
        return unfilled(values, format, axis, dims)
    if hessians is None:
        return ops.quantize(values, format, axis=axis, amax=amax, search=search, batch_dims=dims)
    oriented, results = values.swapaxes(axis, -1), []
    for index, matrix in enumerate(oriented if dims else [oriented]):
        if (hessian := hessians(index)) is None:
            results.append(ops.quantize(matrix, format, amax=amax, search=search))
        else:
            results.append(ops.gptq(matrix, format, hessian, amax=amax))
    q = stack(results) if dims else results[0]
    return q if axis == -1 else q.mT
