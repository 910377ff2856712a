"""Giving a result another shape, with each block still whole and along one axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from lowprec.arrays.derived import Derived, copied, rebuilt, relaid
from lowprec.arrays.placement import Placement
from lowprec.core.arguments import as_size, is_size
from lowprec.core.cuts import grain_name, grains, has_free_codes
from lowprec.core.layout import Shape, most_stacked_dims, move_to_end
from lowprec.core.scheme import Scheme
from lowprec.core.types import Array


def reshaped(q: Placement, arrays: Sequence[Array], sizes: Sequence[Any]) -> Derived:
    shape, scheme = _read_shape(sizes, q.shape), q.header.scheme
    axes = _axes_for(q, shape, scheme)
    for axis in axes:
        if not _obstacle(q, shape, axis, scheme):
            return _reshaped(q, arrays, shape, axis, scheme)
    if has_free_codes(scheme) and q.header.axis != -1 and _is_stacked_in_front(q):
        return Derived(*reshaped(*_along_last_axis(q, arrays), shape)[:2], False)
    reason = _obstacle(q, shape, axes[0], scheme) if axes else "its blocks would lie along no axis"
    raise ValueError(
        f"{q.header.format} of shape {q.shape} along axis {q.header.axis} cannot take shape "
        f"{shape}: {reason}"
    )


def _read_shape(sizes: Sequence[Any], old: Shape) -> Shape:
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
        sizes = sizes[0]
    if not all(is_size(size) for size in sizes):
        raise TypeError(f"shape is {tuple(sizes)}; it must be integers")
    sizes = list(map(as_size, sizes))
    count, known = math.prod(old), [size for size in sizes if size != -1]
    if len(known) == len(sizes) - 1 and math.prod(known) > 0:
        shape = tuple([count // math.prod(known) if size == -1 else size for size in sizes])
    else:
        shape = tuple(sizes)
    if not shape or any(size < 0 for size in shape) or math.prod(shape) != count:
        raise ValueError(
            f"shape is {tuple(sizes)}; it must have an axis, and the {count} values of {old}"
        )
    return shape


def _step_along(shape: Shape, axis: int) -> int:
    return math.prod(shape[len(shape) + axis + 1 :])


def _is_stacked_in_front(q: Placement) -> bool:
    return q.stacked_dims <= len(q.shape) + q.header.axis


def _axes_for(q: Placement, shape: Shape, scheme: Scheme) -> list[int]:
    """Those along which neighbours in a block would still be neighbours, the likeliest first."""
    old, step = q.header.axis, _step_along(q.shape, q.header.axis)
    axes = list(range(-1, -1 - (min(len(shape), 2) if scheme.is_square else len(shape)), -1))
    axes = [axis for axis in axes if axis == old] + [axis for axis in axes if axis != old]
    axes = [axis for axis in axes if _step_along(shape, axis) == step or math.prod(shape) == 0]
    same = [axis for axis in axes if shape[axis] == q.header.length]
    return same + [axis for axis in axes if axis not in same]


def _matrix(shape: Shape, axis: int) -> Shape:
    """The last two sizes as they are stored. A vector is one row."""
    return (1, *move_to_end(shape, axis))[-2:]


def _obstacle(q: Placement, shape: Shape, axis: int, scheme: Scheme) -> str:
    """Why `axis` of `shape` cannot be the blocked one, if it cannot."""
    (rows, length), (new_rows, new_length) = _matrix(q.shape, q.header.axis), _matrix(shape, axis)
    if scheme.block == "row":
        counts = [
            math.prod(move_to_end(*each)[:-1]) for each in ((q.shape, q.header.axis), (shape, axis))
        ]
        if length != new_length or counts[0] != counts[1]:
            return f"each row of {length} values has one scale, and must stay a row"
    if math.prod(shape) > 0:
        side, grain = grains(scheme, 2)
        if length != new_length and (length % grain or new_length % grain):
            return f"it would cut a {grain_name(scheme)}; both lengths must be multiples of {grain}"
        if side > 1:
            if axis == q.header.axis == -1 and length == new_length:
                fits = rows == new_rows or not (rows % side or new_rows % side)
            else:
                fits = rows == new_rows and (rows == 1 or axis == q.header.axis == -2)
            if not fits:
                return f"it would cut a block of {side} × {side}"
    if _stacked_dims(q, shape, axis, scheme) is None:
        return "values with different tensor-wide scales would share a row or a block"
    return ""


def _stacked_dims(q: Placement, shape: Shape, axis: int, scheme: Scheme) -> int | None:
    """How many of the new dimensions tell the stacked tensors apart."""
    if not q.stacked_dims:
        return 0
    tensors = q.tensors
    most = most_stacked_dims(len(shape), scheme.is_square)
    if shape[axis] != q.header.length:  # Stored rows then keep their order only before the axis.
        most = min(most, len(shape) + axis) if _is_stacked_in_front(q) else 0
    counts = [math.prod(move_to_end(shape, axis)[:dims]) for dims in range(most + 1)]
    if q.stacked_dims <= most and counts[q.stacked_dims] == tensors:
        return q.stacked_dims
    for dims, count in enumerate(counts):
        if count == 0 or (tensors > 0 and count % tensors == 0):
            return dims
    return None


def _reshaped(
    q: Placement, arrays: Sequence[Array], shape: Shape, axis: int, scheme: Scheme
) -> Derived:
    header, framework, length = q.header, q.framework, shape[axis]
    new = header.along(axis, length)
    leading = move_to_end(shape, axis)[:-1]
    # Where the blocked axis changes length and others follow it, its pieces pass over those.
    is_moved = length != header.length and _step_along(shape, axis) > 1 and math.prod(shape) > 0
    is_gemm = scheme.has_gemm_layout and header.scale_layout != "compact"
    is_relaid = is_gemm and _matrix(shape, axis) != _matrix(q.shape, header.axis)
    if is_relaid:
        arrays = relaid(q, arrays, header.scale_layout, "compact")
    laid = new._replace(scale_layout="compact") if is_relaid else new
    plan = Placement(laid, shape, framework, q.device).plan

    fields, is_view = [], not (is_moved or is_relaid)
    for name, array in zip(header.names, arrays, strict=True):
        if name == scheme.tensor_wide_field:
            wanted = leading[: _stacked_dims(q, shape, axis, scheme)]
            if math.prod(wanted) != math.prod(array.shape):
                times, is_view = math.prod(wanted) // math.prod(array.shape), False
                array = framework.repeat(framework.reshape(array, (-1,)), times)
        else:
            wanted = (plan.data if name == "data" else plan.scale).shape
            if is_moved:
                array = _moved(framework.reshape, array, len(q.shape) + header.axis, wanted[-1])
        fields.append(framework.contiguous(framework.reshape(array, wanted)))
    if is_view:
        return Derived(new, fields, True)
    return rebuilt(q, new, shape, fields, "compact" if is_relaid else new.scale_layout)


def _moved(reshape: Callable[..., Any], array: Array, dims_before: int, width: int) -> Array:
    """From `[before, after, old width]` to `[new before, after, width]`."""
    before, after = math.prod(array.shape[:dims_before]), math.prod(array.shape[dims_before:-1])
    lines = reshape(array, (before, after, -1)).swapaxes(0, 1)
    return reshape(lines, (after, -1, width)).swapaxes(0, 1)


def _along_last_axis(q: Placement, arrays: Sequence[Array]) -> tuple[Placement, list[Array]]:
    """The same values, with their codes copied into the order of the input."""
    header, (data, scale), shape = q.header, arrays, q.shape
    before, after = math.prod(shape[: header.axis]), _step_along(shape, header.axis)
    data = q.framework.reshape(data, (before, after, header.length)).swapaxes(1, 2)
    data = q.framework.reshape(data, shape)
    new = header.along(-1, shape[-1])
    placement = Placement(new, shape, q.framework, q.device, q.stacked_dims)
    return placement, copied(q, [data, scale])
