"""Checks of the arguments that functions on models share."""

from torch import nn


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be an nn.Module")
