"""Giving the steps of a conversion, block by block, what their weights multiply on a text."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from lowprec.checkpoints import experts, names
from lowprec.checkpoints.devices import Device
from lowprec.checkpoints.families import family_of
from lowprec.checkpoints.planning.conversion import Conversion
from lowprec.checkpoints.planning.steps import Observed, Stage, Step
from lowprec.checkpoints.reading.locate import CONFIG
from lowprec.torch.calibration import tokens
from lowprec.torch.calibration.blocks import Lockstep, block_of, in_lockstep, layers_of
from lowprec.torch.calibration.coverage import Coverage
from lowprec.torch.calibration.inputs import Inputs, Watcher
from lowprec.torch.calibration.real_tokens import TokenWatcher
from lowprec.torch.calibration.skeleton import Skeleton, as_tensor
from lowprec.torch.hf.building import Failure, quietly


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
        self._parameters: dict[str | None, list[str]] = defaultdict(list)  # By block.
        for name in self._skeleton.parameters:
            self._parameters[block_of(name, self._blocks)].append(name)
        # For each weight that has run and is not yet written, where its matrices' inputs are.
        self._matches: dict[str, list[tuple[str, int] | None]] = {}
        self._written: set[str] = set()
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
        """Every step once: each after the last block that needs its weight, and then the others."""
        skeleton, model = self._skeleton, self._skeleton.model
        batches = tokens.batches_of(self._windows, model, skeleton.device)
        waiting, watcher = list(self._steps), TokenWatcher({})
        with _refusing(), ExitStack() as stack:
            skeleton.prepare()
            self._lacking = stack.enter_context(skeleton.holding(self._parameters[None]))
            first = tokens.batches_of(self._windows[:1], model, skeleton.device)[0]
            calls = self._count_calls(partial(model, **first), len(batches))
            with quietly("does not run"):
                forwards = [partial(model, **batch) for batch in batches]
                running = in_lockstep(model, self._blocks, forwards, watcher.during_call)
                lockstep = stack.enter_context(running)
            while block := lockstep.next_block:
                holders = self._holders_in(block)
                steps = [step for step in waiting if self._places.get(step.weight.name) in holders]
                wanted = [step for step in steps if self._multiplies(step)]
                if late := holders & self._written:
                    raise Failure(f"runs {min(late)} more often on some windows than on the first")
                is_last = model.get_submodule(block) is self._head
                if wanted or not is_last:
                    count = self._observe(lockstep, block, wanted, watcher)
                    calls.subtract(dict.fromkeys(holders, count))
                due = {s.weight.name for s in wanted if calls[self._places[s.weight.name]] > 0}
                ready = {step.weight.name: step for step in steps if step.weight.name not in due}
                waiting = [step for step in waiting if step.weight.name not in ready]
                yield from self._stage([*ready.values()], watcher)
                if is_last:
                    break
            if self._coverage.is_empty and not any(map(any, self._matches.values())):
                raise Failure("was not seen to multiply text by any weight that is to be quantized")
            yield from self._stage(waiting, watcher)
        self.warnings += self._coverage.warnings_of_run()
        self.notes += self._coverage.notes_of_run()

    def _holders_in(self, block: str) -> set[str]:
        return set(map(self._skeleton.holder_of, self._parameters[block]))

    def _multiplies(self, step: Step) -> bool:
        """A table is rounded for its lookups, even if a head is tied to it."""
        module = self._skeleton.model.get_submodule(
            self._places[step.weight.name].rpartition(".")[0]
        )
        return bool(step.target) and not hasattr(module, "num_embeddings")

    def _count_calls(self, forward: Callable[[], Any], batches: int) -> Counter[str]:
        """How often the batches will call a block with each weight, to judge by one window."""
        model, calls = self._skeleton.model, Counter[str]()
        with ExitStack() as stack:
            with quietly("does not run"):
                lockstep = stack.enter_context(in_lockstep(model, self._blocks, [forward]))
            while block := lockstep.next_block:
                calls.update(dict.fromkeys(self._holders_in(block), batches))
                if model.get_submodule(block) is self._head:
                    break
                with self._holding(block), quietly("does not run"):
                    lockstep.run_next_block()
        return calls

    @contextmanager
    def _holding(self, block: str) -> Iterator[None]:
        with self._skeleton.holding(self._parameters[block]) as missing:
            if missing:
                raise Failure(f"lacks {missing[0]}, which transformers needs")
            yield

    def _observe(
        self, lockstep: Lockstep, block: str, steps: Sequence[Step], watcher: Watcher
    ) -> int:
        """Run a block, and return the number of batches that went through it."""
        with self._holding(block):
            places = {self._places[step.weight.name] for step in steps}
            watcher.watch({place: self._skeleton.model.get_parameter(place) for place in places})
            with quietly("does not run"):
                count = lockstep.run_next_block()
            for step in steps:
                found = [*self._match(step, watcher)]
                earlier = self._matches.get(step.weight.name, found)
                self._matches[step.weight.name] = [
                    a or b for a, b in zip(found, earlier, strict=True)
                ]
            watcher.watch({})
        return count

    def _match(self, step: Step, watcher: Watcher) -> Iterator[tuple[str, int] | None]:
        """The watcher's key of each matrix. Names only suggest it, so the values must agree."""
        place, values = self._places[step.weight.name], as_tensor(step.weight)
        expert = names.one_expert(step.weight.module)
        is_merged = expert and self._skeleton.model.get_parameter(place).ndim == 3
        values = values.movedim(step.axis, -1)
        matrices = values if step.batch_dims else values.reshape(1, -1, values.shape[-1])
        for index, matrix in enumerate(matrices, expert[1] if expert and is_merged else 0):
            used = watcher.matrices.get((place, index))
            yield (place, index) if used is not None and _has_row(used, matrix[0]) else None

    def _stage(self, steps: list[Step], watcher: Watcher) -> Iterator[Stage]:
        """The one stage of these steps, whose Hessians are freed once it has been carried out."""
        seen = [step for step in steps if step.weight.name in self._matches]
        found = {
            step.weight.name: [
                watcher.inputs[key] if key else Inputs()
                for key in self._matches.pop(step.weight.name)
            ]
            for step in seen
        }
        for place in {self._places[name] for name in found}:
            watcher.take(place)
            self._written.add(place)
        # An expert that saw few tokens has too small an amax, so a layer's experts share one.
        amaxes: dict[str, float] = defaultdict(float)
        for step in seen:
            for index, inputs in enumerate(found[step.weight.name]):
                if not math.isfinite(inputs.amax):
                    cause = f"lacks {self._lacking[0]}, and " if self._lacking else ""
                    raise Failure(f"{cause}gives {step.weight.name} inputs that are not finite")
                amaxes[_kind_of(step)] = max(amaxes[_kind_of(step)], inputs.amax)
                self._coverage.record(step, index, inputs.tokens)
        observed = {
            step.weight.name: Observed(
                partial(_hessian, found[step.weight.name]), amaxes[_kind_of(step)]
            )
            for step in seen
        }
        yield self._checked(Stage(steps, observed))
        observed.clear()  # Or two blocks' Hessians would be in memory at once.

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
