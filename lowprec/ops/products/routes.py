"""The route table: for each problem, the first route that takes it gives its call.

A route ends in a `Multiply` operation or in the framework's own product, or else it restates the
problem as simpler ones. Gradients flow through those.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from lowprec import cpu, kernels, registry
from lowprec.arrays.placement import Header, Placement
from lowprec.arrays.prefix import Prefix
from lowprec.arrays.quantized import QuantizedArray, in_layout, wrap
from lowprec.core.layout import HOST, View
from lowprec.core.types import Array
from lowprec.dispatch import SIGNATURES, Call
from lowprec.formats.base import Format, unrotated
from lowprec.interop import Framework
from lowprec.ops.products import experts, pieces, scaled, stored
from lowprec.ops.products.problem import Dense, Problem, read
from lowprec.ops.values import rotate

Operand = Array | QuantizedArray
_MOST_DECODED_ONCE = 1 << 24  # Values of b, on the host. In float32 they take 64 MiB.
_LARGE = 4096


def run(problem: Problem, inputs: list[Array], out: Array | None = None) -> Any:
    """The product, with its gradient. It may or may not be written to `out`."""
    framework = problem.framework
    if problem.has_own_gradient:
        bias = problem.bias and inputs[-2 if problem.offsets else -1]
        if framework.is_followed(inputs[0], bias, out):
            return registry.bridge(framework.name).multiply(problem, inputs)
    outputs: Any = [out] if problem.fills_out else None
    return (problem.call or call_for(problem)).run(inputs, outputs)[0]


def multiply(a: Operand, b: Operand, bias: Array | None, offsets: Array | None, dtype: str) -> Any:
    return run(*read(a, b, bias, offsets, dtype))


def compute(a: Operand, b: Operand, bias: Array | None, offsets: Array | None, dtype: str) -> Any:
    """The same with no gradient."""
    problem, inputs, _ = read(a, b, bias, offsets, dtype)
    return call_for(problem).run(inputs)[0]


def call_for(problem: Problem) -> Call:
    if problem.call is None:
        problem.call = next(filter(None, (route(problem) for route in _ROUTES)))
    return problem.call


class _Composite(Call):
    """A function of a, b, the bias and the offsets. It gives a new array, and fills no output."""

    def __init__(self, problem: Problem, function: Callable[..., Array]) -> None:
        self._problem, self._function = problem, function

    def run(self, inputs: Sequence[Array], outputs: Any = None, numbers: Any = ()) -> list[Array]:
        problem, framework = self._problem, self._problem.framework
        operands = problem.operands(inputs)
        if problem.is_packed:
            return [self._function(*operands)]
        for operand in operands:
            if operand is not None and not isinstance(operand, QuantizedArray):
                framework.backed(operand)
        with framework.selecting(problem.device):
            product = self._function(*operands)
        # Autograd would not let a caller change a view in place.
        return [framework.detached(product) if problem.is_of_results else product]


def _as_column(problem: Problem) -> Call | None:
    """A vector b is a matrix of one column."""

    def product(a: Operand, b: Operand, *_: None) -> Array:
        return multiply(a, b.reshape(1, b.shape[0]).T, None, None, problem.dtype)[..., 0]

    return _Composite(problem, product) if len(problem.b.shape) == 1 else None


def _as_row(problem: Problem) -> Call | None:
    """By a stack of matrices, a vector a is a matrix of one row."""

    def product(a: Operand, b: Operand, bias: Array | None, _: None) -> Array:
        return multiply(a.reshape(1, a.shape[0]), b, bias, None, problem.dtype)[..., 0, :]

    is_vector = len(problem.a.shape) == 1 and problem.is_broadcast
    return _Composite(problem, product) if is_vector else None


def _recorded(problem: Problem) -> Call | None:
    """A tracer's sizes may be symbols, so it records one step, which is routed when it runs."""
    if not (problem.framework.is_traced and (problem.is_packed or problem.is_of_results)):
        return None
    return registry.bridge(problem.framework.name).RecordedProduct(problem)


