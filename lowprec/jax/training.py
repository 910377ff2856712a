"""A general product whose forward and backward operands are cast as a recipe says."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import DotDimensionNumbers, PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from lowprec.core import dtypes
from lowprec.formats import Format
from lowprec.formats.recipes import Recipe, as_recipe
from lowprec.interop.jax import FRAMEWORK, as_bits, varying_along
from lowprec.jax.matrices import Dims, MatrixCast, MatrixDims


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    recipe: Recipe | str = "fp8-blockwise",
    seed: Array | None = None,
) -> Array:
    """`jax.lax.dot_general` of an input `lhs` and a weight `rhs`, in low precision.

    The operands of this product and of both of its gradients' are quantized as `recipe` says, in
    blocks along the dimensions that each product sums over. Give a Flax layer
    `dot_general=functools.partial(dot_general, recipe=...)`.

    A stochastic recipe draws its noise from the bits of the operands and of the gradient, so it
    needs no key. `seed`, a key, is mixed in if it is given.
    """
    recipe = as_recipe(recipe)
    if recipe.history is not None:
        raise ValueError(
            "the recipe delays its scales, but dot_general has no state to keep their history in; "
            "use 'fp8-current', or a Recipe without history"
        )
    if seed is not None and not recipe.stochastic:
        raise ValueError("seed is given, but the recipe is not stochastic, so nothing would use it")
    x, w = jnp.asarray(lhs), jnp.asarray(rhs)
    for name, array, format in (("lhs", x, recipe.input), ("rhs", w, recipe.weight)):
        if format is not None:
            dtypes.float_name(array.dtype, f"the dtype of {name}")
    numbers = tuple([tuple([tuple(map(int, dims)) for dims in pair]) for pair in dimension_numbers])
    if precision is None:  # The backward pass may be traced after the caller's setting has ended.
        precision = jax.config.jax_default_matmul_precision
    precision = tuple(precision) if isinstance(precision, list) else precision
    layer = _Layer(recipe, numbers, precision, preferred_element_type, out_sharding)
    return _apply(layer, x, w, None if seed is None else FRAMEWORK.draw_from(seed))


class _Layer(NamedTuple):
    """The arguments of `dot_general` that are no arrays, and so are static under `jit`."""

    recipe: Any
    dimension_numbers: Any
    precision: Any
    dtype: Any
    out_sharding: Any

    def product(self, x: Array, w: Array) -> Array:
        settings = self.dimension_numbers, self.precision, self.dtype
        return jax.lax.dot_general(x, w, *settings, out_sharding=self.out_sharding)

    def matrices(self, x_rank: int, w_rank: int) -> tuple[MatrixDims, MatrixDims, MatrixDims]:
        """x as tokens by inputs, w as outputs by inputs, and y as tokens by outputs."""
        (x_summed, w_summed), (x_batch, w_batch) = self.dimension_numbers
        x = MatrixDims(x_batch, _others(x_rank, x_summed + x_batch), x_summed)
        w = MatrixDims(w_batch, _others(w_rank, w_summed + w_batch), w_summed)
        dims = tuple(range(len(x_batch) + len(x.rows) + len(w.rows)))
        start, end = len(x_batch), len(x_batch) + len(x.rows)
        return x, w, MatrixDims(dims[:start], dims[start:end], dims[end:])


def _others(rank: int, dims: Dims) -> Dims:
    return tuple([dim for dim in range(rank) if dim not in dims])


def _cast(x: Array, matrix: MatrixDims, format: Format | None, key: Array | None = None) -> Array:
    return x if format is None else MatrixCast.of(x, matrix, format).fake_quantize(x, key)


@functools.partial(jax.jit, static_argnums=0)
def _apply(layer: _Layer, x: Array, w: Array, draw: Array | None) -> Array:
    # A gradient must vary over the devices of a `shard_map` just as its value does.
    leaves = jax.tree.leaves((x, w, draw))
    varying = frozenset().union(*[jax.typeof(leaf).manual_axis_type.varying for leaf in leaves])
    x, w = varying_along(x, varying), varying_along(w, varying)
    layer.product(x, w)  # Never run, but JAX checks the dimension numbers.
    if layer.recipe.gradient is None:
        return _forward(layer, x, w, draw)
    return _with_cast_gradients(layer, x, w, draw)


def _forward(layer: _Layer, x: Array, w: Array, draw: Array | None) -> Array:
    """JAX's own gradient of this passes straight through the casts, and uses what they gave."""
    of_x, of_w, _ = layer.matrices(x.ndim, w.ndim)
    return layer.product(_cast(x, of_x, layer.recipe.input), _cast(w, of_w, layer.recipe.weight))


_with_cast_gradients = jax.custom_vjp(_forward, nondiff_argnums=(0,))


def _save(layer: _Layer, x: Array, w: Array, draw: Array | None) -> tuple[Array, Any]:
    """The input is kept quantized, and the weight as it is unless one cast serves both ways."""
    recipe, (of_x, of_w, _) = layer.recipe, layer.matrices(x.ndim, w.ndim)
    kept, x_cast, entropy = x, None, []
    if recipe.input is not None:
        x_cast = MatrixCast.of(x, of_x.T, recipe._column_format("input"))
        kept = x_cast.quantize(x)
    if recipe.stochastic:
        entropy = [_fingerprint(x), _fingerprint(w), *([] if draw is None else draw[:2])]
    weight = _cast(w, of_w, recipe.weight)
    y = layer.product(_cast(x, of_x, recipe.input), weight)
    return y, (kept, x_cast, w if _has_direction(recipe.weight) else weight, entropy)


def _has_direction(format: Format | None) -> bool:
    """Whether a matrix gets other values when it is cast along its other axis."""
    scheme = format and format._scheme
    return bool(scheme and (scheme.hadamard or not (scheme.is_square or scheme.is_per_tensor)))


def _gradients(layer: _Layer, saved: Any, dy: Array) -> tuple[Array, Array, None]:
    (x, x_cast, w, entropy), recipe = saved, layer.recipe
    x = x if x_cast is None else x_cast.dequantize(x)
    _, of_w, of_y = layer.matrices(x.ndim, w.ndim)
    keys = [None, None]
    if recipe.stochastic:
        entropy = [*entropy, _fingerprint(dy)]
        keys = jax.random.split(functools.reduce(jax.random.fold_in, entropy, jax.random.key(0)))
    w = _cast(w, of_w.T, recipe.weight) if _has_direction(recipe.weight) else w
    _, transpose = jax.vjp(layer.product, x, w)
    dx, _ = transpose(_cast(dy, of_y, recipe.gradient, keys[0]))
    _, dw = transpose(_cast(dy, of_y.T, recipe._column_format("gradient"), keys[1]))
    return dx, dw, None


def _fingerprint(x: Array) -> Array:
    """32 bits that change with x. A sum of integers is the same however x is sharded."""
    bits = as_bits(x.astype(np.float32))
    bits = (bits ^ bits >> 15) * np.uint32(0x9E3779B1)  # Or changes would often cancel.
    return (bits ^ bits >> 15).sum(dtype=np.uint32)


_with_cast_gradients.defvjp(_save, _gradients)
