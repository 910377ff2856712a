"""Which weights are quantized, and to what."""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from lowprec.checkpoints import experts, families, names, reasons
from lowprec.checkpoints.families import Family
from lowprec.checkpoints.planning.request import Request, Storage, storage_name
from lowprec.checkpoints.reasons import Reason
from lowprec.checkpoints.weight import Weight

# What transformers, PEFT and PyTorch put before a name.
_WRAPPERS = r"((model|base_model|module|_orig_mod)\.)*"


class Default(NamedTuple):
    """Why a weight stays dense if nobody says otherwise."""

    reason: Reason
    # Only if an override may ask for it: its name, less the part that causes the default.
    name_without_cause: str | None = None


class IdlePattern(NamedTuple):
    """A pattern of a request that changes nothing."""

    option: Literal["skip", "override"]
    pattern: str
    # Where it matches only what cannot be quantized: the first such tensor, and why.
    left: tuple[str, Reason] | None = None

    def text(self, option_prefix: str = "--") -> str:
        """The warning for it. `option_prefix` is "" where options are keywords."""
        given = f"{option_prefix}{self.option} {self.pattern}"
        if self.left is None:
            return f"{given} matches no tensor"
        name, why = self.left
        return f"{given} matches nothing that can be quantized: {name} is left alone ({why.text()})"


class Selection(NamedTuple):
    """What a request comes to for each weight of a model, by the weight's name."""

    formats: dict[str, Storage]  # For each weight that is converted.
    left: dict[str, Reason]  # For each of the others.
    asked: dict[str, Reason]  # The default reasons that overrides set aside.
    notes: list[str]
    idle_patterns: list[IdlePattern]


def defaults(weights: Sequence[Weight], family: Family, *, modules: bool) -> dict[str, Default]:
    """The weights that stay dense by default. Without `modules`, names need no `.weight`."""
    found = {w.name: why for w in weights if (why := _by_own_name(w, family, modules))}
    rest = [weight for weight in weights if weight.name not in found]
    towers = {weight.name: match for weight in rest if (match := _in_tower(weight.module, family))}
    # A model with layers in nothing but a tower is a vision or audio model.
    layered = {weight.name for weight in rest if _is_plain_layer(weight)}
    if (layered or {weight.name for weight in rest}) - towers.keys():
        for name, match in towers.items():
            found[name] = Default(reasons.TOWER, f"_.{name[match.end() :]}")
    if layered and modules:  # Heads, poolers and projectors, whatever they are called.
        for weight in rest:
            if not names.in_layer(weight.module):
                found.setdefault(weight.name, Default(reasons.OUTSIDE_LAYERS, "_.weight"))
    return found


def _in_tower(module: str, family: Family) -> re.Match[str] | None:
    own = re.match(rf"{_WRAPPERS}({family.towers})\.", module) if family.towers else None
    return own or names.in_tower(module)


def _is_plain_layer(weight: Weight) -> bool:
    return names.in_layer(weight.module) and not experts.module_of(weight)


def _by_own_name(weight: Weight, family: Family, modules: bool) -> Default | None:
    def ends_in(expression: str | None) -> re.Match[str] | None:
        return names.ends_in(weight.module, expression) if modules or is_module else None

    def named(reason: Reason, expression: str | None) -> Default | None:
        match = ends_in(expression)
        return match and Default(reason, f"{weight.module[: match.start(1)]}_.weight")

    is_module = weight.name.endswith(".weight")
    if not weight.is_float:
        return Default(
            Reason("already narrow" if "float" in weight.dtype else "not floating point")
        )
    if weight.name.endswith("bias"):
        return Default(Reason("bias"))
    if ends_in(families.NORM):
        return Default(Reason("norm"))
    if ends_in(family.conv1d):
        return Default(Reason("Conv1D weight"))
    if experts.is_fused(weight) and weight.size:
        return None
    embedding = named(reasons.EMBEDDING, families.EMBEDDING)
    if len(weight.shape) < 2 or not weight.size or (is_module and len(weight.shape) > 2):
        return Default(reasons.EMBEDDING if embedding else Reason("not a matrix"))
    if modules and not is_module:
        return Default(reasons.EMBEDDING if embedding else Reason("not a Linear weight"))
    return (
        embedding
        or named(reasons.ROUTER, families.ROUTER)
        or named(reasons.HEAD, families.HEAD)
        or named(reasons.SERVED_DENSE, families.SERVED_DENSE)
    )


