"""The gradient of a dense x by packed weights, in JAX."""

import functools
from typing import Any

import jax

from lowprec.arrays.quantized import QuantizedArray
from lowprec.interop.jax import FRAMEWORK, gathered, varying_along
from lowprec.ops.products import experts, packed


def multiply(x: Any, q: QuantizedArray, bias: Any, offsets: Any, dtype: str) -> Any:
    """A gradient must be spread over devices as its value is, so both are spread as the product."""
    leaves = jax.tree.leaves((x, q, bias, offsets))
    varying = frozenset().union(*[jax.typeof(leaf).manual_axis_type.varying for leaf in leaves])
    x, bias = jax.tree.map(lambda array: varying_along(gathered(array), varying), (x, bias))
    return _multiply(x, q, bias, offsets, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _multiply(x: Any, q: QuantizedArray, bias: Any, offsets: Any, dtype: str) -> Any:
    return packed.multiply(x, q, bias, offsets, dtype)


def _forward(x: Any, q: QuantizedArray, bias: Any, offsets: Any, dtype: str) -> tuple[Any, Any]:
    # Only the dtype of x is needed, and an empty array carries that.
    return _multiply(x, q, bias, offsets, dtype), (jax.numpy.zeros(0, x.dtype), q, bias, offsets)


def _backward(dtype: str, saved: Any, gradient: Any) -> tuple[Any, None, Any, None]:
    like_x, q, bias, offsets = saved
    of_x, of_bias = multiply(gradient, q.mT, None, offsets, like_x.dtype.name), None
    if bias is not None:
        of_bias = experts.bias_gradient(FRAMEWORK, gradient, bias.ndim, bias.dtype.name, offsets)
    return of_x, None, of_bias, None


_multiply.defvjp(_forward, _backward)
