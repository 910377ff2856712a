"""Turning the linear layers of a model into quantized ones, for training."""

import fnmatch
from collections.abc import Iterable

from torch import nn

from lowprec.formats import Format
from lowprec.recipes import Recipe
from lowprec.torch.linear import DEFAULT_FORMAT, Linear, choose_casts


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

    `skip` names layers to leave, as `named_modules` does, with `*` as a wildcard. Subclasses of
    `nn.Linear` are left too, since they may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be an nn.Module")
    casts = choose_casts(format, weight_format, gradient_format, recipe)
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, nn.Linear)}
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {layer for name, layer in layers.items() if fnmatch.fnmatchcase(name, pattern)}
        if not matches:
            raise ValueError(
                f"skip has {pattern!r}, which matches no linear layer; their names begin "
                f"{list(layers)[:5]}"
            )
        skipped |= matches
    for layer in layers.values():
        if type(layer) in (nn.Linear, Linear) and layer not in skipped:
            # The module stays the same object, so its hooks, ties and optimizer state all hold.
            layer.__class__ = Linear
            layer._use(casts)
    return model
