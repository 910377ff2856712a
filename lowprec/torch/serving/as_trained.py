"""Holding `quantize_model` to the weights that QAT trained, unless it is asked for others."""

import torch

from lowprec.checkpoints import names
from lowprec.checkpoints.planning.request import Request
from lowprec.checkpoints.planning.steps import Step
from lowprec.checkpoints.reasons import Reason
from lowprec.formats import as_format
from lowprec.torch.serving.choosing import Choice, listed, target_of
from lowprec.torch.serving.kinds import Place
from lowprec.torch.serving.modules import Packed
from lowprec.torch.training.experts import TrainedExperts
from lowprec.torch.training.linear import Linear
from lowprec.torch.training.rounding import Rounding
from lowprec.torch.training.trained import rounding_of

_UNROUNDED = Reason("not rounded in training")
_UNCALLED = Reason("the model never called the layer, which is what rounds it")


def as_trained(choice: Choice, request: Request) -> Choice:
    """The choice with what training did not round left dense, and warnings of other differences.

    It raises if the trained format is asked for, and would not give the trained weights.
    """
    trained = {path: own for path, place in choice.places.items() if (own := rounding_at(place))}
    if not trained:
        return choice
    alike = {
        path
        for path, step in choice.steps.items()
        if path in trained and not request.search and _has_format(trained[path], step, choice)
    }
    # A compiled layer leaves no trace of having run, but then neither do those beside it.
    busy = {_parent_of(path) for path, own in trained.items() if own.last_dtype}
    left, asked, unasked = (dict[str, Reason]() for _ in range(3))
    for path, (module, _) in choice.places.items():
        own, step = trained.get(path), choice.steps.get(path)
        is_uncalled = own and module._roundings and not own.last_dtype and _parent_of(path) in busy
        if step and (is_uncalled or not own) and not isinstance(module, Packed):
            is_overridden = any(names.matches(pattern, path) for pattern, _ in request.overrides)
            (left if alike and not is_overridden else asked)[path] = (
                _UNCALLED if own else _UNROUNDED
            )
        elif own and step and (difference := _difference(own, step, choice, request.search)):
            (unasked if path in alike else asked)[path] = Reason(difference)
        elif own and not step and (request.skip or request.overrides or not alike):
            asked[path] = Reason("rounded in training, but left dense")
        elif own and not step:
            unasked[path] = Reason("rounded in training, but left dense; name it in overrides")
    if unasked:
        raise ValueError(f"packing would not give the weights that were trained: {listed(unasked)}")
    warnings = [*choice.warnings]
    if asked:
        warnings.append(f"some weights are not those that were trained: {listed(asked)}")
    if left:
        warnings.append(f"left dense, as in training, unless overrides name them: {listed(left)}")
    return choice._replace(left=choice.left | left, warnings=warnings)


def rounding_at(place: Place) -> Rounding | None:
    """How training rounds a weight, also in a `Linear` that was given its recipe by itself."""
    module, name = place
    if name in vars(module).get("_roundings", ()):
        return module._roundings[name]
    is_linear = name == "weight" and type(module) is Linear
    has_recipe = is_linear or (place.is_experts and isinstance(module, TrainedExperts))
    if has_recipe and module._is_straight_through() and module.recipe.weight:
        return Rounding({place.weight.dtype: str(module.recipe.weight)}, place.weight.dtype)
    return None


def _has_format(own: Rounding, step: Step, choice: Choice) -> bool:
    """Whether it trained with nothing rounded but weights, in the format that is asked for."""
    module = choice.places[step.weight.name].module
    if isinstance(module, Linear | TrainedExperts) and module.recipe.input:
        return False
    return any(
        target_of(format, step.weight.dtype, bool(step.batch_dims)).format == step.record.format
        for format in map(as_format, own.formats.values())
    )


def _parent_of(path: str) -> str:
    return path.rsplit(".", 2)[0]


def _difference(own: Rounding, step: Step, choice: Choice, is_searched: bool) -> str | None:
    """Why packing would give a weight other values than training did, if it would."""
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
