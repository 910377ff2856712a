"""The route table: for each problem, the first route that takes it gives its call.

A route ends in a `Multiply` operation or in the framework's own product, or else it restates the
problem as simpler ones. Gradients flow through those.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from lowprec import dispatch, kernels, registry
from lowprec.arrays.placement import Placement
from lowprec.arrays.quantized import QuantizedArray, wrap
from lowprec.core.dtypes import itemsize
from lowprec.core.layout import HOST, row_stride
from lowprec.core.types import Array
from lowprec.dispatch import Call, Request
from lowprec.formats.base import unrotated
from lowprec.ops.products import experts, pieces, tensor_cores
from lowprec.ops.products.problem import Dense, Problem, read
from lowprec.ops.values import rotate

Operand = Array | QuantizedArray
_MOST_DECODED_ONCE = 1 << 24  # Values of b, on the host. In float32 they take 64 MiB.


def run(problem: Problem, inputs: list[Array], out: Array | None = None) -> Any:
    """The product, with its gradient. It may or may not be written to `out`."""
    framework = problem.framework
    if problem.is_packed:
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
        has_gradient = problem.bias or not problem.is_of_results
        return [product if has_gradient else framework.detached(product)]


def _as_column(problem: Problem) -> Call | None:
    """A vector b is a matrix of one column."""

    def product(a: Operand, b: Operand, *_: None) -> Array:
        return multiply(a, b.reshape(1, b.shape[0]).T, None, None, problem.dtype)[..., 0]

    return _Composite(problem, product) if len(problem.b.shape) == 1 else None


def _bias_apart(problem: Problem) -> Call | None:
    """The next two routes give the bias of two results neither a place nor a gradient."""
    framework = problem.framework
    if not (problem.is_of_results and problem.bias and not problem.offsets):
        return None

    def product(a: Operand, b: Operand, bias: Array, _: None) -> Array:
        return _with_bias(problem, bias, functools.partial(multiply, a, b, None, None))

    is_next = framework.is_traced or framework.cublas(problem.device)
    return _Composite(problem, product) if is_next else None


def _recorded(problem: Problem) -> Call | None:
    """A tracer's sizes may be symbols, so it records one step, which is routed when it runs."""
    is_whole = problem.is_packed or (problem.is_of_results and not problem.offsets)
    if not (problem.framework.is_traced and is_whole):
        return None
    return registry.bridge(problem.framework.name).RecordedProduct(problem)


def _rotations_cancel(problem: Problem) -> Call | None:
    """Rotating both operands alike along K leaves their product as it is."""
    a, b = problem.a, problem.b
    if not (isinstance(a, Placement) and isinstance(b, Placement)):
        return None
    run = a.header.format.hadamard
    if not run or (a.header.axis, b.header.axis, b.header.format.hadamard) != (-1, -2, run):
        return None
    stored = [_as_stored(a), _as_stored(b)]

    def product(a: QuantizedArray, b: QuantizedArray, bias: Any, offsets: Any) -> Array:
        left, right = wrap(stored, [*a._arrays, *b._arrays])
        return multiply(left, right, bias, offsets, problem.dtype)

    return _Composite(problem, product)


def _a_in_pieces(problem: Problem) -> Call | None:
    """Some rows of a quantized a at a time. By a dense b it stays packed, as `b.T @ a.T`."""
    if not isinstance(problem.a, Placement):
        return None
    framework, (*_, length, columns) = problem.framework, problem.b.shape
    inner, is_turned = _inner_dtype(problem), not problem.is_of_results and not problem.offsets
    decodes_b = problem.is_of_results and problem.device == HOST and not problem.bias
    decodes_b = decodes_b and not problem.offsets and length * columns <= _MOST_DECODED_ONCE

    def product(a: QuantizedArray, b: Any, bias: Any, offsets: Any) -> Array:
        if a.ndim == 1 or (a.ndim > 2 and a.axis == -1 and not a._header.scheme.is_square):
            a = a.reshape(problem.tokens, length)
        turns = is_turned and a.ndim == 2
        widest = columns if turns else max(columns, length)
        parts = pieces.spans(problem, a, 0, math.prod(a.shape[1:-1]) * widest)
        whole = a if len(parts) == 1 else a.with_scale_layout("compact")
        b = b.dequantize(inner) if decodes_b else b

        def work(part: slice, target: Any) -> Array:
            own, ends = whole if len(parts) == 1 else whole[part], offsets
            if turns:
                total = _with_bias(problem, bias, lambda to: multiply(b.T, own.T, None, None, to).T)
                return framework.contiguous(total)
            if offsets is not None and part.start:
                ends = experts.shifted(framework, offsets, part.start)
            if isinstance(b, QuantizedArray):
                return multiply(own.dequantize(inner), b, bias, ends, problem.dtype)
            return _dense_product(problem, own.dequantize(inner), b, bias, ends)

        joined = pieces.joined(problem, (*a.shape[:-1], columns), 0, parts, work)
        return joined if a.ndim == len(problem.shape) else joined.reshape(problem.shape)

    return _Composite(problem, product)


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
    framework, dtype, stored = problem.framework, problem.dtype, [_as_stored(problem.b)]
    # float16 might overflow, and bfloat16 rounds no more than such a result will.
    is_narrow = problem.device != HOST and problem.a.view.dtype == dtype == "bfloat16"

    def product(x: Array, q: QuantizedArray, bias: Array | None, offsets: Array | None) -> Array:
        (q,) = wrap(stored, q._arrays)
        if q.axis == -2:
            x = rotate(framework, x, run, "bfloat16" if is_narrow else "float32")
            return compute(x, q, bias, offsets, dtype)
        bias = None if bias is None else rotate(framework, bias, run, "float32")
        return rotate(framework, compute(x, q, bias, offsets, "float32"), run, dtype, True)

    return _Composite(problem, product)


