"""What a training loop may tell all the layers of a model."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist
from torch import nn

from lowprec.torch.training.hooks import watch_optimizers
from lowprec.torch.training.parallel import Peers
from lowprec.torch.training.stateful import KeptWeight, end_steps, layers_of


def update_scales(model: nn.Module) -> None:
    """End the step of every delayed layer in a model, and take new scales. Every rank must call.

    A layer's step also ends after `step()` of a `torch.optim` optimizer that holds its parameters.
    It ends too at a forward pass that finds the weight changed in place, unless the layer is
    compiled, sharded by FSDP2 or under `find_unused_parameters`. Neither applies where updates go
    through `weight.data`, or the optimizer of a compiled layer holds copies of the weights. There,
    call this once a step, to save the passes that measure. A second update in the same step changes
    nothing.
    """
    end_steps(layers_of(model).values())


def share_scales(model: nn.Module, group: "dist.ProcessGroup | None") -> None:
    """Name the process group whose ranks split the batch, for an engine other than DDP or FSDP2.

    With None, each rank scales its own batch like a micro-batch, and nothing is sent. That is
    needed where ranks run unequal numbers of batches, as under DDP's `join`.

    Block scales need no messages. A tensor-wide scale sends an amax for each cast of a tensor that
    is split among ranks. Delayed scales do so in the first step, and send one vector of all the
    layers' amaxes a step for each process group.

    - As with `SyncBatchNorm`, data-parallel ranks share amaxes only in training mode, so a rank may
      run a model alone after `eval()`.
    - After the first step, a delayed layer that measures uses the amax of its own rank's batch. A
      frozen one always does.
    - Under DDP with `find_unused_parameters=True`, ranks share only delayed scales.
    - A layer that was given formats instead of a recipe shares amaxes only under tensor
      parallelism.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a process group of this rank, or None")
    groups = (group.group_name,) if group is not None and group.size() > 1 else ()
    for layer in layers_of(model).values():
        layer._set_peers(Peers(groups, layer._peers.joined(groups).ranks, is_chosen=True))


@contextlib.contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """A context manager within which each weight is quantized once, for all micro-batches.

    A layer otherwise quantizes its weight at every call, because a write through `weight.data` or a
    pointer leaves no trace. Within the block, a layer keeps the old weight after such a write;
    other results are the same as without it. The block holds each weight quantized in both
    directions, unsharded under FSDP2, or one rounded copy with `gradient=None`. It does not cover
    experts or `Conv1D`.

    - After an optimizer's `step()`, `load_state_dict`, `to()` or a new recipe, an eager layer
      quantizes once more, and a compiled one at every call.
    - After another change that PyTorch sees, such as `mul_`, an eager layer quantizes once more. A
      compiled one keeps the old weight, and the block raises `RuntimeError` at its end.
    - A compiled layer quantizes a `DTensor` weight at every call.
    - Captured by `torch.cuda.graph`, an eager layer quantizes at every replay. Capture a compiled
      layer outside the block.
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
            watch_optimizers(layer)
            fellows = [each for own in layer._roundings.values() for each in own.fellows]
            layer._kept = KeptWeight(layer.weight, fellows)
            if name in ready and not layer.weight.is_meta:
                layer._kept.fresh(layer.weight, layer._cast_weight)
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
