"""Which weights of a model are quantized, and why each of the other matrices is not."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sized
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lowprec.checkpoints import experts, families, names, reasons
from lowprec.checkpoints.activations import Activations, for_weights
from lowprec.checkpoints.dialects import CompressedTensors, Native
from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.planning.request import Request, can_search, pairs_of, parse_request
from lowprec.checkpoints.planning.selection import Default, Selection, select
from lowprec.checkpoints.planning.steps import Step, with_shared_amaxes
from lowprec.checkpoints.reasons import Reason
from lowprec.checkpoints.weight import Weight
from lowprec.formats import Format
from lowprec.torch.serving.kinds import Place, experts_class, weights_of
from lowprec.torch.serving.modules import Packed
from lowprec.torch.serving.weights import PackedWeight
from lowprec.torch.training.linear import Linear

ADAPTER, OVERRIDDEN = Reason("adapter"), Reason("override")
_TIED, _UNKNOWN = Reason("tied to another weight"), Reason("not in a known kind of layer")
_OF_SENTENCES = Reason("sentence-transformers loads its own modules only dense")
# Nobody is surprised to find these dense.
_EXPECTED = (reasons.EMBEDDING, reasons.HEAD, reasons.ROUTER, OVERRIDDEN, ADAPTER, _OF_SENTENCES)
_NOTABLE_SHARE = 0.05


class Choice(NamedTuple):
    """What becomes of a model's weights, by their paths."""

    places: dict[str, Place]
    steps: dict[str, Step]  # How each chosen weight is packed.
    left: dict[str, Reason]  # For each matrix that stays dense.
    skipped: set[nn.Module]  # The modules that `skip` reaches.
    unmatched: list[str]  # The patterns that reach nothing.
    warnings: list[str]
    tables: Mapping[str, list[str]] = {}  # As `tables_of` gives them.


def read_request(
    format: Format | str,
    skip: str | Iterable[str],
    overrides: Mapping[str, Format | str] | None = None,
    search: bool = False,
    activations: Format | str | None = None,
) -> Request:
    request = parse_request(format, None, None, skip, pairs_of(overrides), search, None)
    return request._replace(activations=None if activations in (None, "none") else "dynamic")


def activations_for(
    model: nn.Module, choice: Choice, asked: Format | str | None
) -> dict[Place, Activations | None]:
    """What an `activations=` argument means for each weight that is packed, or is about to be."""
    places = weights_of(model)
    formats = {p: p.weight.parts[0].format for p in places.values() if p.is_packed}
    steps = (item for item in choice.steps.items() if item[0] not in choice.left)
    formats |= {places[path]: step.record.format for path, step in steps}
    formats = {place: format for place, format in formats.items() if not place.is_table}
    found = for_weights(asked, [*formats.values()], [place.is_experts for place in formats])
    return {} if asked is None else dict(zip(formats, found, strict=True))


def choose(model: nn.Module, request: Request) -> Choice:
    """The weights that `convert` would quantize: the rule of packing and of weight-only QAT."""
    places, tied, tables = weights_of(model), tied_weights(model), tables_of(model)
    weights = [described(path, place.weight) for path, place in places.items()]
    dtype = model_dtype(place.weight for place in places.values())
    wrappers = [(f"{path}.", module._modules) for path, module in model.named_modules()]
    adapted = tuple(
        path for path, inner in wrappers if inner.keys() & {"base_layer", "modules_to_save"}
    )
    of_sentences = _of_sentence_transformers(model)

    def declines(weight: Weight, default: Default | None) -> Default | Reason | None:
        place = places[weight.name]
        is_base = ".base_layer." in weight.name or ".original_module." in weight.name
        if weight.name.startswith(adapted) and not is_base:
            return ADAPTER
        if place.module in of_sentences:
            return _OF_SENTENCES
        if weight.name in tables:  # An override may ask for it.
            return default or Default(reasons.EMBEDDING if place.is_table else _TIED, "_.weight")
        if isinstance(place.module, nn.Embedding):
            return reasons.EMBEDDING
        if place.summed_axis is None:
            return default.reason if default else _UNKNOWN
        if weight.name in tied:
            return default.reason if default else _TIED
        return None

    config: dict[str, object] = getattr(getattr(model, "config", None), "to_dict", dict)()
    family = families.family_of(config)._replace(conv1d=None)  # Here their class is known.
    chosen = select(weights, family, request, modules=True, dtype=dtype, declines=declines)
    _share_among_ties(chosen, tables, request)
    planned, left = [], {}
    for weight, place in zip(weights, places.values(), strict=True):
        if isinstance(format := chosen.formats.get(weight.name), Format):
            for_experts = experts.module_of(weight) is not None
            target = target_of(format, dtype, for_experts, request.activations)
            axis, search = place.summed_axis or -1, request.search and can_search(target.format)
            planned.append(Step(weight, {}, target=target, axis=axis, search=search))
        elif isinstance(place.weight, PackedWeight):
            if format:
                raise ValueError(f"{weight.name} is packed, and cannot be made {format} again")
        elif len(weight.shape) > 1:
            left[weight.name] = chosen.left.get(weight.name, OVERRIDDEN)
    steps = {step.weight.name: step for step in with_shared_amaxes(planned)}
    skipped = {places[path].module for path, why in left.items() if why.is_skip}
    unmatched = [idle.pattern for idle in chosen.idle_patterns if idle.left is None]
    warnings = [idle.text("") for idle in chosen.idle_patterns]
    warnings += _notice(places, left, steps)
    return Choice(places, steps, left, skipped, unmatched, warnings, tables)


