"""An operand of a general product, cast as the matrix that a linear layer would have."""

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
from lowprec.arrays.quantized import QuantizedArray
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

    @property
    def T(self) -> "MatrixDims":
        return MatrixDims(self.batch, self.columns, self.rows)


@jax.tree_util.register_static
@dataclass(frozen=True)
class MatrixCast:
    """Casts arrays of one type, with blocks along the rows of a matrix that they hold.

    The values are those of flattening the array to that matrix. But only dimensions that a block
    spans are joined, and few are moved: XLA would copy the array, or send it between devices.
    """

    type: Any
    format: Format
    batch_dims: int
    groups: tuple[Dims, ...]  # The dimensions that become each of those of the array that is cast.
    axis: int

    @classmethod
    def of(cls, like: Array, matrix: MatrixDims, format: Format) -> "MatrixCast":
        scheme, shape = format._scheme, like.shape
        along = _spanned(matrix.columns, shape, span_of(scheme))
        across = _spanned(matrix.rows, shape, scheme.block_rows)
        alone = [(dim,) for dim in (*matrix.rows, *matrix.columns) if dim not in (*along, *across)]
        if scheme.is_square:
            groups = sorted(alone) + sorted([across, along])
        else:
            groups = sorted([*alone, across, along])
        axis, batch = groups.index(along) - len(groups), [(dim,) for dim in matrix.batch]
        return cls(jax.typeof(like), format, len(batch), (*batch, *groups), axis)

    @property
    def _order(self) -> list[int]:
        return [dim for group in self.groups for dim in group]

    def fake_quantize(self, x: Array, key: Array | None = None) -> Array:
        """Stochastically if there is a key, and then with no gradient."""
        x, format, dims = self._grouped(x), self.format, self.batch_dims
        if key is None:
            return self._ungrouped(ops.fake_quantize(x, format, axis=self.axis, batch_dims=dims))
        view, axes = FRAMEWORK.describe(x), (self.axis,)
        cast = plan_cast(FRAMEWORK, view, format, axes, "compact", _NOISE, view, dims)
        call = RecordedCall([cast.request], is_noise_local=True)
        return self._ungrouped(call.run([x, FRAMEWORK.draw_from(key)], numbers=[0])[0])

    def quantize(self, x: Array) -> QuantizedArray:
        return ops.quantize(
            self._grouped(x), self.format, axis=self.axis, batch_dims=self.batch_dims
        )

    def dequantize(self, q: QuantizedArray) -> Array:
        return self._ungrouped(ops.dequantize(q))

    def _grouped(self, x: Array) -> Array:
        shape = [math.prod(x.shape[dim] for dim in group) for group in self.groups]
        return self._reshaped(x.transpose(self._order), shape, self.groups)

    def _ungrouped(self, x: Array) -> Array:
        shape = [self.type.shape[dim] for dim in self._order]
        x = self._reshaped(x, shape, [(dim,) for dim in self._order])
        return x.transpose(np.argsort(self._order).tolist())

    def _reshaped(self, x: Array, shape: list[int], groups: Sequence[Dims]) -> Array:
        """Under explicit sharding, each group is spread over devices as its first dimension was."""
        sharding = self.type.sharding
        if not any(sharding.spec):
            return x.reshape(shape)
        spec = PartitionSpec(*[sharding.spec[group[0]] if group else None for group in groups])
        sharding = sharding.update(spec=spec)
        return jax.sharding.reshard(jnp.reshape(x, shape, out_sharding=sharding), sharding)


def _spanned(dims: Dims, shape: tuple[int, ...], block: int | None) -> Dims:
    """The fewest of the last dimensions that hold whole blocks. A block of None takes them all."""
    for start in reversed(range(len(dims))):
        if block and math.prod(shape[dim] for dim in dims[start:]) % block == 0:
            return dims[start:]
    return dims
