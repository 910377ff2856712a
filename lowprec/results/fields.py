"""What indexing and reshaping share. It takes only plain values from a format, for Dynamo."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec import dispatch
from lowprec.core.layout import Shape, ceil_div
from lowprec.core.operations import RearrangeScales
from lowprec.dispatch.caching import constant
from lowprec.formats import Format, as_format
from lowprec.results.placement import Header, Placement


class Derived(NamedTuple):
    """The makings of a result that was taken from another."""

    header: Header
    arrays: Sequence[Any]
    is_view: bool  # Whether writing it would change those values of its source, and no others.


class Blocks(NamedTuple):
    bits: int
    rows: int
    columns: int | None  # None where a scale covers whole rows.
    tensor_wide_field: str | None
    has_gemm_layout: bool
    hadamard: int

    @classmethod
    def of(cls, format: Format) -> "Blocks":
        return cls(*_block_facts(format))

    @property
    def grain(self) -> int:
        """Cuts of the blocked axis at its multiples leave blocks, bytes and rotated runs whole."""
        return max(self.columns or 8 // math.gcd(8, self.bits), self.hadamard)

    @property
    def grain_name(self) -> str:
        if self.hadamard > (self.columns or 0):
            return "rotated run"
        return "block" if self.columns else "byte"

    @property
    def has_free_codes(self) -> bool:
        """Whether each code is a byte that belongs to no block, so any axis may be stored last."""
        return self.grain == 1 and self.tensor_wide_field == "scale"

    def scale_shape(self, stored_shape: Shape) -> Shape:
        """That of the compact scales of blocks or rows, for values with the blocked axis last."""
        rows = [ceil_div(size, self.rows) for size in stored_shape[-2:-1]]
        columns = ceil_div(stored_shape[-1], self.columns) if self.columns else 1
        return (*stored_shape[:-2], *rows, columns)


@constant
def _block_facts(format: Format | str) -> tuple[Any, ...]:
    scheme = as_format(format)._scheme
    sizes = scheme.element.bits, scheme.block_rows, scheme.block_columns
    return *sizes, scheme.tensor_wide_field, scheme.has_gemm_layout, scheme.hadamard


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
