"""A linear layer among ranks: who its peers are, and its products on the shards of a `DTensor`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lowprec.interop.torch.internals import group_named
from lowprec.torch.distributed.dtensors import from_shard, groups_of, shard_groups
from lowprec.torch.training.plans import Groups, Ranks


class Peers(NamedTuple):
    """The ranks that run a layer on other parts of the batch."""

    groups: Groups = ()
    ranks: Ranks = ()  # Not the global rank, since ranks with the same work take the same noise.
    in_lockstep: bool = True  # Whether all run the layer equally often, and so can talk within it.
    is_chosen: bool = False  # By the user, whom nothing that is found out overrules.

    def joined(self, groups: Groups, in_lockstep: bool = True) -> "Peers":
        places = [(name, group_named(name).rank(), group_named(name).size()) for name in groups]
        ranks = tuple(dict.fromkeys([*self.ranks, *places]))
        if self.is_chosen:
            return self._replace(ranks=ranks)
        groups = tuple(dict.fromkeys(self.groups + groups))
        return Peers(groups, ranks, self.in_lockstep and in_lockstep)


def on_shards(multiply: Callable[..., Tensor], x: Any, weight: Any) -> Tensor:
    """`x @ weight.T` of DTensors, by `multiply(x, weight, splits, replicas)` of their shards.

    `splits` has the groups that split each of x, the weight and y. `replicas` split none of them.
    """
    from torch.distributed.tensor import Partial, Replicate, Shard

    if not hasattr(x, "placements") or x.device_mesh != weight.device_mesh:
        raise TypeError("the weight is a DTensor, so input must be one on the same device mesh")
    mesh, last = weight.device_mesh, x.ndim - 1
    rows: list[tuple[Any, ...]] = []  # For each dimension of the mesh: how x, y, dx and dw lie.
    for of_x, of_w in zip(x.placements, weight.placements, strict=True):
        if of_w == Shard(0):
            rows.append((Replicate(), Shard(last), Partial(), of_w))
        elif of_w == Shard(1):
            rows.append((Shard(last), Partial(), Shard(last), of_w))
        elif not of_w.is_replicate():
            raise ValueError(f"the weight is placed as {of_w}; it must be a Shard or Replicate")
        elif type(of_x) is Shard and of_x.dim != last:
            rows.append((of_x, of_x, of_x, Partial()))
        else:
            rows.append((Replicate(),) * 4)
    of_x, of_y, of_dx, of_dw = [[row[n] for row in rows] for n in range(4)]
    replicas = groups_of(mesh, [dim for dim, each in enumerate(of_dw) if each.is_replicate()])
    splits = [shard_groups(mesh, each) for each in (of_x, weight.placements, of_y)]
    local_x = x.redistribute(mesh, of_x).to_local(grad_placements=of_dx)
    y = multiply(local_x, weight.to_local(grad_placements=of_dw), splits, replicas)
    return from_shard(y, mesh, of_y, (*x.shape[:-1], weight.shape[0]))
