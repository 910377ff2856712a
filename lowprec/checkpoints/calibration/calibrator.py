"""Giving the steps of a conversion, block by block, what their weights multiply on a text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from lowprec.checkpoints import experts, names
from lowprec.checkpoints.calibration import tokens
from lowprec.checkpoints.calibration.blocks import Lockstep, block_of, in_lockstep, layers_of
from lowprec.checkpoints.calibration.coverage import Coverage
from lowprec.checkpoints.calibration.inputs import Inputs, Watcher
from lowprec.checkpoints.calibration.skeleton import Skeleton, as_tensor
from lowprec.checkpoints.conversion import Conversion
from lowprec.checkpoints.devices import Device
from lowprec.checkpoints.families import family_of
from lowprec.checkpoints.hosting import Failure, quietly
from lowprec.checkpoints.locate import CONFIG
from lowprec.checkpoints.steps import Observed, Stage, Step


class Calibrator:
    """The constructor reads no weight. `notes` and `warnings` are whole once `stages` has ended."""

    def __init__(self, conversion: Conversion, text: str, is_cut: bool, device: Device) -> None:
        model, self._steps = conversion.model, conversion.steps
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._lacking: list[str] = []  # Outside the blocks, where they may never be used.
        with _refusing():
            if model.location.folder is None or not model.config:
                raise Failure(f"has no {CONFIG}, which transformers needs")
            self._skeleton = Skeleton(model, self._torch_device(device))
            self._windows, has_more = tokens.windows_of(
                text, self._skeleton.model, model.location.folder
            )
        self.tokens = sum(map(len, self._windows))
        # The parameter that each weight goes to, and each matrix that is split from fused experts.
        self._places = dict(self._skeleton.places)
        for name, stack in experts.stacks(model.weights, family_of(model.config).experts).items():
            if name in self._places:
                self._places |= dict.fromkeys(stack.split_names(), self._places[name])
        self._quantized = [step for step in self._steps if step.target]
        self._blocks = self._choose_blocks()
        self._coverage = Coverage(self._quantized, self.tokens)
        self.warnings += self._coverage.warnings_of_text()
        if is_cut or has_more:
            self.notes.append(f"only the first {self.tokens:,} tokens of the text are used")
        for step in self._quantized:  # Before the long work, where that can be told.
            name = step.weight.name
            if step.needs_input_amax and (name not in self._places or names.in_tower(name)):
                raise _without_activations(step)

    def _torch_device(self, device: Device) -> str:
        if device.is_gpu and not torch.cuda.is_available():
            self.warnings.append("PyTorch sees no GPU, so the model is run on the CPU")
            return "cpu"
        return device.name

    def _choose_blocks(self) -> set[str]:
        """The layers, and outside them whatever is large or is to be quantized."""
        model = self._skeleton.model
        layers = set(layers_of(model))
        places = (self._places.get(step.weight.name, "") for step in self._quantized)
        others = {place.rpartition(".")[0] for place in places}
        with quietly("does not load"):
            self._head = model.get_output_embeddings()
            embedding = model.get_input_embeddings()
        # Smaller tables stay, since a model may read their weights without calling them.
        words = getattr(embedding, "num_embeddings", math.inf)
        for name, module in model.named_modules():
            if module in (self._head, embedding) or getattr(module, "num_embeddings", 0) >= words:
                others.add(name)
        leaves = (name for name in others if name and not [*model.get_submodule(name).children()])
        return layers | {name for name in leaves if not block_of(name, layers)}

    def stages(self) -> Iterator[Stage]:
        """Every step once: those of each block as it is run, and then the others."""
        skeleton, model = self._skeleton, self._skeleton.model
        parameters = self._by_block(skeleton.parameters, skeleton.parameters)
        places = (self._places.get(step.weight.name, "") for step in self._steps)
        waiting = self._by_block(self._steps, places)
        batches = tokens.batches_of(self._windows, model, skeleton.device)
        forwards = [partial(model, **batch) for batch in batches]
        rounded: dict[str, Step] = {}  # By parameter, those that no block has held again.
        with _refusing(), ExitStack() as stack:
            skeleton.prepare()
            self._lacking = stack.enter_context(skeleton.holding(parameters[None]))
            with quietly("does not run"):
                lockstep = stack.enter_context(in_lockstep(model, self._blocks, forwards))
            while block := lockstep.next_block:
                steps = waiting.pop(block, [])
                wanted = [step for step in steps if step.target]
                is_last = model.get_submodule(block) is self._head
                observed = {}
                if wanted or not is_last:
                    observed = self._observe(lockstep, parameters[block], wanted)
                    self._note_reuse(rounded, parameters[block])
                seen = (step for step in wanted if observed[step.weight.name].input_amax)
                rounded |= {self._places[step.weight.name]: step for step in seen}
                yield self._checked(Stage(steps, observed))
                observed.clear()  # Or two blocks' Hessians would be in memory at once.
                if is_last:
                    break
            if self._coverage.is_empty:
                raise Failure("was not seen to multiply text by any weight that is to be quantized")
        yield self._checked(Stage([step for steps in waiting.values() for step in steps], {}))
        self.warnings += self._coverage.warnings_of_run()
        self.notes += self._coverage.notes_of_run()

    def _note_reuse(self, rounded: dict[str, Step], parameters: list[str]) -> None:
        """A weight is written after its first use, so later inputs come too late."""
        holders = map(self._skeleton.holder_of, parameters)
        again = [rounded.pop(holder) for holder in holders if holder in rounded]
        for step in again:
            if step.needs_input_amax:
                raise ValueError(
                    f"{step.weight.name} runs more than once, and a scale from its first inputs "
                    "would clip later ones; drop --activations, or --skip it"
                )
        if again:
            name = again[0].weight.name
            self.warnings.append(f"{name} runs more than once; only the first time counts")

    def _by_block(self, items: Iterable[Any], places: Iterable[str]) -> dict[str | None, list[Any]]:
        found = defaultdict(list)
        for item, place in zip(items, places, strict=True):
            found[block_of(place, self._blocks)].append(item)
        return found

    def _observe(
        self, lockstep: Lockstep, parameters: list[str], steps: Sequence[Step]
    ) -> dict[str, Observed]:
        with self._skeleton.holding(parameters) as missing:
            if missing:
                raise Failure(f"lacks {missing[0]}, which transformers needs")
            places = {self._places[step.weight.name] for step in steps}
            weights = {place: self._skeleton.model.get_parameter(place) for place in places}
            with quietly("does not run"), Watcher(weights) as watcher:
                lockstep.run_next_block()
            found = {step.weight.name: list(self._inputs_of(step, watcher)) for step in steps}
        # An expert that saw few tokens has too small an amax, so a layer's experts share one.
        amaxes: dict[str, float] = defaultdict(float)
        for step in steps:
            for index, inputs in enumerate(found[step.weight.name]):
                if not math.isfinite(inputs.amax):
                    cause = f"lacks {self._lacking[0]}, and " if self._lacking else ""
                    raise Failure(f"{cause}gives {step.weight.name} inputs that are not finite")
                amaxes[_kind_of(step)] = max(amaxes[_kind_of(step)], inputs.amax)
                self._coverage.record(step, index, inputs.tokens)
        return {
            step.weight.name: Observed(
                partial(_hessian, found[step.weight.name]), amaxes[_kind_of(step)]
            )
            for step in steps
        }

    def _inputs_of(self, step: Step, watcher: Watcher) -> Iterator[Inputs]:
        """For each of its matrices. Names only suggest which is which, so the values must agree."""
        place, values = self._places[step.weight.name], as_tensor(step.weight)
        expert = names.one_expert(step.weight.module)
        is_merged = expert and self._skeleton.model.get_parameter(place).ndim == 3
        values = values.movedim(step.axis, -1)
        matrices = values if step.batch_dims else values.reshape(1, -1, values.shape[-1])
        for index, matrix in enumerate(matrices, expert[1] if expert and is_merged else 0):
            used = watcher.matrices.get((place, index))
            is_same = used is not None and _has_row(used, matrix[0])
            yield watcher.inputs[place, index] if is_same else Inputs()

    def _checked(self, stage: Stage) -> Stage:
        for step in stage.steps:
            observed = stage.observed.get(step.weight.name)
            if step.needs_input_amax and not (observed and observed.input_amax):
                raise _without_activations(step)
        return stage


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise ValueError(
            f"--calibrate cannot be used: the model {failure}. --search needs no calibration"
        ) from None


def _without_activations(step: Step) -> ValueError:
    return ValueError(
        f"no token reaches {step.weight.name}, so its activations have no scale; drop "
        "--activations, or --skip it"
    )


def _kind_of(step: Step) -> str:
    """The same for one projection of all of a layer's experts."""
    expert = names.one_expert(step.weight.module)
    return f"{expert[0]}.{expert[2]}" if expert else step.weight.name


def _has_row(matrix: Any, row: Any) -> bool:
    return matrix.shape[1] == len(row) and bool((matrix == row.to(matrix)).all(dim=1).any())


def _hessian(inputs: Sequence[Inputs], index: int) -> np.ndarray | None:
    return inputs[index].hessian().cpu().numpy() if inputs[index].tokens else None
