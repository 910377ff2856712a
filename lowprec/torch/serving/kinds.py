"""The walk over a model's weights, and the kinds of layer that lowprec can convert."""

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from lowprec.checkpoints.activations import Activations
from lowprec.interop.torch.internals import COMPILED_CHILD
from lowprec.torch.serving.activations import share_casts
from lowprec.torch.serving.experts import EvenExperts, Experts, PartlyPackedExperts, RoutedExperts
from lowprec.torch.serving.modules import (
    Packed,
    QuantizedLinear,
    hold,
    mixed_class,
    set_activations,
)
from lowprec.torch.serving.parts import transposed
from lowprec.torch.serving.weights import PackedWeight
from lowprec.torch.training.linear import Linear

_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


class Place(NamedTuple):
    """Where a model holds one weight, dense or packed."""

    module: nn.Module
    name: str

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def summed_axis(self) -> int | None:
        """The axis that the layer's product sums over; None if it is not known to have one."""
        if self.name == "weight" and isinstance(self.module, nn.Linear):
            return -1
        if self.name == "weight" and _is_from_transformers(self.module, "Conv1D"):
            return -2
        if self.is_experts:
            return -2 if getattr(self.module, "is_transposed", True) else -1
        return None

    @property
    def is_only_multiplied(self) -> bool:
        """Whether the layer is known to do nothing else with it, as a subclass of Linear may."""
        if isinstance(self.module, nn.Linear):
            is_plain = type(self.module) in (nn.Linear, Linear, QuantizedLinear)
            if not (is_plain or _is_from_transformers(self.module, "FalconLinear")):
                return False
        return self.summed_axis is not None

    @property
    def is_packed(self) -> bool:
        return self.name in vars(self.module).get("_packs", ())

    @property
    def is_table(self) -> bool:
        """Whether it is an embedding that can be packed. `max_norm` would write to it."""
        is_embedding = self.name == "weight" and isinstance(self.module, nn.Embedding)
        return is_embedding and self.module.max_norm is None

    @property
    def identity(self) -> int:
        """The same for the places of a tied weight, dense or packed."""
        module, name = self
        return id(module._buffers[module._pack(name).buffers[0]] if self.is_packed else self.weight)

    @property
    def is_experts(self) -> bool:
        return self.name in _EXPERT_WEIGHTS and experts_class(self.module) is not None

    def pack(self, weight: PackedWeight) -> None:
        """Put a packed weight here. The module stays the same object, so its hooks all hold.

        A layer of an unknown kind keeps its own `forward`, which then reads a `PackedWeight`.
        """
        module, name = self
        is_linear = name == "weight" and self.is_only_multiplied
        if is_linear and self.summed_axis == -2:  # GPT-2's Conv1D.
            module.__class__, module.was_transposed = QuantizedLinear, True
            module.in_features, module.out_features = weight.shape
            weight = PackedWeight(transposed(weight.parts), weight.dtype)
        hold(module, name, weight, self.summed_axis == -2)
        if is_linear:
            return recast(module, QuantizedLinear)
        mixin: type = experts_class(module) or Packed
        if any(each in module._parameters for each in _EXPERT_WEIGHTS):
            mixin = PartlyPackedExperts if mixin is RoutedExperts else Packed
        recast(module, mixed_class(mixin, dense_class(module), tuple(sorted(module._packs))))


def holds_packed(model: nn.Module) -> bool:
    return any(isinstance(module, Packed) for module in model.modules())


def weights_of(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Place]:
    """Every parameter and packed weight of a model, by its path."""
    places = {}
    for path, module in model.named_modules(remove_duplicate=remove_duplicate):
        dense = [name for name, own in module._parameters.items() if own is not None]
        for name in [*dense, *vars(module).get("_packs", ())]:
            places[f"{path}.{name}"] = Place(module, name)
    return places


def give_activations(model: nn.Module, wanted: Mapping[Place, Activations | None]) -> list[str]:
    """Set those of some packed weights. It returns a warning if any layer will not use them."""
    for place, activations in wanted.items():
        set_activations(*place, activations)
    used = {place.module: own.when for place, own in wanted.items() if own and own.may_run}
    for parent in model.modules():
        inputs = [
            m.in_features for m in parent.children() if m in used and hasattr(m, "in_features")
        ]
        if len({*inputs}) < len(inputs):
            share_casts(parent)
    idle = [
        path
        for path, module in model.named_modules()
        if used.get(module) == "always" and not isinstance(module, QuantizedLinear | Experts)
    ]
    if not idle:
        return []
    return [f"{len(idle)} layers, such as {idle[0]}, run their own code on dense activations"]


def packed_weights(model: nn.Module) -> dict[str, Tensor]:
    """The packed weights, as the dense model's state dict would name them and lay them out."""
    return {
        path.lstrip("."): module.packed_weights()[name]
        for path, (module, name) in weights_of(model, remove_duplicate=False).items()
        if name not in module._parameters
    }


def dense_class(module: nn.Module) -> type:
    """The class that a module had before packing or rounding was mixed into it."""
    return getattr(module, "dense_class", type(module))


def _is_from_transformers(module: nn.Module, name: str) -> bool:
    kind = dense_class(module)
    return kind.__name__ == name and kind.__module__.startswith("transformers.")


def experts_class(module: nn.Module) -> type[Packed] | None:
    """The mixin that runs a module of transformers' experts packed; None for any other module."""
    if _is_from_transformers(module, "Llama4TextExperts"):
        return EvenExperts
    # `use_experts_implementation` gives a class this `forward`, and promises what it computes.
    forward = inspect.getattr_static(dense_class(module), "forward")
    home = getattr(forward, "__globals__", {}).get("__name__")
    return RoutedExperts if home == "transformers.integrations.moe" else None


def recast(module: nn.Module, kind: type[nn.Module]) -> None:
    """Change a module's class in place."""
    module.__class__ = kind
    if "_old_forward" in vars(module):  # What accelerate's hooks call.
        module._old_forward = kind.forward.__get__(module)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model within any wrappers of `torch.compile` and data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._modules[COMPILED_CHILD]) if COMPILED_CHILD in model._modules else model
