"""A dense x by a quantized `[K, N]` or `[E, K, N]`, with no gradient."""

import functools
from collections.abc import Callable
from typing import Any

from lowprec import dispatch, kernels
from lowprec.arrays.placement import Placement
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.dtypes import itemsize
from lowprec.core.layout import HOST, View, row_stride
from lowprec.core.operations import Multiply
from lowprec.dispatch import Call, Request
from lowprec.dispatch.caching import SIGNATURES
from lowprec.ops.products import experts, pieces, rotated
from lowprec.ops.products.problem import Dense, Problem, read

# Of x, the weights, any bias, any offsets, and any `out`, which it may or may not fill.
Route = Callable[[Any, QuantizedArray, Any, Any, Any], Any]


def multiply(x: Any, q: QuantizedArray, bias: Any, offsets: Any, dtype: str) -> Any:
    problem, *arrays = read(x, q, bias, offsets, dtype)
    return route_for(problem)[0](*arrays)


@functools.lru_cache(SIGNATURES)
def route_for(problem: Problem) -> tuple[Route, Call | None]:
    """With the backend's call, if all that the route does is to hand that the operands."""
    assert isinstance(problem.a, Dense) and isinstance(problem.b, Placement)
    x, q, framework = problem.a.view, problem.b, problem.framework
    if q.header.format.hadamard:
        return functools.partial(rotated.multiply, multiply, problem), None
    operation, dtype = _operation(problem, x, q), _dense_dtype(problem, x, q)
    if problem.device != HOST and framework.has_quick_product and not problem.offsets:
        tokens = problem.tokens * (dtype in ("bfloat16", "float16"))  # float32 never catches up.
        gpu = kernels.gpu_of(problem.device)
        if not kernels.is_quicker_packed(operation, tokens, x.shape[-1], gpu):
            return functools.partial(_on_values, problem, dtype), None
    return _on_codes(problem, x, operation)


def _operation(problem: Problem, x: View, q: Placement) -> Multiply:
    header, given = q.header, []
    if problem.bias:
        given.append(("bias", problem.bias.view.dtype))
    if problem.offsets:
        given.append(("offsets", experts.ends_dtype(itemsize(problem.offsets.view.dtype))))
    stored = header.format._scheme, header.axis, header.scale_layout
    is_bias_stacked = problem.bias is not None and len(problem.bias.shape) == 2
    return Multiply(*stored, x.dtype, problem.dtype, q.stacked_dims, tuple(given), is_bias_stacked)


def _on_codes(problem: Problem, view: View, operation: Multiply) -> tuple[Route, Call | None]:
    """The backend's own product, which reads the codes as they are stored."""
    framework, ends = problem.framework, problem.offsets and problem.offsets.view
    copies_x = problem.device != HOST and row_stride(view.shape, view.strides) is None
    copies_bias = problem.bias is not None and not problem.bias.view.is_contiguous
    copies_ends = ends and not (ends.is_contiguous and ("offsets", ends.dtype) in operation.given)
    fills_out = problem.out is not None and problem.out.view.is_contiguous
    shape = (*problem.b.shape[:-2], *view.shape, problem.b.shape[-1])
    request = Request(operation, shape, () if copies_x else (view.strides,))
    call = dispatch.prepare(framework, problem.device, [request])

    def route(x: Any, q: QuantizedArray, bias: Any, offsets: Any, out: Any) -> Any:
        inputs = [framework.contiguous(x) if copies_x else x, *q._arrays]
        if bias is not None:
            inputs.append(framework.contiguous(bias) if copies_bias else bias)
        if offsets is not None:
            inputs.append(framework.contiguous(experts.as_ends(framework, offsets)))
        return call.run(inputs, [out] if fills_out else None)[0]

    return route, None if copies_x or copies_bias or copies_ends else call


def _dense_dtype(problem: Problem, x: View, q: Placement) -> str:
    """In which the framework could multiply. float16 holds only weights that came from it."""
    if x.dtype == problem.dtype and (x.dtype != "float16" or q.header.dtype == "float16"):
        return x.dtype
    return "float64" if x.dtype == "float64" else "float32"


def _on_values(
    problem: Problem, dtype: str, x: Any, q: QuantizedArray, bias: Any, offsets: None, out: Any
) -> Any:
    """The framework's own product, on some dequantized columns at a time."""
    framework, (length, columns) = problem.framework, q.shape
    x = framework.astype(framework.backed(x), dtype).reshape(problem.tokens, length)
    bias = None if bias is None else framework.astype(framework.backed(bias), dtype)
    parts = pieces.spans(problem, q, -1, length)
    q = q if len(parts) == 1 else q.with_scale_layout("compact")

    def work(part: slice, target: Any) -> Any:
        own = q if len(parts) == 1 else q[:, part]
        weights = own.T.dequantize(dtype).T if own.axis == -2 else own.dequantize(dtype)
        own_bias = None if bias is None else bias[part]
        target = target if dtype == problem.dtype else None
        product = framework.product(x, weights, own_bias, target)
        return framework.astype(product, problem.dtype)

    product = pieces.joined(problem, (problem.tokens, columns), 1, parts, work)
    return framework.detached(product.reshape(problem.shape))
