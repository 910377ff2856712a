"""The derivatives of a dense x by packed weights, and of a bias, in JAX."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from lowprec.arrays.quantized import QuantizedArray
from lowprec.interop.jax import FRAMEWORK, varying_along
from lowprec.jax.bridge.linear import linear
from lowprec.ops.products import experts, routes
from lowprec.ops.products.problem import Problem, read

_Optional: TypeAlias = jax.Array | None


def multiply(problem: Problem, inputs: list[jax.Array]) -> jax.Array:
    x, q, bias, offsets = problem.operands(inputs)
    return _multiply(*varying_alike((x, bias), inputs), q, offsets, problem.dtype)


def varying_alike(tree: Any, leaves: Any) -> Any:
    """A gradient must vary over the devices of a `shard_map` just as its value does."""
    axes = [jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(leaves)]
    return jax.tree.map(lambda array: varying_along(array, frozenset().union(*axes)), tree)


def typed_as(array: jax.Array, type: Any) -> jax.Array:
    """With that dtype, and any explicit sharding."""
    array = array.astype(type.dtype)
    is_explicit = type.sharding.mesh.explicit_axes
    return jax.sharding.reshard(array, type.sharding) if is_explicit else array


def given(tangent: Any) -> Any:
    return None if isinstance(tangent, SymbolicZero | QuantizedArray) else tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _multiply(
    x: jax.Array, bias: _Optional, q: QuantizedArray, offsets: _Optional, dtype: str
) -> jax.Array:
    return routes.compute(x, q, bias, offsets, dtype)


@functools.partial(_multiply.defjvp, symbolic_zeros=True)
def _tangent(dtype: str, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, _, q, offsets = primals
    y, changes = _multiply(*primals, dtype), tuple(map(given, tangents[:2]))
    (of_x, of_bias), of_y = jax.tree.map(jax.typeof, changes), jax.typeof(y)
    if of_x is None and of_bias is None:
        return y, jnp.zeros_like(y)
    x_shape = x.shape

    def forward(constants: Any, changes: Any) -> jax.Array:
        (q, offsets), (dx, bias) = constants, changes
        dx = jnp.zeros(x_shape, dtype) if dx is None else dx
        return typed_as(routes.compute(dx, q, bias, offsets, dtype), of_y)

    def backward(constants: Any, gradient: jax.Array) -> list[jax.Array]:
        (q, offsets), found = constants, []
        if of_x is not None:
            problem, inputs, _ = read(gradient, q.mT, None, offsets, of_x.dtype)
            dx, shape = multiply(problem, inputs), of_x.shape
            if problem.is_broadcast:
                spread = [dim for dim in range(-dx.ndim, 0) if dim < -len(shape) or shape[dim] == 1]
                dx = dx.sum(spread).reshape(shape)
            found.append(typed_as(dx, of_x))
        if of_bias is not None:
            settings = of_bias.ndim, of_bias.dtype.name, offsets
            with jax.numpy_rank_promotion("allow"):
                found.append(
                    typed_as(experts.bias_gradient(FRAMEWORK, gradient, *settings), of_bias)
                )
        return found

    return y, linear(forward, backward, (q, offsets), changes, of_y)
