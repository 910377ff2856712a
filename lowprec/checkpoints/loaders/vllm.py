"""What vLLM makes of a checkpoint, going by its source."""

from collections.abc import Iterator

from lowprec.checkpoints import experts
from lowprec.checkpoints.dialects.gpt_oss import GptOss
from lowprec.checkpoints.dialects.target import Contents, Target
from lowprec.checkpoints.loaders import Finding
from lowprec.checkpoints.selection import ROUTER, SERVED_DENSE, joined_sets
from lowprec.checkpoints.weight import Weight
from lowprec.formats import FP8, MXFP8, Format, Int

GROUP_SIZES = (128, 64, 32, "row")


def findings(contents: Contents) -> Iterator[Finding]:
    for target, weights in contents.quantized.items():
        yield from _of_format(target, weights)
        if contents.is_searched and _may_take_int8_activations(target.format):
            yield Finding(
                "vLLM misreads negative scales, which searching gives symmetric int4, if "
                "VLLM_MARLIN_INPUT_DTYPE=int8 is set; leave that unset",
                is_fatal=False,
            )
    if isinstance(contents.first, GptOss) and any(map(experts.is_fused, contents.dense)):
        yield Finding("vLLM takes all experts under the gpt-oss target for MXFP4, skipped or not")
    asked = (name for name, why in contents.asked.items() if why in (ROUTER, SERVED_DENSE))
    if name := next(asked, None):
        yield Finding(f"vLLM holds {name} dense in most models, and then fails to load it")


def _may_take_int8_activations(format: Format) -> bool:
    """Marlin then turns the scales of groups into 16-bit integers, and reads them unsigned."""
    if not format._scheme.block_columns:
        return False
    return isinstance(format, Int) and format.bits == 4 and format.symmetric


def _of_format(target: Target, weights: list[Weight]) -> Iterator[Finding]:
    format, height = target.format, target.format._scheme.block_rows
    if isinstance(format, Int) and format.group_size not in GROUP_SIZES:
        yield Finding(f"vLLM takes groups of 32, 64, 128 or a row, not {format.group_size}")
    if isinstance(format, MXFP8) and not target.is_dynamic:
        text = "vLLM always quantizes activations under MXFP8, though the config does not ask it to"
        yield Finding(text, is_fatal=False)
    if isinstance(format, FP8) and target.for_experts and not target.is_dynamic:
        yield Finding("vLLM refuses FP8 experts without activations", activations="dynamic")
    joined = (weight for members in joined_sets(weights) for weight in members[:-1])
    if height > 1 and (ragged := next((each for each in joined if each.shape[0] % height), None)):
        yield Finding(
            f"vLLM cannot fuse {ragged.module}, whose {ragged.shape[0]} rows are not a multiple "
            f"of {height}"
        )
