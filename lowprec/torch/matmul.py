"""The product of two quantized matrices."""

from typing import Any

from torch import Tensor

from lowprec.arrays.quantized import QuantizedArray, check_quantized
from lowprec.core import dtypes
from lowprec.core.arguments import check_flag
from lowprec.torch.bridge import (
    gradient,  # noqa: F401  (exported programs name both)
    scaled,
)


def scaled_mm(
    a: QuantizedArray, b: QuantizedArray, out_dtype: Any = None, *, native: bool = False
) -> Tensor:
    """`a @ b.T`, for `a` of shape `[..., K]` and `b` of shape `[N, K]`. It has no gradient.

    The tensor cores take both as they are where the formats and the GPU allow. Otherwise
    they are dequantized, unless `native` is true, which raises a ValueError that says why.
    `out_dtype` is by default `a.dtype`.
    """
    check_flag("native", native)
    check_tensors(a, "a")
    check_tensors(b, "b")
    dtype = a.dtype if out_dtype is None else dtypes.float_name(out_dtype, "out_dtype")
    return scaled.multiply(a, b, dtype, native)


def check_tensors(q: QuantizedArray, argument: str) -> None:
    check_quantized(q, argument)
    if not isinstance(q.data, Tensor):
        raise TypeError(f"{argument} does not hold PyTorch tensors; pass {argument}.to('torch')")
