"""A general product with a weight that is already quantized."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from lowprec import ops
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.layout import Shape
from lowprec.interop.jax import FRAMEWORK
from lowprec.jax.matrices import MatrixDims
from lowprec.jax.training import Layer


@dataclass(frozen=True)
class Kernel:
    """A packed weight on its way through a Flax layer, which wants the shape of a dense one.

    With `dims`, q holds the matrices `[..., outputs, inputs]` that those dimensions make.
    """

    q: QuantizedArray
    shape: Shape
    dims: MatrixDims | None = None

    def __jax_array__(self) -> Array:
        assert self.dims is None
        return jax.tree.map(jnp.asarray, self.q).dequantize()


def promote_dtype(*operands: Any, dtype: DTypeLike | None = None, inexact: bool = True) -> Any:
    """Flax's `promote_dtype`, except that a packed kernel stays packed.

    With this and lowprec's `dot_general`, a Linen layer multiplies by a `PackedKernel`, and an NNX
    layer by a `QuantizedArray`, without dequantizing it first.
    """
    operands = operands[0] if isinstance(operands[0], tuple) else operands  # As NNX gives them.
    kinds = [own.q if isinstance(own, Kernel) else own for own in operands if own is not None]
    kinds = [jnp.dtype(own.dtype) if isinstance(own, QuantizedArray) else own for own in kinds]
    dtype = jnp.result_type(*kinds, *[float] * inexact) if dtype is None else dtype
    kept = QuantizedArray | Kernel | None
    return [own if isinstance(own, kept) else jnp.asarray(own, dtype) for own in operands]


def apply(layer: Layer, x: Array, weight: QuantizedArray | Kernel) -> Array:
    kernel = weight if isinstance(weight, Kernel) else Kernel(weight, weight.shape)
    q = jax.tree.map(jnp.asarray, kernel.q)
    dense = (jax.ShapeDtypeStruct(own.shape, x.dtype) for own in (x, kernel))
    result = jax.eval_shape(layer._replace(out_sharding=None).product, *dense)
    of_x, of_w, _ = layer.matrices(x.ndim, len(kernel.shape))
    if kernel.dims not in (None, of_w):
        raise ValueError("the kernel was packed for a product over other dimensions")
    if (b := q.mT if kernel.dims else _as_matrices(q, of_w)) is None:
        return layer.product(x, q.dequantize(x.dtype))
    x = x.transpose(*of_x.batch, *of_x.rows, *of_x.columns)
    start, end = len(of_x.batch), x.ndim - len(of_x.columns)
    tokens = (math.prod(x.shape[start:end]),) if start else x.shape[:end]
    x = FRAMEWORK.reshape(x, (*x.shape[:start], *tokens, b.shape[-2]))
    y = FRAMEWORK.reshape(ops.matmul(x, b, out_dtype=result.dtype), result.shape)
    return y if layer.out_sharding is None else jax.sharding.reshard(y, layer.out_sharding)


def _as_matrices(q: QuantizedArray, dims: MatrixDims) -> QuantizedArray | None:
    """As `[..., inputs, outputs]`. None if its blocks allow no such shape."""
    is_summed = q.axis % q.ndim in dims.columns
    groups = (dims.rows, dims.columns) if is_summed else (dims.columns, dims.rows)
    sizes = [math.prod(q.shape[dim] for dim in group) for group in groups]
    try:
        q = q.transpose(*dims.batch, *groups[0], *groups[1])
        q = q.reshape(*q.shape[: len(dims.batch)], *sizes)
        return q.mT if is_summed else q
    except ValueError:
        return None
