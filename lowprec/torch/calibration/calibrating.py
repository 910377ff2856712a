"""Packing a model block by block with GPTQ, on what its dense form gives each weight."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.checkpoints import names
from lowprec.interop.torch.internals import is_dynamo_imported, tree_map_only
from lowprec.torch.calibration.blocks import block_of, in_lockstep, layers_of
from lowprec.torch.calibration.coverage import Coverage
from lowprec.torch.calibration.inputs import InputRecorder, ProductMode, memory_of
from lowprec.torch.calibration.padding import UNPADDED, Arguments, without_padding
from lowprec.torch.serving import kinds
from lowprec.torch.serving.choosing import Choice, model_dtype
from lowprec.torch.serving.packer import Packer

_BATCHES = "give a list of batches, each a tensor, or a tuple or dict of the model's arguments"


def calibrate(model: nn.Module, choice: Choice, packer: Packer, batches: object) -> list[str]:
    """Pack the weights that the batches reach, each after its last use, and return warnings."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(f"calibration is of type {type(batches).__name__}; {_BATCHES}")
    # GPTQ would trade an embedding's rows for the products of a head that is tied to it.
    if not (steps := {p: step for p, step in packer.waiting.items() if p not in choice.tables}):
        return []
    weights = _own_weights(choice, steps)
    axes = {path: step.axis for path, step in steps.items()}
    forwards = _forwards(kinds.unwrapped(model), batches, weights)
    layers = set(layers_of(model))
    blocks = {block_of(path, layers) or path.rpartition(".")[0] for path in steps}
    coverage, tokens = Coverage(steps.values()), 0

    def pack(path: str) -> None:
        nonlocal tokens
        del weights[path]
        recorder.watch(weights)
        inputs = recorder.take(path)
        coverage.record(steps[path], inputs)
        for each in inputs.values():
            # A matrix that each batch meets several times has each token as often.
            tokens = max(tokens, each.tokens * len(forwards) // max(each.products, len(forwards)))
        packer.pack(path, lambda index: inputs[index].hessian() if index in inputs else None)

    with _evaluating(model):
        last_turns = _Rehearsal(weights, axes).run(model, blocks, forwards)
        recorder = InputRecorder(weights, axes)
        with in_lockstep(model, blocks, forwards, recorder.recording) as lockstep:
            for turn in range(max(last_turns.values(), default=-1) + 1):
                if turn:
                    lockstep.run_next_block()
                for path in [path for path in weights if last_turns.get(path) == turn]:
                    pack(path)
    return [*coverage.short_text_warnings(tokens), *coverage.unreached_warnings()]


def _own_weights(choice: Choice, paths: Iterable[str]) -> dict[str, Tensor]:
    """The dense weights, each given storage of its own, by which its products are recognised."""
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


def _parameters_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """The parameters of `forward`, or of the base model's where PEFT only passes them on."""
    takes = inspect.signature(model.forward).parameters
    is_passing_on = all(
        each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in takes.values()
    )
    if is_passing_on and hasattr(model, "get_base_model"):
        return _parameters_of(model.get_base_model())
    return takes


def _named(batch: object, takes: Mapping[str, inspect.Parameter]) -> tuple[Arguments, int]:
    """A batch's arguments by name, and how many of them are to be passed by position."""
    if isinstance(batch, Mapping):
        return dict(batch), 0
    if not isinstance(batch, Tensor | tuple | list):
        raise TypeError(f"a batch of calibration is of type {type(batch).__name__}; {_BATCHES}")
    values = [batch] if isinstance(batch, Tensor) else batch
    names = [each.name for each in takes.values() if each.kind < each.VAR_POSITIONAL]
    names += [f"*{place}" for place in range(len(names), len(values))]
    return dict(zip(names, values, strict=False)), len(values)


def _forwards(
    model: nn.Module, batches: Iterable[object], weights: Mapping[str, Tensor]
) -> list[Callable[[], None]]:
    """The calls of the model that the batches make, once their padding is cut off."""
    takes, has_towers = _parameters_of(model), any(map(names.in_tower, weights))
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

    def forward(arguments: Arguments, positional: int) -> None:
        arguments = tree_map_only(Tensor, copied, arguments)
        for name in options.keys() - arguments.keys():
            if name == "use_cache" or arguments.get("labels") is None:
                arguments[name] = options[name]
        values = [arguments.pop(name) for name in [*arguments][:positional]]
        model(*values, **arguments)

    forwards: list[Callable[[], None]] = [
        partial(forward, part, positional)
        for arguments, positional in (_named(batch, takes) for batch in batches)
        for part in without_padding(model, arguments, has_towers)
    ]
    if not forwards:
        raise ValueError("calibration has no batch, or nothing but padding")
    return forwards


class _Rehearsal(ProductMode):
    """A run that changes nothing, and refuses inputs that would spoil a Hessian."""

    def run(
        self, model: nn.Module, blocks: set[str], forwards: list[Callable[[], None]]
    ) -> dict[str, int]:
        """For each weight, the number of blocks that have run by its last product."""
        self._turn, self._last_turns = 0, dict[str, int]()
        with in_lockstep(model, blocks, forwards, lambda _: self) as lockstep:
            while lockstep.next_block is not None:
                self._turn += 1
                lockstep.run_next_block()
        return self._last_turns

    def note(self, name: str, index: int, matrix: Tensor, rows: Tensor) -> None:
        if not rows.isfinite().all():
            raise ValueError(f"calibration gives {name} inputs that are not finite")
        self._last_turns[name] = self._turn

    def attend(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        mask = kwargs.get("key_padding_mask")
        if mask is not None and (mask.isinf() if mask.is_floating_point() else mask).any():
            raise ValueError(
                f"the model masks padding that calibration was not told of; {UNPADDED}"
            )
        return super().attend(function, args, kwargs)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout or compiling, and with the experts that multiply by one matrix at a time."""
    with ExitStack() as undo:
        if is_dynamo_imported():
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if kinds.experts_class(module) and (config := getattr(module, "config", None)):
                name = "_experts_implementation_internal"
                undo.callback(setattr, config, name, getattr(config, name, None))
                setattr(config, name, "eager")
        yield