def obstacle(problem: Problem) -> str | None:
    """Why the tensor cores cannot take two results as they are, or None if they can."""
    a, b = problem.a, problem.b
    assert isinstance(a, Placement) and isinstance(b, Placement)
    if a.header.axis != -1 or b.header.axis != -2:
        return "both must be quantized along their last axis"
    if problem.wholes[1]:
        return "b is the first rows of longer matrices"
    runs = a.header.scheme.hadamard, b.header.scheme.hadamard
    if runs[0] != runs[1] or (runs[0] and problem.divides_length):
        return "their rotations do not cancel"
    if problem.dtype == "float64":
        return "out_dtype must be bfloat16, float16 or float32"
    if _has_own_kernel(problem):
        return kernels.obstacle_to_both(problem.operation(), problem.task_shape)
    return scaled.obstacle(problem)


@functools.lru_cache(SIGNATURES)
def has_quick_product(
    framework: Framework, device: int, a: Format, b: Format, is_grouped: bool = False
) -> bool:
    """Whether large results in these formats multiply faster there than their values would."""
    shapes = (_LARGE, _LARGE), (*[1] * is_grouped, _LARGE, _LARGE)
    left, right = (
        Placement(Header.of(format, "bfloat16", shape, axis, "compact"), shape, framework, device)
        for format, shape, axis in zip((a, b), shapes, (-1, -2), strict=True)
    )
    offsets = Dense(framework, View("int32", (1,), (1,), device)) if is_grouped else None
    problem = Problem(framework, left, right, None, offsets, None, None)
    if device == HOST:
        return not cpu.why_not_compiled() and cpu.is_in_integers(problem.operation())
    return _both_as_stored(problem) is not None


def _has_own_kernel(problem: Problem) -> bool:
    return problem.device != HOST and kernels.gpu_of(problem.device).has_warpgroups


def native_call(problem: Problem) -> Call:
    """For two results that have no `obstacle`."""
    if _has_own_kernel(problem):
        return stored.call_for(problem)
    if not problem.bias:
        return scaled.ScaledCall(problem)

    def product(a: Operand, b: Operand, bias: Array, _: None) -> Array:
        return _with_bias(problem, bias, functools.partial(multiply, a, b, None, None))

    return _Composite(problem, product)


def _both_as_stored(problem: Problem) -> Call | None:
    if not isinstance(problem.a, Placement) or not problem.is_of_results:
        return None
    if problem.device == HOST and _host_takes_both(problem):
        return stored.call_for(problem)
    if obstacle(problem):
        return None
    if _has_own_kernel(problem) and not problem.divides_length:
        gpu = kernels.gpu_of(problem.device)
        if not kernels.is_quicker_packed(problem.operation(), problem.task_shape, gpu):
            return None
    return native_call(problem)


def _host_takes_both(problem: Problem) -> bool:
    """The NumPy backend dequantizes all of a, so it takes only what other routes do E times."""
    a, b = problem.a, problem.b
    assert isinstance(a, Placement) and isinstance(b, Placement)
    if a.header.axis != -1 or b.header.axis < -2 or problem.dtype == "float64":
        return False
    is_rotated = a.header.scheme.hadamard or b.header.scheme.hadamard
    return problem.divides_length or not (is_rotated or cpu.why_not_compiled())


def _rotations_cancel(problem: Problem) -> Call | None:
    """Rotating both operands alike along K leaves their product as it is."""
    a, b = problem.a, problem.b
    if not (isinstance(a, Placement) and isinstance(b, Placement)) or problem.divides_length:
        return None
    run = a.header.format.hadamard
    if not run or (a.header.axis, b.header.axis, b.header.format.hadamard) != (-1, -2, run):
        return None
    plain = [_unrotated(a), _unrotated(b)]

    def product(a: QuantizedArray, b: QuantizedArray, bias: Any, offsets: Any) -> Array:
        left, right = map(_placed_as, plain, (a, b))
        return multiply(left, right, bias, offsets, problem.dtype)

    return _Composite(problem, product)


