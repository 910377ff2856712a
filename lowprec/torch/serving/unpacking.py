"""Making packed layers dense again."""

import enum
import sys

import torch
from torch import nn

from lowprec.checkpoints.configs import QUANTIZATION
from lowprec.torch.arguments import Model, check_model
from lowprec.torch.serving.kinds import Place, dense_class, holds_packed, recast, weights_of
from lowprec.torch.serving.modules import Packed, QuantizedLinear
from lowprec.torch.serving.offloading import check_not_offloaded


class _Method(enum.StrEnum):
    LOWPREC = "lowprec"


METHOD = _Method.LOWPREC  # The `quant_method`, of which diffusers reads the `value`.
# What tells transformers, PEFT and diffusers that a model is quantized.
_MARKS = ("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_8bit")


def dequantize_model(model: Model) -> Model:
    """Give each packed layer dense weights with its values, in place, and return the model.

    Layers get their classes and ties back, activations are dense, and the model saves as a dense
    one. The weights are trainable, unless the model has adapters. A model with an offloaded packed
    layer is refused.
    """
    check_model(model)
    check_not_offloaded(model, "be made dense")
    follow_upcast(model)
    has_adapters = any("base_layer" in module._modules for module in model.modules())
    unpack(model, requires_grad=not has_adapters)
    vars(model).pop("left_dense", None)
    unmark_dense(model)
    return model


def unpack(root: nn.Module, requires_grad: bool) -> None:
    """Each packed module within it stays the same object, and ties among them hold."""
    places = [place for place in weights_of(root).values() if place.is_packed]
    identities, made = {place: place.identity for place in places}, dict[int, nn.Parameter]()
    for module in dict.fromkeys(place.module for place in places):
        weights = {}
        for name, weight in module.packed_weights().items():
            if (identity := identities[Place(module, name)]) not in made:
                made[identity] = nn.Parameter(weight.dequantize().contiguous(), requires_grad)
                made[identity]._is_hf_initialized = True
            weights[name] = made[identity]
        _make_dense(module, weights)
    for module in root.modules():
        orient(module)


def _make_dense(module: nn.Module, weights: dict[str, nn.Parameter]) -> None:
    kind = nn.Linear if type(module) is QuantizedLinear else dense_class(module)
    if vars(module).pop("was_transposed", False):
        kind = sys.modules["transformers.pytorch_utils"].Conv1D
    for name in module.state_names():
        del module._buffers[name]
    module._parameters.update(weights)
    module._order_parameters()
    for name in ("_packs", "_dense_names", "_input_amaxes"):
        vars(module).pop(name, None)
    recast(module, kind)


def orient(adapter: nn.Module) -> None:
    """Tell one of PEFT's layers how its weight lies: GPT-2's is `[in, out]` only while dense."""
    if "base_layer" in adapter._modules and hasattr(adapter.get_base_layer(), "nf"):
        for each in adapter.modules():
            if "fan_in_fan_out" in vars(each):
                each.fan_in_fan_out = not isinstance(adapter.get_base_layer(), nn.Linear)


def follow_upcast(model: nn.Module) -> None:
    """`prepare_model_for_kbit_training` makes a model float32, but sees only its parameters."""
    for each in model.modules():
        is_marked = vars(each).get("quantization_method") == METHOD
        if is_marked and {p.dtype for p in each.parameters()} == {torch.float32}:
            for module in each.modules():
                if isinstance(module, Packed):
                    module.float()


def unmark_dense(model: nn.Module) -> None:
    """Have the libraries treat as dense each model within it that has no packed layer left."""
    for module in model.modules():
        if vars(module).get("quantization_method") == METHOD and not holds_packed(module):
            for name in _MARKS:
                vars(module).pop(name, None)
            if hasattr(module, "register_to_config"):  # In diffusers, the config is frozen.
                kept = {key: own for key, own in module.config.items() if key != QUANTIZATION}
                module._internal_dict = type(module.config)(kept)
            else:
                vars(module.config).pop(QUANTIZATION, None)
