"""PEFT on packed layers. It has no registry, so its objects are given mixins as they are made."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.migrations import migrate_adapted_experts, migrate_module_to_save
from lowprec.torch import parents
from lowprec.torch.serving.experts import Experts
from lowprec.torch.serving.kinds import holds_packed, packed_weights, recast, weights_of
from lowprec.torch.serving.modules import mixed_class
from lowprec.torch.serving.offloading import check_not_offloaded
from lowprec.torch.serving.unpacking import follow_upcast, orient, unmark_dense, unpack


class _Tuner(nn.Module):
    """For the object that puts adapters into a model with packed layers."""

    def inject_adapter(self, model: nn.Module, *arguments: Any, **keywords: Any) -> None:
        check_not_offloaded(model, "take an adapter")  # PEFT would put it on the meta device.
        follow_upcast(model)
        with _not_of_bitsandbytes(model), _listed_as_parameters(model):
            super().inject_adapter(model, *arguments, **keywords)
        adapt(model)

    def merge_and_unload(self, *arguments: Any, **keywords: Any) -> nn.Module:
        with _not_of_bitsandbytes(self.model):
            model = super().merge_and_unload(*arguments, **keywords)
        unmark_dense(model)
        return model


class _Adapter(nn.Module):
    """For the layer that wraps a packed one."""

    def merge(self, *arguments: Any, **keywords: Any) -> None:
        """Rounding the sum would give another model than was trained, so the layer turns dense."""
        unpack(self, requires_grad=False)
        super().merge(*arguments, **keywords)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        if hasattr(self, "parameter_name"):
            migrate_adapted_experts(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *arguments)

    @contextlib.contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        """For one call of experts. PEFT's own would add the update to their dense weight."""
        experts, name = self.get_base_layer(), self.parameter_name
        if not isinstance(experts, Experts) or name not in experts._packs:
            with super()._activate_lora(active_adapters):
                yield
            return
        before = experts._updates
        own = [self.get_delta_factors(each) for each in active_adapters if each in self.lora_A]
        experts._updates = before | {name: own}
        try:
            yield
        finally:
            experts._updates = before


class _Copier(nn.Module):
    """For the wrapper of one of the `modules_to_save`, which trains a copy of it."""

    _late: dict[str, str] = {}  # noqa: RUF012  (The keys that PEFT leaves to the coming load.)

    def update(self, adapter_name: str, *arguments: Any, **keywords: Any) -> None:
        super().update(adapter_name, *arguments, **keywords)
        unpack(self.modules_to_save[adapter_name], adapter_name in self.active_adapters)

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        """A stored weight may be packed, so PEFT's loader must not look it up by its name."""
        names = super().adapter_state_dict_load_map(adapter_name)
        copier, late = self, packed_weights(self.original_module)

        class Names(dict[str, str]):
            def __iter__(self) -> Iterator[str]:  # All others ask for its items or values.
                copier._late = {name: names[name] for name in late if name in names}
                return (name for name in names if name not in late)

        return Names(names)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        late, self._late = self._late, {}
        # An adapter's keys lack the copy's name, and a whole model's have it.
        for copy in [""] if late else map("modules_to_save.{}.".format, self.modules_to_save):
            migrate_module_to_save(self.original_module, state, prefix + copy)
        for name, place in late.items():
            state[prefix + place] = state.pop(prefix + name).to(self.get_parameter(place))
        super()._load_from_state_dict(state, prefix, *arguments)


def load_modules_to_save(model: nn.Module, state: dict[str, Tensor], adapter_name: str) -> None:
    """Fill PEFT's copies from an adapter's state dict, as it is stored."""
    state = {name.removeprefix("base_model.model."): tensor for name, tensor in state.items()}
    for path, module in model.named_modules():
        if adapter_name in (copies := module._modules.get("modules_to_save") or {}):
            migrate_module_to_save(module.original_module, state, f"{path}.")
            own = copies[adapter_name]
            own.load_state_dict({name: state[f"{path}.{name}"] for name in own.state_dict()})


def adapt(model: nn.Module) -> None:
    """Give the mixins to those of PEFT's objects in a model that hold packed layers."""
    for module in model.modules():
        if (mixin := _mixin_for(module)) and holds_packed(module):
            _mix_in(module, mixin)
        if isinstance(module, _Adapter):
            orient(module)
            # An adapter on a parameter needs dense values, unless the layer itself can apply it.
            is_of_experts = isinstance(module.get_base_layer(), Experts)
            if hasattr(module, "parameter_name") and not is_of_experts:
                unpack(module, requires_grad=False)


def _mixin_for(module: nn.Module) -> type | None:
    peft: Any = sys.modules.get("peft.tuners.tuners_utils")
    names = {"BaseTuner": _Tuner, "BaseTunerLayer": _Adapter, "ModulesToSaveWrapper": _Copier}
    found = (mixin for name, mixin in names.items() if isinstance(module, getattr(peft, name, ())))
    return next(found, None)


def _mix_in(module: nn.Module, mixin: type) -> None:
    if not isinstance(module, mixin):
        kind: type = type(module)
        recast(module, mixed_class(mixin, kind, ()))


def _on_child(parent: nn.Module, child: nn.Module | None) -> None:
    """Each of PEFT's objects takes its module before it changes or copies that."""
    if (mixin := _mixin_for(parent)) and child is not None and holds_packed(child):
        _mix_in(parent, mixin)


parents.watchers.append(_on_child)


@contextlib.contextmanager
def _listed_as_parameters(model: nn.Module) -> Iterator[None]:
    """PEFT finds experts' weights by walking over parameters. These hold one value each."""

    def packed() -> list[Any]:
        return [place for place in weights_of(model).values() if place.is_packed]

    for module, name in packed():
        weight = getattr(module, name)
        one = torch.zeros((), dtype=weight.dtype, device=weight.device)
        module._parameters[name] = nn.Parameter(one.expand(weight.shape), requires_grad=False)
        module._order_parameters()
    try:
        yield
    finally:
        for module, name in packed():
            module._parameters.pop(name, None)


@contextlib.contextmanager
def _not_of_bitsandbytes(model: nn.Module) -> Iterator[None]:
    """Hide the mark that prepares a model for training, on which some tuners would import that."""
    name = "is_loaded_in_8bit"
    hidden = {m: vars(m).pop(name) for m in model.modules() if name in vars(m)}
    try:
        yield
    finally:
        for module, mark in hidden.items():
            vars(module)[name] = mark
