"""Which products PyTorch's scaled matrix multiply can run, and their operands in its layout."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from lowprec.core.elements import FLOAT_ELEMENTS, FloatElement
from lowprec.core.layout import HOST, make_plan, round_up
from lowprec.interop.torch import DTYPES, FRAMEWORK
from lowprec.quantized import Placement, QuantizedArray

_ALIGNMENT = 16  # cuBLAS wants this multiple of rows, of bytes in a row and of an address.
_E4M3 = FLOAT_ELEMENTS["e4m3"]
_reinterpret_tensor = torch._C._dynamo.guards._reinterpret_tensor  # Half the time of `.t()`.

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
def gpu_of(device: int) -> Gpu | None:
    if device == HOST or torch.version.cuda is None:
        return None
    version = tuple(map(int, torch.version.cuda.split(".")[:2]))
    return Gpu(torch.cuda.get_device_capability(device), version)


def _scaling(q: Placement) -> Any:
    scheme = q.header.format._scheme
    return _SCALINGS.get((scheme.rule, scheme.block))


def obstacle(a: Placement, b: Placement, out_dtype: Any, gpu: Gpu | None) -> str | None:
    """Why `Product` cannot take these, or None if it can."""
    format, scalings = a.header.format, {_scaling(a), _scaling(b)}
    elements = {q.plan.scheme.element for q in (a, b)}
    if scalings == {ScalingType.TensorWise}:
        has_kernel = _E4M3 in elements
    elif scalings == {ScalingType.BlockWise1x16}:
        has_kernel = True
    else:
        alike = len(scalings) == 1 and not scalings & {None, ScalingType.BlockWise128x128}
        has_kernel = elements == {_E4M3} and (alike or scalings == _FP8_BLOCKS)
    if not has_kernel:
        return f"PyTorch has no kernel for {format} times {b.header.format}"
    if a.header.axis != -1 or b.header.axis != -1:
        return "both must be quantized along their last axis"
    if len(a.shape) != 2 and a.plan.scheme.is_square:
        return f"a has shape {a.shape}, and with square blocks it must be a matrix"
    if a.tensors != 1 or b.tensors != 1:
        return "a stack of results has more than one tensor-wide scale"
    if out_dtype == torch.float64:
        return "out_dtype must be bfloat16, float16 or float32"
    if gpu is None:
        return "the tensors are not on an NVIDIA GPU"
    if scalings <= _SWIZZLED:
        return None if gpu.capability >= (10, 0) else f"{format} needs a Blackwell GPU"
    if gpu.capability[0] == 9 and gpu.cuda >= (12, 9):
        return None
    if scalings <= _FP8_BLOCKS or (ScalingType.RowWise in scalings and out_dtype != torch.bfloat16):
        return f"{format} to {out_dtype} needs a Hopper GPU and PyTorch for CUDA 12.9 or later"
    return None if gpu.capability >= (8, 9) else "FP8 needs an Ada GPU or a later one"


class Product:
    """`a @ b.T` on the tensor cores, for the arrays of any two results that are placed so."""

    def __init__(self, a: Placement, b: Placement, out_dtype: Any) -> None:
        self._a, self._b, self._dtype = _Operand(a, False), _Operand(b, True), out_dtype
        self._shape, self._device = (*a.shape[:-1], b.shape[0]), a.device
        self._is_empty = 0 in self._shape or a.shape[-1] == 0
        self._is_whole = self._shape == (self._a.padded[0], self._b.padded[0])
        self._needed = [field.nbytes for q in (a, b) for field in q.plan.fields.values()]

    def __call__(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
        if self._is_empty:
            return a[0].new_zeros(self._shape, dtype=self._dtype)
        if self._device != HOST and torch._C._cuda_getDevice() != self._device:
            with torch.cuda.device(self._device):
                return self(a, b)
        arrays = [*a, *b]
        if any(map(int.__lt__, FRAMEWORK.capacities(arrays), self._needed)):
            raise ValueError("the storage of a or b was freed or shrunk, so its values are gone")
        aligned = math.gcd(_ALIGNMENT, *map(Tensor.data_ptr, arrays)) == _ALIGNMENT
        left, right = self._a, self._b
        a_data, a_scales = left.arrange(a, aligned)
        b_data, b_scales = right.arrange(b, aligned)
        # What torch.nn.functional.scaled_mm calls, once it has spent longer than a launch on enums.
        product = torch._scaled_mm_v2(
            a_data, b_data, a_scales, *left.recipe, b_scales, *right.recipe, None, self._dtype
        )
        if self._is_whole:
            return product
        *leading, columns = self._shape
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return product[: math.prod(leading), :columns].contiguous().view(self._shape).detach()


class _Operand:
    """Nothing is copied where the scales are in the GEMM layout and the sizes are aligned."""

    def __init__(self, q: Placement, is_right: bool) -> None:
        scaling, scheme = _scaling(q), q.plan.scheme
        assert isinstance(scheme.element, FloatElement)
        plan = make_plan(scheme, (math.prod(q.shape[:-1]), q.shape[-1]), -1, "gemm")
        self._placement, self._is_right = q, is_right
        self._is_in_layout = plan == q.plan and not q.stacked_dims
        self.padded = rows, width = tuple(round_up(size, _ALIGNMENT) for size in plan.data.shape)
        self._is_ready = self._is_in_layout and self.padded == plan.data.shape
        self._data_dtype = DTYPES[str(scheme.element.packed_dtype)]
        self._scale_dtype = DTYPES[scheme.scale_dtype] if scaling in _SWIZZLED else None
        self._scale_shape = plan.scale.shape
        if scaling == ScalingType.RowWise:
            self._scale_shape = (rows, 1)
        elif scaling == ScalingType.BlockWise1x128:
            self._scale_shape = (plan.scale.shape[0], rows)
        # The sizes and strides of transposes, for `_reinterpret_tensor`.
        self._turned_data, self._turned_scale = ((width, rows), (1, width), 0), None
        if scaling in _FP8_BLOCKS:
            self._turned_scale = (self._scale_shape[::-1], (1, self._scale_shape[1]), 0)
        elif scaling == ScalingType.RowWise and is_right:
            self._turned_scale = ((1, rows), (rows, 1), 0)
        swizzle = SwizzleType.SWIZZLE_32_4_4 if scaling in _SWIZZLED else SwizzleType.NO_SWIZZLE
        self.recipe = (
            [scaling.value, *[ScalingType.TensorWise.value] * scheme.has_global_scale],
            [swizzle.value, *[SwizzleType.NO_SWIZZLE.value] * scheme.has_global_scale],
        )

    def arrange(self, arrays: Sequence[Tensor], aligned: bool) -> tuple[Tensor, list[Tensor]]:
        data, *scales = arrays if aligned and self._is_ready else self._copy_as_needed(arrays)
        data = data.view(self._data_dtype)
        if self._is_right:
            data = _reinterpret_tensor(data, *self._turned_data)
        if self._turned_scale:
            scales[0] = _reinterpret_tensor(scales[0], *self._turned_scale)
        elif self._scale_dtype:
            scales[0] = scales[0].view(self._scale_dtype)
        return data, scales

    def _copy_as_needed(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        if not self._is_in_layout:
            q = QuantizedArray._wrap(self._placement.header, arrays, self._placement)
            if len(q.shape) != 2 or self._placement.stacked_dims:
                q, wide = q.with_scale_layout("compact"), q.format._scheme.tensor_wide_field
                matrices = [
                    array.view(()) if name == wide else array.view(-1, array.shape[-1])
                    for name, array in zip(q._header.names, q._arrays, strict=True)
                ]
                q = QuantizedArray._wrap(q._header, matrices)
            arrays = q.with_scale_layout("gemm")._arrays
        data, scale, *rest = arrays
        return [_padded(data, self.padded), _padded(scale, self._scale_shape), *rest]


def _padded(array: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The array at an aligned address, filled out with zeros, which add nothing to a product."""
    if array.shape == shape and array.data_ptr() % _ALIGNMENT == 0:
        return array
    padded = array.new_zeros(shape)
    padded[tuple(map(slice, array.shape))] = array
    return padded
