"""The arguments that functions on models share, and the inputs of layers."""

from typing import TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)  # A function that works in place returns what it took.
NESTED = (
    "input is a nested tensor. If nn.TransformerEncoder made it, convert the whole encoder, or set "
    "its use_nested_tensor to False"
)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be an nn.Module")


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would cast an operand of one of PyTorch's own products to, if anything."""
    if x.dtype == torch.float64:
        return None
    device = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