def _a_in_pieces(problem: Problem) -> Call | None:
    """Some rows of a quantized a at a time. By a dense b it stays packed, as `b.T @ a.T`."""
    if not isinstance(problem.a, Placement):
        return None
    framework, (*_, length, columns) = problem.framework, problem.b.shape
    inner, is_turned = _inner_dtype(problem), not problem.is_of_results and not problem.offsets
    is_whole = problem.is_broadcast or problem.divides_length  # Its rows are not the product's.
    decodes_b = problem.is_of_results and problem.device == HOST and not problem.bias
    decodes_b = decodes_b and len(problem.b.shape) == 2 and length * columns <= _MOST_DECODED_ONCE

    def of_rows(a: QuantizedArray, b: Any, bias: Any, offsets: Any) -> Array:
        if is_turned and (a.ndim == 2 or is_whole):

            def turned(dtype: str) -> Array:
                return multiply(b.swapaxes(-1, -2), a.mT, None, None, dtype).swapaxes(-1, -2)

            return framework.contiguous(_with_bias(problem, bias, turned))
        if isinstance(b, QuantizedArray):
            return multiply(a.dequantize(inner), b, bias, offsets, problem.dtype)
        return _dense_product(problem, a.dequantize(inner), b, bias, offsets)

    def product(a: QuantizedArray, b: Any, bias: Any, offsets: Any) -> Array:
        if a.ndim == 1 or (a.ndim > 2 and a.axis == -1 and not a._header.scheme.is_square):
            a = a.reshape(problem.tokens, length)
        widest = columns if is_turned and a.ndim == 2 else max(columns, length)
        parts = pieces.spans(problem, a, 0, math.prod(a.shape[1:-1]) * widest)
        whole = a if len(parts) == 1 else in_layout(a, "compact")
        b = b.dequantize(inner) if decodes_b else b

        def work(part: slice, target: Any) -> Array:
            is_shifted = offsets is not None and part.start
            ends = experts.shifted(framework, offsets, part.start) if is_shifted else offsets
            return of_rows(whole if len(parts) == 1 else whole[part], b, bias, ends)

        joined = pieces.joined(problem, (*a.shape[:-1], columns), 0, parts, work)
        return joined if a.ndim == len(problem.shape) else joined.reshape(problem.shape)

    return _Composite(problem, of_rows if is_whole else product)


def _b_dequantized(problem: Problem) -> Call | None:
    """Where no kernel can read its codes, all of b is dequantized."""

    def product(x: Array, b: QuantizedArray, bias: Any, offsets: Any) -> Array:
        return _dense_product(problem, x, b.dequantize(_inner_dtype(problem)), bias, offsets)

    return None if problem.is_packed else _Composite(problem, product)


def _rotated(problem: Problem) -> Call | None:
    """Along K, x is rotated to meet the weights. Along N, the product is rotated back."""
    assert isinstance(problem.a, Dense) and isinstance(problem.b, Placement)
    if not (run := problem.b.header.format.hadamard):
        return None
    framework, dtype, plain = problem.framework, problem.dtype, _unrotated(problem.b)
    # float16 might overflow, and bfloat16 rounds no more than such a result will.
    is_narrow = problem.device != HOST and problem.a.view.dtype == dtype == "bfloat16"

    def product(x: Array, q: QuantizedArray, bias: Array | None, offsets: Array | None) -> Array:
        q = _placed_as(plain, q)
        if q.axis == -2:
            x = rotate(framework, x, run, "bfloat16" if is_narrow else "float32")
            return compute(x, q, bias, offsets, dtype)
        rotated = compute(x, q, None, offsets, "float32")
        restored = functools.partial(rotate, framework, rotated, run, is_inverse=True)
        with framework.selecting(problem.device):
            bias = None if bias is None else framework.astype(framework.backed(bias), "float32")
            if bias is not None and offsets is not None:
                bias = experts.bias_of_rows(framework, bias, offsets, problem.tokens)
            return _with_bias(problem, bias, restored)

    return _Composite(problem, product)


