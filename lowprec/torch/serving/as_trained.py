"""Holding `quantize_model` to the weights that QAT trained, unless it is asked for others."""

from collections import defaultdict
from typing import NamedTuple

import torch

from lowprec.checkpoints import names
from lowprec.checkpoints.planning.request import Request
from lowprec.checkpoints.planning.steps import Step
from lowprec.formats import as_format
from lowprec.torch.serving.choosing import Choice, Place, dtype_name, listed, target_of
from lowprec.torch.serving.modules import Packed
from lowprec.torch.training.linear import Linear
from lowprec.torch.training.rounding import Rounding
from lowprec.torch.training.trained import rounding_of, roundings_in

_UNROUNDED = "not rounded in training"
_UNCALLED = "the model never called the layer, which is what rounds it"


class Verdict(NamedTuple):
    left: dict[str, str]  # The chosen weights that stay dense after all, with the reason.
    warnings: list[str]


def compare(choice: Choice, request: Request) -> Verdict:
    """Raises if the trained format is asked for, and would not give the trained weights."""
    trained = {path: own for path, place in choice.places.items() if (own := _trained_as(place))}
    if not trained:
        return Verdict({}, [])
    alike = {
        path
        for path in trained.keys() & choice.steps.keys()
        if not request.search and _has_format(trained[path], choice.steps[path], choice)
    }
    # A compiled layer leaves no trace of having run, but then neither do those beside it.
    busy = {_parent_of(path) for path, own in trained.items() if own.last_dtype}
    left: dict[str, str] = {}
    asked, unasked = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for path, (module, _) in choice.places.items():
        own, step = trained.get(path), choice.steps.get(path)
        is_uncalled = (
            own and roundings_in(module) and not own.last_dtype and _parent_of(path) in busy
        )
        if step and (is_uncalled or not own) and not isinstance(module, Packed):
            why = _UNCALLED if own else _UNROUNDED
            if alike and not any(names.matches(each, path) for each, _ in request.overrides):
                left[path] = why
            else:
                asked[why].append(path)
        elif own and step and (difference := _difference(own, step, choice, request.search)):
            (unasked if path in alike else asked)[difference].append(path)
        elif own and not step:
            is_asked = request.skip or request.overrides or not alike
            why = "rounded in training, but left dense"
            (asked[why] if is_asked else unasked[f"{why}; name it in overrides"]).append(path)
    if unasked:
        raise ValueError(f"packing would not give the weights that were trained: {listed(unasked)}")
    warnings = []
    if asked:
        warnings.append(f"some weights are not those that were trained: {listed(asked)}")
    if left:
        by_reason = {why: [p for p in left if left[p] == why] for why in left.values()}
        warnings.append(
            f"left dense, as in training, unless overrides name them: {listed(by_reason)}"
        )
    return Verdict(left, warnings)


def _trained_as(place: Place) -> Rounding | None:
    module, name = place
    if name in roundings_in(module):
        return roundings_in(module)[name]
    is_linear = name == "weight" and type(module) is Linear
    if is_linear and module._is_straight_through() and module.recipe.weight:
        return Rounding({place.weight.dtype: str(module.recipe.weight)}, place.weight.dtype)
    return None


def _has_format(own: Rounding, step: Step, choice: Choice) -> bool:
    """Whether it trained with nothing rounded but weights, in the format that is asked for."""
    place = choice.places[step.weight.name]
    if type(place.module) is Linear and place.module.recipe.input:
        return False
    formats = [*map(as_format, own.formats.values())]
    dtype, for_experts = dtype_name(place.weight), bool(step.batch_dims)
    return any(target_of(each, dtype, for_experts).format == step.record.format for each in formats)


def _parent_of(path: str) -> str:
    return path.rsplit(".", 2)[0]


def _difference(own: Rounding, step: Step, choice: Choice, is_searched: bool) -> str | None:
    served, weight = rounding_of(step, choice), choice.places[step.weight.name].weight.detach()
    dtype = own.last_dtype or own.dtype
    if torch.promote_types(dtype, weight.dtype) != weight.dtype:
        return (
            f"trained in {dtype}, but cast to {weight.dtype} since; cast it once it is packed, or "
            "call swap_linear again if this is the dtype to serve"
        )
    if dtype != weight.dtype and not weight.is_meta and (weight.to(dtype) != weight).any():
        return f"trained on {dtype} copies; cast the model to that before it is packed"
    if own.formats[dtype] != served.formats[weight.dtype]:
        return f"trained as {own.formats[dtype]}, but packed as {served.formats[weight.dtype]}"
    if (own.fellows, own.pieces) != (served.fellows, served.pieces):
        return "they share other scales than in training; call swap_linear on the whole model"
    return "search and calibration choose other codes" if is_searched else None
