"""PyTorch's `DTensor`, whose shards are rounded where they lie."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.arrays.placement import negative_axis
from lowprec.arrays.state import DelayedScaling
from lowprec.core.cuts import shard_grains
from lowprec.core.layout import ceil_div, contiguous_strides
from lowprec.formats import as_format
from lowprec.interop import WrappedArray
from lowprec.interop.torch import internals
from lowprec.ops import amax, fake_quantize
from lowprec.ops.options import FormatLike, Options, plain_format


def arrived(tensor: Any) -> Tensor:
    """The plain tensor in a collective's result, which may have been on its way."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def largest_among(own: Tensor, groups: Sequence[str]) -> Tensor:
    """Over the ranks of each named process group in turn, entry by entry."""
    # A maximum may drop a NaN, so it travels as infinity, and infinity as a number beyond float32.
    # Comparing bits would be shorter, but Inductor loses a collective's result through such a view.
    largest = own.double().nan_to_num(nan=math.inf, posinf=1e300)
    for group in groups:
        largest = internals.all_reduce_max(largest, group)
    return largest.masked_fill(largest == math.inf, math.nan).float()


def groups_of(mesh: Any, dims: Sequence[int]) -> tuple[str, ...]:
    return tuple([mesh.get_group(dim).group_name for dim in dims])


def mesh_groups(weight: Any) -> tuple[str, ...]:
    """Those of a `DTensor`'s mesh that have more than one rank."""
    if not hasattr(weight, "placements"):
        return ()
    mesh = weight.device_mesh
    return groups_of(mesh, [dim for dim in range(mesh.ndim) if mesh.size(dim) > 1])


def shard_groups(mesh: Any, placements: Any) -> tuple[str, ...]:
    return groups_of(mesh, [dim for dim, each in enumerate(placements) if each.is_shard()])


def from_shard(local: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[Any]) -> Any:
    from torch.distributed.tensor import DTensor

    strides = contiguous_strides(tuple(shape))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)


def _whole_blocks(x: Any, grains: list[int]) -> list[Any]:
    """The placements of x, but replicated wherever a shard would cut a block.

    `grains` has the size of a block along each dimension, or 0 for all of it.
    """
    from torch.distributed.tensor import Replicate, Shard

    placements: list[Any] = []
    for index, placement in enumerate(x.placements):
        is_whole = type(placement) is Shard
        if is_whole and (grain := grains[placement.dim]) != 1:
            chunk = ceil_div(x.shape[placement.dim], x.device_mesh.size(index))
            is_whole = grain != 0 and chunk % grain == 0 and placement not in placements
        placements.append(placement if is_whole else Replicate())
    # A strided shard and the shards after it say together where a rank's values lie.
    known = [
        type(each) is Shard or each.is_replicate() or each.is_partial() for each in x.placements
    ]
    return placements if all(known) else [Replicate() for _ in placements]


def fake_quantize_wrapped(
    x: Any, format: FormatLike, axis: int, options: Options, out: Tensor | None
) -> Tensor:
    """The values of rounding the whole tensor, placed as x is."""
    if hasattr(x, "trigger_wait"):
        return _fake_quantize(_Arrived.apply(x), format, axis, options, out)
    if not hasattr(x, "placements"):
        raise WrappedArray(x, "torch")
    from torch.distributed.tensor import DTensor, Replicate

    options.check()
    others = {"out": out, "scale": options.scale, "offset": options.offset, "noop": options.noop}
    for name, value in others.items():
        if value is not None:
            raise TypeError(f"{name} is given with a DTensor; drop it, or pass x.to_local()")
    scheme = as_format(plain_format(format))._scheme
    has_amax, shape = scheme.needs_tensor_amax, tuple(x.shape)
    axis, mesh = negative_axis(axis, shape), x.device_mesh
    grains = list(shard_grains(scheme, shape, axis))
    if options.importance is not None or scheme.block == "row":
        grains[axis] = 0
    # Noise follows the position in the whole tensor, and these scales cover more than a shard.
    is_stacked = has_amax and options.batch_dims > 0
    if options.seed is not None or isinstance(format, DelayedScaling) or is_stacked:
        grains = [0] * x.ndim
    placements = _whole_blocks(x, grains)
    local = x.redistribute(mesh, placements).to_local()
    groups = shard_groups(mesh, placements)
    if isinstance(given := options.amax, DTensor):
        options.amax = arrived(given.detach().full_tensor())
    elif has_amax and groups and options.amax is None:
        own = amax(arrived(local.detach()).movedim(axis, -1), hadamard=scheme.hadamard or None)
        options.amax = largest_among(own, groups)
    rounded = from_shard(
        _fake_quantize(local, format, axis, options, None), mesh, placements, x.shape
    )
    return rounded.redistribute(mesh, [Replicate() if p.is_partial() else p for p in x.placements])


def _fake_quantize(x: Tensor, format: FormatLike, axis: int, options: Options, out: Any) -> Tensor:
    keywords = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    return fake_quantize(x, format, axis=axis, out=out, **keywords)


class _Arrived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return arrived(tensor).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
