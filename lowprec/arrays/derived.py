"""What indexing and reshaping share."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lowprec import dispatch
from lowprec.arrays.placement import Header, Placement
from lowprec.core.layout import Shape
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
