"""The state of a layer with a recipe, through moving, saving, copying and sharding."""

from typing import Any

import torch
from torch import Tensor, nn

from lowprec.arrays.state import is_unset
from lowprec.formats.recipes import Recipe
from lowprec.torch.training import parallel, steps
from lowprec.torch.training.autograd import unset_scales
from lowprec.torch.training.parallel import Peers
from lowprec.torch.training.rounding import Rounding

ROLES = {"x": "input", "w": "weight", "dy": "gradient"}


def _first_state(recipe: Recipe) -> dict[str, tuple[str, Tensor]]:
    """By the name that a plan gives each: that of its buffer, and its value."""
    state, like = {}, dict[str, Any](dtype=torch.float32, device="cpu")
    for matrix, role in ROLES.items():
        if recipe.history and getattr(recipe, role) is not None:
            state[f"{matrix}.multiplier"] = f"{role}_multiplier", torch.zeros((), **like)
            state[f"{matrix}.history"] = f"{role}_amaxes", torch.zeros(recipe.history, **like)
    if recipe.stochastic:
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        state["dy.draw"] = "random_state", torch.tensor([seed, 0], device="cpu")
    return state


class Stateful(nn.Module):
    """It has no `__init__`, since a layer may become one by a swap or from an old pickle."""

    weight: Tensor
    _recipe: Recipe
    _formats: tuple[str, ...]
    _options: tuple[str, ...]  # The settings that follow the formats.
    _shares_scales = False  # With data-parallel ranks.
    _state: dict[str, str] = {}  # noqa: RUF012  (The names of its buffers. Never changed in place.)
    _roundings: dict[str, Rounding] = {}  # noqa: RUF012  (In weight-only QAT of a whole model.)
    _peers = Peers()
    _kept: steps.KeptWeight | None = None
    _weight_version: int | None = None  # As this step has seen it, with delayed scales.
    _calls_in_step = 0
    _calls_in_last_step = 1
    _has_stepped = False  # Whether its delayed scales were ever updated. All ranks agree on it.
    _other_weight = 0  # The id of the one that FSDP2 has set aside, which the optimizer may hold.

    def _clear(self) -> None:
        for name in self._state.values():
            delattr(self, name)
        self._state = {}
        self._roundings = {}
        self._has_stepped = False
        self._begin_step()

    def _remove_recipe(self) -> None:
        """Take off every buffer and member that `nn.Linear` lacks."""
        self._clear()
        for name in {*vars(Stateful), *Stateful.__annotations__} - {"weight"}:
            vars(self).pop(name, None)

    def _start(self, recipe: Recipe) -> None:
        with torch.inference_mode(False):
            state = _first_state(recipe)
        self._state = {key: name for key, (name, _) in state.items()}
        for name, tensor in state.values():
            self.register_buffer(name, tensor)
        self._move_state(self.weight.device)
        self._join_mesh(self.weight)
        if recipe.history:
            steps.watch(self)

    def _begin_step(self) -> None:
        self.__dict__.update(_weight_version=None, _calls_in_step=0)
        self._forget_weight()

    def _end_step(self) -> None:
        calls = self._calls_in_step or self._calls_in_last_step
        self.__dict__.update(_has_stepped=True, _calls_in_last_step=calls)
        self._begin_step()

    def _forget_weight(self) -> None:
        if self._kept is not None:
            self._kept.arrays = []

    def _state_tensors(self) -> dict[str, Tensor]:
        state = {}
        for key, name in self._state.items():
            buffer = getattr(self, name)  # Tensor parallelism makes a replicated DTensor of it.
            state[key] = buffer._local_tensor if hasattr(buffer, "placements") else buffer
        return state

    def _move_state(self, device: torch.device) -> None:
        """Never to the meta device, from which it would come back as garbage."""
        with torch.inference_mode(False):
            for name in self._state.values() if device.type != "meta" else ():
                self._buffers[name] = getattr(self, name).to(device)

    def _join_mesh(self, weight: Any) -> None:
        if groups := parallel.mesh_groups(weight):
            self._peers = self._peers.joined(groups)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """FSDP2 gives no other sign, and gives this one since `Linear` has a `__setattr__`."""
        if name == "weight" and self._shares_scales:
            self._join_mesh(param)
            if (old := self._parameters.get(name)) is not param:
                self.__dict__["_other_weight"] = id(old)
        super().register_parameter(name, param)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """The state follows to another device, but keeps its dtype and, in `to_empty`, values."""
        before = {name: getattr(self, name) for name in self._state.values()}
        super()._apply(fn, recurse)
        self._forget_weight()
        if before:
            device = getattr(self, next(iter(before))).device
            self._buffers.update(before)
            self._move_state(device)
        return self

    def _settle(self) -> None:
        """A copy could not tell that the weight had changed. Among peers, one rank cannot act."""
        if not self._peers.groups:
            steps.end_unseen_step(self)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._settle()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """A checkpoint may have none of the state, as a dense model's does."""
        own = {prefix + name: getattr(self, name) for name in self._state.values()}
        if own and own.keys().isdisjoint(state_dict):
            state_dict = {**state_dict, **own}
            if prefix + "weight" in state_dict:  # The scales were those of another model.
                unset_scales(self._state_tensors())
        was_meta = self.weight.is_meta
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._begin_step()
        self._unset_first_scales()
        if was_meta:
            self._move_state(self.weight.device)

    def _unset_first_scales(self) -> None:
        """Earlier releases stored a scale that no step had set as 1."""
        state = self._state_tensors()
        for matrix in ROLES:
            if (multiplier := state.get(f"{matrix}.multiplier")) is not None:
                multiplier.masked_fill_(is_unset(multiplier, state[f"{matrix}.history"]), 0)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no part in the process groups or the `reuse_weights` of its original."""
        self._settle()
        members, left = super().__getstate__().items(), ("_peers", "_kept", "_weight_version")
        return {name: value for name, value in members if name not in left}

    def __setstate__(self, members: dict[str, Any]) -> None:
        super().__setstate__(members)
        if any(key.endswith("history") for key in self._state):
            steps.watch(self)
            if "_has_stepped" not in members:
                self._unset_first_scales()
