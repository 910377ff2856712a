"""PyTorch's own call of cuBLAS's scaled products, for GPUs on which lowprec's kernel cannot run."""

import functools
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from lowprec.core.layout import HOST, Plan
from lowprec.core.scheme import Block
from lowprec.core.tasks import Task
from lowprec.interop.base import Cublas
from lowprec.interop.torch import internals

_SCALINGS: dict[Block, ScalingType] = {
    "tensor": ScalingType.TensorWise,
    "row": ScalingType.RowWise,
    (1, 32): ScalingType.BlockWise1x32,
    (1, 16): ScalingType.BlockWise1x16,
    (16, 16): ScalingType.BlockWise1x16,  # The GEMM layout repeats their scales for each row.
}


@functools.cache
def cublas_of(device: int) -> Cublas | None:
    if device == HOST or torch.version.cuda is None:
        return None
    # Its Windows builds leave its own kernel for row scales out.
    return Cublas(torch.cuda.get_device_capability(device), sys.platform != "win32")


def product_for(task: Task) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    right, left = map(_Factor, task.plans)
    count, dtype = len(left.plan.fields), getattr(torch, task.fields["product"].dtype)

    def multiply(inputs: Sequence[Tensor]) -> list[Tensor]:
        a, b = left.arguments(inputs[:count]), right.arguments(inputs[count:])
        # What torch.nn.functional.scaled_mm calls, once it has spent longer than a launch on enums.
        return [internals.scaled_mm(a[0], b[0], *a[1:], *b[1:], None, dtype)]

    return multiply


class _Factor:
    def __init__(self, plan: Plan) -> None:
        self.plan, scheme = plan, plan.scheme
        is_swizzled = plan.grid.order == "blocked"
        swizzle = SwizzleType.SWIZZLE_32_4_4 if is_swizzled else SwizzleType.NO_SWIZZLE
        count = 1 + scheme.has_global_scale
        self._scalings = [_SCALINGS[scheme.block].value, ScalingType.TensorWise.value][:count]
        self._swizzles = [swizzle.value, SwizzleType.NO_SWIZZLE.value][:count]
        self._codes_dtype = getattr(torch, scheme.element.packed_dtype)  # type: ignore[union-attr,arg-type]
        self._scale_dtype = getattr(torch, scheme.scale_dtype)
        self._turns_scale = not is_swizzled and plan.axis == -2

    def arguments(self, arrays: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list, list]:
        """The codes, scales, scalings and swizzles: the same bytes, as PyTorch takes them."""
        data, scale, *rest = arrays
        data = data.view(self._codes_dtype)
        scale = scale.t() if self._turns_scale else scale.view(self._scale_dtype)
        codes = data.t() if self.plan.axis == -2 else data
        return codes, [scale, *rest], self._scalings, self._swizzles
