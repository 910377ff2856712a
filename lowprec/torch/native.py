"""Which products PyTorch's scaled matrix multiply can run, and their operands in its layout."""

import functools
import math
from collections.abc import Sequence
from operator import lt
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from lowprec.core.elements import FLOAT_ELEMENTS, FloatElement
from lowprec.core.layout import HOST, Field, plan_for, round_up
from lowprec.interop.torch import FRAMEWORK, Form, contiguous_form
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
        self.operands = left, right = _Operand(a, False), _Operand(b, True)
        self._recipes, self._dtype = (*left.recipe, *right.recipe), out_dtype
        self._shape, self._device = (*a.shape[:-1], b.shape[0]), a.device
        self._is_empty = 0 in self._shape or a.shape[-1] == 0
        self._is_whole = self._shape == (left.padded[0], right.padded[0])

    def multiply(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
        """Of arrays that the operands have arranged."""
        if self._is_empty:
            return a[0].new_zeros(self._shape, dtype=self._dtype)
        if self._device != HOST and torch._C._cuda_getDevice() != self._device:
            with torch.cuda.device(self._device):
                return self.multiply(a, b)
        a_scaling, a_swizzle, b_scaling, b_swizzle = self._recipes
        # What torch.nn.functional.scaled_mm calls, once it has spent longer than a launch on enums.
        product = torch._scaled_mm_v2(
            a[0], b[0], a[1:], a_scaling, a_swizzle, b[1:], b_scaling, b_swizzle, None, self._dtype
        )
        if self._is_whole:
            return product
        *leading, columns = self._shape
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return product[: math.prod(leading), :columns].contiguous().view(self._shape).detach()


class _Operand:
    """One side of a product. `forms` are those in which PyTorch takes its arrays.

    It `is_ready` if the scales are in the GEMM layout and the sizes are aligned. Its forms are then
    only another way to look at the same bytes, and nothing is copied.
    """

    def __init__(self, q: Placement, is_right: bool) -> None:
        scaling, scheme = _scaling(q), q.plan.scheme
        assert isinstance(scheme.element, FloatElement)
        plan = plan_for(scheme, (math.prod(q.shape[:-1]), q.shape[-1]), -1, "gemm")
        self._placement, self._needed = q, [field.nbytes for field in q.plan.fields.values()]
        self._is_in_layout = plan == q.plan and not q.stacked_dims
        self.padded = rows, _ = tuple(round_up(size, _ALIGNMENT) for size in plan.data.shape)
        self.is_ready = self._is_in_layout and self.padded == plan.data.shape
        self._scale_shape = plan.scale.shape
        if scaling == ScalingType.RowWise:
            self._scale_shape = (rows, 1)
        elif scaling == ScalingType.BlockWise1x128:
            self._scale_shape = (plan.scale.shape[0], rows)

        data = contiguous_form(Field(self.padded, str(scheme.element.packed_dtype)))
        scale = contiguous_form(Field(self._scale_shape, scheme.scale_dtype))
        if scaling == ScalingType.RowWise and is_right:
            scale = contiguous_form(Field((1, rows), scheme.scale_dtype))
        self.forms = [
            _turned(data) if is_right else data,
            _turned(scale) if scaling in _FP8_BLOCKS else scale,
            *[contiguous_form(Field((), "float32"))] * scheme.has_global_scale,
        ]
        self._is_right, self._has_byte_scales = is_right, scaling in _SWIZZLED
        self._turns_scale = self.forms[1][0] != self._scale_shape or scaling in _FP8_BLOCKS
        swizzle = SwizzleType.SWIZZLE_32_4_4 if scaling in _SWIZZLED else SwizzleType.NO_SWIZZLE
        self.recipe = (
            [scaling.value, *[ScalingType.TensorWise.value] * scheme.has_global_scale],
            [swizzle.value, *[SwizzleType.NO_SWIZZLE.value] * scheme.has_global_scale],
        )

    def arrange(self, arrays: Sequence[Tensor]) -> Sequence[Tensor]:
        """A result's own arrays, in the forms."""
        if any(map(lt, FRAMEWORK.capacities(arrays), self._needed)):
            raise ValueError("the storage of a or b was freed or shrunk, so its values are gone")
        if not self.is_ready or math.gcd(_ALIGNMENT, *map(Tensor.data_ptr, arrays)) != _ALIGNMENT:
            arrays = self._copy_as_needed(arrays)
        (data, scale, *rest), (data_form, scale_form, *_) = arrays, self.forms
        data = data.view(data_form[2])
        if self._is_right:
            data = _reinterpret_tensor(data, data_form[0], data_form[1], 0)
        if self._turns_scale:
            scale = _reinterpret_tensor(scale, scale_form[0], scale_form[1], 0)
        elif self._has_byte_scales:
            scale = scale.view(scale_form[2])
        return data, scale, *rest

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


def _turned(form: Form) -> Form:
    shape, strides, dtype = form
    return shape[::-1], strides[::-1], dtype


def _padded(array: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The array at an aligned address, filled out with zeros, which add nothing to a product."""
    if array.shape == shape and array.data_ptr() % _ALIGNMENT == 0:
        return array
    padded = array.new_zeros(shape)
    padded[tuple(map(slice, array.shape))] = array
    return padded
