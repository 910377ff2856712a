"""The argument that functions on models share."""

from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)  # A function that works in place returns what it took.


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be an nn.Module")
