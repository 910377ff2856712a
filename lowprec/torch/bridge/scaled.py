"""`a @ b.T` for two results: on the tensor cores as they are, where there is a kernel for that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.arrays.placement import Placement, placement_of
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.layout import HOST, View
from lowprec.dispatch.caching import SIGNATURES, prepared
from lowprec.interop import Framework, device_label
from lowprec.interop.torch import DTYPES, FRAMEWORK
from lowprec.ops.products import rotated, routes
from lowprec.torch.bridge import native as tensor_cores
from lowprec.torch.bridge.labels import label_of, read_label
from lowprec.torch.bridge.operators import define, detached

Multiply = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]  # Of two results' arrays.


def multiply(a: QuantizedArray, b: QuantizedArray, dtype: str, native: bool = False) -> Tensor:
    left, right = a._placed(), b._placed()
    return _prepare(left.framework, left, right, dtype, native)(a._arrays, b._arrays)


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
        label = label_of(dtype, native, *a.header.settings(), *b.header.settings())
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
    return functools.partial(_multiply_values, a, b, dtype)


def _multiply_values(a: Placement, b: Placement, dtype: str, left: Any, right: Any) -> Tensor:
    factors = [QuantizedArray._wrap(q.header, own, q) for q, own in ((a, left), (b, right))]
    if rotated.cancel(factors[0], factors[1].T):
        factors = [rotated.as_stored(q) for q in factors]
    if a.device == HOST:  # With a in pieces, b would be decoded again for each.
        factors = [q.dequantize("float64" if dtype == "float64" else "float32") for q in factors]
    product = routes.multiply(factors[0], factors[1].T, None, None, dtype)
    return product.detach()  # So that it is no view, which a caller could not change in place.


@functools.lru_cache(SIGNATURES)
def _labelled_product(label: str, lengths: tuple[int, ...], *views: View) -> tuple[Multiply, int]:
    (dtype, native), (a, b) = read_label(label, lengths)
    count = len(a.names)
    left, right = (
        placement_of(header, header.shape_for(own[0].shape), FRAMEWORK, *own)
        for header, own in ((a, views[:count]), (b, views[count:]))
    )
    return _prepare(FRAMEWORK, left, right, dtype, native == "True"), count


def _product(label: str, lengths: list[int], arrays: list[Tensor]) -> Tensor:
    product, count = _labelled_product(label, tuple(lengths), *map(FRAMEWORK.describe, arrays))
    return product(arrays[:count], arrays[count:])


def _fake_product(label: str, lengths: list[int], arrays: list[Tensor]) -> Tensor:
    (dtype, _), (a, b) = read_label(label, lengths)
    shape = (*a.shape_for(arrays[0].shape)[:-1], b.shape_for(arrays[len(a.names)].shape)[0])
    return arrays[0].new_empty(shape, dtype=DTYPES[dtype])


define("product(str label, SymInt[] lengths, Tensor[] arrays) -> Tensor", _product, _fake_product)
