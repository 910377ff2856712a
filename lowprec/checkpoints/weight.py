"""One tensor of a model, however many arrays it is stored in."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.activations import Activations
from lowprec.core import dtypes
from lowprec.core.layout import Shape
from lowprec.files.container import Allocator, Stored
from lowprec.files.manifest import Record
from lowprec.formats import Format

Value = np.ndarray | QuantizedArray


def assembled(record: Record, **fields: np.ndarray) -> QuantizedArray:
    """A result from its stored fields, which may hold only some matrices of a 3-D weight."""
    if len(record.shape) == 3 and record.axis != -3:
        record = record._replace(shape=(len(fields["data"]), *record.shape[1:]))
    return record.assemble(**fields)


class Part(Protocol):
    """An array that is read only when it is needed, as `Stored` is."""

    @property
    def shape(self) -> Shape: ...

    @property
    def nbytes(self) -> int: ...

    def slab(self, index: int) -> Self: ...

    def read(self, empty: Allocator = ...) -> np.ndarray: ...


class Weight(NamedTuple):
    name: str
    shape: Shape
    dtype: str  # Of its values, once dequantized.
    format: Format | None
    parts: Mapping[str, Part]
    assemble: Callable[..., Value]  # Takes the arrays of `parts` as keywords.
    warning: str | None = None
    axis: int | None = None  # That of its blocks, where a writer must keep them as they are.
    activations: Activations | None = None  # What its layer is to make of its input.
    input_amax: float | None = None  # For calibrated activations.
    reordered: "Reordered | None" = None  # The codes behind values that no format holds in order.

    @classmethod
    def plain(cls, stored: Stored) -> "Weight":
        return cls(
            stored.name, stored.shape, stored.dtype, None, {"data": stored}, lambda data: data
        )

    @property
    def codes(self) -> "Weight":
        """Itself, unless it is stored with its columns reordered."""
        return self.reordered.weight if self.reordered else self

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def is_float(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def must_be_finite(self) -> bool:
        """Whether NaN or infinity in it is an error. A mask may rightly hold −∞."""
        return self.is_float and "mask" not in self.name

    def transposed(self) -> "Weight":
        def assemble(**arrays: np.ndarray) -> Value:
            value = self.assemble(**arrays).T
            return np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value

        return self._replace(shape=self.shape[::-1], assemble=assemble, reordered=None)

    def read(self, empty: Allocator = np.empty) -> Value:
        return self.assemble(**{role: part.read(empty) for role, part in self.parts.items()})


class Reordered(NamedTuple):
    """A quantized weight whose nth column is column `order[n]` of the matrix."""

    weight: Weight
    order: np.ndarray

    def as_values(self) -> Weight:
        """Exactly, in float32."""

        def assemble(**arrays: np.ndarray) -> np.ndarray:
            codes: Any = self.weight.assemble(**arrays)
            return codes.dequantize("float32").take(self.order.argsort(), -1)

        return self.weight._replace(format=None, assemble=assemble, reordered=self)
