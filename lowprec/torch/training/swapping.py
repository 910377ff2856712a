"""Turning the linear layers of a model into quantized ones, for training."""

from collections.abc import Iterable

from torch import nn

from lowprec.checkpoints.notices import warn
from lowprec.formats import Format, as_format
from lowprec.formats.recipes import Recipe
from lowprec.torch.arguments import Model, check_model
from lowprec.torch.serving.choosing import choose, choose_linear, read_request
from lowprec.torch.serving.kinds import experts_class
from lowprec.torch.serving.modules import Packed
from lowprec.torch.training import trained
from lowprec.torch.training.fused_paths import unfuse
from lowprec.torch.training.linear import DEFAULT_FORMAT, Linear, choose_recipe


def swap_linear(
    model: Model,
    format: Format | str = DEFAULT_FORMAT,
    *,
    weight_format: Format | str | None = None,
    gradient_format: Format | str | None = None,
    skip: str | Iterable[str] = (),
    recipe: Recipe | str | None = None,
) -> Model:
    """Turn each `nn.Linear` of a model into a `Linear`, in place, and return the model.

    transformers' experts take the recipe too. `skip` holds patterns of layers to leave, such as
    "experts" or "layers.0". Subclasses of `nn.Linear` are left, since they may compute something
    else.

    A recipe with only a weight format trains what `quantize_model` will pack: the same weights,
    experts included, rounded in the same way.
    """
    check_model(model)
    chosen = choose_recipe(format, weight_format, gradient_format, recipe)
    served_format = chosen.weight if chosen == Recipe(None, chosen.weight, None) else None
    if served_format:
        trained.check_not_reused(model)
        choice = choose(model, read_request(served_format, skip))
    else:
        choice = choose_linear(model, [skip] if isinstance(skip, str) else skip)
    if choice.unmatched:
        paths = [path for path, place in choice.places.items() if place.summed_axis]
        raise ValueError(
            f"skip has {choice.unmatched[0]!r}, which matches no layer; their names begin "
            f"{[path.removesuffix('.weight') for path in paths[:5]]}"
        )
    if served_format:
        layers, warnings = trained.roundings_for(choice, as_format(served_format))
    else:
        plain = filter(_takes_recipe, model.modules())
        layers, warnings = {module: {} for module in plain if module not in choice.skipped}, []
    for module in model.modules():
        if module in layers:
            trained.start(module, chosen, layers[module], shares_scales=recipe is not None)
        elif module not in choice.skipped:  # Only what is skipped keeps an earlier recipe.
            trained.stop(module)
    unfuse(model)
    warn(choice.warnings + warnings)
    return model


def _takes_recipe(module: nn.Module) -> bool:
    is_experts = experts_class(module) is not None and not isinstance(module, Packed)
    return is_experts or type(module) in (nn.Linear, Linear)
