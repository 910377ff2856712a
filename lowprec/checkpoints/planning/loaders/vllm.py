"""What vLLM makes of a checkpoint, going by the source of version 0.36.

It does not check that a quantized model got all its weights, so a doubt counts as misreading.
"""

from collections.abc import Iterator
from functools import partial

from lowprec.checkpoints import experts
from lowprec.checkpoints.dialects.gpt_oss import GptOss
from lowprec.checkpoints.dialects.target import Contents, Target
from lowprec.checkpoints.planning.loaders import Effect, Finding
from lowprec.checkpoints.planning.selection import joined_sets
from lowprec.checkpoints.reasons import ROUTER, SERVED_DENSE
from lowprec.checkpoints.weight import Weight
from lowprec.formats import FP8, Int

GROUP_SIZES = (128, 64, 32, "row")
_BLOCK_SIDE = 128

_misreads = partial(Finding, "vllm", Effect.MISREADS)
_stops = partial(Finding, "vllm", Effect.STOPS)


def findings(contents: Contents) -> Iterator[Finding]:
    for target, weights in contents.quantized.items():
        yield from _of_format(target, weights)
    yield from _of_joined_sets(contents)
    if isinstance(contents.first, GptOss) and any(map(experts.is_fused, contents.dense)):
        yield _stops("takes all experts under the gpt-oss target for MXFP4, skipped or not")
    asked = (name for name, why in contents.asked.items() if why in (ROUTER, SERVED_DENSE))
    if name := next(asked, None):
        yield _misreads(f"holds {name} dense in most models, and has no place for its scales")


def _of_format(target: Target, weights: list[Weight]) -> Iterator[Finding]:
    format, height = target.format, target.format._scheme.block_rows
    if isinstance(format, Int) and not _has_kernel(format, target.for_experts):
        yield _stops(f"takes groups of 32, 64, 128 or a row, and may fail on {format}")
    if isinstance(format, FP8) and target.for_experts and not target.is_dynamic:
        yield _stops("refuses FP8 experts without activations", activations="dynamic")
    if height not in (1, _BLOCK_SIDE):
        yield _stops(f"fails on {format}: its kernels take blocks of {_BLOCK_SIDE}")
    joined = (weight for members in joined_sets(weights) for weight in members[:-1])
    if ragged := next((each for each in joined if each.shape[0] % height), None):
        yield _stops(
            f"cannot fuse {ragged.module}, whose {ragged.shape[0]} rows are not a multiple of "
            f"{height}"
        )


def _has_kernel(format: Int, for_experts: bool) -> bool:
    """Whether vLLM runs this group size. Triton adds larger powers of two, for four bits."""
    size = format.group_size
    is_larger = isinstance(size, int) and size > 128 and size.bit_count() == 1
    return size in GROUP_SIZES or (is_larger and format.bits == 4 and not for_experts)


def _of_joined_sets(contents: Contents) -> Iterator[Finding]:
    """Findings on joined projections, which vLLM holds in one format and global scale."""
    quantized = [weight for weights in contents.quantized.values() for weight in weights]
    formats = {w.name: target.format for target, its in contents.quantized.items() for w in its}
    for members in joined_sets([*quantized, *(w for w in contents.dense if len(w.shape) == 2)]):
        held = {formats.get(member.name) for member in members}
        joins = f"joins {members[0].module} with its fellows"
        if len(held) > 1:
            effect = _stops if None in held else _misreads
            yield effect(f"{joins}, which are not all in one format")
            return
        if contents.keeps_codes and len(set(map(_global_scale, members))) > 1:
            yield _misreads(f"{joins}, and keeps only one of their global scales")
            return


def _global_scale(weight: Weight) -> bytes | None:
    part = weight.parts.get("global_scale")
    return part.read().tobytes() if part else None
