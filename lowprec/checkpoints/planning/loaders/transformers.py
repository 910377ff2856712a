"""What transformers makes of a checkpoint.

It loads compressed-tensors in one of two ways. By default it finds the config's targets among its
own modules, and unpacks them in the first `forward`. Told to `dequantize`, it builds a dense model
and unpacks each weight as it comes, whatever its name, but all by one of the config's groups.

It loads hf-fp8 that second way too, but for a GPU with FP8, where by default it replaces each plain
Linear that the config does not list.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

from lowprec.checkpoints import names
from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors
from lowprec.checkpoints.dialects.hf_fp8 import HfFp8
from lowprec.checkpoints.dialects.target import Contents, Target
from lowprec.checkpoints.families import Family
from lowprec.checkpoints.planning.loaders import Effect, Finding
from lowprec.checkpoints.planning.selection import pattern_for
from lowprec.checkpoints.reasons import TOWER
from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import ceil_div
from lowprec.formats import FP8, MXFP8, NVFP4

_HEAD = "lm_head.weight"

_misreads = partial(Finding, "transformers", Effect.MISREADS)
_stops = partial(Finding, "transformers", Effect.STOPS)
_remark = partial(Finding, "transformers", Effect.REMARK)


def should_dequantize(contents: Contents) -> bool:
    """Whether the default way is in doubt for this model, and the other way is open."""
    family = contents.family
    if isinstance(contents.first, HfFp8):
        # The config cannot list the modules that a dense weight is split into.
        regrouped = (w.module for w in contents.dense if names.ends_in(w.module, family.regrouped))
        doubts = [family.reads_weights, family.is_unloadable]
        doubts += [not name.endswith(_HEAD) for name in contents.asked]
        return any(doubts) or not all(map(names.in_tower, regrouped))
    layers = [target for target in _targets(contents) if not _is_merged(target, contents)]
    doubts = [family.reads_weights, family.renames, not family.is_decoder, bool(contents.asked)]
    # Experts that stay apart would have their activations rounded, which is meant for vLLM.
    doubts += [target.for_experts and target.is_dynamic for target in layers]
    return any(doubts) and len({target.format for target in layers}) == 1


def loses_scales_of(family: Family, dialect: type[Target]) -> str | None:
    """The ends of the names of the modules that it reads only if they are dense."""
    # Its FP8 loader tells codes from scales by the word "weight".
    own = [r"\w*weight", family.kept_wide] if dialect is HfFp8 else [family.unpacked]
    return "|".join(filter(None, [family.regrouped, *own])) or None


def findings(contents: Contents) -> Iterator[Finding]:
    first = contents.first
    if contents.family.is_unloadable:
        yield _stops(
            f"splits or ties weights of {contents.family.name} as it loads them, and so may fail "
            "on any quantized checkpoint of it; converting this one with --format bf16 gives it "
            "the rounded weights"
        )
    yield from _unread_experts(contents)
    yield from _regrouped(contents)
    if isinstance(first, HfFp8):
        yield from _partial_blocks(contents)
        yield from _mistaken_scales(contents)
    if isinstance(first, CompressedTensors):
        yield from _merged_experts(contents)
        if not should_dequantize(contents):
            yield from _default_way(contents)
        elif any(target.needs_input_amax for target in contents.quantized):
            yield _remark(
                "rounds no activations of this model, which it must dequantize as it loads, and "
                "lists their scales as unexpected; vLLM uses them"
            )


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
        yield _misreads(
            f"does not read quantized {contents.family.name} experts, and leaves them random",
            skip="experts",
        )


def _partial_blocks(contents: Contents) -> Iterator[Finding]:
    """Findings on partial blocks: it divides each side evenly among the scales, or raises."""
    side = contents.first.format._scheme.block_rows
    weights = chain.from_iterable(contents.quantized.values())
    ragged = [(w, size) for w in weights for size in w.shape if size > side and size % side]
    uneven = [(weight, size) for weight, size in ragged if size % ceil_div(size, side)]
    if ragged:
        weight, _ = (uneven or ragged)[0]
        effect, verb = (_stops, "refuses") if uneven else (_misreads, "misreads")
        yield effect(
            f"on the CPU, or on a GPU without FP8, {verb} the partial blocks of {weight.name}, of "
            f"shape {list(weight.shape)}",
            skip=pattern_for(weight),
        )


def _mistaken_scales(contents: Contents) -> Iterator[Finding]:
    odd = next((each for each in contents.dense if ".scale" in each.name), None)
    if odd and not contents.family.keeps_scale_names:
        yield _misreads(f"takes {odd.name} for a block scale, and so may lose it")


def _regrouping_target(contents: Contents) -> CompressedTensors:
    """The target by which it unpacks whatever it merges or splits, even if that is dense."""
    targets = _targets(contents)
    return next((target for target in targets if target.for_experts), targets[0])


def _passes_dense(contents: Contents) -> bool:
    is_fp8 = isinstance(contents.first, HfFp8)
    return is_fp8 or isinstance(_regrouping_target(contents).format, FP8 | MXFP8)


def _regrouped(contents: Contents) -> Iterator[Finding]:
    def first_of(weights: Iterable[Weight], expression: str | None) -> Weight | None:
        return next((each for each in weights if names.ends_in(each.module, expression)), None)

    family = contents.family
    lost = loses_scales_of(family, type(contents.first))
    if quantized := first_of(chain.from_iterable(contents.quantized.values()), lost):
        yield _misreads(
            f"loses the scales of {quantized.name} as it loads it", skip=rf"re:(?i)(.*\.)?({lost})$"
        )
    elif (dense := first_of(contents.dense, family.unpacked)) and not _passes_dense(contents):
        yield _stops(
            f"regroups {dense.name} as it loads it, and fails to beside "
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
            yield _misreads("drops the global scale of NVFP4 experts", is_of_expert_format=True)
        elif is_unloadable or target.storage == "int-quantized":
            yield _stops(f"fails to load experts in {format}", is_of_expert_format=True)
    if len(merged) > 1 and not all(isinstance(target.format, FP8) for target in merged):
        yield _misreads(
            f"takes the experts of all layers for {merged[0].format}", is_of_expert_format=True
        )
    has_dense_experts = any(names.one_expert(each.module) for each in contents.dense)
    if has_dense_experts and not _passes_dense(contents):
        yield _stops(
            f"fails to load experts that are left dense beside "
            f"{_regrouping_target(contents).format}"
        )


def _default_way(contents: Contents) -> Iterator[Finding]:
    family = contents.family
    mixed = "beside other formats"
    for target in _targets(contents):
        if _is_merged(target, contents):
            continue
        format = target.format
        if target.is_packed and family.reads_weights:
            yield _stops(f"may fail to set up {family.name} in {format} {mixed}")
        if family.renames:
            yield _misreads(f"renames parts of {family.name}, so may confuse its formats")
        weights = contents.quantized[target]
        asked = {w.name: why for w in weights if (why := contents.asked.get(w.name))}
        towers = [name for name, why in asked.items() if why == TOWER]
        # A router is no Linear there, and a head or a projector may have another name.
        others = [n for n, why in asked.items() if why != TOWER and not n.endswith(_HEAD)]
        if towers and target.is_packed:
            yield _stops(f"may fail to load {towers[0]} in {format} {mixed}")
        if others:
            yield _misreads(f"may lose the scales of {others[0]} in {format} {mixed}")
    if not family.is_decoder:
        yield _remark(
            f"unpacks several formats only in the first forward of {family.name} as a whole, and "
            "raises if generate, or a part of the model, is called before that"
        )
