"""Quantized shards across the ranks of a `torch.distributed` group."""

import itertools
import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.arrays.joining import concatenate
from lowprec.arrays.quantized import Header, QuantizedArray, in_layout
from lowprec.core.layout import Plan, plan_for, round_up
from lowprec.interop import outside_graph
from lowprec.interop.torch import DTYPES
from lowprec.ops import amax
from lowprec.torch.distributed.dtensors import largest_among
from lowprec.torch.matmul import check_tensors

_ALIGNMENT = 16  # Of each field in a message, so that it can be viewed as its own dtype.


def all_reduce_amax(
    x: Tensor, group: dist.ProcessGroup | None = None, *, hadamard: int | None = None
) -> Tensor:
    """Return the largest `lowprec.amax` of all the ranks, to pass to `quantize` as `amax`.

    It is NaN if any rank holds a NaN. A rotated format needs its `hadamard`, and x with the blocked
    axis last.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x is of type {type(x).__name__}; it must be a PyTorch tensor")
    _check_member(group)
    name = (dist.group.WORLD if group is None else group).group_name  # type: ignore[union-attr]
    return largest_among(amax(x, hadamard=hadamard), [name])


@outside_graph
def all_gather(q: QuantizedArray, group: dist.ProcessGroup | None = None) -> QuantizedArray:
    """Join every rank's shard along the first dimension, giving the bytes of quantizing the whole.

    Only sizes, codes and compact scales are sent. Shards may be unequal or empty in that dimension,
    but only the last may end inside a block. Tensor-wide scales must be equal, so quantize with
    `amax=all_reduce_amax(x, group)`. If the shards do not fit together, every rank raises a
    `ValueError`. Exchanging the sizes waits for the GPU, so a CUDA graph cannot capture it.
    """
    check_tensors(q, "q")
    _check_member(group)
    if q._placed().tensors != 1:
        raise ValueError("q is a stack, with a tensor-wide scale for each entry")
    plans = [
        plan_for(q.format._scheme, (size, *q.shape[1:]), q.axis, "compact")
        for size in _exchange_sizes(q, group)
    ]
    messages = _exchange(_pack(in_layout(q, "compact")), plans, group)
    shards = [
        QuantizedArray._wrap(
            Header.of(q.format, q.dtype, plan.shape, q.axis, "compact"), _views(message, plan)
        )
        for plan, message in zip(plans, messages, strict=True)
    ]
    return in_layout(concatenate(shards), q.scale_layout)


def _check_member(group: dist.ProcessGroup | None) -> None:
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not in group; only its members may call")


def _exchange_sizes(q: QuantizedArray, group: dist.ProcessGroup | None) -> list[int]:
    """Each rank's first dimension. All ranks raise if they disagree on anything else."""
    traits = f"{q.format} of {q.dtype}, axis {q.axis}, trailing shape {q.shape[1:]}"
    mine = torch.tensor([q.shape[0], zlib.crc32(traits.encode())], device=q.data.device)
    everyone = _gather_equal(mine, group).tolist()
    for rank, (_, checksum) in enumerate(everyone):
        if checksum != everyone[dist.get_rank(group)][1]:
            raise ValueError(f"q is {traits} here, but not on rank {rank}; shards must be alike")
    return [size for size, _ in everyone]


def _exchange(mine: Tensor, plans: list[Plan], group: dist.ProcessGroup | None) -> list[Tensor]:
    lengths = [_offsets(plan)[-1] for plan in plans]
    if min(lengths) == max(lengths) > 0:
        return list(_gather_equal(mine, group))
    # Not every backend gathers unequal messages, and padding them would send more.
    me = dist.get_rank(group)
    messages = [mine if rank == me else mine.new_empty(n) for rank, n in enumerate(lengths)]
    for rank, message in enumerate(messages):
        if lengths[rank]:
            dist.broadcast(message, group=group, group_src=rank)
    return messages


def _gather_equal(mine: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    gathered = mine.new_empty(dist.get_world_size(group), len(mine))
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Renamed in 2.13.
    gather(gathered.view(-1), mine, group)
    return gathered


def _pack(q: QuantizedArray) -> Tensor:
    """All the fields in one message."""
    plan = q._placed().plan
    message = q.data.new_zeros(_offsets(plan)[-1], dtype=torch.uint8)
    for view, array in zip(_views(message, plan), q._arrays, strict=True):
        view.copy_(array)
    return message


def _views(message: Tensor, plan: Plan) -> list[Tensor]:
    return [
        message[start : start + field.nbytes].view(DTYPES[field.dtype]).view(field.shape)
        for field, start in zip(plan.fields.values(), _offsets(plan), strict=False)
    ]


def _offsets(plan: Plan) -> list[int]:
    """Where each field starts in a message, and where the message ends."""
    sizes = (round_up(field.nbytes, _ALIGNMENT) for field in plan.fields.values())
    return [0, *itertools.accumulate(sizes)]
