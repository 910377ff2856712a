"""What indexing and reshaping share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec import dispatch
from lowprec.arrays.placement import Header, Placement
from lowprec.core.layout import Shape
from lowprec.core.operations import RearrangeScales
from lowprec.dispatch.caching import constant
from lowprec.formats import Format, as_format


class Derived(NamedTuple):
    """The makings of a result that was taken from another."""

    header: Header
    arrays: Sequence[Any]
    is_view: bool  # Whether writing it would change those values of its source, and no others.


@constant
def _changing_layout(format: Format | str, axis: int, *layouts: str) -> RearrangeScales | None:
    scheme, (old, new) = as_format(format)._scheme, layouts
    is_needed = scheme.has_gemm_layout and old != new
    return RearrangeScales(scheme, (axis, axis), (old, new)) if is_needed else None


def copied(q: Placement, arrays: Sequence[Any]) -> list[Any]:
    """If one field must be a copy, all are: rewriting the source would change only the others."""
    return [q.framework.copy(array) if q.framework.mutable else array for array in arrays]


def relaid(q: Placement, arrays: Sequence[Any], old: str, new: str) -> list[Any]:
    """The fields, with their scales taken from one layout to another."""
    data, scale, *rest = arrays
    operation = _changing_layout(q.header.format, q.header.axis, old, new)
    if operation is not None:
        (scale,) = dispatch.run(q.framework, q.device, operation, q.shape, scale)
    return [data, scale, *rest]


def rebuilt(q: Placement, new: Header, shape: Shape, arrays: Sequence[Any], old: str) -> Derived:
    """A result that is no view of q, from fields whose scales are in the layout `old`."""
    placement = Placement(new, shape, q.framework, q.device)
    return Derived(new, relaid(placement, copied(q, arrays), old, new.scale_layout), False)
