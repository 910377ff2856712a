"""The plan: which arrays a result has, their shapes and dtypes, and where each scale lies."""

import functools
import itertools
import math
from typing import Any, Literal, NamedTuple, TypeVar

from lowprec.core import dtypes
from lowprec.core.scheme import Scheme

FIELD_NAMES = ("data", "scale", "offset", "global_scale")
SCALE_LAYOUTS = ("compact", "gemm")
HOST = -1  # A device is HOST or the ordinal of a GPU.

Shape = tuple[int, ...]
T = TypeVar("T")


def ceil_div(count: int, step: int) -> int:
    return (count + step - 1) // step


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def packed_bytes(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def move_to_end(items: tuple[T, ...], axis: int) -> tuple[T, ...]:
    if axis == -1:
        return items
    axis %= len(items)
    return (*items[:axis], *items[axis + 1 :], items[axis])


def broadcast_shape(*shapes: Shape) -> Shape | None:
    """None if they do not broadcast. Sizes may be symbolic."""
    result = []
    for sizes in itertools.zip_longest(*[shape[::-1] for shape in shapes], fillvalue=1):
        size, *others = [size for size in sizes if size != 1] or [1]
        if any(other != size for other in others):
            return None
        result.append(size)
    return tuple(result[::-1])


def contiguous_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(strides[::-1])


def reach_of(shape: Shape, strides: Shape) -> int:
    """How many elements an array covers from its address on."""
    if 0 in shape:
        return 0
    reach = 1
    for axis, step in enumerate(strides):
        reach += (shape[axis] - 1) * step if step > 0 else 0
    return reach


def row_stride(shape: Shape, strides: Shape) -> int | None:
    """The step from row to row, if rows are contiguous and evenly spaced, forwards."""
    if 0 in shape:
        return 0
    steps = [axis for axis in zip(shape[:-1], strides[:-1], strict=True) if axis[0] > 1]
    is_even = all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(steps))
    stride = steps[-1][1] if steps else 0
    return stride if is_even and stride >= 0 and 1 in (shape[-1], strides[-1]) else None


def most_stacked_dims(rank: int, is_square: bool) -> int:
    """How many stored dimensions can tell tensors apart: those that no block spans."""
    return max(rank - (2 if is_square else 1), 0)


class Field(NamedTuple):
    """A C-contiguous array that is yet to be allocated."""

    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)


class View(NamedTuple):
    """An array that exists, as its framework describes it."""

    dtype: str
    shape: Shape
    strides: Shape  # In elements.
    device: int

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or step == dense for size, step, dense in steps)


class ScaleGrid(NamedTuple):
    """How the scales of one matrix lie in memory. Padding holds zeros."""

    order: Literal["row_major", "column_major", "blocked"]
    rows: int
    columns: int
    padded_rows: int
    padded_columns: int
    height: int = 1  # Rows of data for each row of scales.

    @classmethod
    def blocked(cls, rows: int, columns: int) -> "ScaleGrid":
        """cuBLAS's tiles of 128 × 4 one-byte scales."""
        return cls("blocked", rows, columns, round_up(rows, 128), round_up(columns, 4))

    @property
    def size(self) -> int:
        return self.padded_rows * self.padded_columns

    @property
    def shape(self) -> tuple[int, int]:
        if self.order == "blocked":
            return self.padded_rows // 4, self.padded_columns * 4
        if self.order == "column_major":
            return self.padded_columns, self.padded_rows
        return self.padded_rows, self.padded_columns

    def locate(self, row: Any, column: Any) -> tuple[Any, Any]:
        """The index, in an array of `shape`, of a scale or of arrays of them."""
        if self.order != "blocked":
            return (column, row) if self.order == "column_major" else (row, column)
        width = self.shape[1]
        in_band = row % 32 * 16 + row % 128 // 32 * 4 + (column // 4 * 512 + column % 4)
        return row // 128 * 32 + in_band // width, in_band % width


class Plan(NamedTuple):
    scheme: Scheme
    shape: Shape  # The input's.
    axis: int  # Negative.
    grid: ScaleGrid
    is_compact: bool  # Also true where a format's GEMM layout is the compact one.
    data: Field
    scale: Field

    @property
    def stored_shape(self) -> Shape:
        """The input's shape with the blocked axis last."""
        return move_to_end(self.shape, self.axis)

    @property
    def fields(self) -> dict[str, Field]:
        """The arrays that the format has, in the order of FIELD_NAMES."""
        fields = {"data": self.data, "scale": self.scale}
        if self.scheme.has_offset:
            fields["offset"] = Field(self.scale.shape, "float32")
        if self.scheme.has_global_scale:
            fields["global_scale"] = Field((), "float32")
        return fields

    @property
    def most_stacked_dims(self) -> int:
        return most_stacked_dims(len(self.shape), self.scheme.is_square)

    def stacked_fields(self, dims: int) -> dict[str, Field]:
        """The same where results were stacked, each with its own tensor-wide scale."""
        fields = self.fields
        if dims and (name := self.scheme.tensor_wide_field):
            fields[name] = Field(self.data.shape[:dims], "float32")
        return fields


def make_plan(scheme: Scheme, shape: Shape, axis: int, scale_layout: str) -> Plan:
    """Plan a result. `axis` is negative and in range; sizes may be symbolic."""
    *leading, length = shape if axis == -1 else move_to_end(shape, axis)
    height, group = scheme.block_rows, scheme.block_columns
    data_rows = leading[-1] if leading else 1
    rows, columns = ceil_div(data_rows, height), ceil_div(length, group) if group else 1
    if is_compact := scale_layout == "compact" or not scheme.has_gemm_layout:
        grid = ScaleGrid("row_major", rows, columns, rows, columns, height)
        scale_shape = (*leading[:-1], rows, columns) if leading else (columns,)
    else:
        grid = _gemm_grid(scheme, rows, columns, data_rows)
        scale_shape = (*leading[:-1], *grid.shape)
    data = Field((*leading, packed_bytes(length, scheme.element.bits)), scheme.data_storage)
    scale = Field(() if scheme.is_per_tensor else scale_shape, scheme.scale_storage)
    return Plan(scheme, shape, axis, grid, is_compact, data, scale)


def _gemm_grid(scheme: Scheme, rows: int, columns: int, data_rows: int) -> ScaleGrid:
    if scheme.scale_storage == "uint8":
        return ScaleGrid.blocked(data_rows, columns)
    if scheme.is_square:
        return ScaleGrid("row_major", rows, columns, rows, round_up(columns, 4), scheme.block_rows)
    return ScaleGrid("column_major", rows, columns, round_up(rows, 4), columns)


plan_for = functools.lru_cache(maxsize=4096)(make_plan)
