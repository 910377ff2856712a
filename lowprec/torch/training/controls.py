"""What a training loop may tell all the layers of a model."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist
from torch import nn

from lowprec.torch.training.hooks import watch_optimizers
from lowprec.torch.training.parallel import Peers
from lowprec.torch.training.stateful import KeptWeight, end_steps, layers_of


def update_scales(model: nn.Module) -> None:
    """Take new delayed scales, as a `torch.optim` optimizer's step does. Every rank must call."""
    end_steps(layers_of(model).values())


def share_scales(model: nn.Module, group: "dist.ProcessGroup | None") -> None:
    """Name the process group whose ranks split the batch, in place of DDP's or FSDP2's own.

    With None, each rank keeps the scales of its own batch and nothing is sent.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a process group of this rank, or None")
    groups = (group.group_name,) if group is not None and group.size() > 1 else ()
    for layer in layers_of(model).values():
        layer._set_peers(Peers(groups, layer._peers.joined(groups).ranks, is_chosen=True))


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
