"""The layout that gpt-oss is published in: MXFP4 experts, and all else dense."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.dialects.parts import EXPONENTS, take
from lowprec.checkpoints.dialects.target import Contents, Setting, Target, TargetError
from lowprec.checkpoints.families import Family
from lowprec.checkpoints.reasons import Reason
from lowprec.checkpoints.weight import Weight, assembled
from lowprec.core.layout import Field
from lowprec.files.container import Stored
from lowprec.files.manifest import Record
from lowprec.formats import MXFP4, Format


def read(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    for name in [name for name in tensors if name.endswith("_blocks")]:
        yield _experts(tensors, name.removesuffix("_blocks"), dtype)


def _experts(tensors: dict[str, Stored], name: str, dtype: str) -> Weight:
    data = take(tensors, f"{name}_blocks", ["uint8"])
    if len(data.shape) != 4 or data.shape[-1] != 16:
        raise ValueError(f"{data.name} has shape {list(data.shape)}; it must be [E, N, K/32, 16]")
    experts, outputs, blocks, _ = data.shape
    scale = take(tensors, f"{name}_scales", EXPONENTS, data.shape[:-1])
    # The dense model holds [E, K, N], so the stored blocks run along its axis -2.
    record = Record(MXFP4(), (experts, blocks * 32, outputs), dtype, axis=-2)

    def assemble(data: np.ndarray, scale: np.ndarray) -> QuantizedArray:
        rows = data.reshape(len(data), outputs, blocks * 16)
        return assembled(record, data=rows, scale=scale.view(np.uint8))

    parts = {"data": data, "scale": scale}
    return Weight(name, record.shape, dtype, record.format, parts, assemble)


class GptOss(Target):
    splits_experts = False

    def _adapt(self, format: Format, activations: Setting) -> None:
        if not (isinstance(format, MXFP4) and format.element == "e2m1"):
            raise TargetError(
                f"the gpt-oss target holds only mxfp4, not {format}",
                "use mxfp4 in its place, or --target lowprec",
            )
        if self.is_dynamic:
            raise TargetError("the gpt-oss target holds weights only", "drop --activations")

    @classmethod
    def model_dtype(cls, formats: Iterable[Format], dtype: str) -> str:
        return "bfloat16"

    @classmethod
    def declines(cls, weight: Weight, is_stack: bool, family: Family) -> Reason | None:
        if family.own_target != "gpt-oss":
            raise TargetError(
                f"the gpt-oss target is for gpt_oss models, not {family.name}",
                "use --target compressed-tensors",
            )
        return None if is_stack else Reason("not an expert")

    def fields(self, name: str, record: Record, batch_dims: int) -> dict[str, Field]:
        scale = record.plan.scale
        return {f"{name}_blocks": Field((*scale.shape, 16), "uint8"), f"{name}_scales": scale}

    @classmethod
    def settings(cls, contents: Contents) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": contents.dense_modules()}
