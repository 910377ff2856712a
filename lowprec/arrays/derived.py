"""What indexing, reshaping, moving, joining and writing share."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lowprec import dispatch, interop
from lowprec.arrays.placement import Header, Placement
from lowprec.core.layout import HOST, Shape
from lowprec.core.operations import RearrangeScales
from lowprec.core.types import Array
from lowprec.formats import Format


class Derived(NamedTuple):
    """The header and fields of a result that was taken from another."""

    header: Header
    arrays: Sequence[Array]
    is_view: bool  # Whether writing it would change those values of its source, and no others.
    is_new: bool = False  # Whether a plain array's would be a copy too, which anyone may write.


@functools.lru_cache(maxsize=512)
def _relaying(format: Format, axis: int, old: str, new: str) -> RearrangeScales | None:
    scheme = format._scheme
    return RearrangeScales(scheme, (axis, axis), (old, new)) if scheme.has_gemm_layout else None


def copied(q: Placement, arrays: Sequence[Array]) -> list[Array]:
    """If one field must be a copy, all are: rewriting the source would change only the others."""
    return [q.framework.copy(array) if q.framework.mutable else array for array in arrays]


def converted(header: Header, arrays: Sequence[Array], framework: str, device: object) -> Derived:
    """In another framework or on another device. A write to `arrays` reaches all fields or none."""
    fields = [interop.convert(array, framework, device) for array in arrays]
    (source, data), target = interop.adopt(arrays[0]), interop.framework_named(framework)
    if target.mutable:
        owner, own = interop.adopt(fields[0])
        there = owner.describe(own).device
        if there == source.describe(data).device:
            return Derived(header, fields, source.mutable)  # JAX's arrays must never change.
        if there == HOST and not source.mutable:  # It keeps its copy for the host, too.
            fields = list(map(target.copy, fields))
    elif source.mutable:  # A write to the source must not reach only some of the fields.
        shared = [
            target.shares(own, source, interop.adopt(array)[1])
            for own, array in zip(fields, arrays, strict=True)
        ]
        for at, array in enumerate(arrays):
            if shared[at] and not all(shared):
                fields[at] = interop.convert(source.copy(array), framework, device)
    return Derived(header, fields, False, is_new=True)


def relaid(q: Placement, arrays: Sequence[Array], old: str, new: str) -> list[Array]:
    """The fields, with their scales taken from one layout to another."""
    data, scale, *rest = arrays
    if old != new and (operation := _relaying(q.header.format, q.header.axis, old, new)):
        (scale,) = dispatch.run(q.framework, q.device, operation, q.shape, scale)
    return [data, scale, *rest]


def rebuilt(q: Placement, new: Header, shape: Shape, arrays: Sequence[Array], old: str) -> Derived:
    """A result that is no view of q, from fields whose scales are in the layout `old`."""
    placement = Placement(new, shape, q.framework, q.device)
    return Derived(new, relaid(placement, copied(q, arrays), old, new.scale_layout), False)


def broadcast(q: Placement, arrays: Sequence[Array], target: Placement) -> list[Array]:
    """Copies of the fields, repeated to fill those of `target`, which is blocked as q is."""
    framework, layout = q.framework, target.header.scale_layout
    old = q.header.scale_layout
    if q.shape != target.shape:
        arrays, old = relaid(q, arrays, old, "compact"), "compact"
    plan = target._replace(header=target.header._replace(scale_layout=old)).plan
    fields = []
    for (name, (shape, _)), array in zip(
        plan.stacked_fields(target.stacked_dims).items(), arrays, strict=True
    ):
        if name == plan.scheme.tensor_wide_field:  # Its dimensions are the first, not the last.
            own = (1,) * (len(target.shape) - len(q.shape)) + tuple(array.shape)
            array = framework.reshape(array, (*own, *[1] * len(shape))[: len(shape)])
        fields.append(framework.broadcast(array, shape))
    return relaid(target, copied(q, fields), old, layout)
