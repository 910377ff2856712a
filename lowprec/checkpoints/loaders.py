"""Checkpoints that are valid, but that a well-known loader refuses or misreads."""

import re
from collections.abc import Iterator, Sequence

from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors
from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.selection import fused_sets
from lowprec.checkpoints.weight import Weight
from lowprec.formats import FP8, MXFP8, NVFP4, Int4, Int8


def loader_warnings(
    target: Target, dtype: str, quantized: Sequence[Weight], dense: Sequence[Weight]
) -> Iterator[str]:
    """`dtype` is that of the model before it is converted."""
    if isinstance(target, CompressedTensors):
        yield from _transformers(target, dtype)
        yield from _transformers_experts(target, quantized, dense)
    if target.needs_config:
        yield from _vllm(target, quantized)


def _transformers(target: CompressedTensors, dtype: str) -> Iterator[str]:
    format = target.format
    if target.dtype != dtype:
        yield (
            f"transformers cannot run {format} in a {dtype} model, so the config now asks for "
            f"{target.dtype}"
        )
    if isinstance(format, FP8) and not format.power_of_two and dtype in ("float16", "bfloat16"):
        yield (
            f"transformers rounds FP8 scales to {dtype}, which moves weights slightly; "
            f"--format {format}-pow2 avoids that"
        )


def _transformers_experts(
    target: CompressedTensors, quantized: Sequence[Weight], dense: Sequence[Weight]
) -> Iterator[str]:
    def has_experts(weights: Sequence[Weight]) -> bool:
        return any(re.search(r"\.experts\.[0-9]+\..*weight$", weight.name) for weight in weights)

    format, scheme = target.format, target.format._scheme
    advice = "symmetric integers, fp8, fp8-row and mxfp4 without --activations work"
    is_unloadable = scheme.has_offset or scheme.is_square or isinstance(format, MXFP8)
    if has_experts(quantized) and isinstance(format, NVFP4):
        yield f"transformers silently drops the global scale of NVFP4 experts; {advice}"
    if has_experts(quantized) and (is_unloadable or target.storage == "int-quantized"):
        yield f"transformers fails to load experts in {format}; {advice}"
    if has_experts(dense) and scheme.element.bits == 4:
        yield f"transformers fails to load experts that are left dense beside {format}"


def _vllm(target: Target, quantized: Sequence[Weight]) -> Iterator[str]:
    format, scheme = target.format, target.format._scheme
    if isinstance(format, Int4 | Int8) and format.group_size not in (32, 64, 128, "row"):
        yield f"vLLM takes groups of 32, 64, 128 or a row, not {format.group_size}"
    if isinstance(format, MXFP8) and not target.is_dynamic:
        yield "vLLM always quantizes activations under MXFP8, though the config does not ask it to"
    joined = (weight for members in fused_sets(quantized) for weight in members[:-1])
    if ragged := next((weight for weight in joined if weight.shape[0] % scheme.block_rows), None):
        yield (
            f"vLLM cannot fuse {ragged.module}, whose {ragged.shape[0]} rows are not a multiple "
            f"of {scheme.block_rows}; --format fp8-row works"
        )
