"""Joining results that were quantized apart."""

from collections.abc import Callable, Iterable, Sequence

from lowprec.arrays.placement import negative_axis
from lowprec.arrays.quantized import QuantizedArray, check_quantized, in_layout
from lowprec.core.arguments import check_flag
from lowprec.core.cuts import grain_name, grains
from lowprec.core.layout import Plan, move_to_end
from lowprec.core.types import Array, ArrayT
from lowprec.interop import in_graph


@in_graph
def concatenate(
    qs: Iterable[QuantizedArray[ArrayT]], axis: int = 0, *, check: bool = True
) -> QuantizedArray[ArrayT]:
    """Join quantized arrays along an axis, giving the bytes of quantizing the whole.

    They must agree in format, dtype, blocked axis, scale layout and their other dimensions, and
    only the last may end inside a block or a rotated run.

    Along a `batch_dims` axis, each keeps its tensor-wide scale. Along any other axis those scales
    must be equal, so quantize every shard with the same `amax`. Comparing them waits for the
    device, and cannot be traced. `check=False` skips that, and takes the first shard's.
    """
    check_flag("check", check)

    def others(q: QuantizedArray) -> dict[str, object]:
        at = negative_axis(axis, q.shape) + q.ndim
        return {"leading shape": q.shape[:at], "trailing shape": q.shape[at + 1 :]}

    shards = _alike(qs, others)
    first, axis = shards[0], negative_axis(axis, shards[0].shape)
    plan, framework = first._placed().plan, first._placed().framework
    _check_cuts(shards, plan, axis)
    stored = move_to_end(tuple(range(-first.ndim, 0)), plan.axis).index(axis)
    # An empty shard still has a scale for each of its empty rows, which the whole has not.
    compact = [in_layout(q, "compact") for q in shards if q.shape[axis]]
    compact = compact or [in_layout(first, "compact")]
    arrays = [
        _tensor_wide(shards, name, stored, check)
        if name == plan.scheme.tensor_wide_field
        else framework.concatenate([q._field(name) for q in compact], stored)
        for name in plan.fields
    ]
    header = compact[0]._header
    if axis == plan.axis:
        header = header._replace(length=sum(q.shape[axis] for q in shards))
    return in_layout(QuantizedArray._wrap(header, arrays), first.scale_layout)


def _tensor_wide(shards: Sequence[QuantizedArray], name: str, axis: int, check: bool) -> Array:
    """That of the whole, for shards along a stored axis. Any stack of tensors stays one."""
    framework, dims = shards[0]._placed().framework, max(q._field(name).ndim for q in shards)
    scales = []
    for q in shards:
        own = q._field(name)
        own = framework.reshape(own, (*own.shape, *[1] * (dims - own.ndim)))
        scales.append(framework.broadcast(own, move_to_end(q.shape, q.axis)[:dims]))
    if axis < dims:
        return framework.concatenate(scales, axis)
    values = [framework.to_numpy(own) for own in scales] if check else []
    for index, value in enumerate(values):
        if value.tobytes() != values[0].tobytes():
            raise ValueError(
                f"qs[{index}] has {name} {value}, but qs[0] has {values[0]}; quantize every shard "
                "with the same amax="
            )
    return framework.copy(scales[0])


@in_graph
def stack(qs: Iterable[QuantizedArray[ArrayT]]) -> QuantizedArray[ArrayT]:
    """Join quantized arrays of one shape along a new first axis.

    Each keeps its tensor-wide scale, as with `batch_dims`. Vectors with square blocks are refused.
    """
    results = _alike(qs, lambda q: {"shape": q.shape, "batch_dims": q._placed().stacked_dims})
    first = results[0]
    framework, layout = first._placed().framework, first.scale_layout
    if first.ndim == 1:  # They become the rows of one matrix.
        if first._header.scheme.is_square:
            raise ValueError(
                f"vectors of {first.format} cannot be stacked, since rows share its square blocks; "
                "reshape each to (1, -1) first"
            )
        results = [in_layout(q, "compact") for q in results]
    arrays = [
        framework.concatenate([q._arrays[place][None] for q in results], 0)
        for place in range(len(first._arrays))
    ]
    return in_layout(QuantizedArray._wrap(results[0]._header, arrays), layout)


def _alike(
    qs: Iterable[QuantizedArray], sizes: Callable[[QuantizedArray], dict[str, object]]
) -> list[QuantizedArray]:
    """As a list, once they are known to agree in `sizes` and in all but their shapes."""
    if isinstance(qs, QuantizedArray) or not isinstance(qs, Iterable):
        raise TypeError(f"qs is of type {type(qs).__name__}; it must be a list of quantized arrays")
    shards = list(qs)
    if not shards:
        raise ValueError("qs is empty; it needs an entry to take the format and shape from")

    def traits(q: QuantizedArray) -> dict[str, object]:
        placement = q._placed()
        return {
            "format": q.format,
            "dtype": q._header.dtype,
            "axis": q.axis,
            "scale_layout": q.scale_layout,
            **sizes(q),
            "framework": placement.framework.name,
            "device": placement.framework.mutable and placement.device,  # JAX checks its own.
        }

    for index, q in enumerate(shards):
        check_quantized(q, f"qs[{index}]")
        for (name, value), wanted in zip(
            traits(q).items(), traits(shards[0]).values(), strict=True
        ):
            if value != wanted:
                raise ValueError(f"qs[{index}] has {name} {value}, but qs[0] has {wanted}")
    return shards


def _check_cuts(shards: Sequence[QuantizedArray], plan: Plan, axis: int) -> None:
    scheme, rank = plan.scheme, len(plan.shape)
    grain, is_blocked_axis = grains(scheme, rank, plan.axis)[axis], plan.axis == axis
    filled = [(index, q.shape[axis]) for index, q in enumerate(shards) if q.shape[axis]]
    for index, size in filled[:-1]:
        if is_blocked_axis and scheme.block == "row":
            raise ValueError(
                f"the shards cut a block: {shards[0].format} has one scale along all of axis "
                f"{axis + rank}. Quantize along another axis, or in groups"
            )
        if size % grain:
            raise ValueError(
                f"qs[{index}] cuts a {grain_name(scheme, is_blocked_axis)}: its axis {axis + rank} "
                f"has size {size}, and in every shard but the last that must be a multiple of "
                f"{grain}"
            )
