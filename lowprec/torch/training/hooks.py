"""Telling layers of the encoder, the DDP and the optimizer that they are put under."""

import functools
import inspect
import traceback
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from lowprec.interop.torch import internals
from lowprec.torch import parents
from lowprec.torch.training.stateful import Stateful, end_steps, layers_of

_joined: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_stepped: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()  # In order.


def _on_child(parent: nn.Module, child: nn.Module | None) -> None:
    if isinstance(parent, nn.TransformerEncoderLayer) and isinstance(child, Stateful):
        parent.activation_relu_or_gelu = 0  # As in `unfuse`.
    is_ddp = isinstance(parent, DistributedDataParallel)
    if is_ddp and child is not None and any(m._shares_scales for m in layers_of(child).values()):
        parent.register_forward_pre_hook(_before_ddp)  # DDP is still half made here.


parents.watchers.append(_on_child)


def _before_ddp(ddp: nn.Module, _: object) -> None:
    if ddp not in _joined:
        torch.compiler.disable(_join)(ddp)


def _join(ddp: Any) -> None:
    group, in_lockstep = ddp.process_group, not ddp.find_unused_parameters
    for name, layer in layers_of(ddp.module).items():
        if group.size() > 1:
            layer._set_peers(layer._peers.joined((group.group_name,), in_lockstep))
        # Or each call would put rank 0's amaxes in place of what other ranks have recorded.
        ddp.parameters_to_ignore |= {f"{name}.{own}".lstrip(".") for own in layer._state}
    internals.refresh_broadcast_buffers(ddp)
    _joined.add(ddp)


def watch_optimizers(layer: Stateful) -> None:
    """End this layer's step whenever its optimizer takes one."""
    _hook_optimizers()
    _stepped[layer] = None


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: Optimizer, *_: object) -> None:
    layers = [layer for layer in _stepped if isinstance(layer, Stateful)]
    for layer in layers:
        layer._forget_weight()
    layers = [layer for layer in layers if layer._state]
    if not layers or (any(layer._peers.ranks for layer in layers) and _is_inner(optimizer)):
        return
    own = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    layers = [each for each in layers if not own.isdisjoint(map(id, each._optimized_tensors()))]
    if internals.is_in_backward_pass():  # It may yet recompute these layers.
        internals.after_backward_pass(lambda: end_steps(layers))
    else:
        end_steps(layers)


def _is_inner(optimizer: Optimizer) -> bool:
    """Whether another is stepping it. ZeRO's inner optimizers differ from rank to rank.

    Only the call stack shows that, since no hook runs after a step that raises.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "torch.optim.optimizer":
            stepping = frame.f_locals.get("self")
            if isinstance(stepping, Optimizer) and stepping is not optimizer:
                return True
    return False
