"""Recognising what a module does with its weights, and making it do that with packed ones."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from lowprec.torch.serving import parts
from lowprec.torch.serving.experts import EvenExperts, PartlyPackedExperts, RoutedExperts
from lowprec.torch.serving.modules import Packed, QuantizedLinear, hold, packed_class
from lowprec.torch.serving.weights import PackedWeight
from lowprec.torch.training.linear import Linear

_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def weights_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each parameter and packed weight: its path, its module, and its name there."""
    for path, module in model.named_modules():
        names = [name for name, own in module._parameters.items() if own is not None]
        for name in [*names, *vars(module).get("_packs", ())]:
            yield f"{path}.{name}", module, name


def _class_of(module: nn.Module) -> Any:
    return getattr(module, "dense_class", type(module))


def _is_from_transformers(module: nn.Module, name: str) -> bool:
    kind = _class_of(module)
    return kind.__name__ == name and kind.__module__.startswith("transformers.")


def is_conv1d(module: nn.Module) -> bool:
    return _is_from_transformers(module, "Conv1D")


def is_linear(module: nn.Module) -> bool:
    """Whether it does nothing but `x @ weight.T + bias`. Other subclasses may do more."""
    is_plain = type(module) in (nn.Linear, Linear, QuantizedLinear)
    return is_plain or _is_from_transformers(module, "FalconLinear")


def experts_class(module: nn.Module) -> type[Packed] | None:
    if _is_from_transformers(module, "Llama4TextExperts"):
        return EvenExperts
    # `use_experts_implementation` gives a class this `forward`, and promises what it computes.
    forward = inspect.getattr_static(_class_of(module), "forward")
    home = getattr(forward, "__globals__", {}).get("__name__")
    return RoutedExperts if home == "transformers.integrations.moe" else None


def expert_weights(module: nn.Module) -> list[str]:
    return [name for name in _EXPERT_WEIGHTS if experts_class(module) and hasattr(module, name)]


def summed_axis(module: nn.Module, name: str) -> int | None:
    """That of a weight which is known to be one operand of a product."""
    if name == "weight" and isinstance(module, nn.Linear):
        return -1
    if name == "weight" and is_conv1d(module):
        return -2
    if name in expert_weights(module):
        return -2 if getattr(module, "is_transposed", True) else -1
    return None


def pack(module: Any, name: str, weight: PackedWeight) -> None:
    """The module stays the same object, so its hooks and the references to it all hold.

    One that is not known keeps its own `forward`, which then reads a `PackedWeight`.
    """
    if name == "weight" and is_conv1d(module):
        module.__class__, module.was_transposed = QuantizedLinear, True
        module.in_features, module.out_features = weight.shape
        weight = PackedWeight(parts.transposed(weight.parts), weight.dtype)
    is_transposed = summed_axis(module, name) == -2
    hold(module, name, weight, is_transposed)
    if name == "weight" and is_linear(module):
        recast(module, QuantizedLinear)
    else:
        names = tuple(sorted(module._packs))
        mixin: type = experts_class(module) or Packed
        if not all(each in names for each in expert_weights(module)):
            mixin = PartlyPackedExperts if mixin is RoutedExperts else Packed
        recast(module, packed_class(mixin, _class_of(module), names))


def recast(module: Any, kind: type) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # What accelerate's hooks call.
        module._old_forward = type(module).forward.__get__(module)


def unwrapped(model: Any) -> Any:
    """`torch.compile` and data parallelism put a module around it."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model