def _b_in_pieces(problem: Problem) -> Call | None:
    """With enough tokens, the framework's own product on some dequantized columns at a time."""
    framework, operation = problem.framework, problem.operation()
    if problem.device == HOST or not framework.has_gpu_product or len(problem.b.shape) > 2:
        return None
    (length, columns), inner = problem.b.shape, operation.dtype
    # float16 holds only weights that came from it.
    if inner != problem.dtype or (inner == "float16" != operation.b.dtype):
        inner = "float64" if inner == "float64" else "float32"
    if kernels.is_quicker_packed(operation, problem.task_shape, kernels.gpu_of(problem.device)):
        return None

    def product(x: Array, q: QuantizedArray, bias: Array | None, _: None) -> Array:
        x = framework.astype(framework.backed(x), inner).reshape(problem.tokens, length)
        bias = None if bias is None else framework.astype(framework.backed(bias), inner)
        parts = pieces.spans(problem, q, -1, length)
        q = q if len(parts) == 1 else in_layout(q, "compact")

        def work(part: slice, target: Array | None) -> Array:
            own = q if len(parts) == 1 else q[:, part]
            weights = own.T.dequantize(inner).T if own.axis == -2 else own.dequantize(inner)
            own_bias = None if bias is None else bias[part]
            target = target if inner == problem.dtype else None
            return framework.astype(framework.product(x, weights, own_bias, target), problem.dtype)

        joined = pieces.joined(problem, (problem.tokens, columns), 1, parts, work)
        return framework.detached(joined.reshape(problem.shape))

    return _Composite(problem, product)


_ROUTES: Sequence[Callable[[Problem], Call | None]] = (
    _as_column,
    _as_row,
    _recorded,
    _both_as_stored,
    _rotations_cancel,
    _a_in_pieces,
    _b_dequantized,
    _rotated,
    _b_in_pieces,
    stored.call_for,
)


def _unrotated(q: Placement) -> Placement:
    """Of the rotated values themselves."""
    return q._replace(header=q.header._replace(format=unrotated(q.header.format)))


def _placed_as(placement: Placement, q: QuantizedArray) -> QuantizedArray:
    """The same arrays under another header."""
    if type(q) is Prefix:
        return Prefix(_placed_as(placement._replace(shape=q.whole.shape), q.whole), q.count)
    return wrap([placement], q._arrays)[0]


def _dense_product(problem: Problem, a: Array, b: Array, bias: Any, offsets: Any) -> Array:
    framework, inner = problem.framework, _inner_dtype(problem)
    a, b = framework.astype(a, inner), framework.astype(b, inner)
    bias = None if bias is None else framework.astype(bias, inner)
    if offsets is not None:
        product = experts.dense_product(framework, a, b, bias, offsets)
    elif b.ndim > 2:
        product = framework.product(a, b, bias)
    else:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        product = framework.product(rows, b, bias).reshape(*a.shape[:-1], b.shape[-1])
    return framework.astype(product, problem.dtype)


def _with_bias(problem: Problem, bias: Array | None, product_in: Callable[[str], Any]) -> Array:
    """For a product that cannot add it itself. The sum is still rounded only once."""
    if bias is None:
        return product_in(problem.dtype)
    framework = problem.framework
    summed_in = "float64" if _inner_dtype(problem) == "float64" else "float32"
    total = product_in(summed_in) + framework.astype(bias, summed_in)
    return framework.astype(total, problem.dtype)


def _inner_dtype(problem: Problem) -> str:
    """To dequantize to. float16 might not hold the values, and few CPUs are quick at bfloat16."""
    dense = {side.view.dtype for side in (problem.a, problem.b) if isinstance(side, Dense)}
    if problem.device != HOST and {problem.dtype, *dense} == {"bfloat16"}:
        return "bfloat16"
    return "float64" if "float64" in (dense or {problem.dtype}) else "float32"
