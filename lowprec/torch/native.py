"""Which products PyTorch's scaled matrix multiply can run, and their operands in its layout."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

from lowprec.core.elements import FLOAT_ELEMENTS
from lowprec.core.layout import round_up
from lowprec.interop.torch import DTYPES
from lowprec.quantized import QuantizedArray

_ALIGNMENT = 16  # cuBLAS wants this multiple of rows, of bytes in a row and of an address.
_E4M3 = FLOAT_ELEMENTS["e4m3"]

# By scale rule and block. 16×16 scales are repeated for each row in the GEMM layout.
_SCALINGS = {
    ("fp8", "tensor"): ScalingType.TensorWise,
    ("fp8", "row"): ScalingType.RowWise,
    ("fp8", (1, 128)): ScalingType.BlockWise1x128,
    ("fp8", (128, 128)): ScalingType.BlockWise128x128,
    ("mx", (1, 32)): ScalingType.BlockWise1x32,
    ("nvfp4", (1, 16)): ScalingType.BlockWise1x16,
    ("nvfp4", (16, 16)): ScalingType.BlockWise1x16,
}
_FP8_BLOCKS = {ScalingType.BlockWise1x128, ScalingType.BlockWise128x128}
_SWIZZLED = {ScalingType.BlockWise1x32, ScalingType.BlockWise1x16}


class Gpu(NamedTuple):
    capability: tuple[int, int]
    cuda: tuple[int, ...]  # The version that PyTorch was built with.


@functools.cache
def gpu_of(device: Any) -> Gpu | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    version = tuple(map(int, torch.version.cuda.split(".")[:2]))
    return Gpu(torch.cuda.get_device_capability(device), version)


def _scaling(q: QuantizedArray) -> Any:
    scheme = q._placed().plan.scheme
    return _SCALINGS.get((scheme.rule, scheme.block))


def obstacle(a: QuantizedArray, b: QuantizedArray, out_dtype: Any, gpu: Gpu | None) -> str | None:
    """Why `multiply` cannot take these, or None if it can."""
    scalings = {_scaling(a), _scaling(b)}
    elements = {q._placed().plan.scheme.element for q in (a, b)}
    if scalings == {ScalingType.TensorWise}:
        has_kernel = _E4M3 in elements
    elif scalings == {ScalingType.BlockWise1x16}:
        has_kernel = True
    else:
        alike = len(scalings) == 1 and not scalings & {None, ScalingType.BlockWise128x128}
        has_kernel = elements == {_E4M3} and (alike or scalings == _FP8_BLOCKS)
    if not has_kernel:
        return f"PyTorch has no kernel for {a.format} times {b.format}"
    if a.axis != -1 or b.axis != -1:
        return "both must be quantized along their last axis"
    if a.data.ndim != 2 and a._placed().plan.scheme.is_square:
        return f"a has shape {a.shape}, and with square blocks it must be a matrix"
    if a._placed().tensors != 1 or b._placed().tensors != 1:
        return "a stack of results has more than one tensor-wide scale"
    if out_dtype == torch.float64:
        return "out_dtype must be bfloat16, float16 or float32"
    if gpu is None:
        return "the tensors are not on an NVIDIA GPU"
    if scalings <= _SWIZZLED:
        return None if gpu.capability >= (10, 0) else f"{a.format} needs a Blackwell GPU"
    if gpu.capability[0] == 9 and gpu.cuda >= (12, 9):
        return None
    if scalings <= _FP8_BLOCKS or (ScalingType.RowWise in scalings and out_dtype != torch.bfloat16):
        return f"{a.format} to {out_dtype} needs a Hopper GPU and PyTorch for CUDA 12.9 or later"
    return None if gpu.capability >= (8, 9) else "FP8 needs an Ada GPU or a later one"


def multiply(a: QuantizedArray, b: QuantizedArray, out_dtype: Any) -> Tensor:
    """`a @ b.T` on the tensor cores."""
    shape = (*a.data.shape[:-1], b.data.shape[0])
    if 0 in shape or a.data.shape[-1] == 0:
        return a.data.new_zeros(shape, dtype=out_dtype)
    left, right = _operand(_as_matrix(a)), _operand(b)
    if _scaling(b) == ScalingType.RowWise:
        right.scales[0] = right.scales[0].view(1, -1)
    with torch.cuda.device_of(a.data):
        product = functional.scaled_mm(
            left.data,
            right.data.t(),
            left.scales,
            left.scalings,
            right.scales,
            right.scalings,
            left.swizzles,
            right.swizzles,
            output_dtype=out_dtype,
        )
    if product.shape == shape:
        return product
    # Detached so that it is no view, which autograd would not let a caller change in place.
    return product[: math.prod(shape[:-1]), : shape[-1]].contiguous().view(shape).detach()


def _as_matrix(q: QuantizedArray) -> QuantizedArray:
    if q.data.ndim == 2:
        return q
    q = q.with_scale_layout("compact")
    arrays = [array.view(-1, array.shape[-1]) if array.ndim else array for array in q._arrays]
    return QuantizedArray._wrap(q._header, arrays)


class _Operand(NamedTuple):
    data: Tensor
    scales: list[Tensor]
    scalings: list[Any]
    swizzles: list[Any]


def _operand(q: QuantizedArray) -> _Operand:
    """Nothing is copied where the scales are in the GEMM layout and the sizes are aligned."""
    if q.scale_layout != "gemm":
        q = q.with_scale_layout("gemm")
    scaling, scheme = _scaling(q), q._placed().plan.scheme
    rows, width = (round_up(size, _ALIGNMENT) for size in q.data.shape)
    data = _padded(q.data, (rows, width)).view(q.typed()[0].dtype)
    if scaling == ScalingType.RowWise:
        scale = _padded(q.scale, (rows, 1))
    elif scaling == ScalingType.BlockWise1x128:
        scale = _padded(q.scale, (q.scale.shape[0], rows))
    else:
        scale = _padded(q.scale, q.scale.shape).view(DTYPES[scheme.scale_dtype])
    swizzle = SwizzleType.SWIZZLE_32_4_4 if scaling in _SWIZZLED else SwizzleType.NO_SWIZZLE
    operand = _Operand(data, [scale.t() if scaling in _FP8_BLOCKS else scale], [scaling], [swizzle])
    if q.global_scale is not None:
        operand.scales.append(q.global_scale)
        operand.scalings.append(ScalingType.TensorWise)
        operand.swizzles.append(SwizzleType.NO_SWIZZLE)
    return operand


def _padded(array: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The array at an aligned address, filled out with zeros, which add nothing to a product."""
    if array.shape == shape and array.data_ptr() % _ALIGNMENT == 0:
        return array
    padded = array.new_zeros(shape)
    padded[tuple(map(slice, array.shape))] = array
    return padded
