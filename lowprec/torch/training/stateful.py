"""What a training layer keeps between calls, through steps, moving, saving and sharding."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowprec import dispatch
from lowprec.arrays.state import DelayedScaling
from lowprec.core.operations import UpdateScale
from lowprec.formats.recipes import ROLES, Recipe
from lowprec.interop.torch import FRAMEWORK
from lowprec.interop.torch.internals import copy_each, is_in_backward_pass, local_tensor, version_of
from lowprec.migrations import migrate_layer_state
from lowprec.torch.arguments import check_model
from lowprec.torch.distributed.dtensors import largest_among, mesh_groups
from lowprec.torch.training.autograd import State, unset_scales
from lowprec.torch.training.parallel import Peers
from lowprec.torch.training.plans import Groups, config_text
from lowprec.torch.training.rounding import Rounding

_MOST_CALLS_IN_STEP = 512  # More micro-batches than this suggest that no step was noticed.


class KeptWeight:
    """A layer's quantized weight, and what shows that the weight is still the same."""

    def __init__(self, weight: Tensor, fellows: list[Any]) -> None:
        self.arrays: list[Tensor] = []
        self._fellows = fellows  # The layers whose weights have a part in its scale.
        self._owner, self._stamp = weight, None  # FSDP lends a layer another, and hides changes.

    def _weights_read(self, weight: Tensor) -> list[Tensor]:
        return [weight, *[fellow.weight for fellow in self._fellows]]

    def _stamp_of(self, weight: Tensor) -> Any:
        owner, read = self._owner, self._weights_read(weight)
        address = None if hasattr(owner, "placements") else owner.data_ptr()
        return [*map(id, read)], weight.dtype, address, [*map(version_of, (owner, *read))]

    def fresh(self, weight: Tensor, cast: Callable[[], list[Tensor]]) -> list[Tensor]:
        """The arrays, which `cast` makes again if need be, or none where they cannot serve."""
        if torch.compiler.is_compiling():
            return self.arrays
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return []  # The graph will be replayed after the block.
        if not self.arrays or self.is_stale(weight):
            with torch.inference_mode(False), torch.no_grad():
                self.arrays, self._stamp = cast(), self._stamp_of(weight)
            self._sources = self._weights_read(weight)  # Kept, so that no others take their ids.
        return self.arrays

    def is_stale(self, weight: Tensor) -> bool:
        return bool(self.arrays) and self._stamp != self._stamp_of(weight)


