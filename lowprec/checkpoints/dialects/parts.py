"""Putting weights together from their stored arrays, in the ways that dialects share."""

import math
from collections.abc import Collection

import numpy as np

from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.activations import Activations, dynamic_format
from lowprec.checkpoints.weight import Weight, assembled
from lowprec.core import dtypes
from lowprec.core.layout import Shape, ceil_div
from lowprec.core.scheme import Block
from lowprec.files.container import Stored
from lowprec.files.manifest import Record
from lowprec.formats import FP8, MXFP8, NVFP4, Format
from lowprec.formats.base import as_block
from lowprec.formats.fp8 import SQUARES

FP8_ELEMENTS = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
EXPONENTS = ("uint8", "float8_e8m0fnu")
NVFP4_RANGE = 6 * 448  # The largest code times the largest block scale.


def take(
    tensors: dict[str, Stored], name: str, allowed: Collection[str], shape: Shape | None = None
) -> Stored:
    """Remove a tensor that must be there. Its shape may differ in dimensions of size 1."""
    if name not in tensors:
        raise ValueError(f"{name} is missing")
    stored = tensors.pop(name)
    if stored.dtype not in allowed:
        raise ValueError(f"{name} is {stored.dtype}; it must be {' or '.join(allowed)}")
    if shape is None or shape == stored.shape:
        return stored
    if [size for size in shape if size != 1] == [size for size in stored.shape if size != 1]:
        return stored._replace(shape=shape)
    raise ValueError(f"{name} has shape {list(stored.shape)}; the config calls for {list(shape)}")


def take_matrix(tensors: dict[str, Stored], name: str, allowed: Collection[str]) -> Stored:
    stored = take(tensors, name, allowed)
    if len(stored.shape) < 2:
        raise ValueError(f"{name} has shape {list(stored.shape)}; it must be a matrix")
    return stored


def read_block(key: str, value: object) -> tuple[int, int]:
    block = as_block(value)
    if block is None or min(block) < 1 or max(block) > 1 << 32 or block[1] % 8:
        raise ValueError(f"{key!r} is {value}; it must be two sizes, the second a multiple of 8")
    return block


def calibrated(weight: Weight, tensors: dict[str, Stored], format: Format) -> Weight:
    """The weight, with activations in this format if it has usable scales for them."""
    largest = NVFP4_RANGE if format._scheme.has_global_scale else format._scheme.element.largest
    for leaf in (".input_global_scale", ".input_scale", ".activation_scale", "_activation_scale"):
        stored = tensors.get(weight.module + leaf)
        if stored and stored.dtype in dtypes.FLOATS and stored.nbytes:
            scales = stored.read().astype(np.float64)
            if not 0 < scales.min() <= scales.max() < math.inf:
                break
            amax = float(largest / scales.min() if "global" in leaf else largest * scales.max())
            inputs = Activations(str(format), "calibrated")
            return weight._replace(activations=inputs, input_amax=amax)
    return weight


def with_fp8_activations(weight: Weight, tensors: dict[str, Stored], is_dynamic: bool) -> Weight:
    """Those that go with its format if they are dynamic, or else any calibrated ones."""
    if is_dynamic and weight.format:
        return weight._replace(activations=Activations.stored(dynamic_format(weight.format)))
    return calibrated(weight, tensors, FP8())


def fp8_weight(
    tensors: dict[str, Stored], name: str, scale_name: str, block: Block, dtype: str
) -> Weight:
    data = take_matrix(tensors, name, FP8_ELEMENTS)
    height = 1  # Blocks that lowprec has no format for are read as that many blocks of one row.
    if isinstance(block, tuple) and block not in SQUARES:
        height, block = block[0], (1, block[1])
    record = Record(FP8(FP8_ELEMENTS[data.dtype], block), data.shape, dtype)
    rows, grid = data.shape[-2], record.plan.scale.shape
    if block == "tensor" and scale_name in tensors and math.prod(tensors[scale_name].shape) > 1:
        grid = data.shape[:-2]  # Each of fused experts has its own.
    if height > 1:
        grid = (*grid[:-2], ceil_div(rows, height), grid[-1])
    scale = take(tensors, scale_name, (*dtypes.FLOATS, *EXPONENTS), grid)

    def assemble(data: np.ndarray, scale: np.ndarray) -> QuantizedArray:
        if scale.dtype == np.uint8:
            scale = scale.view("float8_e8m0fnu")
        if height > 1:
            scale = scale.take(np.arange(rows) // height, axis=-2)
        return assembled(record, data=data.view(np.uint8), scale=scale.astype(np.float32))

    return Weight(name, data.shape, dtype, record.format, {"data": data, "scale": scale}, assemble)


def microscaled_weight(
    tensors: dict[str, Stored],
    module: str,
    data: Stored,
    format: Format,
    dtype: str,
    **extra: np.ndarray,
) -> Weight:
    """An MX or NVFP4 weight, whose codes and one-byte scales lie as lowprec keeps them."""
    scheme = format._scheme
    shape = (*data.shape[:-1], data.shape[-1] * 8 // scheme.element.bits)
    record = Record(format, shape, dtype)
    grid = record.plan.scale.shape
    scale = take(tensors, f"{module}.weight_scale", ("uint8", scheme.scale_dtype), grid)

    def assemble(data: np.ndarray, scale: np.ndarray, **_: np.ndarray) -> QuantizedArray:
        return assembled(record, data=data.view(np.uint8), scale=scale.view(np.uint8), **extra)

    parts = {"data": data, "scale": scale}
    return Weight(f"{module}.weight", shape, dtype, format, parts, assemble)


def mxfp8_weight(tensors: dict[str, Stored], module: str, dtype: str) -> Weight:
    data = take_matrix(tensors, f"{module}.weight", FP8_ELEMENTS)
    return microscaled_weight(tensors, module, data, MXFP8(FP8_ELEMENTS[data.dtype]), dtype)


def nvfp4_weight(
    tensors: dict[str, Stored], module: str, names: tuple[str, str], dtype: str, *, divides: bool
) -> Weight:
    """An NVFP4 weight. `names` are its codes' and global scale's; that may be a divisor."""
    data = take_matrix(tensors, f"{module}.{names[0]}", ["uint8"])
    stored = take(tensors, f"{module}.{names[1]}", dtypes.FLOATS, ())
    with np.errstate(all="ignore"):
        given = stored.read().astype(np.float32)
        factor = np.asarray(np.float32(1) / given if divides else given)
    warning = None
    if abs(float(factor)) > dtypes.FLOAT32_MAX / NVFP4_RANGE and divides:
        factor = np.ones((), np.float32)
        warning = f"its global scale, {given:.3g}, is too small to divide by; 1 is used instead"
    elif abs(factor) < np.finfo(np.float32).tiny:
        warning = f"its global scale is {given:.3g}, so every value is zero or nearly so"
    weight = microscaled_weight(tensors, module, data, NVFP4(), dtype, global_scale=factor)
    return weight._replace(parts={**weight.parts, "global_scale": stored}, warning=warning)
