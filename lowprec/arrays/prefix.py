"""The first rows of each matrix of a result, such as the filled part of a cache."""

import math
from collections.abc import Sequence
from typing import Any, Self

from lowprec.arrays.derived import Derived, copied
from lowprec.arrays.indexing import taken
from lowprec.arrays.parts import Part
from lowprec.arrays.placement import Placement
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.layout import Shape, ceil_div
from lowprec.core.types import Array, ArrayT
from lowprec.interop import in_graph


class Prefix(QuantizedArray[ArrayT]):
    """It follows `whole`, whose arrays a product reads in place.

    Fields are contiguous, so anything else that asks for one gets a copy, made at that moment.
    """

    __slots__ = ("count", "whole")

    def __init__(self, whole: QuantizedArray[ArrayT], count: int) -> None:
        """`whole` has compact scales, is blocked along one of its last two axes, and has more."""
        self.whole, self.count, self._header = whole, count, whole._header
        self._placement, self._transpose, self._is_writable = None, None, False

    def _placed(self, shape: Shape | None = None) -> Placement:
        header, _, framework, device, stacked_dims = self.whole._placed()
        return Placement(header, self.shape, framework, device, stacked_dims)

    def _view(self, name: str) -> Any:
        array, scheme = self.whole._field(name), self._header.scheme
        if array is None or name == scheme.tensor_wide_field:
            return array
        return array[..., : ceil_div(self.count, 1 if name == "data" else scheme.block_rows), :]

    @property
    def _views(self) -> Sequence[ArrayT]:
        return [self._view(name) for name in self._header.names]

    @in_graph
    def _field(self, name: str) -> Any:
        view = self._view(name)
        return None if view is None else self.whole._placed().framework.copy(view)

    @property
    @in_graph
    def _arrays(self) -> Sequence[Any]:  # type: ignore[override]
        return copied(self.whole._placed(), self._views)

    def _take(self, part: Part, vectors: Sequence[Array] = ()) -> Self:
        header, arrays, _, is_new = taken(part, vectors, self._views)
        arrays = arrays if part.is_copy else copied(part.q, arrays)
        return self._derive(Derived(header, arrays, False, is_new))

    @property
    def data(self) -> ArrayT:
        return self._field("data")

    @property
    def scale(self) -> ArrayT:
        return self._field("scale")

    @property
    def shape(self) -> Shape:
        *batch, _, width = self.whole.data.shape
        return self._header.shape_for((*batch, self.count, width))

    @property
    def ndim(self) -> int:
        return self.whole.ndim

    @property
    def device(self) -> Any:
        return self.whole.device

    @property
    def nbytes(self) -> int:
        return sum(math.prod(view.shape) * view.dtype.itemsize for view in self._views)

    @property
    def mT(self) -> Self:
        return type(self)(self.whole.mT, self.count)
