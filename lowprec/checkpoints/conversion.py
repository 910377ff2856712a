"""Planning a conversion from headers alone, so that whatever is refused is refused at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec.checkpoints import selection
from lowprec.checkpoints.dialects import TARGETS
from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.loaders import loader_warnings
from lowprec.checkpoints.locate import CONFIG
from lowprec.checkpoints.model import DTYPE_KEYS, Model
from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import Field
from lowprec.formats import Format


class Step(NamedTuple):
    """What becomes of one weight."""

    weight: Weight
    fields: dict[str, Field]
    quantize: bool = False
    skipped: str | None = None  # Why it is left alone.
    fused: Sequence[Weight] = ()  # The projections, itself included, that share its amax.

    @classmethod
    def dense(cls, weight: Weight, dtype: str, skipped: str | None) -> "Step":
        return cls(weight, {weight.name: Field(weight.shape, dtype)}, skipped=skipped)

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields.values())


class Conversion(NamedTuple):
    model: Model
    target: Target | None  # None where the output is dense.
    steps: list[Step]
    config: dict[str, Any]
    warnings: list[str]

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)


def plan_quantizing(
    model: Model, format: Format, target_name: str, activations: str | None, skip: Sequence[str]
) -> Conversion:
    target = TARGETS[target_name](format, activations, model.dtype)
    reasons = selection.left_alone(model, skip, modules=target.needs_config or bool(model.config))
    chosen = [weight for weight in model.weights if weight.name not in reasons]
    dense = [weight for weight in model.weights if weight.name in reasons]
    if not chosen and not model.config and target.needs_config:
        raise ValueError(
            f"{target_name} holds Linear layers, and no matrix here is named like one "
            "(MODULE.weight); use --target lowprec"
        )
    if misfits := [weight for weight in chosen if not target.fits(weight.shape)]:
        raise ValueError(
            f"{target_name} cannot hold {misfits[0].name}, of shape {list(misfits[0].shape)}, in "
            f"{format}: its blocks must be whole. "
            f"{target.alternative([weight.shape for weight in chosen])} fits every weight"
        )

    sets = selection.fused_sets(chosen) if target.shares_amax else []
    fused = {weight.name: members for members in sets for weight in members}
    steps = [
        Step.dense(weight, weight.dtype, reasons[weight.name])
        if weight.name in reasons
        else Step(weight, target.fields(weight), quantize=True, fused=fused.get(weight.name, ()))
        for weight in model.weights
    ]
    _check_names(steps)

    warnings = _warnings(model, skip)
    config = _dense_config(model, target.dtype if chosen else model.dtype)
    if not chosen:
        warnings.append("no weight can be quantized, so the output is a dense copy")
    elif model.config or target.needs_config:
        config["quantization_config"] = target.settings(_ignored_modules(dense))
        warnings += loader_warnings(target, model.dtype, chosen, dense)
        if not model.config:
            warnings.append(
                f"there is no {CONFIG} to extend; add the model's settings to the new one"
            )
    return Conversion(model, target, steps, config, warnings)


def plan_dequantizing(model: Model, dtype: str, skip: Sequence[str]) -> Conversion:
    """Tensors that the model keeps in a dtype other than its own stay in it."""
    steps = []
    for weight in model.weights:
        skipped = selection.asked_to_skip(weight, skip)
        if not skipped and weight.format is None and weight.dtype not in (model.dtype, dtype):
            skipped = "not in the model's dtype"
        steps.append(Step.dense(weight, weight.dtype if skipped else dtype, skipped))
    return Conversion(model, None, steps, _dense_config(model, dtype), _warnings(model, skip))


def _warnings(model: Model, skip: Sequence[str]) -> list[str]:
    return model.warnings + [
        f"--skip {pattern} matches no tensor"
        for pattern in skip
        if not any(selection.matches(pattern, weight.name) for weight in model.weights)
    ]


def _dense_config(model: Model, dtype: str) -> dict[str, Any]:
    config = {key: value for key, value in model.config.items() if key != "quantization_config"}
    if config and dtype != model.dtype:
        config |= dict.fromkeys([key for key in DTYPE_KEYS if key in config] or ["dtype"], dtype)
    return config


def _ignored_modules(dense: Sequence[Weight]) -> list[str]:
    matrices = [each for each in dense if each.name.endswith(".weight") and len(each.shape) == 2]
    experts = [each.name.rpartition(".")[0] for each in dense if selection.is_fused_experts(each)]
    # A tied head has no tensor, but a loader would still take it to be quantized.
    return list(dict.fromkeys([*(each.module for each in matrices), *experts, "lm_head"]))


def _check_names(steps: Sequence[Step]) -> None:
    owners: dict[str, str] = {}
    for step in steps:
        for name in step.fields:
            if (owner := owners.setdefault(name, step.weight.name)) != step.weight.name:
                raise ValueError(f"{owner} and {step.weight.name} would both be written to {name}")
