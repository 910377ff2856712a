"""Taking part of a result, or all of it with its axes in another order."""

from collections.abc import Sequence

from lowprec.arrays.derived import Derived, relaid
from lowprec.arrays.keys import GATHERED
from lowprec.arrays.parts import Part
from lowprec.core.types import Array


def taken(part: Part, vectors: Sequence[Array], arrays: Sequence[Array]) -> Derived:
    header = part.placement.header
    fields = [field_of(part, vectors, *named) for named in zip(header.names, arrays, strict=True)]
    if part.is_relaid:
        fields = relaid(part.target, fields, "compact", header.scale_layout)
    is_view = not (part.is_copy or part.shares_tensor_scale or part.shares_row_scale)
    # To PyTorch an index array with no dimensions is an integer, which gives a view.
    is_new = any(dim.source == GATHERED for dim in part.dims)
    return Derived(header, fields, is_view, is_new)


def field_of(part: Part, vectors: Sequence[Array], name: str, array: Array) -> Array:
    """If one field must be a copy, all are: rewriting the source would change only the others."""
    framework, place, shape = part.q.framework, part.place(name), part.fields[name].shape
    key = part.key_of(place, vectors, array)
    own = framework.take(array if place.is_view else framework.backed(array), key)
    is_own = not place.is_view
    if part.stacked and part.is_copy and name == part.q.header.scheme.tensor_wide_field:
        # It is repeated for any other dimensions that now come before its own.
        sizes = [dim.size if dim.source in part.stacked else 1 for dim in part.dims]
        own, is_own = framework.broadcast(framework.reshape(own, sizes[: len(shape)]), shape), False
    if part.is_copy and framework.mutable:
        own = framework.contiguous(own) if is_own else framework.copy(own)
    return own if own.shape == shape else framework.reshape(own, shape)
