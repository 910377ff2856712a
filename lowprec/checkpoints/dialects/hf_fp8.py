"""Block FP8 as transformers and DeepSeek store it (`quant_method: "fp8"`)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lowprec.checkpoints.dialects.parts import FP8_ELEMENTS, fp8_weight, read_block
from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import Field, Shape, plan_for
from lowprec.core.scheme import Block
from lowprec.files.container import Stored
from lowprec.files.documents import entry
from lowprec.formats import FP8, Format
from lowprec.quantized import QuantizedArray


def read(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    size = entry(settings, "weight_block_size", list, None)
    block: Block = "tensor" if size is None else read_block("weight_block_size", size)
    # A weight on the config's skip list may still be FP8, so the dtype decides.
    for name in [name for name, stored in tensors.items() if stored.dtype in FP8_ELEMENTS]:
        if name in tensors:
            scale = f"{name}_scale" if f"{name}_scale" in tensors else f"{name}_scale_inv"
            yield fp8_weight(tensors, name, scale, block, dtype)


class HfFp8(Target):
    format: FP8

    def __init__(self, format: Format, activations: str | None, dtype: str) -> None:
        super().__init__(format, "dynamic", dtype)
        if not (isinstance(format, FP8) and format.element == "e4m3" and format._scheme.is_square):
            raise ValueError(
                f"hf-fp8 holds square blocks of e4m3, not {format}; use --format fp8-128x128"
            )
        if activations == "none":
            raise ValueError(
                "hf-fp8 always has dynamic activations; for weights only, use "
                "--target compressed-tensors"
            )

    def fits(self, shape: Shape) -> bool:
        # transformers takes the block size to be shape ÷ grid, and misreads partial blocks.
        return all(size % self.format._scheme.block_rows == 0 for size in shape)

    def alternative(self, shapes: Sequence[Shape]) -> str:
        for side in (64, 32):
            if all(size % side == 0 for shape in shapes for size in shape):
                return f"--format {replace(self.format, block=(side, side))}"
        return "--format fp8-128x128 --target compressed-tensors"

    def fields(self, weight: Weight) -> dict[str, Field]:
        return {
            weight.name: Field(weight.shape, "float8_e4m3fn"),
            f"{weight.name}_scale_inv": plan_for(
                self.format._scheme, weight.shape, -1, "compact"
            ).scale,
        }

    def pack(self, q: QuantizedArray) -> list[np.ndarray]:
        return [q.data, q.scale]

    def settings(self, ignored: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self.format.block),
            "modules_to_not_convert": ignored,
            "ignored_layers": ignored,  # Older versions of vLLM read only this one.
        }
