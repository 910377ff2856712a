"""What transformers makes of a checkpoint.

It loads compressed-tensors in one of two ways. By default it finds the config's targets among its
own modules, and unpacks them in the first `forward`. Told to `dequantize`, it builds a dense model
and unpacks each weight as it comes, whatever its name, but all by one of the config's groups.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from lowprec.checkpoints import names
from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors
from lowprec.checkpoints.dialects.hf_fp8 import HfFp8
from lowprec.checkpoints.dialects.target import Contents, Target
from lowprec.checkpoints.loaders import Finding
from lowprec.checkpoints.selection import HEAD, TOWER
from lowprec.checkpoints.weight import Weight
from lowprec.formats import FP8, MXFP8, NVFP4


def should_dequantize(contents: Contents) -> bool:
    """Whether the default way is in doubt for this model, and the other way is open."""
    family = contents.family
    layers = [target for target in _targets(contents) if not _is_merged(target, contents)]
    doubts = [family.reads_weights, family.renames, not family.is_decoder, bool(contents.asked)]
    # Experts that stay apart would have their activations rounded, which is meant for vLLM.
    doubts += [target.for_experts and target.is_dynamic for target in layers]
    return any(doubts) and len({target.format for target in layers}) == 1


def findings(contents: Contents, dtype: str) -> Iterator[Finding]:
    first = contents.first
    if contents.family.is_unloadable:
        yield Finding(
            f"transformers splits or ties weights of {contents.family.name} as it loads them, and "
            "so may fail on any quantized checkpoint of it; converting this one with --format bf16 "
            "gives it the rounded weights"
        )
        return
    if first.dtype != dtype:
        formats = " and ".join(dict.fromkeys(str(each.format) for each in contents.quantized))
        yield Finding(
            f"transformers cannot run {formats} in a {dtype} model, so the config now asks for "
            f"{first.dtype}",
            is_fatal=False,
        )
    yield from _unread_experts(contents)
    yield from _regrouped(contents)
    if isinstance(first, HfFp8):
        yield from _partial_blocks(contents)
        yield from _mistaken_names(contents)
    if isinstance(first, CompressedTensors):
        yield from _merged_experts(contents)
        if not should_dequantize(contents):
            yield from _default_way(contents)
        elif any(target.needs_input_amax for target in contents.quantized):
            yield Finding(
                "transformers rounds no activations of this model, which it must dequantize as it "
                "loads, and lists their scales as unexpected; vLLM uses them",
                is_fatal=False,
            )
    head = next((name for name, why in contents.asked.items() if why == HEAD), None)
    if head and contents.ties_head:
        yield Finding(f"transformers ties {head} to the embedding, which is dense", skip=head)


def _targets(contents: Contents) -> list[CompressedTensors]:
    return [target for target in contents.quantized if isinstance(target, CompressedTensors)]


def _is_merged(target: Target, contents: Contents) -> bool:
    """Whether its weights are experts that become 3-D tensors as they load."""
    form = contents.family.experts
    return target.for_experts and not (form and form.split == "apart")


def _unread_experts(contents: Contents) -> Iterator[Finding]:
    form, first = contents.family.experts, contents.first
    unread = ("ignores",) if isinstance(first, CompressedTensors) else ("ignores", "apart")
    if form and form.split in unread and any(each.for_experts for each in contents.quantized):
        yield Finding(
            f"transformers does not read quantized {contents.family.name} experts, and leaves "
            "them random (vLLM reads them)",
            skip="experts",
        )


def _partial_blocks(contents: Contents) -> Iterator[Finding]:
    side = contents.first.format._scheme.block_rows
    for weights in contents.quantized.values():
        for weight in weights:
            if any(size > side and size % side for size in weight.shape):
                yield Finding(
                    f"transformers on the CPU, or on a GPU without FP8, misreads or refuses the "
                    f"partial blocks of {weight.name}, of shape {list(weight.shape)}"
                )
                return


def _mistaken_names(contents: Contents) -> Iterator[Finding]:
    """Its FP8 loader tells codes from scales by parts of their names."""
    quantized = chain.from_iterable(contents.quantized.values())
    if odd := next((each for each in quantized if each.module.endswith("weight")), None):
        yield Finding(f"transformers loses the scales of {odd.name}", skip="*weight.weight")
    odd = next((each for each in contents.dense if ".scale" in each.name), None)
    if odd and not contents.family.keeps_scale_names:
        yield Finding(f"transformers takes {odd.name} for a block scale, and so loses it")


def _regrouping_target(contents: Contents) -> CompressedTensors:
    """The one by which it unpacks whatever it merges or splits, even if that is dense."""
    targets = _targets(contents)
    return next((target for target in targets if target.for_experts), targets[0])


def _passes_dense(contents: Contents) -> bool:
    is_fp8 = isinstance(contents.first, HfFp8)
    return is_fp8 or isinstance(_regrouping_target(contents).format, FP8 | MXFP8)


def _regrouped(contents: Contents) -> Iterator[Finding]:
    def first_of(weights: Iterable[Weight], expression: str | None) -> Weight | None:
        return next((each for each in weights if names.ends_in(each.module, expression)), None)

    family = contents.family
    unpacked = None if isinstance(contents.first, HfFp8) else family.unpacked
    either = "|".join(filter(None, [family.regrouped, unpacked]))
    if quantized := first_of(chain.from_iterable(contents.quantized.values()), either):
        yield Finding(
            f"transformers regroups {quantized.name} as it loads it, and may lose its scales",
            skip=rf"re:(?i)(.*\.)?({either})$",
        )
    elif (dense := first_of(contents.dense, family.unpacked)) and not _passes_dense(contents):
        yield Finding(
            f"transformers regroups {dense.name} as it loads it, and fails to beside "
            f"{_regrouping_target(contents).format}"
        )


def _merged_experts(contents: Contents) -> Iterator[Finding]:
    form = contents.family.experts
    if form and form.split != "merges":
        return
    merged = [target for target in _targets(contents) if target.for_experts]
    for target in merged:
        format, scheme = target.format, target.format._scheme
        is_unloadable = scheme.has_offset or scheme.is_square or isinstance(format, MXFP8)
        if isinstance(format, NVFP4):
            yield Finding("transformers silently drops the global scale of NVFP4 experts")
        elif is_unloadable or target.storage == "int-quantized":
            yield Finding(f"transformers fails to load experts in {format}")
    if len(merged) > 1 and not all(isinstance(target.format, FP8) for target in merged):
        yield Finding(f"transformers takes the experts of all layers for {merged[0].format}")
    has_dense_experts = any(names.one_expert(each.module) for each in contents.dense)
    if has_dense_experts and not _passes_dense(contents):
        yield Finding(
            "transformers fails to load experts that are left dense beside "
            f"{_regrouping_target(contents).format}"
        )


def _default_way(contents: Contents) -> Iterator[Finding]:
    family = contents.family
    mixed = "beside other formats"
    for target in _targets(contents):
        if _is_merged(target, contents):
            continue
        format = target.format
        asked = {w.name: contents.asked.get(w.name) for w in contents.quantized[target]}
        if target.is_packed and family.reads_weights:
            yield Finding(f"transformers may fail to set up {family.name} in {format} {mixed}")
        if family.renames:
            yield Finding(f"transformers renames parts of {family.name}, so may confuse formats")
        for name, why in asked.items():
            is_tower = why == TOWER
            if why and (target.is_packed if is_tower else not name.endswith("lm_head.weight")):
                yield Finding(f"transformers may fail to load {name} in {format} {mixed}")
                break
        if isinstance(format, FP8) and not format.power_of_two and "16" in target.dtype:
            yield Finding(
                f"transformers rounds FP8 scales to {target.dtype}, which moves weights slightly; "
                f"{replace(format, power_of_two=True)} in place of {format} avoids that",
                is_fatal=False,
            )
    if not family.is_decoder:
        yield Finding(
            f"transformers unpacks several formats only in the first forward of {family.name} as a "
            "whole, so call that before generate; lowprec verify checks the result",
            is_fatal=False,
        )