def select(
    weights: Sequence[Weight],
    family: Family,
    request: Request,
    *,
    modules: bool,
    dtype: str,
    declines: Callable[[Weight, Default | None], Default | Reason | None],
) -> Selection:
    """Give each weight a format or a reason.

    `declines` says why the output cannot hold one, or gives another default for it.
    """
    usual = defaults(weights, family, modules=modules)
    for weight in weights:
        default = usual.get(weight.name)
        if (not default or default.name_without_cause) and (reason := declines(weight, default)):
            usual[weight.name] = reason if isinstance(reason, Default) else Default(reason)
    selection = Selection({}, {}, {}, [], [])
    aliases = [(weight.name, weight.name) for weight in weights]
    if request.skip or request.overrides:  # Fused experts also match as if they were apart.
        for name, stack in experts.stacks(weights, family.experts).items():
            aliases += [(alias, name) for alias in stack.split_names()]

    def find(pattern: str, option: Literal["skip", "override"]) -> set[str]:
        found = {name for alias, name in aliases if names.matches(pattern, alias)}
        if not found:
            selection.idle_patterns.append(IdlePattern(option, pattern))
        return found

    asked: set[str] = set()
    latest: dict[str, int] = {}
    for place, (pattern, format) in enumerate(request.overrides):
        found = find(pattern, "override")
        if not isinstance(format, str):
            ordinary = {name for name in found if name not in usual}
            wanted = _asked_for(pattern, found - ordinary, usual, is_sole=not ordinary)
            if found and not ordinary and not wanted:
                name = min(found)
                idle = IdlePattern("override", pattern, (name, usual[name].reason))
                selection.idle_patterns.append(idle)
            asked |= wanted
        latest |= dict.fromkeys(found, place)
    skipped: dict[str, Reason] = {}
    for pattern in reversed(request.skip):
        skipped |= dict.fromkeys(find(pattern, "skip"), reasons.skipped_by(pattern))

    for members in _same_format_sets(
        [w for w in weights if w.name not in usual or w.name in asked]
    ):
        _share_choice(
            [member.name for member in members], skipped, latest, request, selection.notes
        )

    for weight in weights:
        name = weight.name
        format = request.overrides[latest[name]][1] if name in latest else request.format
        stays_dense = name in usual and name not in asked
        if stays_dense and not isinstance(format, str):
            format = request.format
        if name in skipped:
            selection.left[name] = skipped[name]
        elif isinstance(format, str):
            if weight.format is None and weight.dtype not in (dtype, format):
                selection.left[name] = Reason("not in the model's dtype")
            else:
                selection.formats[name] = format
        elif stays_dense:
            selection.left[name] = usual[name].reason
        else:
            selection.formats[name] = format
            if name in usual:
                selection.asked[name] = usual[name].reason
    return selection._replace(notes=list(dict.fromkeys(selection.notes)))


def pattern_for(weight: Weight) -> str:
    """A pattern for a weight and its like in the other layers."""
    if experts.module_of(weight):
        return "experts"
    return re.sub(r"(?<![^.])[0-9]+(?=\.)", "*", glob.escape(weight.module))


def _asked_for(pattern: str, found: set[str], usual: dict[str, Default], is_sole: bool) -> set[str]:
    """The weights, dense by default, that an override asks for.

    `down_proj` asks for no tower, unless the towers alone have such a module.
    """
    rests = {name: rest for name in found if (rest := usual[name].name_without_cause)}
    return {name for name, rest in rests.items() if is_sole or not names.matches(pattern, rest)}


def _share_choice(
    members: list[str],
    skipped: dict[str, Reason],
    latest: dict[str, int],
    request: Request,
    notes: list[str],
) -> None:
    """Have a set share the skip, or the last override, that reached any of its members."""
    places = {latest.get(name, -1) for name in members}
    formats = [request.overrides[place][1] if place >= 0 else request.format for place in places]
    if any(name in skipped for name in members) and not all(isinstance(f, str) for f in formats):
        for name in members:
            skipped.setdefault(name, reasons.FUSED_WITH_SKIPPED)
    elif len(places) > 1:
        latest |= dict.fromkeys(members, max(places))
        pattern, format = request.overrides[max(places)]
        notes.append(
            f"--override {pattern}={storage_name(format)} also covers the weights that vLLM "
            "fuses with those that it matches"
        )


def _same_format_sets(weights: Sequence[Weight]) -> list[list[Weight]]:
    """The sets that a server holds in one format: joined projections, and each layer's experts."""
    by_layer = defaultdict(list)
    for weight in weights:
        by_layer[experts.module_of(weight)].append(weight)
    return [*joined_sets(by_layer.pop(None, [])), *by_layer.values()]


def joined_sets(weights: Iterable[Weight]) -> list[list[Weight]]:
    """The sets of two or more projections that a server joins, each in the order of joining."""
    sets = defaultdict(list)
    for weight in weights:
        if joined := names.joined_as(weight.module):
            sets[re.sub(r"[^.]*$", "", weight.module), joined[1]].append((joined[2], weight))
    ordered = (sorted(members, key=lambda member: member[0]) for members in sets.values())
    return [[weight for _, weight in members] for members in ordered if len(members) > 1]