class Stateful(nn.Module):
    """All that `Linear` holds beyond `nn.Linear`. A swap calls no `__init__`, so it has none."""

    weight: Tensor
    _recipe: Recipe
    _formats: tuple[str | None, ...]  # The names of the recipe's, which Dynamo can read.
    _config: str  # The text of its `LinearConfig`, before what changes from call to call.
    _state: tuple[str, ...] = ()  # The names of its buffers.
    _roundings: dict[str, Rounding] = {}  # noqa: RUF012  (In weight-only QAT of a whole model.)
    _shares_scales: bool = False  # With data-parallel ranks.
    _peers: Peers = Peers()
    _kept: KeptWeight | None = None
    _weight_version: int | None = None  # As this step has seen it, with delayed scales.
    _calls_in_step: int = 0
    _calls_in_last_step: int = 1
    _has_stepped: bool = False  # Whether its delayed scales were ever updated. All ranks agree.
    _sharded_weight: weakref.ref[Tensor] | None = None  # While FSDP2 lends the layer a whole one.

    def _start(self, recipe: Recipe, shares_scales: bool) -> None:
        for name in self._state:
            delattr(self, name)
        with torch.inference_mode(False):
            state = _first_state(recipe)
        for name, tensor in state.items():
            self.register_buffer(name, tensor)
        self._recipe, self._state, self._shares_scales = recipe, tuple(state), shares_scales
        self._formats = tuple((own := getattr(recipe, role)) and str(own) for role in ROLES)
        self._roundings, self._has_stepped = {}, False
        self._begin_step()
        self._move_state(self.weight.device)
        self._set_peers(self._peers.joined(mesh_groups(self.weight)))

    def _remove_recipe(self) -> None:
        """Take off every buffer and member that `nn.Linear` lacks."""
        for name in self._state:
            delattr(self, name)
        for name in Stateful.__annotations__.keys() - {"weight"}:
            self.__dict__.pop(name, None)

    def _set_peers(self, peers: Peers) -> None:
        self._peers, self._config = peers, config_text(self._recipe, peers.ranks)

    def _state_tensors(self) -> State:
        state = {}
        for name in self._state:
            buffer = getattr(self, name)  # Tensor parallelism makes a replicated DTensor of it.
            state[name] = local_tensor(buffer) if hasattr(buffer, "placements") else buffer
        return state

    def _move_state(self, device: torch.device) -> None:
        """Never to the meta device, from which it would come back as garbage."""
        with torch.inference_mode(False):
            for name in self._state if device.type != "meta" else ():
                self._buffers[name] = getattr(self, name).to(device)

    def _forget_weight(self) -> None:
        if self._kept is not None:
            self._kept.arrays = []

    def _begin_step(self) -> None:
        self.__dict__.update(_weight_version=None, _calls_in_step=0)
        self._forget_weight()

    def _count_call(self) -> bool:
        """Count an eager call with delayed scales; whether its step is now longer than the last."""
        weight, members = self.weight, self.__dict__  # Setting an attribute is slow.
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return True  # Every replay would update the scales again.
        if self._peers.in_lockstep and not is_in_backward_pass():
            self._end_unseen_step()
            members["_weight_version"] = version_of(weight)
        members["_calls_in_step"] = self._calls_in_step + 1
        if self._calls_in_step == _MOST_CALLS_IN_STEP:
            unset_scales(self._state_tensors())
        return self._calls_in_step > self._calls_in_last_step

    def _end_unseen_step(self) -> None:
        """A weight that has changed in place shows that a step was taken with no optimizer."""
        seen = self._weight_version
        if seen is not None and version_of(self.weight) not in (seen, None):
            end_steps([self])

    def _settle(self) -> None:
        """A copy could not tell that the weight had changed. Among peers, one rank cannot act."""
        if not self._peers.groups:
            self._end_unseen_step()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """FSDP2 gives no other sign, and gives this one since `Linear` has a `__setattr__`."""
        if name == "weight" and self._shares_scales:
            if (peers := self._peers.joined(mesh_groups(param))) != self._peers:
                self._set_peers(peers)
            if (old := self._parameters.get(name)) is not param:
                # Only a shard: `swap_tensors` refuses a tensor that has a weak reference.
                is_shard = old is not None and hasattr(old, "placements")
                self.__dict__["_sharded_weight"] = weakref.ref(old) if is_shard else None
        super().register_parameter(name, param)

    def _optimized_tensors(self) -> list[Tensor | None]:
        """An optimizer that holds any of these is the layer's own."""
        return [*self.parameters(), self._sharded_weight() if self._sharded_weight else None]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """The state follows to another device, but keeps its dtype and, in `to_empty`, values."""
        before = {name: getattr(self, name) for name in self._state}
        super()._apply(fn, recurse)
        self._forget_weight()
        if before:
            device = getattr(self, self._state[0]).device
            self._buffers.update(before)
            self._move_state(device)
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._settle()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """A checkpoint may have none of the state, as a dense model's does."""
        own = {prefix + name: getattr(self, name) for name in self._state}
        if own and own.keys().isdisjoint(state_dict):
            state_dict = {**state_dict, **own}
            if prefix + "weight" in state_dict:  # The scales were those of another model.
                unset_scales(self._state_tensors())
        was_meta = self.weight.is_meta
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._begin_step()
        migrate_layer_state(self._state_tensors())
        if was_meta:
            self._move_state(self.weight.device)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no part in the process groups or the `reuse_weights` of its original."""
        self._settle()
        alone = {"_peers": Peers(), "_config": config_text(self._recipe), "_kept": None}
        return super().__getstate__() | alone | {"_weight_version": None, "_sharded_weight": None}


def _first_state(recipe: Recipe) -> State:
    state, like = {}, dict[str, Any](dtype=torch.float32, device="cpu")
    for role in ROLES:
        if recipe.history and getattr(recipe, role) is not None:
            state[f"{role}_multiplier"] = torch.zeros((), **like)
            state[f"{role}_amaxes"] = torch.zeros(recipe.history, **like)
    if recipe.stochastic:
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        state["random_state"] = torch.tensor([seed, 0], device="cpu")
    return state


def layers_of(model: nn.Module) -> dict[str, Any]:
    """The model's training layers, by name."""
    check_model(model)
    return {name: each for name, each in model.named_modules() if isinstance(each, Stateful)}


@functools.cache
def _updating(format: str) -> UpdateScale:
    return DelayedScaling(format, 1)._operation()


def end_steps(layers: Iterable[Stateful]) -> None:
    """Update their delayed scales, with one message for all that have the same peers."""
    alike: dict[tuple[Groups, torch.device], list[tuple[Any, Tensor, Tensor]]] = {}
    for layer in layers:
        state = layer._state_tensors()
        for role, format in zip(ROLES, layer._formats, strict=True):
            if (history := state.get(f"{role}_amaxes")) is not None:
                groups = tuple(dict.fromkeys(layer._peers.groups + mesh_groups(layer.weight)))
                scaling = format, state[f"{role}_multiplier"], history
                alike.setdefault((groups, history.device), []).append(scaling)
                calls = layer._calls_in_step or layer._calls_in_last_step
                layer.__dict__.update(_has_stepped=True, _calls_in_last_step=calls)
                layer._begin_step()
    for (groups, _), scalings in alike.items():
        if groups:
            latest = [history[:1] for _, _, history in scalings]
            copy_each(latest, largest_among(torch.cat(latest), groups).split(1))
        device = FRAMEWORK.describe(scalings[0][1]).device
        for format, multiplier, history in scalings:
            if (multiplier.dtype, history.dtype) != (torch.float32, torch.float32):
                raise TypeError(f"a delayed scale is {history.dtype}; it must stay float32")
            operation, shape = _updating(format), tuple(history.shape)
            dispatch.run(FRAMEWORK.current(), device, operation, shape, multiplier, history)
