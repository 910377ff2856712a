"""Taking part of a result."""

from collections.abc import Sequence

from lowprec.arrays.derived import Derived, relaid
from lowprec.arrays.parts import Part
from lowprec.arrays.placement import Placement
from lowprec.core.types import Array


def part(q: Placement, arrays: Sequence[Array], key: object) -> Derived:
    named, framework, wide = Part(q, key, arrays[0]), q.framework, q.header.scheme.tensor_wide_field
    target, ranges = named.target, named.ranges
    cuts = [place for place, each in enumerate(ranges) if not each.is_whole]
    is_copy = named.is_relaid or not all(each.is_run for each in ranges)
    is_copy = is_copy or bool(cuts and any(each.length > 1 for each in ranges[: cuts[-1]]))
    wanted, fields = target.plan.stacked_fields(target.stacked_dims), []
    for name, array in zip(q.header.names, arrays, strict=True):
        place, shape = named.place(name, array), wanted[name].shape
        own = framework.take(array if place.is_view else framework.backed(array), place.key)
        is_own = not place.is_view
        if name == wide and named.gathers:  # It may have to be repeated for those.
            sizes = [dim.size if dim.source in named.stacked else 1 for dim in named.dims]
            own = framework.broadcast(framework.reshape(own, sizes[: len(shape)]), shape)
            is_own = False
        # If one field is a copy, all are: rewriting the source would change only the others.
        if is_copy and framework.mutable:
            own = framework.contiguous(own) if is_own else framework.copy(own)
        fields.append(own if own.shape == shape else framework.reshape(own, shape))
    if named.is_relaid:
        fields = relaid(target, fields, "compact", q.header.scale_layout)
    is_view = not (is_copy or named.shares_tensor_scale or named.shares_row_scale)
    return Derived(named.header, fields, is_view, is_new=bool(named.gathers))
