"""Casting and multiplying a matrix whose rows are the experts' runs, so that no scale spans two.

Each run is padded with zeros to whole tiles of rows, and no block is longer than a tile.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from lowprec import interop, ops
from lowprec.arrays.placement import Header
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.layout import HOST
from lowprec.core.operations import product_shape
from lowprec.formats import Format
from lowprec.formats.recipes import Recipe
from lowprec.interop.torch import FRAMEWORK
from lowprec.ops.picking import sum_rows
from lowprec.ops.products.routes import has_quick_product
from lowprec.ops.values import rotate
from lowprec.torch import inputs
from lowprec.torch.bridge.operators import define
from lowprec.torch.routing import owners_of

TILE = 128  # The length of a stage of the kernels that multiply.
Factor: TypeAlias = Tensor | QuantizedArray


def unit_of(recipe: Recipe) -> int:
    """The rows in a tile."""
    formats: Any = filter(None, (recipe.input, recipe.gradient))
    return math.lcm(TILE, *(format._scheme.block_columns or 1 for format in formats))


def values_of(step: str, tensors: Sequence[Tensor]) -> Tensor:
    if step == "gather":
        return sum_rows(tensors[0], *[each[:, None] for each in tensors[1:]])
    return inputs.values_of(step, tensors)


def cast(
    step: str,
    tensors: Sequence[Tensor],
    formats: dict[int, Format],
    offsets: Tensor,
    **options: Any,
) -> dict[int, Factor]:
    """What a step in `inputs` gives, in a format for each of some axes."""
    if any(format._scheme.needs_tensor_amax for format in formats.values()):
        x = values_of(step, tensors)
        return {axis: _by_expert(x, own, axis, offsets, options) for axis, own in formats.items()}
    if -2 in formats and not formats[-2]._scheme.block_columns:
        formats = formats | {-2: _in_blocks(formats[-2])}
    factors: dict[int, Factor] = {}
    for format, group in itertools.groupby(formats, formats.__getitem__):
        axes = tuple(group)
        results = inputs.quantize(step, tensors, format, axes, scale_layout="gemm", **options)
        factors.update(zip(axes, results, strict=True))
    return factors


def _in_blocks(format: Any) -> Format:
    """A format for whole rows or tensors, with a scale for each tile instead."""
    size = {"block": (1, TILE)} if hasattr(format, "block") else {"group_size": TILE}
    return dataclasses.replace(format, **size)


def _by_expert(x: Tensor, format: Format, axis: int, offsets: Tensor, options: Any) -> Factor:
    """Each tile is cast as a tensor of its own, with the amax of all its expert's tiles."""
    tiles = x.unflatten(0, (-1, TILE))
    seen = tiles
    if format.hadamard:
        seen = rotate(interop.adopt(x)[0], tiles.swapaxes(axis, -1), format.hadamard)
    amaxes = torch.linalg.vector_norm(seen.flatten(1), math.inf, 1)
    owners = owners_of(tiles.shape[0], offsets, TILE)
    is_own = owners[:, None] == torch.arange(len(offsets) + 1, device=x.device)
    amaxes = torch.where(is_own, amaxes[:, None], 0).amax(0)[owners]
    if axis == -1 and not format._scheme.is_square:
        return ops.quantize(x, format, batch_dims=1, amax=amaxes.repeat_interleave(TILE), **options)
    q = ops.quantize(tiles, format, axis=axis, batch_dims=1, amax=amaxes, **options)
    if not format._scheme.is_per_tensor:
        return q.dequantize().flatten(0, 1)
    arrays = q.data.transpose(0, 1).flatten(1), q.scale.expand(x.shape[1], -1)
    header = Header.of(_in_blocks(format), q.dtype, tuple(x.shape), -2, "compact")
    return QuantizedArray._wrap(header, [array.contiguous() for array in arrays])


def multiply(
    a: Factor, b: Factor, offsets: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """As `matmul` with offsets. What that has no quick kernel for is simulated on the values."""
    if isinstance(b, QuantizedArray):
        device = offsets.get_device()
        is_quick = isinstance(a, QuantizedArray) and b.ndim == 2 and not a.format.hadamard
        is_quick = is_quick and has_quick_product(FRAMEWORK, device, a.format, b.format, True)
        if b.ndim == 3 or is_quick:
            return ops.matmul(a, b, bias=bias, offsets=offsets, out_dtype=dtype)
    is_narrow = dtype == torch.bfloat16 and offsets.get_device() != HOST
    inner = dtype if is_narrow else torch.promote_types(dtype, torch.float32)
    a, b = (own.to(inner) if isinstance(own, Tensor) else own.dequantize(inner) for own in (a, b))
    product = torch.ops.lowprec.multiply_dense(a.detach(), b.detach(), offsets)
    if bias is not None:
        product = product + bias[owners_of(product.shape[0], offsets[:-1])]
    return product.to(dtype)


def _multiply_dense(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """Where PyTorch has no kernel for it, this reads the offsets on the host, as PyTorch does."""
    sizes = *a.shape, b.shape[-1]
    if a.dtype == torch.bfloat16 and a.is_cuda and math.gcd(8, *sizes) == 8 and all(sizes):
        if b.ndim == 3:  # Or the rows past the last end would not be written.
            offsets = torch.cat([offsets[:-1], offsets.new_full((1,), len(a))])
        a, b = (own if own.mT.is_contiguous() else own.contiguous() for own in (a, b))
        return functional.grouped_mm(a, b, offs=offsets)
    product = _fake(a, b, offsets).zero_()
    for expert, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if b.ndim == 3:
            FRAMEWORK.product(a[start:end], b[expert], out=product[start:end])
        else:
            FRAMEWORK.product(a[:, start:end], b[start:end], out=product[expert])
    return product


def _fake(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty(product_shape(a.shape, b.shape, offsets.shape))


define("multiply_dense(Tensor a, Tensor b, Tensor offsets) -> Tensor", _multiply_dense, _fake)


@register_flop_formula(torch.ops.lowprec.multiply_dense)
def _count_operations(a: Any, b: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(a) * b[-1]
