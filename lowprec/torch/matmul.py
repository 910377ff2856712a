"""The product of two quantized matrices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.core import dtypes
from lowprec.core.arguments import check_flag
from lowprec.core.layout import HOST, View
from lowprec.dispatch.caching import SIGNATURES, constant, prepared
from lowprec.dispatch.torch_operators import define, detached
from lowprec.formats import Format
from lowprec.interop import Framework, device_label
from lowprec.interop.torch import DTYPES, FRAMEWORK
from lowprec.quantized import Header, Placement, QuantizedArray, check_quantized, placement_of
from lowprec.torch import native as tensor_cores

Multiply = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]  # Of two results' arrays.


def scaled_mm(
    a: QuantizedArray, b: QuantizedArray, out_dtype: Any = None, *, native: bool = False
) -> Tensor:
    """`a @ b.T`, for `a` of shape `[..., K]` and `b` of shape `[N, K]`. It has no gradient.

    The tensor cores do the work where the formats and the GPU allow. Otherwise
    both are dequantized first, unless `native` is true, which raises a ValueError that says why.
    `out_dtype` is by default `a.dtype`.
    """
    check_flag("native", native)
    check_tensors(a, "a")
    check_tensors(b, "b")
    left, right = a._placed(), b._placed()
    dtype = a.dtype if out_dtype is None else dtypes.float_name(out_dtype, "out_dtype")
    return _prepare(left.framework, left, right, dtype, native)(a._arrays, b._arrays)


def check_tensors(q: QuantizedArray, argument: str) -> None:
    check_quantized(q, argument)
    if not isinstance(q.data, Tensor):
        raise TypeError(f"{argument} does not hold PyTorch tensors; pass {argument}.to('torch')")


@prepared
def _prepare(
    framework: Framework, a: Placement, b: Placement, dtype: str, native: bool
) -> Multiply:
    if len(b.shape) != 2 or a.shape[-1] != b.shape[-1]:
        raise ValueError(f"a is {a.shape} and b is {b.shape}; a @ b.T needs [..., K] and [N, K]")
    if a.device != b.device:
        raise ValueError(
            f"a is on {device_label(a.device)} and b on {device_label(b.device)}; they must be "
            "together"
        )
    if framework.is_traced or b.framework.is_traced:
        label = _label(dtype, native, *a.header.settings(), *b.header.settings())
        lengths = [a.header.length, b.header.length]
        return lambda a, b: torch.ops.lowprec.product(label, lengths, detached([*a, *b]))
    return product_of(a, b, dtype, native)


def product_of(a: Placement, b: Placement, dtype: str, native: bool = False) -> Multiply:
    gpu = tensor_cores.gpu_of(a.device)
    obstacle = tensor_cores.obstacle(a, b, DTYPES[dtype], gpu)
    if obstacle is None and gpu:
        return tensor_cores.Product(a, b, dtype, gpu)
    if native:
        raise ValueError(f"native is True, but {obstacle}")
    return functools.partial(_multiply_values, a, b, DTYPES[dtype])


def _multiply_values(a: Placement, b: Placement, out_dtype: Any, *arrays: Any) -> Tensor:
    # float16 might not hold the operands, and few CPUs are quick at bfloat16.
    is_quick = a.device != HOST and out_dtype == torch.bfloat16
    dtype = out_dtype if is_quick else torch.promote_types(out_dtype, torch.float32)
    left, right = (
        QuantizedArray._wrap(q.header, own, q).dequantize(dtype)
        for q, own in zip((a, b), arrays, strict=True)
    )
    with torch.autocast(left.device.type, enabled=False):
        return (left @ right.t()).to(out_dtype)


# The operator is opaque to the compiler, so that compiled and eager calls run the same kernel.


@constant
def _label(*parts: Any) -> str:
    return " ".join(map(str, parts))


def _read_label(label: str, lengths: Sequence[int]) -> tuple[str, bool, Header, Header]:
    dtype, native, *parts = label.split()
    headers = []
    for (name, own_dtype, axis, layout), length in zip(
        (parts[:4], parts[4:]), lengths, strict=True
    ):
        format = Format.parse(name)
        headers.append(
            Header(format, own_dtype, int(axis), layout, length, format._scheme.field_names)
        )
    return dtype, native == "True", headers[0], headers[1]


@functools.lru_cache(SIGNATURES)
def _labelled_product(label: str, lengths: tuple[int, ...], *views: View) -> tuple[Multiply, int]:
    dtype, native, a, b = _read_label(label, lengths)
    count = len(a.names)
    left, right = (
        placement_of(header, header.shape_for(own[0].shape), FRAMEWORK, *own)
        for header, own in ((a, views[:count]), (b, views[count:]))
    )
    return _prepare(FRAMEWORK, left, right, dtype, native), count


def _product(label: str, lengths: list[int], arrays: list[Tensor]) -> Tensor:
    product, count = _labelled_product(label, tuple(lengths), *map(FRAMEWORK.describe, arrays))
    return product(arrays[:count], arrays[count:])


def _fake_product(label: str, lengths: list[int], arrays: list[Tensor]) -> Tensor:
    dtype, _, a, b = _read_label(label, lengths)
    shape = (*a.shape_for(arrays[0].shape)[:-1], b.shape_for(arrays[len(a.names)].shape)[0])
    return arrays[0].new_empty(shape, dtype=DTYPES[dtype])


define("product(str label, SymInt[] lengths, Tensor[] arrays) -> Tensor", _product, _fake_product)
