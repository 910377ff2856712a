"""A dense x by a quantized `[K, N]` or `[E, K, N]`, with no gradient."""

import functools
from collections.abc import Callable
from typing import Any

from lowprec import dispatch, kernels
from lowprec.core.dtypes import itemsize
from lowprec.core.layout import HOST, View, row_stride
from lowprec.core.operations import Multiply
from lowprec.dispatch import Request
from lowprec.dispatch.caching import SIGNATURES
from lowprec.products import experts, pieces, rotated
from lowprec.products.problem import Dense, Problem, read
from lowprec.quantized import QuantizedArray
from lowprec.results.placement import Placement

# Of x, the weights, any bias, any offsets, and any `out`, which it may or may not fill.
Route = Callable[[Any, QuantizedArray, Any, Any, Any], Any]


def multiply(x: Any, q: QuantizedArray, bias: Any, offsets: Any, dtype: str) -> Any:
    problem, *arrays = read(x, q, bias, offsets, dtype)
    return route_for(problem)(*arrays)


@functools.lru_cache(SIGNATURES)
def route_for(problem: Problem) -> Route:
    assert isinstance(problem.a, Dense) and isinstance(problem.b, Placement)
    x, q, framework = problem.a.view, problem.b, problem.framework
    if q.header.format.hadamard:
        return functools.partial(rotated.multiply, multiply, problem)
    operation, dtype = _operation(problem, x, q), _dense_dtype(problem, x, q)
    if problem.device == HOST or problem.offsets or not framework.has_quick_product:
        return _OnCodes(problem, x, operation)
    tokens = problem.tokens if dtype in ("bfloat16", "float16") else 0  # float32 never catches up.
    if kernels.is_quicker_packed(operation, tokens, x.shape[-1], kernels.gpu_of(problem.device)):
        return _OnCodes(problem, x, operation)
    return functools.partial(_on_values, problem, dtype)


def _operation(problem: Problem, x: View, q: Placement) -> Multiply:
    header, given = q.header, []
    if problem.bias:
        given.append(("bias", problem.bias.view.dtype))
    if problem.offsets:
        given.append(("offsets", experts.ends_dtype(itemsize(problem.offsets.view.dtype))))
    stored = header.format._scheme, header.axis, header.scale_layout
    is_bias_stacked = problem.bias is not None and len(problem.bias.shape) == 2
    return Multiply(*stored, x.dtype, problem.dtype, q.stacked_dims, tuple(given), is_bias_stacked)


class _OnCodes:
    """The backend's own product, which reads the codes as they are stored."""

    def __init__(self, problem: Problem, x: View, operation: Multiply) -> None:
        self._framework = problem.framework
        self._copies_x = problem.device != HOST and row_stride(x.shape, x.strides) is None
        self._copies_bias = problem.bias is not None and not problem.bias.view.is_contiguous
        self._fills_out = problem.out is not None and problem.out.view.is_contiguous
        shape = (*problem.b.shape[:-2], *x.shape, problem.b.shape[-1])
        request = Request(operation, shape, () if self._copies_x else (x.strides,))
        self._call = dispatch.prepare(problem.framework, problem.device, [request])
        ends = problem.offsets and problem.offsets.view
        keeps_ends = not ends or (ends.is_contiguous and ("offsets", ends.dtype) in operation.given)
        # The call itself, where it takes the operands just as they come.
        is_plain = keeps_ends and not (self._copies_x or self._copies_bias)
        self.plain_call = self._call if is_plain else None

    def __call__(self, x: Any, q: QuantizedArray, bias: Any, offsets: Any, out: Any) -> Any:
        framework = self._framework
        inputs = [framework.contiguous(x) if self._copies_x else x, *q._arrays]
        if bias is not None:
            inputs.append(framework.contiguous(bias) if self._copies_bias else bias)
        if offsets is not None:
            inputs.append(framework.contiguous(experts.as_ends(framework, offsets)))
        return self._call.run(inputs, [out] if self._fills_out else None)[0]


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
