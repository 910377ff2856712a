"""A linear layer among ranks: who its peers are, and its products on the shards of a `DTensor`."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lowprec.torch.arguments import check_model
from lowprec.torch.distributed.dtensors import from_shard, groups_of

_joined: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Peers(NamedTuple):
    """The ranks that run a layer on other parts of the batch."""

    groups: tuple[str, ...] = ()
    noise: tuple[str, ...] = ()  # Settings: this rank's place in each group that it is known in.
    in_lockstep: bool = True  # Whether all run the layer equally often, and so can talk within it.
    is_chosen: bool = False  # By the user, whom nothing that is found out overrules.

    def joined(self, groups: tuple[str, ...], in_lockstep: bool = True) -> "Peers":
        noise = tuple(dict.fromkeys([*self.noise, *map(_place_in, groups)]))
        if self.is_chosen:
            return self._replace(noise=noise)
        return Peers(
            tuple(dict.fromkeys(self.groups + groups)), noise, self.in_lockstep and in_lockstep
        )


def _place_in(name: str) -> str:
    """Not the global rank: ranks that repeat one another's work must draw the same noise."""
    group = dist.distributed_c10d._resolve_process_group(name)
    return f"rank={group.rank()}/{group.size()}/{name}"


def mesh_groups(weight: Any) -> tuple[str, ...]:
    if not hasattr(weight, "placements"):
        return ()
    mesh = weight.device_mesh
    return groups_of(mesh, [dim for dim in range(mesh.ndim) if mesh.size(dim) > 1])


def is_layer(module: nn.Module) -> bool:
    """Asked of the class, since a compiled wrapper passes on its module's attributes."""
    return hasattr(type(module), "_cast_weight")


def layers_of(model: nn.Module) -> dict[str, Any]:
    """Those that are lowprec's, by name."""
    check_model(model)
    return {name: module for name, module in model.named_modules() if is_layer(module)}


def share_scales(model: nn.Module, group: Any) -> None:
    """Name the process group whose ranks split the batch, in place of DDP's or FSDP2's own.

    With None, each rank keeps the scales of its own batch and nothing is sent.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a process group of this rank, or None")
    groups = (group.group_name,) if group is not None and group.size() > 1 else ()
    for layer in layers_of(model).values():
        layer._peers = Peers(groups, layer._peers.joined(groups).noise, is_chosen=True)


def _notice_ddp(parent: nn.Module, name: str, child: Any) -> None:
    """DDP tells its modules nothing, and is still half made here, so its first call tells them."""
    is_wrapped = isinstance(parent, DistributedDataParallel) and child is not None
    if is_wrapped and any(layer._shares_scales for layer in layers_of(child).values()):
        parent.register_forward_pre_hook(_join_ddp)


def _join_ddp(ddp: Any, _: Any) -> None:
    if ddp not in _joined:
        torch.compiler.disable(_tell_layers)(ddp)


def _tell_layers(ddp: Any) -> None:
    group = ddp.process_group
    for name, layer in layers_of(ddp.module).items():
        if group.size() > 1:
            layer._peers = layer._peers.joined((group.group_name,), not ddp.find_unused_parameters)
        # Or each call would put rank 0's amaxes in place of what other ranks have recorded.
        ddp.parameters_to_ignore |= {f"{name}.{own}".lstrip(".") for own in layer._state.values()}
    ddp._assign_modules_buffers()
    _joined.add(ddp)


nn.modules.module.register_module_module_registration_hook(_notice_ddp)


def weight_settings(weight: Any) -> tuple[str, ...]:
    """The words that share the amax of a `DTensor` weight."""
    dims = [dim for dim, placement in enumerate(weight.placements) if placement.is_shard()]
    return tuple(["w=" + group for group in groups_of(weight.device_mesh, dims)])


def on_shards(
    multiply: Callable[[Tensor, Tensor, tuple[str, ...]], Tensor], x: Any, weight: Any
) -> Tensor:
    """`x @ weight.T` of DTensors. `multiply` takes their shards, and words that share amaxes."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if not hasattr(x, "placements") or x.device_mesh != weight.device_mesh:
        raise TypeError("the weight is a DTensor, so input must be one on the same device mesh")
    mesh, last = weight.device_mesh, x.ndim - 1
    rows, settings = [], weight_settings(weight)
    for dim, (of_x, of_w) in enumerate(zip(x.placements, weight.placements, strict=True)):
        # The placements of x, y, dx and dw, and which of x and dy are split.
        row: tuple[Any, ...]
        if of_w == Shard(0):
            row, split = (Replicate(), Shard(last), Partial(), of_w), ["dy"]
        elif of_w == Shard(1):
            row, split = (Shard(last), Partial(), Shard(last), of_w), ["x"]
        elif not of_w.is_replicate():
            raise ValueError(f"the weight is placed as {of_w}; it must be a Shard or Replicate")
        elif type(of_x) is Shard and of_x.dim != last:
            row, split = (of_x, of_x, of_x, Partial()), ["x", "dy"]
        else:
            row, split = (Replicate(),) * 4, []
            settings += ("alike=" + groups_of(mesh, [dim])[0],)
        rows.append(row)
        settings += tuple([name + "=" + groups_of(mesh, [dim])[0] for name in split])
    of_x, of_y, of_dx, of_dw = [[row[n] for row in rows] for n in range(4)]
    local_x = x.redistribute(mesh, of_x).to_local(grad_placements=of_dx)
    y = multiply(local_x, weight.to_local(grad_placements=of_dw), settings)
    return from_shard(y, mesh, of_y, (*x.shape[:-1], weight.shape[0]))
