"""Block FP8 as transformers and DeepSeek store it (`quant_method: "fp8"`)."""

from collections.abc import Iterator
from typing import Any

from lowprec.checkpoints.activations import dynamic_format
from lowprec.checkpoints.dialects.parts import (
    EXPONENTS,
    FP8_ELEMENTS,
    fp8_weight,
    microscaled_weight,
    read_block,
    take_matrix,
    with_fp8_activations,
)
from lowprec.checkpoints.dialects.target import Contents, Setting, Target, TargetError
from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import Field
from lowprec.core.scheme import Block
from lowprec.files.container import Stored
from lowprec.files.documents import entry
from lowprec.files.manifest import Record
from lowprec.formats import FP8, MXFP4, Format


def read(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    size = entry(settings, "weight_block_size", list, None)
    block: Block = "tensor" if size is None else read_block("weight_block_size", size)
    # A weight on the config's skip list may still be FP8, so the dtype decides.
    for name in [name for name in tensors if tensors[name].dtype in ("int8", *FP8_ELEMENTS)]:
        if name not in tensors:
            continue
        module = name.removesuffix(".weight")
        names = f"{name}_scale", f"{module}.scale"
        scale = next((each for each in names if each in tensors), f"{name}_scale_inv")
        if tensors[name].dtype in FP8_ELEMENTS:
            weight = fp8_weight(tensors, name, scale, block, dtype)
            is_dynamic = entry(settings, "activation_scheme", str, "dynamic") == "dynamic"
            yield with_fp8_activations(weight, tensors, is_dynamic)
        elif scale in tensors and tensors[scale].dtype in EXPONENTS:  # DeepSeek-V4's experts.
            tensors[names[0]], data = tensors.pop(scale), take_matrix(tensors, name, ["int8"])
            yield microscaled_weight(tensors, module, data, MXFP4(), dtype)


class HfFp8(Target):
    format: FP8

    def _adapt(self, format: Format, activations: Setting) -> None:
        if not (isinstance(format, FP8) and format.element == "e4m3" and format._scheme.is_square):
            raise TargetError(
                f"hf-fp8 holds square blocks of e4m3, not {format}",
                "use fp8-128x128 in its place, or --target lowprec",
            )
        if activations == "none":
            raise ValueError(
                "hf-fp8 always has dynamic activations; for weights only, use "
                "--target compressed-tensors"
            )
        self.is_dynamic = True
        if self.input_format != (own := dynamic_format(format)):
            raise ValueError(f"hf-fp8 has dynamic {own} activations, not {activations}")

    def fields(self, name: str, record: Record, batch_dims: int) -> dict[str, Field]:
        return {name: Field(record.shape, "float8_e4m3fn"), f"{name}_scale_inv": record.plan.scale}

    @classmethod
    def settings(cls, contents: Contents) -> dict[str, Any]:
        block, *others = {target.format._scheme.block for target in contents.quantized}
        if others:
            raise TargetError(
                "hf-fp8 has one block size for a whole model",
                "drop --override, or use --target compressed-tensors",
            )
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": list(block),
            "modules_to_not_convert": [*contents.dense_modules(), *contents.dense_expressions()],
            # For vLLM, which takes only whole names, and changes their starts itself.
            "ignored_layers": contents.served_dense_modules(),
        }
