"""Running a checkpoint on a text, one block in memory at a time, for `convert --calibrate`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lowprec.checkpoints import experts, names
from lowprec.checkpoints.devices import Device
from lowprec.checkpoints.families import family_of
from lowprec.checkpoints.planning.conversion import Conversion
from lowprec.checkpoints.planning.steps import Observed, Stage, Step
from lowprec.checkpoints.reading.locate import CONFIG
from lowprec.torch.calibration import tokens
from lowprec.torch.calibration.blocks import Lockstep, block_of, in_lockstep, layers_of
from lowprec.torch.calibration.coverage import Coverage
from lowprec.torch.calibration.inputs import InputRecorder, Inputs, MatrixKey
from lowprec.torch.calibration.skeleton import Skeleton, as_tensor
from lowprec.torch.hf.building import Failure, quietly


class Calibrator:
    """Gives a conversion's steps their Hessians, in `stages`, and only then reads any weight.

    `notes` and `warnings` are complete once `stages` has ended.
    """

    def __init__(self, conversion: Conversion, text: str, is_cut: bool, device: Device) -> None:
        model, self._steps = conversion.model, conversion.steps
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._lacking: list[str] = []  # Missing parameters outside the blocks, perhaps never used.
        torch_device = device.name
        if device.is_gpu and not torch.cuda.is_available():
            self.warnings.append("PyTorch sees no GPU, so the model is run on the CPU")
            torch_device = "cpu"
        with _refusing():
            if model.location.folder is None or not model.config:
                raise Failure(f"has no {CONFIG}, which transformers needs")
            self._skeleton = Skeleton(model, torch_device)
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
        self._matches: dict[str, dict[int, MatrixKey]] = defaultdict(dict)
        self._written: set[str] = set()
        self._coverage = Coverage(self._quantized)
        self._recorder = InputRecorder({})
        self.warnings += self._coverage.short_text_warnings(self.tokens)
        if is_cut or has_more:
            self.notes.append(f"only the first {self.tokens:,} tokens of the text are used")
        for step in self._quantized:  # Before the long work, where that can be told.
            name = step.weight.name
            if step.needs_input_amax and (name not in self._places or names.in_tower(name)):
                raise _without_activations(step)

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
        waiting = {step.weight.name: step for step in self._steps}
        with _refusing(), ExitStack() as stack:
            skeleton.prepare()
            self._lacking = stack.enter_context(skeleton.holding(self._parameters[None]))
            first = tokens.batches_of(self._windows[:1], model, skeleton.device)[0]
            calls = self._count_calls(partial(model, **first), len(batches))
            with quietly("does not run"):
                forwards = [partial(model, **batch) for batch in batches]
                running = in_lockstep(model, self._blocks, forwards, self._recorder.recording)
                lockstep = stack.enter_context(running)
            while block := lockstep.next_block:
                holders = self._holders_in(block)
                if late := holders & self._written:
                    raise Failure(f"runs {min(late)} more often on some windows than on the first")
                own = [name for name in waiting if self._places.get(name) in holders]
                wanted = [waiting[name] for name in own if self._is_multiplied(waiting[name])]
                is_last = model.get_submodule(block) is self._head
                if wanted or not is_last:
                    calls.subtract(dict.fromkeys(holders, self._observe(lockstep, block, wanted)))
                due = {s.weight.name for s in wanted if calls[self._places[s.weight.name]] > 0}
                yield from self._stage([waiting.pop(name) for name in own if name not in due])
                if is_last:
                    break
            if not self._coverage.tokens and not any(self._matches.values()):
                raise Failure("was not seen to multiply text by any weight that is to be quantized")
            yield from self._stage([*waiting.values()])
        self.warnings += self._coverage.unreached_warnings()
        self.notes += self._coverage.few_token_notes(self.tokens)

    def _holders_in(self, block: str) -> set[str]:
        return set(map(self._skeleton.holder_of, self._parameters[block]))

    def _is_multiplied(self, step: Step) -> bool:
        """An embedding is rounded for its lookups, even if a head is tied to it."""
        owner = self._places[step.weight.name].rpartition(".")[0]
        is_embedding = hasattr(self._skeleton.model.get_submodule(owner), "num_embeddings")
        return bool(step.target) and not is_embedding

    def _count_calls(self, forward: Callable[[], object], batches: int) -> Counter[str]:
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

    def _observe(self, lockstep: Lockstep, block: str, steps: Sequence[Step]) -> int:
        """Run a block, and return the number of batches that went through it."""
        with self._holding(block):
            places = {self._places[step.weight.name] for step in steps}
            self._recorder.watch({at: self._skeleton.model.get_parameter(at) for at in places})
            with quietly("does not run"):
                count = lockstep.run_next_block()
            for step in steps:
                self._matches[step.weight.name].update(self._match(step))
            self._recorder.watch({})
        return count

    def _match(self, step: Step) -> Iterator[tuple[int, MatrixKey]]:
        """The recorder's key for each matrix that ran. Names suggest it, and values must agree."""
        place, values = self._places[step.weight.name], as_tensor(step.weight)
        expert = names.one_expert(step.weight.module)
        first = expert[1] if expert and self._skeleton.model.get_parameter(place).ndim == 3 else 0
        values = values.movedim(step.axis, -1)
        matrices = values if step.batch_dims else values.reshape(1, -1, values.shape[-1])
        for index, matrix in enumerate(matrices):
            used = self._recorder.matrices.get(key := (place, first + index))
            if used is not None and _has_row(used, matrix[0]):
                yield index, key

    def _stage(self, steps: list[Step]) -> Iterator[Stage]:
        """The one stage of these steps, whose Hessians are freed once it has been carried out."""
        seen = [step for step in steps if step.weight.name in self._matches]
        places = {self._places[step.weight.name] for step in seen}
        taken = {place: self._recorder.take(place) for place in places}
        self._written |= places
        # An expert that saw few tokens has too small an amax, so a layer's experts share one.
        amaxes: dict[str, float] = defaultdict(float)
        hessians = {}
        for step in seen:
            keys = self._matches.pop(step.weight.name).items()
            inputs = {index: taken[at][n] for index, (at, n) in keys if n in taken[at]}
            for each in inputs.values():
                if not math.isfinite(each.amax):
                    cause = f"lacks {self._lacking[0]}, and " if self._lacking else ""
                    raise Failure(f"{cause}gives {step.weight.name} inputs that are not finite")
                amaxes[_amax_group(step)] = max(amaxes[_amax_group(step)], each.amax)
            self._coverage.record(step, inputs)
            hessians[step.weight.name] = partial(_hessian, inputs)
        observed = {}
        for step in steps:
            name, amax = step.weight.name, amaxes[_amax_group(step)]
            if name in hessians:
                observed[name] = Observed(hessians[name], amax)
            if step.needs_input_amax and not (name in hessians and amax):
                raise _without_activations(step)
        yield Stage(steps, observed)
        observed.clear()  # Or two blocks' Hessians would be in memory at once.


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


def _amax_group(step: Step) -> str:
    """A name that is the same for one projection of all of a layer's experts."""
    expert = names.one_expert(step.weight.module)
    return f"{expert[0]}.{expert[2]}" if expert else step.weight.name


def _has_row(matrix: Tensor, row: Tensor) -> bool:
    return matrix.shape[1] == len(row) and bool((matrix == row.to(matrix)).all(dim=1).any())


def _hessian(inputs: Mapping[int, Inputs], index: int) -> np.ndarray | None:
    return inputs[index].hessian().cpu().numpy() if index in inputs else None
