"""Turning off PyTorch's fused inference, which reads a layer's weight and never calls the layer."""

from typing import Any

from torch import nn

from lowprec.torch.serving.modules import Packed
from lowprec.torch.training.parallel import is_layer


def unfuse(model: nn.Module) -> None:
    """In each of the model's transformer encoders that holds one of lowprec's layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            is_layer(each) or isinstance(each, Packed) for each in module.modules()
        ):
            _unfuse(module)


def _unfuse(module: Any) -> None:
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
    else:
        module.activation_relu_or_gelu = 0  # Nothing but the fused path reads it.


def _notice_layer(parent: nn.Module, name: str, child: Any) -> None:
    """For a layer that is put in place by hand."""
    if isinstance(parent, nn.TransformerEncoderLayer) and is_layer(child):
        _unfuse(parent)


nn.modules.module.register_module_module_registration_hook(_notice_layer)
