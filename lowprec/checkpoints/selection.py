"""Which weights are quantized. A checkpoint does not name its modules' classes, so names decide."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from lowprec.checkpoints.model import Model
from lowprec.checkpoints.weight import Weight

# Each is matched against the end of a module's name, from one of its dots.
_LEFT_ALONE = {
    "output head": r"lm_head(\.\w+)?|embed_out|output|head|score|classifier|predictions\.decoder",
    "embedding": r"(\w*embed\w*|(\w+_)?embs?|wte|wpe|shared|relative_attention_bias)(\.[0-9]+)?",
    "norm": r"\w*norm[0-9]*|ln(_\w+|[0-9]*)",
    "router": r"gate(\.wg)?|router(\.\w+)?|shared_expert_gate",
}
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D = r"c_attn|q_attn|c_proj|c_fc"
# vLLM joins each of these sets into one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_FUSED_UNDER = {member: members[0] for members in _FUSED for member in members}


def matches(pattern: str, name: str) -> bool:
    """A glob matches whole dotted parts anywhere in a name; "re:" starts a regular expression."""
    if not pattern.startswith("re:"):
        return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
    try:
        return any(re.match(pattern[3:], text) for text in (name, name.removesuffix(".weight")))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


def asked_to_skip(weight: Weight, skip: Sequence[str]) -> str | None:
    return next((f"--skip {pattern}" for pattern in skip if matches(pattern, weight.name)), None)


def is_fused_experts(weight: Weight) -> bool:
    return len(weight.shape) == 3 and ".experts." in weight.name


def left_alone(model: Model, skip: Sequence[str] = (), *, modules: bool = True) -> dict[str, str]:
    """The reason for each weight that is not to be quantized.

    Without `modules`, tensors that are not named as a module's are taken to be plain matrices.
    """
    reasons = {}
    for weight in model.weights:
        if reason := asked_to_skip(weight, skip) or _default_reason(weight, model, modules):
            reasons[weight.name] = reason
    for members in fused_sets(model.weights):
        if any(member.name in reasons for member in members):
            for member in members:
                reasons.setdefault(member.name, "vLLM fuses it with a skipped projection")
    return reasons


def _default_reason(weight: Weight, model: Model, modules: bool) -> str | None:
    def is_named(pattern: str) -> bool:
        return re.search(rf"(^|\.)({pattern})$", weight.module.lower()) is not None

    is_module = weight.name.endswith(".weight")
    if not weight.is_float:
        return "not floating point"
    if weight.name.endswith("bias"):
        return "bias"
    for reason, pattern in _LEFT_ALONE.items():
        if (modules or is_module) and is_named(pattern):
            return reason
    if model.config.get("model_type") in _CONV1D_MODELS and is_named(_CONV1D):
        return "Conv1D weight"
    if is_fused_experts(weight):
        return "fused experts"
    if len(weight.shape) < 2 or not weight.size or (is_module and len(weight.shape) > 2):
        return "not a matrix"
    return "not a Linear weight" if modules and not is_module else None


def fused_sets(weights: Iterable[Weight]) -> list[list[Weight]]:
    """The sets of two or more projections that a server joins, each in the order of joining."""
    sets = defaultdict(list)
    for weight in weights:
        parent, _, leaf = weight.module.rpartition(".")
        if leaf in _FUSED_UNDER:
            sets[parent, _FUSED_UNDER[leaf]].append((list(_FUSED_UNDER).index(leaf), weight))
    ordered = (sorted(members, key=lambda member: member[0]) for members in sets.values())
    return [[weight for _, weight in members] for members in ordered if len(members) > 1]
