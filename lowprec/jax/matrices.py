"""An operand of a general product, as the matrix that a linear layer would have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from lowprec import ops
from lowprec.arrays.quantized import QuantizedArray, wrap
from lowprec.formats import Format
from lowprec.formats.base import span_of
from lowprec.interop.jax import FRAMEWORK
from lowprec.jax.bridge.primitive import RecordedCall
from lowprec.ops.casts import plan_cast

Dims = tuple[int, ...]
_NOISE = (("draw", None), ("tensor_index", None))


class MatrixDims(NamedTuple):
    """Which dimensions of an array are a matrix's rows and columns, and which stack matrices."""

    batch: Dims
    rows: Dims
    columns: Dims

    @classmethod
    def of(cls, rank: int, batch: Dims, columns: Dims) -> "MatrixDims":
        return cls(
            batch, tuple([dim for dim in range(rank) if dim not in batch + columns]), columns
        )

    @property
    def T(self) -> "MatrixDims":
        return MatrixDims(self.batch, self.columns, self.rows)


class Rounding(NamedTuple):
    """What a cast may be given. With a key it is stochastic, and then has no gradient."""

    amax: Array | None = None
    key: Array | None = None


@jax.tree_util.register_static
@dataclass(frozen=True)
class Matrix:
    """Casts arrays of one type, with blocks along the rows of a matrix that they hold."""

    type: Any
    batch_dims: int
    groups: tuple[Dims, ...]  # The dimensions that become each of those of the array that is cast.
    axis: int

    @classmethod
    def flat(cls, type: Any, dims: MatrixDims) -> "Matrix":
        """With one dimension for its rows and one for its columns, in the order that they lie."""
        groups = sorted([dims.rows, dims.columns])
        axis = -1 if groups[-1] == dims.columns else -2
        return cls(type, len(dims.batch), (*[(dim,) for dim in dims.batch], *groups), axis)

    @classmethod
    def in_place(cls, type: Any, dims: MatrixDims, format: Format) -> "Matrix":
        """The same values in this format, but only dimensions that a block spans are joined, and
        few are moved: XLA would copy the array, or send it between devices.
        """
        scheme = format._scheme
        along = _spanned(dims.columns, type.shape, span_of(scheme))
        across = _spanned(dims.rows, type.shape, scheme.block_rows)
        alone = [(dim,) for dim in (*dims.rows, *dims.columns) if dim not in (*along, *across)]
        if scheme.is_square:
            groups = sorted(alone) + sorted([across, along])
        else:
            groups = sorted([*alone, across, along])
        axis, batch = groups.index(along) - len(groups), [(dim,) for dim in dims.batch]
        return cls(type, len(batch), (*batch, *groups), axis)

    def fake_quantize(self, x: Array, format: Format, rounding: Rounding) -> Array:
        x = self.grouped(x)
        if rounding.key is not None:
            return self.ungrouped(self._cast(x, format, (self.axis,), rounding, None)[0])
        options: Any = {
            "axis": self.axis,
            "batch_dims": self.batch_dims,
            "amax": self._amax(x, rounding),
        }
        return self.ungrouped(ops.fake_quantize(x, format, **options))

    def quantize(
        self, x: Array, format: Format, axes: Dims, rounding: Rounding, layout: str = "compact"
    ) -> list[QuantizedArray]:
        """A result for each of these axes of the grouped array, from one read of it."""
        return self._cast(self.grouped(x), format, axes, rounding, layout)

    def _cast(
        self, x: Array, format: Format, axes: Dims, rounding: Rounding, layout: str | None
    ) -> Any:
        """With no layout, the restored values."""
        view, given, inputs = FRAMEWORK.describe(x), list[Any](), [x]
        if (amax := self._amax(x, rounding)) is not None:
            given, inputs = [("amax", amax.dtype.name)], [x, amax]
        if rounding.key is not None:
            given, inputs = [*given, *_NOISE], [*inputs, FRAMEWORK.draw_from(rounding.key)]
        settings = layout or "compact", tuple(given), None if layout else view, self.batch_dims
        request, placements = plan_cast(FRAMEWORK, view, format, axes, *settings)
        arrays = RecordedCall([request], is_noise_local=True).run(inputs, numbers=[0])
        return wrap(placements, arrays) if layout else arrays

    def _amax(self, x: Array, rounding: Rounding) -> Array | None:
        amax = rounding.amax
        return None if amax is None else jnp.broadcast_to(amax, x.shape[: self.batch_dims])

    @property
    def _order(self) -> list[int]:
        return [dim for group in self.groups for dim in group]

    def grouped(self, x: Array) -> Array:
        shape = [math.prod(x.shape[dim] for dim in group) for group in self.groups]
        return self._reshaped(x.transpose(self._order), shape, self.groups)

    def ungrouped(self, x: Array) -> Array:
        shape = [self.type.shape[dim] for dim in self._order]
        x = self._reshaped(x, shape, [(dim,) for dim in self._order])
        return x.transpose(np.argsort(self._order).tolist())

    def _reshaped(self, x: Array, shape: list[int], groups: Sequence[Dims]) -> Array:
        """Under explicit sharding, each group is spread over devices as its first dimension was."""
        sharding = self.type.sharding
        if not any(sharding.spec):
            return FRAMEWORK.reshape(x, shape)
        spec = PartitionSpec(*[sharding.spec[group[0]] if group else None for group in groups])
        sharding = sharding.update(spec=spec)
        return jax.sharding.reshard(jnp.reshape(x, shape, out_sharding=sharding), sharding)


def _spanned(dims: Dims, shape: tuple[int, ...], block: int | None) -> Dims:
    """The fewest of the last dimensions that hold whole blocks. A block of None takes them all."""
    for start in reversed(range(len(dims))):
        if block and math.prod(shape[dim] for dim in dims[start:]) % block == 0:
            return dims[start:]
    return dims
