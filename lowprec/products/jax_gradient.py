"""The gradient of a dense x by packed weights, in JAX."""

import functools
from typing import Any

import jax

from lowprec.interop.jax import FRAMEWORK
from lowprec.products import experts, packed
from lowprec.quantized import QuantizedArray


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def multiply(x: Any, q: QuantizedArray, bias: Any, offsets: Any, dtype: str) -> Any:
    return packed.multiply(x, q, bias, offsets, dtype)


def _forward(x: Any, q: QuantizedArray, bias: Any, offsets: Any, dtype: str) -> tuple[Any, Any]:
    # Only the dtype of x is needed, and an empty array carries that.
    return multiply(x, q, bias, offsets, dtype), (jax.numpy.zeros(0, x.dtype), q, bias, offsets)


def _backward(dtype: str, saved: Any, gradient: Any) -> tuple[Any, None, Any, None]:
    like_x, q, bias, offsets = saved
    of_x, of_bias = multiply(gradient, q.mT, None, offsets, like_x.dtype.name), None
    if bias is not None:
        of_bias = experts.bias_gradient(FRAMEWORK, gradient, bias.ndim, bias.dtype.name, offsets)
    return of_x, None, of_bias, None


multiply.defvjp(_forward, _backward)
