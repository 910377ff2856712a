"""Turning the linear layers of a model into quantized ones, for training."""

import fnmatch
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from lowprec.checkpoints import families, names
from lowprec.checkpoints.notices import warn
from lowprec.checkpoints.planning import selection
from lowprec.formats import Format
from lowprec.formats.recipes import Recipe
from lowprec.torch.arguments import check_model
from lowprec.torch.serving import choosing, kinds
from lowprec.torch.serving.choosing import Place
from lowprec.torch.serving.modules import Packed
from lowprec.torch.training import trained
from lowprec.torch.training.fused_paths import unfuse
from lowprec.torch.training.linear import DEFAULT_FORMAT, Linear, choose_recipe


def swap_linear(
    model: nn.Module,
    format: Format | str = DEFAULT_FORMAT,
    *,
    weight_format: Format | str | None = None,
    gradient_format: Format | str | None = None,
    skip: str | Iterable[str] = (),
    recipe: Recipe | str | None = None,
) -> nn.Module:
    """Turn each `nn.Linear` of a model into a `Linear`, in place, and return the model.

    `skip` holds patterns of layers to leave, such as "down_proj" or "layers.0". Subclasses of
    `nn.Linear` are left too, since they may compute something else.

    A recipe with only a weight format trains what `quantize_model` will pack: the same weights,
    experts included, rounded in the same way.
    """
    check_model(model)
    chosen = choose_recipe(format, weight_format, gradient_format, recipe)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    if chosen.weight and chosen == Recipe(None, chosen.weight, None):
        warnings = _swap_as_served(model, chosen, patterns)
    else:
        warnings = _swap_layers(model, chosen, patterns, shares_scales=recipe is not None)
    unfuse(model)
    warn(warnings)
    return model


def _swap_layers(
    model: nn.Module, recipe: Recipe, patterns: list[str], shares_scales: bool
) -> list[str]:
    """Each module stays the same object, so its hooks, ties and optimizer state all hold."""
    skipped = {module for pattern in patterns for module in _matching(model, pattern)}
    module: Any
    for module in model.modules():
        if module in skipped:
            continue
        if type(module) in (nn.Linear, Linear):
            kinds.recast(module, Linear)
            module._set_recipe(recipe, shares_scales=shares_scales)
        else:
            trained.stop(module)
    places = {path: Place(module, name) for path, module, name in kinds.weights_of(model)}
    tensors = {path: place.weight for path, place in places.items() if not is_lazy(place.weight)}
    reasons = {
        path: "skip" if places[path].module in skipped else _why_left(path, places[path])
        for path, tensor in tensors.items()
        if tensor.ndim > 1
    }
    left = {path: why for path, why in reasons.items() if why}
    return choosing.of_what_is_left(left, tensors, len(left) < len(reasons))


def _matching(model: nn.Module, pattern: str) -> list[nn.Module]:
    """A pattern that is the whole name of some linear layers means those alone."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    found = [name for name in layers if fnmatch.fnmatchcase(name, pattern)] or [
        path
        for path, module in modules.items()
        for name in [*module._parameters, *vars(module).get("_packs", ())]
        if getattr(getattr(module, name), "ndim", 0) > 1
        and names.matches(pattern, f"{path}.{name}")
    ]
    if not found:
        raise _no_match(model, pattern)
    return [modules[name] for name in found]


def _no_match(model: nn.Module, pattern: str) -> ValueError:
    paths = [path for path, own, name in kinds.weights_of(model) if kinds.summed_axis(own, name)]
    return ValueError(
        f"skip has {pattern!r}, which matches no layer; their names begin "
        f"{[path.removesuffix('.weight') for path in paths[:5]]}"
    )


def _why_left(path: str, place: Place) -> str | None:
    module = place.module
    if type(module) is Linear:
        return None
    if isinstance(module, Packed):
        return "packed already"
    if isinstance(module, nn.Embedding):
        return selection.EMBEDDING
    if names.ends_in(path.rpartition(".")[0], families.ROUTER):
        return selection.ROUTER
    if kinds.summed_axis(*place) and trained.can_round(place):
        return f"{type(module).__name__} takes only a weight-only recipe"
    if isinstance(module, nn.Linear):
        return f"{type(module).__name__} may compute something else than nn.Linear"
    return choosing.UNKNOWN


def _swap_as_served(model: nn.Module, recipe: Recipe, patterns: list[str]) -> list[str]:
    trained.check_not_reused(model)
    choice = choosing.choose(model, choosing.read_request(recipe.weight, patterns, None, False))
    for pattern in patterns:
        if f"skip {pattern} matches no tensor" in choice.warnings:
            raise _no_match(model, pattern)
    # Only what the patterns reach keeps an earlier recipe: a head, say, will be served dense.
    skipped = {choice.places[path].module for path, why in choice.left.items() if "skip" in why}
    for module in model.modules():
        if module not in skipped:
            trained.stop(module)
    return choice.warnings + trained.start(choice, recipe)
