"""TransformerEngine's blockwise FP8 storage, which is the GEMM layout under other names."""

import math
import re
from collections.abc import Mapping
from typing import Any

from lowprec import interop
from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.quantized import QuantizedArray, check_quantized, in_layout
from lowprec.core.types import DTypeLike
from lowprec.formats import FP8, Format, as_format

_AXES = {"rowwise": -1, "columnwise": -2}


@interop.in_graph
def to_transformer_engine(q: QuantizedArray | QuantizedPair) -> dict[str, Any]:
    """Return the storage arguments of a `Float8BlockwiseQTensor`, as a dict.

    q is a 2-D quantized array or pair, in FP8 with 1×128 or 128×128 blocks. The keys are
    `rowwise_data`, `rowwise_scale_inv`, `columnwise_data`, `columnwise_scale_inv` and
    `is_2D_scaled`, with None for a missing direction. The arrays share q's memory, except that
    compact scales are first laid out for GEMM.
    """
    storage: dict[str, Any] = {
        f"{direction}_{field}": None for direction in _AXES for field in ("data", "scale_inv")
    }
    for half in [half for half in q if half is not None] if isinstance(q, QuantizedPair) else [q]:
        check_quantized(half)
        storage["is_2D_scaled"] = _blockwise(half.format)._scheme.is_square
        if len(half.shape) != 2:
            raise ValueError(
                f"q has shape {half.shape}, but TransformerEngine has no batched or 1-D layout; "
                f"quantize x.reshape(-1, {half.shape[-1]}) instead"
            )
        direction = "rowwise" if half.axis == -1 else "columnwise"
        storage[f"{direction}_data"] = half.data
        storage[f"{direction}_scale_inv"] = in_layout(half, "gemm").scale
    return storage


@interop.in_graph
def from_transformer_engine(
    storage: Mapping[str, Any], format: Format | str, dtype: DTypeLike = "bfloat16"
) -> QuantizedPair:
    """Return a `QuantizedPair` over the arrays of a `Float8BlockwiseQTensor`, with no copy.

    `storage` is the tensor's `get_metadata()`. Leading dimensions are flattened. The `COMPACT` data
    format of TransformerEngine 2.5 to 2.11 is refused: quantize with `all_gather_usage=False`.
    """
    fp8 = _blockwise(as_format(format))
    if not isinstance(storage, Mapping):
        raise TypeError(
            f"storage is of type {type(storage).__name__}; it must be a dict, such as the "
            "tensor's get_metadata()"
        )
    if storage.get("is_2D_scaled", fp8._scheme.is_square) != fp8._scheme.is_square:
        raise ValueError(
            f"format is {fp8}, but storage has is_2D_scaled={storage['is_2D_scaled']}; True "
            "means 128x128 blocks and False means 1x128"
        )
    # Up to version 2.11 it has an enum here: GEMM_READY is 0, and COMPACT is 1.
    layout = storage.get("data_format")
    if str(getattr(layout, "name", layout)).split(".")[-1] not in ("GEMM_READY", "0", "None"):
        raise ValueError(
            f"storage's data_format is {layout}, which lays out data and scales differently; "
            "only GEMM_READY is read. Quantize it with all_gather_usage=False"
        )
    element = re.search(r"e\dm\d", repr(storage.get("fp8_dtype")).lower())
    if element and element[0] != fp8.element:
        raise ValueError(f"format is {fp8}, but storage's fp8_dtype is {element[0]}")
    return QuantizedPair(*(_half(storage, direction, fp8, dtype) for direction in _AXES))


def _blockwise(format: Format) -> FP8:
    if not isinstance(format, FP8) or format.block not in ((1, 128), (128, 128)):
        raise ValueError(
            f"the format is {format}; TransformerEngine's blockwise storage is FP8 in 1x128 or "
            "128x128 blocks"
        )
    if format.hadamard or format.element not in ("e4m3", "e5m2"):
        raise ValueError(
            f"the format is {format}; TransformerEngine's blockwise storage holds e4m3 or e5m2, "
            "with no rotation"
        )
    return format


def _half(
    storage: Mapping[str, Any], direction: str, format: FP8, dtype: DTypeLike
) -> QuantizedArray | None:
    name, axis = f"{direction}_data", _AXES[direction]
    if storage.get(name) is None:
        return None
    _, data = interop.adopt(storage[name], name)
    if data.ndim < 2:
        raise ValueError(f"{name} has shape {tuple(data.shape)}; it needs two dimensions or more")
    cut = -1 if axis == -1 else 1  # Columnwise data has the input's last dimension first.
    stored = math.prod(data.shape[:cut]), math.prod(data.shape[cut:])
    try:
        return QuantizedArray(
            data=data.reshape(stored),
            scale=storage.get(f"{direction}_scale_inv"),  # type: ignore[arg-type]
            format=format,
            shape=stored if axis == -1 else stored[::-1],
            dtype=dtype,
            axis=axis,
            scale_layout="gemm",
        )
    except ValueError as error:
        raise ValueError(f"storage's {direction} arrays: {error}") from None
