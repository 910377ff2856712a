"""Copying a result into part of another. All is checked before anything is written."""

from collections.abc import Sequence
from typing import Any

from lowprec.arrays import indexing
from lowprec.arrays.derived import broadcast
from lowprec.arrays.parts import Part, Place
from lowprec.arrays.placement import Placement
from lowprec.core.layout import Field, broadcast_shape
from lowprec.core.types import Array
from lowprec.interop import check_together


def check_shared(part: Part, is_of_result: bool) -> None:
    """A block or a byte that the part would share has been refused already."""
    header = part.q.header
    if part.shares_row_scale:
        raise ValueError(
            f"the part shares the scale of each row of {header.format} with values outside it; "
            f"write all of axis {part.ranges[-1].axis}, or use a format with blocks"
        )
    if part.shares_tensor_scale and not is_of_result:
        raise ValueError(
            f"the part shares the tensor-wide scale of {header.format} with values outside it, "
            "which a new scale would change. Write a quantized array with that same scale, or use "
            "a format with none, such as fp8-row or mxfp4"
        )


def check_fits(part: Part, shape: Sequence[int]) -> None:
    wanted = part.target.shape
    if broadcast_shape(tuple(shape), wanted) != wanted:
        raise ValueError(f"x has shape {tuple(shape)}, which does not broadcast to {wanted}")


def fields_for(
    part: Part,
    vectors: Sequence[Array],
    own: Sequence[Array],
    x: Placement,
    arrays: Sequence[Array],
) -> dict[str, Array]:
    """What to write of a result's `arrays`, by name. These are copies, so it may overlap `own`."""
    target, header = part.target, part.target.header
    check_together("x", x.framework, x.device, "q", target.framework, target.device)
    given = x.header.format, x.header.axis, x.header.length
    if given != (wanted := (header.format, header.axis, header.length)):
        raise ValueError(
            "x is {} along axis {}, of length {}, but the part is {} along axis {}, of length {}; "
            "to round it again, write x.dequantize()".format(*given, *wanted)
        )
    dims = x.stacked_dims and x.stacked_dims + len(target.shape) - len(x.shape)
    if dims > target.stacked_dims and x.tensors == 1:
        dims = 0
    spread = target._replace(stacked_dims=max(dims, target.stacked_dims))
    fields = dict(zip(header.names, broadcast(x, arrays, spread), strict=True))
    wide = header.scheme.tensor_wide_field
    if wide and part.shares_tensor_scale:
        scales = fields.pop(wide)
        is_in_place = all(each.is_whole for each in part.ranges[: part.q.stacked_dims])
        is_in_place = is_in_place and dims == target.stacked_dims == part.q.stacked_dims
        if not (is_in_place and arrays[-1] is own[-1]):
            _compare(part, wide, indexing.field_of(part, vectors, wide, own[-1]), scales)
    elif dims > target.stacked_dims:
        raise ValueError(
            "x has a tensor-wide scale for each of several tensors, where the part has one; to "
            "round it again, write x.dequantize()"
        )
    return fields


def _compare(part: Part, name: str, own: Array, given: Array) -> None:
    advice = f"quantize x with the same scale= or amax=, and make its result over this very {name}"
    try:
        values = [part.q.framework.to_numpy(each) for each in (own, given)]
    except TypeError:
        raise ValueError(
            f"the part shares its {name} with values outside it, and a traced one cannot be "
            f"compared; {advice}"
        ) from None
    ours, theirs = (each.view("uint32") for each in values)
    if (ours.reshape(ours.shape + (1,) * (theirs.ndim - ours.ndim)) != theirs).any():
        raise ValueError(
            f"x has {name} {values[1]}, but the part shares {values[0]} with values outside it; "
            "quantize x with the same scale= or amax="
        )


def written(
    part: Part, vectors: Sequence[Array], arrays: Sequence[Array], fields: dict[str, Array]
) -> list[Array]:
    """`arrays` with the part's `fields` in them: themselves, unless they are JAX's."""
    framework, winners = part.q.framework, _winners(part, vectors)
    named, steps = dict(zip(part.q.header.names, arrays, strict=True)), []
    for name, values in fields.items():
        place = part.place(name, is_written=True)
        key = part.key_of(place, vectors, framework.backed(named[name]), is_written=True)
        steps.append((name, key, _arranged(part, name, place, values, winners)))
    for name, key, values in steps:
        named[name] = framework.write(named[name], key, values)
    return list(named.values())


def _arranged(part: Part, name: str, place: Place, values: Any, winners: Array | None) -> Array:
    framework, side = part.q.framework, part.q.header.scheme.block_rows
    if name == "scale" and part.is_relaid and side > part.q.plan.grid.height and values.ndim > 1:
        rows = framework.arange(part.dims[-2].size, values) // side  # Each row has its own copy.
        values = framework.take(values, (..., rows, slice(None)))
    values = framework.reshape(framework.detached(values), place.shape)
    if winners is None or place.gathered is None:
        return values
    return framework.take(values, (*[slice(None)] * place.gathered, winners))


def _winners(part: Part, vectors: Sequence[Array]) -> Array | None:
    """For each index, the one whose values it writes.

    Where an index is repeated, its codes and its scales could otherwise come from different ones.
    This also meets any that is out of range, before the result is touched.
    """
    if not part.gathers or (count := part.gathers[0].length) == 1:
        return None
    framework, key, like = part.q.framework, tuple(vectors), vectors[0]
    (table,) = framework.allocate([Field(tuple([n.size for n in part.gathers]), "int32")], like)
    numbers = framework.astype(framework.arange(count, like), "int32")
    return framework.take(framework.write(table, key, numbers), key)
