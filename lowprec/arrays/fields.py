"""How a format divides values among its fields, in plain values that Dynamo can follow."""

import math
from typing import Any, NamedTuple

from lowprec.core.layout import Shape, ceil_div
from lowprec.dispatch.caching import constant
from lowprec.formats import Format, as_format
from lowprec.formats.base import span_of


class Blocks(NamedTuple):
    bits: int
    rows: int
    columns: int | None  # None where a scale covers whole rows.
    span: int | None  # The neighbours along the axis that are rounded together; None for a row.
    tensor_wide_field: str | None
    has_gemm_layout: bool
    hadamard: int

    @classmethod
    def of(cls, format: Format | str) -> "Blocks":
        return cls(*_block_facts(format))

    @property
    def is_per_tensor(self) -> bool:
        return self.tensor_wide_field == "scale"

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
        return self.grain == 1 and self.is_per_tensor

    def scale_shape(self, stored_shape: Shape) -> Shape:
        """That of the compact scales of blocks or rows, for values with the blocked axis last."""
        rows = [ceil_div(size, self.rows) for size in stored_shape[-2:-1]]
        columns = ceil_div(stored_shape[-1], self.columns) if self.columns else 1
        return (*stored_shape[:-2], *rows, columns)


@constant
def _block_facts(format: Format | str) -> tuple[Any, ...]:
    scheme = as_format(format)._scheme
    sizes = scheme.element.bits, scheme.block_rows, scheme.block_columns, span_of(scheme)
    return *sizes, scheme.tensor_wide_field, scheme.has_gemm_layout, scheme.hadamard
