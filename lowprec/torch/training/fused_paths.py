"""Turning off PyTorch's fused inference, which reads a layer's weight and never calls the layer."""

from torch import nn

from lowprec.torch.serving.modules import Packed
from lowprec.torch.training.stateful import Stateful


def unfuse(model: nn.Module) -> None:
    """In each of the model's transformer encoders that holds one of lowprec's layers."""
    for module in model.modules():
        holds_one = (isinstance(each, Stateful | Packed) for each in module.modules())
        if isinstance(module, nn.TransformerEncoder) and any(holds_one):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer) and any(holds_one):
            module.activation_relu_or_gelu = 0  # Nothing but the fused path reads it.
