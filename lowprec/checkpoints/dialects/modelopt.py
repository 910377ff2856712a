"""NVFP4, FP8 and MXFP8 as NVIDIA's ModelOpt writes them. Read only."""

import math
from collections.abc import Iterator
from typing import Any

from lowprec.checkpoints.dialects import parts
from lowprec.checkpoints.weight import Weight
from lowprec.core.scheme import Block
from lowprec.files.container import Stored
from lowprec.files.documents import entry
from lowprec.formats import NVFP4

_ALGORITHMS = (
    *("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    "MIXED_PRECISION",
)
_DYNAMIC = ("FP8_PER_CHANNEL_PER_TOKEN", "MXFP8")


def read(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    algorithm = entry(entry(settings, "quantization", dict, settings), "quant_algo", str)
    if algorithm.upper() not in _ALGORITHMS:
        raise ValueError(
            f"ModelOpt's quant_algo is {algorithm!r}; lowprec reads {', '.join(_ALGORITHMS)}"
        )
    # Each module's format shows in its tensors, so neither list of modules is needed.
    for name, stored in list(tensors.items()):
        module, _, leaf = name.rpartition(".")
        if leaf == "pre_quant_scale":
            raise ValueError(f"{name} rescales a layer's input, which lowprec does not read")
        if leaf == "weight" and stored.dtype == "uint8":
            names = ("weight", "weight_scale_2")
            weight = parts.nvfp4_weight(tensors, module, names, dtype, divides=False)
            is_weight_only = algorithm.upper() == "W4A16_NVFP4"
            yield weight if is_weight_only else parts.calibrated(weight, tensors, NVFP4())
        elif leaf == "weight" and stored.dtype in parts.FP8_ELEMENTS:
            weight = _fp8_weight(tensors, name, dtype)
            yield parts.with_fp8_activations(weight, tensors, algorithm.upper() in _DYNAMIC)


def _fp8_weight(tensors: dict[str, Stored], name: str, dtype: str) -> Weight:
    scale = tensors.get(f"{name}_scale")
    if scale and scale.dtype in parts.EXPONENTS:
        return parts.mxfp8_weight(tensors, name.removesuffix(".weight"), dtype)
    block: Block = "tensor"
    if scale and math.prod(scale.shape) > 1:
        block = "row" if math.prod(scale.shape) in tensors[name].shape[:1] else (128, 128)
    return parts.fp8_weight(tensors, name, f"{name}_scale", block, dtype)
