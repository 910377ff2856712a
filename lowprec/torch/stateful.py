"""The state of a layer with a recipe, through moving, saving, copying and sharding."""

from typing import Any

import torch
from torch import Tensor, nn

from lowprec.recipes import Recipe
from lowprec.torch import parallel, steps
from lowprec.torch.parallel import Peers
from lowprec.torch.rounding import Rounding

ROLES = {"x": "input", "w": "weight", "dy": "gradient"}


def _first_state(recipe: Recipe) -> dict[str, tuple[str, Tensor]]:
    """By the name that a plan gives each: that of its buffer, and its value."""
    state, like = {}, dict[str, Any](dtype=torch.float32, device="cpu")
    for matrix, role in ROLES.items():
        if recipe.history and getattr(recipe, role) is not None:
            state[f"{matrix}.multiplier"] = f"{role}_multiplier", torch.ones((), **like)
            state[f"{matrix}.history"] = f"{role}_amaxes", torch.zeros(recipe.history, **like)
    if recipe.stochastic:
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        state["dy.draw"] = "random_state", torch.tensor([seed, 0], device="cpu")
    return state


class Stateful(nn.Module):
    """It has no `__init__`, since a layer may become one by a swap or from an old pickle."""

    weight: Tensor
    _recipe: Recipe | None = None  # None where it was given formats.
    _state: dict[str, str] = {}  # noqa: RUF012  (The names of its buffers. Never changed in place.)
    _roundings: dict[str, Rounding] = {}  # noqa: RUF012  (In weight-only QAT of a whole model.)
    _peers = Peers()
    _kept: steps.KeptWeight | None = None
    _weight_version: int | None = None  # As this step has seen it, with delayed scales.
    _calls_in_step = 0

    def _clear(self) -> None:
        for name in self._state.values():
            delattr(self, name)
        self._state = {}
        self._roundings = {}
        self._forget_weight()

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

    def _forget_weight(self) -> None:
        self.__dict__.pop("_weight_version", None)
        self.__dict__.pop("_calls_in_step", None)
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
        if name == "weight" and self._recipe is not None:
            self._join_mesh(param)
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

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """A checkpoint with none of the state, as a dense model's is, leaves it as it is."""
        own = {prefix + name: getattr(self, name) for name in self._state.values()}
        if own and own.keys().isdisjoint(state_dict):
            state_dict = {**state_dict, **own}
        was_meta = self.weight.is_meta
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._forget_weight()
        if was_meta:
            self._move_state(self.weight.device)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no part in the process groups or the `reuse_weights` of its original."""
        members, left = super().__getstate__().items(), ("_peers", "_kept", "_weight_version")
        return {name: value for name, value in members if name not in left}

    def __setstate__(self, members: dict[str, Any]) -> None:
        super().__setstate__(members)
        if any(key.endswith("history") for key in self._state):
            steps.watch(self)