def _b_in_pieces(problem: Problem) -> Call | None:
    """With enough tokens, the framework's own product on some dequantized columns at a time."""
    framework, operation = problem.framework, problem.operation()
    if problem.device == HOST or not framework.has_quick_product or problem.offsets:
        return None
    (length, columns), inner = problem.b.shape, operation.dtype
    # float16 holds only weights that came from it.
    if inner != problem.dtype or (inner == "float16" != operation.b.dtype):
        inner = "float64" if inner == "float64" else "float32"
    tokens = problem.tokens * (itemsize(inner) == 2)  # float32 never catches up.
    if kernels.is_quicker_packed(operation, tokens, length, kernels.gpu_of(problem.device)):
        return None

    def product(x: Array, q: QuantizedArray, bias: Array | None, _: None) -> Array:
        x = framework.astype(framework.backed(x), inner).reshape(problem.tokens, length)
        bias = None if bias is None else framework.astype(framework.backed(bias), inner)
        parts = pieces.spans(problem, q, -1, length)
        q = q if len(parts) == 1 else q.with_scale_layout("compact")

        def work(part: slice, target: Array | None) -> Array:
            own = q if len(parts) == 1 else q[:, part]
            weights = own.T.dequantize(inner).T if own.axis == -2 else own.dequantize(inner)
            own_bias = None if bias is None else bias[part]
            target = target if inner == problem.dtype else None
            return framework.astype(framework.product(x, weights, own_bias, target), problem.dtype)

        joined = pieces.joined(problem, (problem.tokens, columns), 1, parts, work)
        return framework.detached(joined.reshape(problem.shape))

    return _Composite(problem, product)


def _kernel(problem: Problem) -> Call:
    """The backend's own product, which reads the codes as they are stored."""
    assert isinstance(problem.a, Dense)
    framework, x, bias, offsets = problem.framework, problem.a.view, problem.bias, problem.offsets
    given, mends = [], dict[int, Callable[[Any], Array]]()  # For inputs that it cannot take.
    if problem.device != HOST and row_stride(x.shape, x.strides) is None:
        mends[0] = framework.contiguous
    if bias:
        given.append(("bias", bias.view.dtype))
        if not bias.view.is_contiguous:
            mends[-2 if offsets else -1] = framework.contiguous
    if offsets:
        given.append(("offsets", experts.ends_dtype(itemsize(offsets.view.dtype))))
        if not offsets.view.is_contiguous or offsets.view.dtype != given[-1][1]:
            mends[-1] = lambda ends: framework.contiguous(experts.as_ends(framework, ends))
    is_stacked = bias is not None and len(bias.shape) == 2
    operation = problem.operation(tuple(given), is_stacked)
    shape = (*problem.b.shape[:-2], *x.shape, problem.b.shape[-1])
    request = Request(operation, shape, () if 0 in mends else (x.strides,))
    call = dispatch.prepare(framework, problem.device, [request])
    return _Mending(call, mends) if mends else call


@dataclasses.dataclass
class _Mending(Call):
    """A call some of whose inputs are first copied."""

    call: Call
    mends: dict[int, Callable[[Any], Array]]

    def run(self, inputs: Sequence[Array], outputs: Any = None, numbers: Any = ()) -> Sequence[Any]:
        inputs = list(inputs)
        for place, mend in self.mends.items():
            inputs[place] = mend(inputs[place])
        return self.call.run(inputs, outputs)


_ROUTES: Sequence[Callable[[Problem], Call | None]] = (
    _as_column,
    _bias_apart,
    _recorded,
    tensor_cores.route,
    _rotations_cancel,
    _a_in_pieces,
    _b_dequantized,
    _rotated,
    _b_in_pieces,
    _kernel,
)


def _as_stored(q: Placement) -> Placement:
    """Of the rotated values themselves."""
    return q._replace(header=q.header._replace(format=unrotated(q.header.format)))


def _dense_product(problem: Problem, a: Array, b: Array, bias: Any, offsets: Any) -> Array:
    framework, inner = problem.framework, _inner_dtype(problem)
    a, b = framework.astype(a, inner), framework.astype(b, inner)
    bias = None if bias is None else framework.astype(bias, inner)
    if offsets is not None:
        product = experts.dense_product(framework, a, b, bias, offsets)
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
