"""What a layer keeps for one step of training: its delayed scales, and its quantized weight."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from lowprec import dispatch
from lowprec.arrays.state import DelayedScaling
from lowprec.core.operations import UpdateScale
from lowprec.formats import Format
from lowprec.interop.torch import FRAMEWORK
from lowprec.torch.distributed.dtensors import largest_among
from lowprec.torch.training.autograd import unset_scales
from lowprec.torch.training.parallel import is_layer, layers_of, mesh_groups
from lowprec.torch.training.plans import MATRICES

_MOST_CALLS_IN_STEP = 512  # More micro-batches than this suggest that no step was noticed.
_watched: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # In order.


def watch(layer: nn.Module) -> None:
    """End this layer's step whenever its optimizer takes one."""
    _hook_optimizers()
    _watched[layer] = None


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: Any, *_: Any) -> None:
    layers = list(filter(is_layer, _watched))
    for layer in layers:
        layer._forget_weight()
    layers = [layer for layer in layers if layer._state]
    if not layers or _is_inner(optimizer):
        return
    own = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    layers = [each for each in layers if own & {*map(id, each.parameters()), each._other_weight}]
    if torch._C._current_graph_task_id() == -1:
        _update(layers)
    else:  # An optimizer within the backward pass, which may yet recompute these layers.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _update(layers))


def begin_call(layer: Any) -> bool:
    """Count an eager call of a delayed layer, and say whether its step is no longer than the last.

    A weight that has changed in place shows that a step was taken with no optimizer.
    """
    weight = layer.weight
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        return False  # Every replay would update the scales again.
    if layer._peers.in_lockstep and torch._C._current_graph_task_id() == -1:
        end_unseen_step(layer)
        vars(layer)["_weight_version"] = None if weight.is_inference() else weight._version
    vars(layer)["_calls_in_step"] = layer._calls_in_step + 1
    if layer._calls_in_step == _MOST_CALLS_IN_STEP:
        unset_scales(layer._state_tensors())
    return layer._calls_in_step <= layer._calls_in_last_step


def end_unseen_step(layer: Any) -> None:
    weight, seen = layer.weight, layer._weight_version
    if seen is not None and not weight.is_inference() and seen != weight._version:
        _update([layer])


def _is_inner(optimizer: Any) -> bool:
    """Whether another is stepping it. ZeRO's inner optimizers differ from rank to rank."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "torch.optim.optimizer":
            stepping = frame.f_locals.get("self")
            if isinstance(stepping, torch.optim.Optimizer) and stepping is not optimizer:
                return True
    return False


def update_scales(model: nn.Module) -> None:
    """Take new delayed scales, as a `torch.optim` optimizer's step does. Every rank must call."""
    _update(layers_of(model).values())


@functools.cache
def _updating(format: str) -> UpdateScale:
    return DelayedScaling(Format.parse(format), 1)._operation()


def _update(layers: Iterable[Any]) -> None:
    """With one message for all the layers that have the same peers."""
    alike: dict[tuple[Any, ...], list[tuple[str, Tensor, Tensor]]] = {}
    for layer in layers:
        state = layer._state_tensors()
        for matrix, format in zip(MATRICES, layer._formats, strict=True):
            if (history := state.get(f"{matrix}.history")) is not None:
                groups = tuple(dict.fromkeys(layer._peers.groups + mesh_groups(layer.weight)))
                scaling = format, state[f"{matrix}.multiplier"], history
                alike.setdefault((groups, history.device), []).append(scaling)
                layer._end_step()
    for (groups, _), scalings in alike.items():
        if groups:
            latest = [history[:1] for _, _, history in scalings]
            torch._foreach_copy_(latest, largest_among(torch.cat(latest), groups).split(1))
        device = FRAMEWORK.describe(scalings[0][1]).device
        for format, multiplier, history in scalings:
            if (multiplier.dtype, history.dtype) != (torch.float32, torch.float32):
                raise TypeError(f"a delayed scale is {history.dtype}; it must stay float32")
            operation, shape = _updating(format), tuple(history.shape)
            dispatch.run(FRAMEWORK.current(), device, operation, shape, multiplier, history)


class KeptWeight:
    """A layer's quantized weight, and what shows that the weight is still the same."""

    def __init__(self, weight: Tensor, fellows: list[Any]) -> None:
        self.arrays: list[Tensor] = []
        self._fellows = fellows  # The layers whose weights have a part in its scale.
        self._owner, self._stamp = weight, None  # FSDP lends a layer another, and hides changes.

    def _stamp_of(self, weight: Tensor) -> Any:
        owner = self._owner
        address = None if hasattr(owner, "placements") else owner.data_ptr()
        read = [weight, *[fellow.weight for fellow in self._fellows]]
        versions = [None if each.is_inference() else each._version for each in (owner, *read)]
        return [*map(id, read)], weight.dtype, address, versions

    def fresh(self, layer: Any) -> list[Tensor]:
        """The arrays, or none where they cannot serve."""
        if torch.compiler.is_compiling():
            return self.arrays
        weight = layer.weight
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return []  # The graph will be replayed after the block.
        if not self.arrays or self._stamp != self._stamp_of(weight):
            with torch.inference_mode(False), torch.no_grad():
                self.arrays, self._stamp = layer._cast_weight(), self._stamp_of(weight)
            self._source = weight  # Kept, so that no other can take its id.
        return self.arrays

    def is_stale(self, weight: Tensor) -> bool:
        return bool(self.arrays) and self._stamp != self._stamp_of(weight)


@contextlib.contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Within this block each weight is quantized once, for any number of micro-batches.

    Nothing may write to a weight meanwhile, other than an optimizer or `load_state_dict`.
    """
    layers = {
        name: layer
        for name, layer in layers_of(model).items()
        if layer._kept is None and isinstance(layer.weight, nn.Parameter)
    }
    # A compiled layer cannot keep a weight itself. Under FSDP there is none to keep yet.
    ready = [name for name, layer in layers.items() if type(layer.weight) is nn.Parameter]
    try:
        for name, layer in layers.items():
            watch(layer)
            fellows = [each for own in layer._roundings.values() for each in own.fellows]
            layer._kept = KeptWeight(layer.weight, fellows)
            if name in ready and not layer.weight.is_meta:
                layer._kept.fresh(layer)
        yield
        changed = [name for name in ready if layers[name]._kept.is_stale(layers[name].weight)]
    finally:
        for layer in layers.values():
            layer._kept = None
    if changed:
        raise RuntimeError(
            f"the weight of layer {changed[0]!r} changed within reuse_weights, where a compiled "
            "layer goes on using the old one; change it after the block"
        )
