"""Products as operators, and the gradients of a dense x and of a bias.

An operator takes the text of a `Multiply`, the length of each result's blocked axis, the arrays of
a and b, and any bias and offsets. It chooses a route only when it runs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from lowprec.arrays.placement import Header, Placement
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.operations import Factor, Multiply, product_shape
from lowprec.core.text import from_text
from lowprec.dispatch import SIGNATURES, Call
from lowprec.interop.torch import DTYPES, FRAMEWORK, internals
from lowprec.ops import matmul
from lowprec.ops.products import experts, routes
from lowprec.ops.products.problem import Problem, read
from lowprec.torch.bridge.operators import define, detached


class RecordedProduct(Call):
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def run(self, inputs: Sequence[Tensor], outputs: Any = None, numbers: Any = ()) -> list[Tensor]:
        return [torch.ops.lowprec.multiply(*_arguments(self._problem, detached(inputs)))]


def multiply(problem: Problem, inputs: list[Tensor]) -> Tensor:
    """With its gradient, which as an operator it keeps in an exported program."""
    if problem.framework.is_traced:
        return torch.ops.lowprec.matmul(*_arguments(problem, inputs))
    return _Multiply.apply(problem, *_operands(problem, inputs))


def multiply_arrays(
    text: str, lengths: list[int], arrays: list[Tensor], bias: Tensor | None, offsets: Tensor | None
) -> Tensor:
    """The same from an operator's arguments, which is how a layer holds its weight."""
    if is_dynamo_compiling() or FRAMEWORK.current().is_traced:
        return torch.ops.lowprec.matmul(text, lengths, arrays, bias, offsets)
    run = _with_gradient if FRAMEWORK.is_followed(arrays[0], bias) else _without_gradient
    return run(text, lengths, arrays, bias, offsets)


def _operands(problem: Problem, inputs: Sequence[Tensor]) -> list[Any]:
    """The bias, the offsets, and then the arrays of a and b. A result's take no gradient."""
    first, *arrays = inputs
    offsets = problem.offsets and arrays.pop()
    return [problem.bias and arrays.pop(), offsets, first, *detached(arrays)]


def _arguments(problem: Problem, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    bias, offsets, *arrays = _operands(problem, inputs)
    lengths = [side.header.length for side in (problem.a, problem.b) if isinstance(side, Placement)]
    return str(problem.operation()), lengths, arrays, bias, offsets


def _factors(text: str, lengths: Sequence[int], arrays: Sequence[Any]) -> tuple[Any, Any, str]:
    """a, b and the product's dtype."""
    operation: Multiply = from_text(text)
    count = len(operation.b.scheme.field_names)
    a = arrays[0]
    if isinstance(operation.a, Factor):
        a = QuantizedArray._wrap(Header.of_factor(operation.a, lengths[0]), arrays[:-count])
    b = QuantizedArray._wrap(Header.of_factor(operation.b, lengths[-1]), arrays[-count:])
    return a, b, operation.product


def _without_gradient(
    text: str, lengths: list[int], arrays: list[Tensor], bias: Tensor | None, offsets: Tensor | None
) -> Tensor:
    """Checking tensors against those of the last calls takes a tenth of describing them."""
    size, other_size, inputs = arrays[0].numel(), arrays[-2].numel(), arrays
    if bias is not None:
        inputs = [*inputs, bias]
    if offsets is not None:
        inputs = [*inputs, offsets]
    recent = _recent(text, lengths[0], lengths[-1], size, other_size, bias is None, offsets is None)
    for is_same, run in recent:
        if is_same(*inputs):
            return run(inputs)[0]
    a, b, dtype = _factors(text, lengths, arrays)
    call = routes.call_for(read(a, b, bias, offsets, dtype)[0])
    recent[:] = (internals.signature_check(inputs), call.run), *recent[:3]
    return call.run(inputs)[0]


@functools.lru_cache(SIGNATURES)
def _recent(*key: object) -> list[tuple[Callable[..., bool], Callable[..., Sequence[Tensor]]]]:
    """For these sizes, the calls for the last few shapes, devices, strides and modes."""
    return []


def _with_gradient(text: str, lengths: list[int], arrays: list[Tensor], *rest: Tensor) -> Tensor:
    x, q, dtype = _factors(text, lengths, arrays)
    return _Multiply.apply(read(x, q, rest[0], rest[1], dtype)[0], *rest, *arrays)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: Problem, bias: Any, offsets: Any, *factors: Tensor) -> Tensor:
        ctx.save_for_backward(offsets, *factors[1:])
        ctx.save_for_forward(offsets, *factors[1:])
        ctx.problem, others = problem, [each for each in (bias, offsets) if each is not None]
        return routes.call_for(problem).run([*factors, *others])[0]

    @staticmethod
    def jvp(ctx: Any, _: None, of_bias: Any, __: None, of_x: Tensor, *___: None) -> Tensor:
        problem, (offsets, *arrays) = ctx.problem, ctx.saved_tensors
        q = QuantizedArray._wrap(problem.b.header, arrays[-len(problem.b.header.names) :])
        if problem.is_of_results:
            of_x = of_bias.new_zeros(problem.a.shape)
        return matmul(of_x, q, bias=of_bias, offsets=offsets, out_dtype=problem.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        problem, (offsets, *arrays) = ctx.problem, ctx.saved_tensors
        of_x = of_bias = None
        if ctx.needs_input_grad[3]:
            turned = QuantizedArray._wrap(problem.b.header.transposed(), arrays)
            of_x = matmul(gradient, turned, offsets=offsets, out_dtype=problem.a.view.dtype)
            of_x = of_x.sum_to_size(problem.a.shape) if problem.is_broadcast else of_x
        if ctx.needs_input_grad[1]:
            dtype, shape, _, _ = problem.bias.view
            of_bias = experts.bias_gradient(FRAMEWORK, gradient, len(shape), dtype, offsets)
        return None, of_bias, None, of_x, *[None] * len(arrays)


def _fake(text: str, lengths: list[int], arrays: list[Tensor], _: Any, offsets: Any) -> Tensor:
    a, b, dtype = _factors(text, lengths, arrays)
    shape = product_shape(a.shape, b.shape, () if offsets is None else offsets.shape)
    return arrays[0].new_empty(shape, dtype=DTYPES[dtype])


_SCHEMA = "(str operation, SymInt[] lengths, Tensor[] factors, Tensor? bias, Tensor? offsets)"
define(f"multiply{_SCHEMA} -> Tensor", _without_gradient, _fake)
define(f"matmul{_SCHEMA} -> Tensor", _with_gradient)  # Compiling leaves only `multiply` of it.
internals.hide_from_dynamo(_without_gradient)
internals.hide_from_dynamo(_Multiply.forward)


@register_flop_formula(torch.ops.lowprec.multiply, get_raw=True)
def _count_operations(text: str, lengths: Any, arrays: Any, *rest: Any, out_val: Tensor) -> int:
    a, b, _ = _factors(text, lengths, arrays)
    divides_length = rest[1] is not None and b.ndim == 2
    return 2 * a.shape[-1] * math.prod(out_val.shape[divides_length:])