def _share_among_ties(chosen: Selection, tables: dict[str, list[str]], request: Request) -> None:
    """A table and its heads are one weight, so a skip or the last override of any is for all."""
    for path, members in tables.items():
        skips = [chosen.left[each] for each in members if chosen.left.get(each, _TIED).is_skip]
        if skips:
            chosen.formats.pop(path, None)
            chosen.left[path] = skips[0]
        elif asked := [each for each in members if each in chosen.asked]:
            matching = (f for p, f in request.overrides if any(names.matches(p, a) for a in asked))
            chosen.formats[path] = [*matching][-1]


def _of_sentence_transformers(model: nn.Module) -> set[nn.Module]:
    """The layers of its own modules, such as `Dense`, as against those of transformers' models."""
    if hasattr(model, "base_model_prefix"):
        return set()
    inner = {each for child in model.children() for each in _of_sentence_transformers(child)}
    if type(model).__module__.startswith("sentence_transformers."):
        inner |= {model, *model.children()}
    return inner


def choose_linear(model: nn.Module, skip: Iterable[str]) -> Choice:
    """Every plain linear layer, heads included, and experts: the rule of the other recipes."""
    places = {path: place for path, place in weights_of(model).items() if not is_lazy(place.weight)}
    found = {pattern: _matching(model, pattern) for pattern in skip}
    skipped = {
        module: reasons.skipped_by(pattern) for pattern in found for module in found[pattern]
    }
    matrices = {path: place for path, place in places.items() if place.weight.ndim > 1}
    left = {
        path: why
        for path, place in matrices.items()
        if (why := skipped.get(place.module) or _why_not_linear(path, place))
    }
    unmatched = [pattern for pattern in found if not found[pattern]]
    return Choice(
        places, {}, left, {*skipped}, unmatched, _notice(places, left, matrices.keys() - left)
    )


def _matching(model: nn.Module, pattern: str) -> list[nn.Module]:
    """The layers whose whole name is the pattern, or else what `convert` would skip."""
    return [
        module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear) or experts_class(module)
        if fnmatch.fnmatchcase(path, pattern)
    ] or [
        place.module
        for path, place in weights_of(model, remove_duplicate=False).items()
        if names.matches(pattern, path) and place.weight.ndim > 1
    ]


def _why_not_linear(path: str, place: Place) -> Reason | None:
    module, kind = place.module, type(place.module)
    if kind in (nn.Linear, Linear):
        return None
    if isinstance(module, Packed):
        return Reason("packed already")
    if experts_class(module):
        return None
    if isinstance(module, nn.Embedding):
        return reasons.EMBEDDING
    if names.ends_in(path.rpartition(".")[0], families.ROUTER):
        return reasons.ROUTER
    if place.is_only_multiplied:
        return Reason(f"{kind.__name__} takes only a weight-only recipe")
    if isinstance(module, nn.Linear):
        return Reason(f"{kind.__name__} may compute something else than nn.Linear")
    return _UNKNOWN


def _notice(places: dict[str, Place], left: dict[str, Reason], chosen: Sized) -> list[str]:
    """A warning if nothing is chosen, or if much stays dense that a user would not expect to."""
    if not chosen:
        return [f"nothing is quantized: {listed(left) or 'the model has no matrix'}"]
    left = {path: why for path, why in left.items() if why.pattern is None and why not in _EXPECTED}
    sizes = {path: place.weight.numel() for path, place in places.items()}
    share = sum(sizes[path] for path in left) / max(sum(sizes.values()), 1)
    text = f"{share:.0%} of the parameters are left dense: {listed(left)}"
    return [text] if share >= _NOTABLE_SHARE else []


def listed(reason_of: Mapping[str, Reason]) -> str:
    """For a message: each reason, with how many paths have it and the first of them."""
    by_reason = defaultdict(list)
    for path, why in reason_of.items():
        by_reason[why.text("")].append(path)
    return "; ".join(f"{len(paths)} like {paths[0]} ({why})" for why, paths in by_reason.items())


def _ties(model: nn.Module) -> list[dict[str, Place]]:
    """The places of each weight: several where it is tied, or will be once transformers loads."""
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    places, found = weights_of(model), defaultdict[int, dict[str, Place]](dict)
    for path, place in places.items():
        found[places.get(declared.get(path, path), place).identity][path] = place
    return [*found.values()]


def tied_weights(model: nn.Module) -> set[str]:
    return {path for tie in _ties(model) if len(tie) > 1 for path in tie}


def tables_of(model: nn.Module) -> dict[str, list[str]]:
    """For each embedding that can be packed, and each head tied to one, the paths of them all."""

    def can_share(place: Place) -> bool:
        return place.is_table or (place.is_only_multiplied and place.summed_axis == -1)

    return {
        path: [*tie]
        for tie in _ties(model)
        if any(place.is_table for place in tie.values()) and all(map(can_share, tie.values()))
        for path in tie
    }


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def model_dtype(weights: Iterable[Tensor]) -> str:
    """The name of the float dtype that holds the most values."""
    sizes: Counter[str] = Counter()
    for weight in weights:
        sizes[dtype_name(weight)] += weight.numel() * weight.is_floating_point()
    return sizes.most_common(1)[0][0] if sizes else "float32"


def described(path: str, tensor: Tensor) -> Weight:
    """A checkpoint's weight with this tensor's shape and dtype, and no values."""
    return Weight(path, tuple(tensor.shape), dtype_name(tensor), None, {}, NotImplemented)


def target_of(
    format: Format, dtype: str, for_experts: bool, activations: str | None = None
) -> Target:
    """`convert`'s default wherever that holds the format, so that the model can be saved to it."""
    activations = activations if CompressedTensors.takes_activations(format) else None
    try:
        return CompressedTensors(format, activations, dtype, for_experts)
    except ValueError:
        return Native(format, None, dtype, for_experts)
