"""The product of two quantized matrices."""

from typing import Any

import torch
from torch import Tensor

from lowprec.core import dtypes
from lowprec.core.arguments import check_flag
from lowprec.interop.torch import DTYPES
from lowprec.quantized import QuantizedArray, check_quantized
from lowprec.torch import native as tensor_cores
from lowprec.tracing.torch import flatten, unflatten


def scaled_mm(
    a: QuantizedArray, b: QuantizedArray, out_dtype: Any = None, *, native: bool = False
) -> Tensor:
    """`a @ b.T`, for `a` of shape `[..., K]` and `b` of shape `[N, K]`. It has no gradient.

    PyTorch's scaled matrix multiply does the work where the formats and the GPU allow. Otherwise
    both are dequantized first, unless `native` is true, which raises a ValueError that says why.
    `out_dtype` is by default `a.dtype`.
    """
    check_flag("native", native)
    check_tensors(a, "a")
    check_tensors(b, "b")
    if b.data.ndim != 2 or a.shape[-1] != b.shape[-1]:
        raise ValueError(f"a is {a.shape} and b is {b.shape}; a @ b.T needs [..., K] and [N, K]")
    if a.data.device != b.data.device:
        raise ValueError(f"a is on {a.data.device} and b on {b.data.device}; they must be together")
    dtype = DTYPES[dtypes.float_name(a.dtype if out_dtype is None else out_dtype, "out_dtype")]
    if torch.compiler.is_dynamo_compiling():
        return _operator(*flatten(a), *flatten(b), dtype, native)
    return _multiply(a, b, dtype, native)


def check_tensors(q: QuantizedArray, argument: str) -> None:
    check_quantized(q, argument)
    if not isinstance(q.data, Tensor):
        raise TypeError(f"{argument} does not hold PyTorch tensors; pass {argument}.to('torch')")


def _multiply(a: QuantizedArray, b: QuantizedArray, out_dtype: Any, native: bool) -> Tensor:
    device = a.data.device
    obstacle = tensor_cores.obstacle(a, b, out_dtype, tensor_cores.gpu_of(device))
    if obstacle is None:
        return tensor_cores.multiply(a, b, out_dtype)
    if native:
        raise ValueError(f"native is True, but {obstacle}")
    # float16 might not hold the operands, and few CPUs are quick at bfloat16.
    is_quick = a.data.is_cuda and out_dtype == torch.bfloat16
    dtype = out_dtype if is_quick else torch.promote_types(out_dtype, torch.float32)
    with torch.autocast(device.type, enabled=False):
        return (a.dequantize(dtype) @ b.dequantize(dtype).t()).to(out_dtype)


# Opaque to the compiler, so that compiled and eager calls choose and run the same kernel.
@torch.library.custom_op("lowprec::scaled_mm", mutates_args=())
def _operator(
    a: list[Tensor],
    a_label: str,
    a_length: int,
    b: list[Tensor],
    b_label: str,
    b_length: int,
    out_dtype: torch.dtype,
    native: bool,
) -> Tensor:
    left, right = unflatten(a, a_label, a_length), unflatten(b, b_label, b_length)
    return _multiply(left, right, out_dtype, native)


@_operator.register_fake
def _(*arguments: Any) -> Tensor:
    a, b, out_dtype = unflatten(*arguments[:3]), unflatten(*arguments[3:6]), arguments[6]
    return a.data.new_empty((*a.shape[:-1], b.shape[0]), dtype=out_dtype)
