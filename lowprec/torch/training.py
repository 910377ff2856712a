"""A linear layer's three quantized products, as one function with a gradient."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from lowprec import engine
from lowprec.core.dtypes import FLOATS
from lowprec.core.layout import View
from lowprec.dispatch.torch_operators import define
from lowprec.formats import Format
from lowprec.interop.torch import DTYPES, FRAMEWORK
from lowprec.quantized import Header, Placement, placement_of
from lowprec.torch.matmul import product_for

_GEMM = engine.Options(scale_layout="gemm")
_DTYPE_NAMES = {DTYPES[name]: name for name in FLOATS}
_ROWS, _COLUMNS = (-1,), (-2,)

_Operand = tuple[Placement, Sequence[Tensor]]


def linear(x: Tensor, weight: Tensor, formats: Sequence[str], dtype: Any) -> Tensor:
    """`x @ weight.T`. `formats` name those of x, of the weight and of the output's gradient."""
    if torch.compiler.is_compiling():
        return torch.ops.lowprec.linear(x, weight, list(formats), dtype)
    return _apply(x, weight, formats, dtype)


def _apply(x: Tensor, weight: Tensor, formats: Sequence[str], dtype: Any) -> Tensor:
    has_gradient = torch.is_grad_enabled()
    needs_dx, needs_dw = has_gradient and x.requires_grad, has_gradient and weight.requires_grad
    return _Products.apply(x, weight, (formats, _DTYPE_NAMES[dtype], needs_dx, needs_dw))


def _quantize(x: Tensor, format: str, axes: tuple[int, ...]) -> list[_Operand]:
    if x.ndim != 2:
        x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    results = engine.quantize(x, format, axes, _GEMM)
    return [(q._placement or q._placed(), q._arrays) for q in results]


def _multiply(a: _Operand, b: _Operand, dtype: str) -> Tensor:
    """Summed along the axis that the blocks of each run along."""
    return product_for(a[0].framework, a[0], b[0], dtype, False, True)(a[1], b[1])


class _Products(torch.autograd.Function):
    """y = x·wᵀ, dx = dy·w and dw = dyᵀ·x, with blocks along the axis that each one sums over.

    Run eagerly, it saves the weight's transpose quantized, which spares the host a call. Compiled,
    it saves the weight itself, which takes no memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, settings: tuple[Any, ...]) -> Tensor:
        formats, dtype, needs_dx, needs_dw = settings
        qx, *saved = _quantize(x, formats[0], _ROWS + _COLUMNS * needs_dw)
        if is_compiled := qx[0].framework.is_traced and is_fake(w):
            y = torch.ops.lowprec.times_weight(qx[1], formats[0], w, formats[1], -1, dtype)
        else:
            qw, *qw_t = _quantize(w, formats[1], _ROWS + _COLUMNS * needs_dx)
            y, saved = _multiply(qx, qw, dtype), saved + qw_t
        arrays = [array for _, arrays in saved for array in arrays]
        ctx.save_for_backward(*arrays, *[w] * (is_compiled and needs_dx))
        ctx.kept = [placement for placement, _ in saved], settings, x.shape
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return (_differentiable_once if torch.is_grad_enabled() else _gradients)(ctx, dy)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    placements, (formats, _, needs_dx, needs_dw), x_shape = ctx.kept
    rest, saved = ctx.saved_tensors, []
    for placement in placements:
        count = len(placement.header.names)
        saved.append((placement, rest[:count]))
        rest = rest[count:]
    qdy = _quantize(dy, formats[2], _ROWS * needs_dx + _COLUMNS * needs_dw)
    dtype = _DTYPE_NAMES[dy.dtype]
    # The weight's gradient comes first, since it is the last use of the saved input.
    dw = _multiply(qdy.pop(), saved[0], dtype) if needs_dw else None
    if not needs_dx:
        return None, dw, None
    if rest:
        dx = torch.ops.lowprec.times_weight(qdy[0][1], formats[2], *rest, formats[1], -2, dtype)
    else:
        dx = _multiply(qdy[0], saved[-1], dtype)
    return dx if len(x_shape) == 2 else dx.view(x_shape), dw, None


_differentiable_once = torch.autograd.function.once_differentiable(_gradients)


@functools.lru_cache(maxsize=4096)
def _rowwise(format: str, length: int, *views: View) -> Placement:
    shape = (views[0].shape[0], length)
    header = Header.of(Format.parse(format), "float32", shape, -1, "gemm")
    return placement_of(header, shape, FRAMEWORK, *views)


def _times_weight(
    arrays: list[Tensor], format: str, w: Tensor, w_format: str, axis: int, dtype: str
) -> Tensor:
    a = _rowwise(format, w.shape[axis], *map(FRAMEWORK.describe, arrays))
    return _multiply((a, arrays), _quantize(w, w_format, (axis,))[0], dtype)


def _fake_times_weight(arrays: Any, format: str, w: Tensor, _: str, axis: int, dtype: str) -> Any:
    return w.new_empty((arrays[0].shape[0], w.shape[-3 - axis]), dtype=DTYPES[dtype])


# One step for Dynamo and for an exported program, which thus keeps the gradient. The compiler's
# later stages look inside, and there find the layers that quantize the same input.
define("linear(Tensor x, Tensor weight, str[] formats, ScalarType dtype) -> Tensor", _apply)
# Were the weight quantized by an operator of its own, the compiler would move the backward pass's
# into the forward pass and save it.
define(
    "times_weight(Tensor[] arrays, str format, Tensor weight, str weight_format, int axis, "
    "str dtype) -> Tensor",
    _times_weight,
    _fake_times_weight,
)
