"""Packing a model block by block with GPTQ, on what its dense form gives each weight."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lowprec.checkpoints import names
from lowprec.torch.calibration.batches import (
    BATCHES,
    UNPADDED,
    Call,
    call_of,
    parameters_of,
    without_padding,
)
from lowprec.torch.calibration.blocks import block_of, in_lockstep, layers_of
from lowprec.torch.calibration.coverage import Coverage
from lowprec.torch.calibration.inputs import Inputs, Products, memory_of
from lowprec.torch.calibration.real_tokens import TokenWatcher
from lowprec.torch.serving import kinds
from lowprec.torch.serving.choosing import Choice, model_dtype
from lowprec.torch.serving.packer import Packer


def calibrate(model: nn.Module, choice: Choice, packer: Packer, batches: Any) -> list[str]:
    """Packs the weights that the batches reach, each after its last use, and returns warnings."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(f"calibration is of type {type(batches).__name__}; {BATCHES}")
    steps = dict(packer.waiting)
    weights = _own_weights(choice, steps)
    axes = {path: step.axis for path, step in steps.items()}
    forwards = _forwards(kinds.unwrapped(model), batches, weights)
    layers = set(layers_of(model))
    blocks = {block_of(path, layers) or path.rpartition(".")[0] for path in steps}
    counts: dict[tuple[str, int], int] = {}
    tokens = 0

    def pack(path: str) -> None:
        nonlocal tokens
        del weights[path]
        watcher.watch(weights)
        inputs = watcher.take(path)
        for index, each in inputs.items():
            counts[path, index] = each.tokens
            # A matrix that each batch meets several times has each token as often.
            tokens = max(tokens, each.tokens * len(forwards) // max(each.products, len(forwards)))
        packer.pack(path, partial(_hessian, inputs))

    with _evaluating(model):
        last_turns = _rehearse(model, blocks, forwards, _Rehearsal(weights, axes))
        watcher = TokenWatcher(weights, axes)
        with in_lockstep(model, blocks, forwards, watcher.during_call) as lockstep:
            for turn in range(max(last_turns.values(), default=-1) + 1):
                if turn:
                    lockstep.run_next_block()
                for path in [path for path in weights if last_turns.get(path) == turn]:
                    pack(path)
    coverage = Coverage([*steps.values()], tokens)
    for (path, index), count in counts.items():
        coverage.record(steps[path], index, count)
    return [*coverage.warnings_of_text(), *coverage.warnings_of_run()]


def _own_weights(choice: Choice, paths: Iterable[str]) -> dict[str, Tensor]:
    """Each in memory of its own, by which its products are recognised."""
    weights = {}
    for path in paths:
        module, name = choice.places[path]
        if name not in module._parameters or module._parameters[name].is_meta:
            raise ValueError(f"{path} has no dense values, which calibration needs")
        weights[path] = module._parameters[name]
    sharers = Counter(map(memory_of, weights.values()))
    for weight in weights.values():
        is_part = weight.untyped_storage().nbytes() > weight.nbytes
        if is_part or not weight.is_contiguous() or sharers[memory_of(weight)] > 1:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return weights


def _forwards(
    model: Any, batches: Iterable[Any], weights: Mapping[str, Tensor]
) -> list[Callable[[], Any]]:
    has_towers = any(map(names.in_tower, weights))
    calls = [
        call
        for batch in batches
        for call in without_padding(model, call_of(model, batch), has_towers)
    ]
    if not calls:
        raise ValueError("calibration has no batch, or nothing but padding")
    takes = parameters_of(model)
    # A cache would hold every layer's keys and values for every batch, and logits are larger still.
    options: dict[str, Any] = {"use_cache": False} if "use_cache" in takes else {}
    if "logits_to_keep" in takes and all(map(names.in_layer, weights)):
        options["logits_to_keep"] = 1
    device = next(model.parameters()).device
    # Autocast will be off, so inputs that counted on it take the model's dtype.
    dtype = getattr(torch, model_dtype(model.parameters()))
    is_autocast = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)

    def copied(x: Tensor) -> Tensor:
        """The model runs twice, and may write to its inputs."""
        return x.to(device, dtype if is_autocast and x.is_floating_point() else None, copy=True)

    def forward(call: Call) -> None:
        arguments = tree_map_only(Tensor, copied, call.arguments)
        for name in options.keys() - arguments.keys():
            if name == "use_cache" or arguments.get("labels") is None:
                arguments[name] = options[name]
        Call(arguments, call.positional).of(model)

    return [partial(forward, call) for call in calls]


class _Rehearsal(Products):
    """Finds which weights are multiplied, and refuses what would spoil their Hessians."""

    def __init__(self, weights: Mapping[str, Tensor], axes: Mapping[str, int]) -> None:
        super().__init__(weights, axes)
        self.used: set[str] = set()

    def note(self, name: str, index: int, matrix: Tensor, rows: Tensor) -> None:
        if not rows.isfinite().all():
            raise ValueError(f"calibration gives {name} inputs that are not finite")
        self.used.add(name)

    def attend(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        mask = kwargs.get("key_padding_mask")
        if mask is not None and (mask.isinf() if mask.is_floating_point() else mask).any():
            raise ValueError(
                f"the model masks padding that calibration was not told of; {UNPADDED}"
            )
        return super().attend(function, args, kwargs)


def _rehearse(
    model: nn.Module, blocks: set[str], forwards: list[Callable[[], Any]], rehearsal: _Rehearsal
) -> dict[str, int]:
    """For each weight, the number of blocks that have run by its last product. Nothing changes."""
    with in_lockstep(model, blocks, forwards, lambda _: rehearsal) as lockstep:
        turn, last_turns = 0, dict.fromkeys(rehearsal.used, 0)
        while lockstep.next_block is not None:
            rehearsal.used.clear()
            lockstep.run_next_block()
            turn += 1
            last_turns |= dict.fromkeys(rehearsal.used, turn)
    return last_turns


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout or compiling, and with the experts that multiply by one matrix at a time."""
    with ExitStack() as undo:
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if kinds.experts_class(module) and (config := getattr(module, "config", None)):
                name = "_experts_implementation_internal"
                undo.callback(setattr, config, name, getattr(config, name, None))
                setattr(config, name, "eager")
        yield


def _hessian(inputs: dict[int, Inputs], index: int) -> Tensor | None:
    own = inputs.get(index)
    return own.hessian() if own and own.tokens else None
