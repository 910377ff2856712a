"""Weight-only QAT: giving a model the roundings that it will be served with, and ending it."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lowprec.checkpoints import names
from lowprec.checkpoints.planning.steps import Step
from lowprec.core import dtypes
from lowprec.formats.recipes import Recipe
from lowprec.torch.serving import kinds
from lowprec.torch.serving.choosing import Choice, Place, listed, target_of
from lowprec.torch.serving.modules import Packed, packed_class
from lowprec.torch.serving.packer import pieces_of
from lowprec.torch.training.linear import Linear
from lowprec.torch.training.rounding import Rounded, Rounding

_NEVER_CALLED = "dt_proj"


def can_round(place: Place) -> bool:
    """Whether its module is known to use it for products alone."""
    module = place.module
    is_known = kinds.is_linear(module) or kinds.is_conv1d(module) or kinds.experts_class(module)
    return bool(is_known) and not isinstance(module, Packed)


def start(choice: Choice, recipe: Recipe) -> list[str]:
    """Have the chosen weights rounded in every forward pass, and return warnings."""
    missed, rounded = defaultdict(list), []
    for path in choice.steps:
        if isinstance((place := choice.places[path]).module, Packed):
            continue
        if not can_round(place):
            missed[f"{type(place.module).__name__} is not a known kind of layer"].append(path)
        elif names.ends_in(path.removesuffix(".weight"), _NEVER_CALLED):
            missed["Mamba reads this weight without calling its layer"].append(path)
        else:
            rounded.append(path)
    if missed and not rounded:
        raise ValueError(f"training can round no weight of this model: {listed(missed)}")
    for path in rounded:
        _start(choice, path, recipe)
    if not missed:
        return []
    return [f"quantize_model will leave dense what training does not round: {listed(missed)}"]


def _start(choice: Choice, path: str, recipe: Recipe) -> None:
    step, (module, name) = choice.steps[path], choice.places[path]
    rounding = rounding_of(step, choice)
    for dtype in dtypes.FLOATS:  # In case the model is cast later.
        format = target_of(recipe.weight, dtype, bool(step.batch_dims)).format  # type: ignore[arg-type]
        rounding.formats.setdefault(getattr(torch, dtype), str(format))
    if type(module) in (nn.Linear, Linear):
        kinds.recast(module, Linear)
        module.recipe = recipe
    elif not isinstance(module, Rounded):
        kinds.recast(module, packed_class(Rounded, module.__class__, ()))
    module._roundings = roundings_in(module) | {name: rounding}


def rounding_of(step: Step, choice: Choice) -> Rounding:
    dtype = choice.places[step.weight.name].weight.dtype
    pieces = len(pieces_of(step, torch.empty(step.weight.shape, device="meta")))
    others = [weight.name for weight in step.joined if weight.name != step.weight.name]
    fellows = tuple(choice.places[path].module for path in others)
    formats = {dtype: str(step.record.format)}
    return Rounding(formats, dtype, step.axis, step.batch_dims, pieces, fellows)


def roundings_in(module: nn.Module) -> dict[str, Rounding]:
    return vars(module).get("_roundings", {})


def is_trained(module: nn.Module) -> bool:
    """Not once FSDP has given it a class of its own, which must stay."""
    return type(module) is Linear or Rounded in type(module).__bases__


def stop(module: Any) -> None:
    """Make it the plain module that it was, if it has a recipe."""
    if not is_trained(module):
        return
    if type(module) is Linear:
        module._remove_recipe()
    kinds.recast(module, getattr(module, "dense_class", nn.Linear))
    vars(module).pop("_roundings", None)


def check_not_reused(model: nn.Module) -> None:
    if any(vars(module).get("_kept") for module in model.modules()):
        raise RuntimeError("the model is within reuse_weights; change its layers after the block")


@contextlib.contextmanager
def ending(model: nn.Module) -> Iterator[None]:
    """Take every recipe off a model. An error before anything is packed puts them back."""
    check_not_reused(model)
    modules = list(filter(is_trained, model.modules()))
    before = [(type(m), vars(m) | {"_buffers": copy.copy(m._buffers)}) for m in modules]
    for module in modules:
        stop(module)
    try:
        yield
    except BaseException:
        if not any(isinstance(module, Packed) for module in modules):
            for module, (kind, members) in zip(modules, before, strict=True):
                module.__class__ = kind
                vars(module).update(members)
        raise
