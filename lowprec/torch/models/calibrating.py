"""Packing a model block by block with GPTQ, on what its dense form gives each weight."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lowprec.checkpoints.calibration.blocks import Lockstep, block_of, in_lockstep, layers_of
from lowprec.checkpoints.calibration.coverage import Coverage
from lowprec.checkpoints.calibration.inputs import Inputs, Watcher
from lowprec.torch.models import kinds
from lowprec.torch.models.choosing import Choice
from lowprec.torch.models.packer import Packer

_BATCHES = "give a list of batches, each a tensor, or a tuple or dict of the model's arguments"


def calibrate(model: nn.Module, choice: Choice, packer: Packer, batches: Any) -> list[str]:
    """Packs the weights that are in blocks which run, and returns warnings."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(f"calibration is of type {type(batches).__name__}; {_BATCHES}")
    places = {path: choice.places[path] for path in packer.waiting}
    for path, (module, name) in places.items():
        if name not in module._parameters or module._parameters[name].is_meta:
            raise ValueError(f"{path} has no dense values, which calibration needs")
    if not (forwards := [_forward_of(model, batch) for batch in batches]):
        raise ValueError("calibration has no batch")
    layers, waiting = set(layers_of(model)), defaultdict(list)
    for path in places:
        waiting[block_of(path, layers) or path.rpartition(".")[0]].append(path)
    counts: dict[tuple[str, int], int] = {}
    with _evaluating(model), in_lockstep(model, [*waiting], forwards) as lockstep:
        while waiting and (block := lockstep.next_block) is not None:
            paths = waiting.pop(block, [])
            inputs = _observe(lockstep, {path: places[path].weight for path in paths})
            counts |= {key: each.tokens for key, each in inputs.items()}
            for path in paths:
                packer.pack(path, partial(_hessian, inputs, path))
            del inputs  # Or two blocks' Hessians would be in memory at once.
    coverage = Coverage([choice.steps[path] for path in places], max(counts.values(), default=0))
    for (path, index), count in counts.items():
        coverage.record(choice.steps[path], index, count)
    return [*coverage.warnings_of_text(), *coverage.warnings_of_run()]


def _forward_of(model: Any, batch: Any) -> partial[Any]:
    if not isinstance(batch, Tensor | Mapping | tuple | list):
        raise TypeError(f"a batch of calibration is of type {type(batch).__name__}; {_BATCHES}")
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch = tree_map_only(Tensor, lambda x: x.to(next(model.parameters()).device), batch)
    # A cache would hold every layer's keys and values for every batch.
    options = (
        {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    )
    if isinstance(batch, dict):
        return partial(model, **options | batch)
    return partial(model, *batch if isinstance(batch, tuple | list) else [batch], **options)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and with the experts that multiply by one matrix at a time."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if kinds.experts_class(module) and (config := getattr(module, "config", None)):
                name = "_experts_implementation_internal"
                undo.callback(setattr, config, name, getattr(config, name, None))
                setattr(config, name, "eager")
        yield


def _observe(lockstep: Lockstep, weights: dict[str, Any]) -> dict[tuple[str, int], Inputs]:
    for weight in weights.values():  # The watcher tells weights apart by their memory.
        if not weight.is_contiguous() or weight.untyped_storage().nbytes() > weight.nbytes:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    with Watcher(weights) as watcher:
        lockstep.run_next_block()
    for (path, _), inputs in watcher.inputs.items():
        if not math.isfinite(inputs.amax):
            raise ValueError(f"calibration gives {path} inputs that are not finite")
    return watcher.inputs


def _hessian(inputs: dict[tuple[str, int], Inputs], path: str, index: int) -> Tensor | None:
    own = inputs.get((path, index))
    return own.hessian() if own and own.tokens else None
