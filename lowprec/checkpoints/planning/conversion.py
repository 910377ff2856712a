"""Planning a conversion from headers alone, so that whatever is refused is refused at once."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from lowprec.checkpoints import configs, experts, families, names, reasons
from lowprec.checkpoints.dialects import DEFAULT_TARGET, TARGETS
from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors
from lowprec.checkpoints.dialects.target import Contents, Setting, Target, TargetError
from lowprec.checkpoints.families import family_of
from lowprec.checkpoints.planning import loaders, selection, steps
from lowprec.checkpoints.planning.loaders import Finding, transformers, vllm
from lowprec.checkpoints.planning.request import Request, Storage, check_loader
from lowprec.checkpoints.planning.selection import Default, Selection
from lowprec.checkpoints.planning.steps import Step
from lowprec.checkpoints.reading.locate import CONFIG
from lowprec.checkpoints.reading.model import Model
from lowprec.checkpoints.reasons import Reason
from lowprec.checkpoints.weight import Weight
from lowprec.formats import MXFP4, Format

_TIED, _LOST = Reason("tied to the embedding"), Reason("transformers would lose its scales")
# More of the quantized values than this are not left dense unasked.
_SMALL_SHARE = 1 / 3


class Conversion(NamedTuple):
    model: Model
    target_name: str | None  # None where the output is dense.
    format: Storage  # What the format that was asked for became.
    steps: list[Step]
    config: dict[str, Any]
    notes: list[str]
    warnings: list[str]
    findings: list[Finding]  # Of every loader, whichever the output is for.

    @property
    def dialect(self) -> type[Target] | None:
        return TARGETS[self.target_name] if self.target_name else None

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)


class ShapeError(TargetError):
    """The shapes of some weights do not suit their format."""

    def __init__(self, target_name: str | None, misfits: list[Step]) -> None:
        first = misfits[0]
        super().__init__(
            f"{target_name} cannot hold {first.weight.name}, of shape {list(first.weight.shape)}, "
            f"in {first.record.format}: its blocks must be whole",
            "--target lowprec holds any shape",
        )
        self.steps = misfits


def plan(model: Model, request: Request) -> Conversion:
    planner = _Planner(model, request)
    return planner.plan(planner.select())


def plan_unchanged(model: Model, target: str, loader: str | None) -> Conversion:
    """Plan `save_pretrained`, in which each weight keeps its codes or the model is refused."""
    check_loader(loader, target)
    formats = Counter(weight.format for weight in model.weights if weight.format)
    overrides = tuple(("", format) for format, _ in formats.most_common())
    format = overrides[0][1] if overrides else model.dtype
    request = Request(format, target, overrides=overrides, loader=loader)
    own = 'target="lowprec"' + (" with no loader" if loader not in (None, "lowprec") else "")
    try:
        planner = _Planner(model, request, keeps_codes=True)
        conversion = planner.plan(planner.select_existing())
        kept = [steps.unchanged(step) for step in conversion.steps]
    except ValueError as error:
        cause = error.cause if isinstance(error, TargetError) else str(error)
        raise ValueError(cause if target == "lowprec" else f"{cause}; use {own}") from None
    findings = conversion.findings
    if grounds := loaders.grounds_for_refusal(findings, loader):
        able = (each for each in TARGETS[target].loaders if not loaders.failures(findings, each))
        raise ValueError(f'{grounds[0].text}; use loader="{next(able)}", or {own}')
    texts = [each.text for each in findings if loader in (None, each.loader)]
    return conversion._replace(steps=kept, warnings=[*conversion.warnings, *texts])


class _Planner:
    def __init__(self, model: Model, request: Request, keeps_codes: bool = False) -> None:
        self.model, self.request, self.keeps_codes = model, request, keeps_codes
        self.family = family_of(model.config)
        self.stacks = experts.stacks(model.weights, self.family.experts)
        asked = [request.format, *(format for _, format in request.overrides)]
        self.formats = [format for format in asked if isinstance(format, Format)]
        self.dtype = request.format if isinstance(request.format, str) else model.dtype
        self.targets: dict[tuple[Format, bool, Setting], Target] = {}
        self.searches = request.search or request.calibrate is not None
        self.notes: list[str] = []
        self.target_name = self._choose_target()
        self.dialect = TARGETS[self.target_name] if self.target_name else None
        self.needs_config = bool(self.dialect and self.dialect.needs_config)
        self.has_modules = bool(model.config) or self.needs_config

    def _choose_target(self) -> str | None:
        if not self.formats:
            return None
        own = (
            self.family.own_target
            if self.stacks and self.request.activations != "dynamic"
            else None
        )
        if own and not self.request.target and all(isinstance(f, MXFP4) for f in self.formats):
            self.notes.append(
                f"writing the {own} target, the only one whose experts load quantized"
            )
            return own
        return self.request.target or DEFAULT_TARGET

    def select(self) -> Selection:
        for format in self.formats:  # Even one that no weight gets must be one that it holds.
            self._target(format, for_experts=False)
        lost = self._few_that_lose_their_scales()
        return selection.select(
            self.model.weights,
            self.family,
            self.request,
            modules=self.has_modules,
            dtype=self.model.dtype,
            declines=lambda w, default: _LOST if w.name in lost else self._declines(w, default),
        )

    def _few_that_lose_their_scales(self) -> set[str]:
        """Weights that transformers reads only dense, unless they are much of the model."""
        is_for_it = self.needs_config and self.request.loader in (None, "transformers")
        if not (self.dialect and is_for_it):
            return set()
        ends = transformers.loses_scales_of(self.family, self.dialect)
        lost = [weight for weight in self.model.weights if names.ends_in(weight.module, ends)]
        if not lost:
            return set()
        usual = selection.defaults(self.model.weights, self.family, modules=True)
        sizes = {w.name: w.size for w in self.model.weights if w.name not in usual}
        found = {weight.name for weight in lost if weight.name in sizes}
        is_few = sum(sizes[name] for name in found) <= _SMALL_SHARE * sum(sizes.values())
        return found if is_few else set()

    def select_existing(self) -> Selection:
        weights, chosen = self.model.weights, Selection({}, {}, {}, [], [])
        usual = selection.defaults(weights, self.family, modules=self.has_modules)
        for weight in weights:
            default = usual.get(weight.name)
            if weight.format is None:
                chosen.left[weight.name] = (
                    default.reason if default else Reason("dense in the model")
                )
                continue
            is_barred = self.needs_config and default and not default.name_without_cause
            reason = self._declines(weight, default) or (
                default.reason if default and is_barred else None
            )
            if reason:
                raise ValueError(
                    f"{self.target_name} cannot hold {weight.name} packed ({reason.text()})"
                )
            chosen.formats[weight.name] = weight.format
            if default:
                chosen.asked[weight.name] = default.reason
        return chosen

    def plan(self, chosen: Selection) -> Conversion:
        model, request, modules = self.model, self.request, self.has_modules
        planned = self._steps(chosen)
        if misfits := [step for step in planned if not step.fits]:
            raise ShapeError(self.target_name, misfits)
        steps.check_names(planned)

        warnings = [*model.warnings, *(each.text() for each in chosen.idle_patterns)]
        warnings += [*self._dense_experts(planned), *self._idle_rounding_options(planned)]
        config, findings = configs.dense(model.config, model.dtype, self.dtype), []
        contents = self._contents(planned, chosen)
        if self.dialect and not contents.quantized:
            if self.needs_config and not model.config:
                raise TargetError(
                    f"{self.target_name} holds Linear layers, and no matrix here is named like one "
                    "(MODULE.weight)",
                    "use --target lowprec",
                )
            warnings.append("no weight can be quantized, so the output is a dense copy")
        elif self.dialect and modules:
            config = configs.dense(model.config, model.dtype, contents.first.dtype)
            config[configs.QUANTIZATION] = self.dialect.settings(contents)
            if transformers.should_dequantize(contents):
                config[configs.QUANTIZATION]["dequantize"] = True
            if "transformers" not in self.dialect.loaders:
                config = configs.closed_to_transformers(config)
            else:
                found = [*transformers.findings(contents), *vllm.findings(contents)]
                findings = list(dict.fromkeys(found))
            warnings += self._changed_dtype(contents)
            if not model.config:
                warnings.append(
                    f"there is no {CONFIG} to extend; add the model's settings to the new one"
                )
        target_notes = (note for target in contents.quantized for note in target.notes)
        notes = list(dict.fromkeys([*self.notes, *target_notes, *chosen.notes]))
        asked = request.format
        became = asked if isinstance(asked, str) else self._target(asked, False).format
        return Conversion(
            model, self.target_name, became, planned, config, notes, warnings, findings
        )

    def _target(self, format: Format, for_experts: bool, inputs: Setting = None) -> Target:
        """`inputs` are a packed model's own activations."""
        assert self.dialect is not None
        if (format, for_experts, inputs) not in self.targets:
            activations = inputs or self._activations(format)
            dtype = self.dialect.model_dtype(self.formats, self.dtype)
            target = self.dialect(format, activations, dtype, for_experts)
            # Two names may come to one format, as int4 and int4-bf16 do.
            target = self.targets.setdefault((target.format, for_experts, inputs), target)
            self.targets[format, for_experts, inputs] = target
        return self.targets[format, for_experts, inputs]

    def _activations(self, format: Format) -> str | None:
        """The activations setting for a format. One that cannot have them may go without."""
        dialect, asked = self.dialect, self.request.activations
        assert dialect is not None

        def lacks_scale(format: Format) -> bool:
            return dialect.calibrates_activations(format) and not self.request.calibrate

        able = [f for f in self.formats if dialect.takes_activations(f) and not lacks_scale(f)]
        if asked != "dynamic" or format in able:
            return asked
        if able:
            self.notes.append(f"the layers in {format} quantize no activations")
            return None
        if lacks_scale(format):
            dialect(format, None, self.dtype, False)  # Or the advice would lead to its refusal.
            raise ValueError(
                f"activations in {format} need a global scale, which only running the model can "
                "give; add --calibrate TEXT_FILE, or drop --activations"
            )
        return asked  # For the target to refuse.

    def _declines(self, weight: Weight, default: Default | None) -> Reason | None:
        if self.dialect is None:
            return None
        if self.needs_config and default and default.reason == reasons.EMBEDDING:
            return default.reason
        # Its codes would be dropped for the embedding's values, or stop the loader.
        is_head = self.needs_config and default and names.ends_in(weight.module, families.TIED_HEAD)
        if is_head and configs.ties_head(self.model.config):
            return _TIED
        return self.dialect.declines(weight, weight.name in self.stacks, self.family)

    def _steps(self, chosen: Selection) -> list[Step]:
        form = self.family.experts
        is_quantized = any(isinstance(format, Format) for format in chosen.formats.values())
        # There, transformers wants a matrix for each expert even if it is dense.
        apart = (
            form and form.split == "apart" and self.dialect is CompressedTensors and is_quantized
        )
        planned: list[Step] = []
        for weight in self.model.weights:
            format, stack = chosen.formats.get(weight.name), self.stacks.get(weight.name)
            if isinstance(format, Format):
                inputs = weight.activations if self.keeps_codes else None
                target = self._target(format, experts.module_of(weight) is not None, inputs)
                planned += steps.quantized(weight, target, stack, self.searches)
            else:
                dtype, reason = format or weight.dtype, chosen.left.get(weight.name)
                weights = stack.split() if stack and apart else [weight]
                planned += [steps.dense(each, dtype, reason) for each in weights]
        if form and form.split in ("apart", "ignores") and not apart:
            planned = steps.with_dense_experts_fused(planned, form)
        return steps.with_shared_amaxes(planned)

    def _contents(self, planned: list[Step], chosen: Selection) -> Contents:
        by_target = defaultdict(list)
        for step in planned:
            by_target[step.target].append(step.weight)
        targets = sorted(filter(None, by_target), key=lambda t: (t.for_experts, -len(by_target[t])))
        quantized = {target: by_target[target] for target in targets}
        return Contents(self.family, quantized, by_target[None], chosen.asked, self.keeps_codes)

    def _changed_dtype(self, contents: Contents) -> Iterator[str]:
        if contents.first.dtype != self.dtype:
            formats = " and ".join(dict.fromkeys(str(each.format) for each in contents.quantized))
            yield (
                f"transformers cannot run {formats} in a {self.dtype} model, so the config now "
                f"asks for {contents.first.dtype}"
            )

    def _idle_rounding_options(self, planned: list[Step]) -> Iterator[str]:
        """Warnings for where searching or calibrating was asked for, and can do nothing."""
        quantized = [step for step in planned if step.target and self.searches]
        if kept := [step.weight for step in quantized if step.weight.format == step.storage]:
            yield (
                f"{len(kept)} weights, such as {kept[0].name}, are in their format already, so "
                "they cannot be rounded any better; convert the dense model instead"
            )
        if not self.request.calibrate:
            for format in dict.fromkeys(step.storage for step in quantized if not step.search):
                yield f"{format} has one scale for a whole tensor, which --search leaves alone"

    def _dense_experts(self, planned: list[Step]) -> list[str]:
        size = sum(step.nbytes for step in planned if step.skipped == reasons.FUSED_EXPERTS)
        if not size:
            return []
        own = self.family.own_target if self.stacks else None
        advice = f"--format mxfp4 --target {own}" if own else "--target lowprec"
        if own and (self.request.overrides or self.request.activations == "dynamic"):
            advice += ", with no --override or --activations,"
        return [
            f"{size / 1e6:,.1f} MB of fused experts are written dense, since no loader is known to "
            f"read those of {self.family.name} quantized under {self.target_name}; "
            f"{advice} quantizes them"
        ]
