"""The gradients of a dense x by packed weights, and of a bias, in JAX."""

import functools
from typing import Any, TypeAlias

import jax

from lowprec.arrays.quantized import QuantizedArray
from lowprec.interop.jax import FRAMEWORK, gathered, varying_along
from lowprec.ops.products import experts, routes
from lowprec.ops.products.problem import Problem, read

_Optional: TypeAlias = jax.Array | None


def multiply(problem: Problem, inputs: list[jax.Array]) -> jax.Array:
    """A gradient must be spread over devices as its value is, so both are spread as the product."""
    x, q, bias, offsets = problem.operands(inputs)
    varying = frozenset().union(*[jax.typeof(leaf).manual_axis_type.varying for leaf in inputs])
    x, bias = jax.tree.map(lambda array: varying_along(gathered(array), varying), (x, bias))
    return _multiply(x, q, bias, offsets, problem.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _multiply(
    x: jax.Array, q: QuantizedArray, bias: _Optional, offsets: _Optional, dtype: str
) -> jax.Array:
    return routes.compute(x, q, bias, offsets, dtype)


def _forward(
    x: jax.Array, q: QuantizedArray, bias: _Optional, offsets: _Optional, dtype: str
) -> tuple[Any, Any]:
    # Only the dtype and the shape of x are needed, and an empty array carries those.
    like_x = None if isinstance(x, QuantizedArray) else jax.numpy.zeros((0, *x.shape), x.dtype)
    return _multiply(x, q, bias, offsets, dtype), (like_x, q, bias, offsets)


def _backward(dtype: str, saved: Any, gradient: Any) -> tuple[Any, None, Any, None]:
    like_x, q, bias, offsets = saved
    of_x = of_bias = None
    if like_x is not None:
        problem, inputs, _ = read(gradient, q.mT, None, offsets, like_x.dtype)
        of_x, shape = multiply(problem, inputs), like_x.shape[1:]
        if problem.is_broadcast:
            spread = [dim for dim in range(-of_x.ndim, 0) if dim < -len(shape) or shape[dim] == 1]
            of_x = of_x.sum(spread).reshape(shape)
    if bias is not None:
        of_bias = experts.bias_gradient(FRAMEWORK, gradient, bias.ndim, bias.dtype.name, offsets)
    return of_x, None, of_bias, None


_multiply.defvjp(_forward, _backward)
