"""A dense x by packed weights, for autograd and for the tracers."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from lowprec import interop
from lowprec.arrays.placement import Header
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core import dtypes
from lowprec.interop import is_compiling
from lowprec.interop.torch import DTYPES, FRAMEWORK
from lowprec.ops.products import experts, packed
from lowprec.torch.bridge import repeated
from lowprec.torch.bridge.labels import label_of, read_label
from lowprec.torch.bridge.operators import define, detached


def multiply(x: Tensor, q: QuantizedArray, bias: Any, offsets: Any, dtype: str) -> Tensor:
    if _is_traced(x, q.data):
        return _through(torch.ops.lowprec.matmul, x, q, bias, offsets, dtype)
    return _Multiply.apply(x, bias, offsets, q._header, dtype, *detached(q._arrays))


def multiply_fields(
    label: str, lengths: Any, x: Tensor, arrays: list[Tensor], bias: Any, offsets: Any
) -> Tensor:
    """The same for a layer, which holds its weight as bare tensors."""
    if is_compiling() or FRAMEWORK.current().is_traced:
        return torch.ops.lowprec.matmul(label, lengths, x, arrays, bias, offsets)
    run = _with_gradient if FRAMEWORK.is_followed(x, bias) else repeated.multiply
    return run(label, lengths, x, arrays, bias, offsets)


def _is_traced(*tensors: Tensor) -> bool:
    return True in [interop.adopt(tensor)[0].is_traced for tensor in tensors]


def _through(operator: Any, x: Any, q: QuantizedArray, bias: Any, offsets: Any, dtype: str) -> Any:
    label = label_of(dtype, *q._header.settings())
    return operator(label, [q._header.length], x, detached(q._arrays), bias, offsets)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Any, offsets: Any, header: Header, dtype: str, *arrays: Tensor
    ) -> Tensor:
        ctx.save_for_backward(offsets, *arrays)
        ctx.save_for_forward(offsets, *arrays)
        ctx.header, ctx.dtype, ctx.x_dtype = header, dtype, dtypes.float_name(x.dtype)
        ctx.bias = None if bias is None else (bias.ndim, dtypes.float_name(bias.dtype))
        q = QuantizedArray._wrap(header, arrays)
        if _is_traced(x, q.data):
            return _through(torch.ops.lowprec.multiply, x, q, bias, offsets, dtype)
        return packed.multiply(x, q, bias, offsets, dtype)

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor, of_bias: Any, *_: Any) -> Tensor:
        offsets, *arrays = ctx.saved_tensors
        return multiply(of_x, QuantizedArray._wrap(ctx.header, arrays), of_bias, offsets, ctx.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        offsets, *arrays = ctx.saved_tensors
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            turned = QuantizedArray._wrap(ctx.header.transposed(), arrays)
            of_x = multiply(gradient, turned, None, offsets, ctx.x_dtype)
        if ctx.needs_input_grad[1]:
            rank, dtype = ctx.bias
            of_bias = experts.bias_gradient(FRAMEWORK, gradient, rank, dtype, offsets)
        return of_x, of_bias, *[None] * (3 + len(arrays))


def _with_gradient(label: str, lengths: list[int], x: Tensor, arrays: Any, *rest: Any) -> Tensor:
    (dtype,), (header,) = read_label(label, lengths)
    return _Multiply.apply(x, *rest, header, dtype, *arrays)


def _fake(label: str, lengths: list[int], x: Tensor, arrays: Any, *rest: Any) -> Tensor:
    (dtype,), (header,) = read_label(label, lengths)
    columns = header.shape_for(arrays[0].shape)[-1]
    return x.new_empty((*x.shape[:-1], columns), dtype=DTYPES[dtype])


_SCHEMA = "(str label, SymInt[] lengths, Tensor x, Tensor[] b, Tensor? bias, Tensor? offsets)"
define(f"multiply{_SCHEMA} -> Tensor", repeated.multiply, _fake)
# As an operator, it keeps its gradient in an exported program. Compiling leaves only `multiply`.
define(f"matmul{_SCHEMA} -> Tensor", _with_gradient)


@register_flop_formula(torch.ops.lowprec.multiply)
def _count_operations(label: str, lengths: Any, x: Any, *_: Any, out_shape: Any, **__: Any) -> int:
    return 2 * x[-1] * out_shape.numel()
