"""Which products the tensor cores can run, and their operands in the layout that those take."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from lowprec.arrays.quantized import Placement, QuantizedArray
from lowprec.core.elements import E4M3, E5M2, FloatElement
from lowprec.core.layout import HOST, Field, plan_for, round_up
from lowprec.core.scheme import Scheme
from lowprec.interop.torch import DTYPES, FRAMEWORK, is_current
from lowprec.torch.bridge import cublas
from lowprec.torch.bridge.cublas import ALIGNMENT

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
    is_on_windows: bool = False


@functools.cache
def gpu_of(device: int) -> Gpu | None:
    if device == HOST or torch.version.cuda is None:
        return None
    version = tuple(map(int, torch.version.cuda.split(".")[:2]))
    return Gpu(torch.cuda.get_device_capability(device), version, sys.platform == "win32")


def _has_every_fp8_kernel(gpu: Gpu) -> bool:
    return gpu.capability[0] == 9 and gpu.cuda >= (12, 9)


def _scaling(scheme: Scheme) -> Any:
    return _SCALINGS.get((scheme.rule, scheme.block))


def obstacle(a: Placement, b: Placement, out_dtype: Any, gpu: Gpu | None) -> str | None:
    """Why `Product` cannot take these, or None if it can."""
    format = a.header.format
    schemes = format._scheme, b.header.format._scheme
    scalings, elements = set(map(_scaling, schemes)), {scheme.element for scheme in schemes}
    if scalings == {ScalingType.TensorWise}:
        has_kernel = elements in ({E4M3}, {E4M3, E5M2})
    elif scalings == {ScalingType.BlockWise1x16}:
        has_kernel = True
    else:
        alike = len(scalings) == 1 and not scalings & {None, ScalingType.BlockWise128x128}
        has_kernel = elements == {E4M3} and (alike or scalings == _FP8_BLOCKS)
    if not has_kernel:
        return f"PyTorch has no kernel for {format} times {b.header.format}"
    if schemes[0].hadamard != schemes[1].hadamard:
        return "their rotations differ, and so do not cancel"
    if a.header.axis != -1 or b.header.axis != -1:
        return "both must be quantized along their last axis"
    if len(a.shape) != 2 and schemes[0].is_square:
        return f"a has shape {a.shape}, and with square blocks it must be a matrix"
    if a.tensors != 1 or b.tensors != 1:
        return "a stack of results has more than one tensor-wide scale"
    if out_dtype == torch.float64:
        return "out_dtype must be bfloat16, float16 or float32"
    if gpu is None:
        return "the tensors are not on an NVIDIA GPU"
    if scalings <= _SWIZZLED:
        return None if gpu.capability >= (10, 0) else f"{format} needs a Blackwell GPU"
    if _has_every_fp8_kernel(gpu):
        return None
    # Otherwise rows take a kernel of PyTorch's own, which its Windows builds leave out.
    takes_rows = out_dtype == torch.bfloat16 and not gpu.is_on_windows
    if scalings <= _FP8_BLOCKS or (ScalingType.RowWise in scalings and not takes_rows):
        return f"{format} to {out_dtype} needs a Hopper GPU and PyTorch for CUDA 12.9 or later"
    return None if gpu.capability >= (8, 9) else "FP8 needs an Ada GPU or a later one"


class Product:
    """`a @ b.T` on the tensor cores, for the arrays of any two results that are placed so."""

    def __init__(self, a: Placement, b: Placement, dtype: str, gpu: Gpu) -> None:
        self._a, self._b, self._dtype = _Operand(a), _Operand(b), DTYPES[dtype]
        self._shape, self._device = (*a.shape[:-1], b.shape[0]), a.device
        self._needed = self._a.nbytes + self._b.nbytes
        (rows, length), (columns, _) = self._a.padded, self._b.padded
        self._is_empty, self._is_whole = (
            0 in (rows, length, columns),
            self._shape == (rows, columns),
        )
        self._is_ready = self._a.is_ready and self._b.is_ready
        self._gemm = None
        if _has_every_fp8_kernel(gpu) and not self._is_empty:
            self._gemm = cublas.gemm_for(self._a.factor, self._b.factor, length, dtype, a.device)
        self._allocate = FRAMEWORK.allocator([Field((rows, columns), dtype)], a.device)
        # Where there is one, it is the whole product, given arrays at aligned addresses.
        self.direct = self._gemm if self._is_ready else None

    def __call__(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
        if self._is_empty:
            return a[0].new_zeros(self._shape, dtype=self._dtype)
        if not is_current(self._device):
            with torch.cuda.device(self._device):
                return self(a, b)
        if (addresses := FRAMEWORK.addresses([*a, *b], self._needed)) is None:
            raise ValueError("the storage of a or b was freed or shrunk, so its values are gone")
        if not self._is_ready or math.gcd(ALIGNMENT, *addresses) != ALIGNMENT:
            a, b = self._a.copy_as_needed(a), self._b.copy_as_needed(b)
            addresses = list(map(Tensor.data_ptr, a + b))
        product = self._by_cublas(self._gemm, addresses) if self._gemm else self._by_pytorch(a, b)
        if self._is_whole:
            return product
        *leading, columns = self._shape
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return product[: math.prod(leading), :columns].contiguous().view(self._shape).detach()

    def _by_cublas(self, gemm: cublas.Gemm, addresses: list[int]) -> Tensor:
        (product,), nbytes, device = self._allocate(), gemm.workspace_bytes, self._device
        workspace, _kept_until_queued = FRAMEWORK.scratch(nbytes, device) if nbytes else (0, None)
        addresses += product.data_ptr(), workspace, FRAMEWORK.stream(device)
        gemm.run(addresses)
        return product

    def _by_pytorch(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
        (a_data, *left), (b_data, *right) = self._a.typed(a, False), self._b.typed(b, True)
        # What torch.nn.functional.scaled_mm calls, once it has spent longer than a launch on enums.
        return torch._scaled_mm_v2(
            a_data, b_data, left, *self._a.recipe, right, *self._b.recipe, None, self._dtype
        )


class _Operand:
    """It `is_ready`, and needs no copy, with scales in the GEMM layout and aligned sizes."""

    def __init__(self, q: Placement) -> None:
        own = q.plan
        self._placement, self._scaling, scheme = q, _scaling(own.scheme), own.scheme
        assert isinstance(scheme.element, FloatElement)
        self.nbytes = [field.nbytes for field in own.fields.values()]
        plan = plan_for(scheme, (math.prod(q.shape[:-1]), q.shape[-1]), -1, "gemm")
        self._is_in_layout = plan == own and not q.stacked_dims
        self.padded = rows, _ = tuple(round_up(size, ALIGNMENT) for size in plan.data.shape)
        self.is_ready = self._is_in_layout and self.padded == plan.data.shape
        self.factor = cublas.Factor(rows, str(scheme.element.packed_dtype), scheme.block)
        self._scale_shape, self._scale_dtype = plan.scale.shape, DTYPES[scheme.scale_dtype]
        if self._scaling == ScalingType.RowWise:
            self._scale_shape = (rows, 1)
        elif self._scaling == ScalingType.BlockWise1x128:
            self._scale_shape = (plan.scale.shape[0], rows)
        is_swizzled = self._scaling in _SWIZZLED
        swizzle = SwizzleType.SWIZZLE_32_4_4 if is_swizzled else SwizzleType.NO_SWIZZLE
        self.recipe = (
            [self._scaling.value, *[ScalingType.TensorWise.value] * scheme.has_global_scale],
            [swizzle.value, *[SwizzleType.NO_SWIZZLE.value] * scheme.has_global_scale],
        )

    def typed(self, arrays: Sequence[Tensor], is_right: bool) -> list[Tensor]:
        """The same bytes, in the dtypes and order that PyTorch takes."""
        data, scale, *rest = arrays
        data = data.view(DTYPES[self.factor.dtype])
        if self._scaling in _SWIZZLED:
            scale = scale.view(self._scale_dtype)
        elif self._scaling in _FP8_BLOCKS or (is_right and self._scaling == ScalingType.RowWise):
            scale = scale.t()
        return [data.t() if is_right else data, scale, *rest]

    def copy_as_needed(self, arrays: Sequence[Tensor]) -> list[Tensor]:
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
    if array.shape == shape and array.data_ptr() % ALIGNMENT == 0:
        return array
    padded = array.new_zeros(shape)
    padded[tuple(map(slice, array.shape))] = array
    return padded
