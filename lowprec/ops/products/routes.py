"""Every product, in terms of `packed` and of the framework's own. Gradients flow through them."""

import functools
import math
from collections.abc import Callable
from typing import Any

from lowprec.arrays.fields import Blocks
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.layout import HOST
from lowprec.ops.products import experts, packed, pieces, rotated
from lowprec.ops.products.problem import Dense, Problem, read


def by_packed(
    problem: Problem, x: Any, q: QuantizedArray, bias: Any, offsets: Any, out: Any
) -> Any:
    framework = problem.framework
    if not framework.is_followed(x, bias, out):
        return packed.route_for(problem)[0](x, q, bias, offsets, out)
    if framework.name == "jax":
        from lowprec.jax.bridge import gradient as in_jax

        return in_jax.multiply(x, q, bias, offsets, problem.dtype)
    import lowprec.torch.bridge.gradient as gradient

    return gradient.multiply(x, q, bias, offsets, problem.dtype)


def multiply(a: Any, b: Any, bias: Any, offsets: Any, dtype: str) -> Any:
    if rotated.cancel(a, b):
        a, b = rotated.as_stored(a), rotated.as_stored(b)
    problem, a, b, bias, offsets, _ = read(a, b, bias, offsets, dtype)
    if problem.is_packed:
        return by_packed(problem, a, b, bias, offsets, None)
    if b.ndim == 1:
        return multiply(a, b.reshape(1, b.shape[0]).T, None, None, dtype)[..., 0]
    if isinstance(a, QuantizedArray):
        return _of_quantized(problem, a, b, bias, offsets)
    framework, inner = problem.framework, _inner_dtype(problem)
    a = framework.astype(a, inner)
    b = b.dequantize(inner) if isinstance(b, QuantizedArray) else framework.astype(b, inner)
    bias = None if bias is None else framework.astype(bias, inner)
    if offsets is not None:
        return framework.astype(experts.dense_product(framework, a, b, bias, offsets), dtype)
    product = framework.product(a.reshape(problem.tokens, a.shape[-1]), b, bias)
    return framework.astype(product, dtype).reshape(problem.shape)


def with_bias(problem: Problem, bias: Any, product_in: Callable[[str], Any]) -> Any:
    """For a product that cannot add it itself. The sum is still rounded only once."""
    if bias is None:
        return product_in(problem.dtype)
    framework, summed_in = problem.framework, "float64" if _is_double(problem) else "float32"
    total = product_in(summed_in) + framework.astype(bias, summed_in)
    return framework.astype(total, problem.dtype)


def _dense_dtypes(problem: Problem) -> list[str]:
    """With two quantized operands, the result's dtype stands in."""
    sides = [side for side in (problem.a, problem.b) if isinstance(side, Dense)]
    return [side.view.dtype for side in sides] or [problem.dtype]


def _is_double(problem: Problem) -> bool:
    return "float64" in _dense_dtypes(problem)


def _inner_dtype(problem: Problem) -> str:
    """To dequantize to. float16 might not hold the values, and few CPUs are quick at bfloat16."""
    if problem.device != HOST and {problem.dtype, *_dense_dtypes(problem)} == {"bfloat16"}:
        return "bfloat16"
    return "float64" if _is_double(problem) else "float32"


def _turned(a: QuantizedArray, b: Any, dtype: str) -> Any:
    return multiply(b.T, a.T, None, None, dtype).T


def _of_quantized(problem: Problem, a: QuantizedArray, b: Any, bias: Any, offsets: Any) -> Any:
    """Some rows of `a` at a time. Against a dense matrix it stays packed."""
    framework, columns, inner = problem.framework, b.shape[-1], _inner_dtype(problem)
    if a.ndim == 1 or (a.ndim > 2 and a.axis == -1 and Blocks.of(a.format).rows == 1):
        a = a.reshape(problem.tokens, a.shape[-1])
    is_turned = a.ndim == 2 and b.ndim == 2 and not isinstance(b, QuantizedArray)
    widest = columns if is_turned else max(columns, a.shape[-1])
    parts = pieces.spans(problem, a, 0, math.prod(a.shape[1:-1]) * widest)
    whole = a if len(parts) == 1 else a.with_scale_layout("compact")

    def work(part: slice, target: Any) -> Any:
        own = whole if len(parts) == 1 else whole[part]
        if is_turned:
            product_in = functools.partial(_turned, own, b)
            return framework.contiguous(with_bias(problem, bias, product_in))
        ends = offsets
        if offsets is not None and part.start:
            ends = experts.shifted(framework, offsets, part.start)
        return multiply(own.dequantize(inner), b, bias, ends, problem.dtype)

    product = pieces.joined(problem, (*a.shape[:-1], columns), 0, parts, work)
    return product if a.ndim == len(problem.shape) else product.reshape(problem.shape)
