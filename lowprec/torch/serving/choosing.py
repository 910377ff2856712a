"""Which weights of a model are quantized and how: `convert`'s choices, made of modules."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from lowprec.checkpoints import experts
from lowprec.checkpoints.dialects import CompressedTensors, Native
from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.families import family_of
from lowprec.checkpoints.planning import selection, steps
from lowprec.checkpoints.planning.request import Request, can_search, pairs_of, parse_request
from lowprec.checkpoints.planning.selection import Default
from lowprec.checkpoints.planning.steps import Step
from lowprec.checkpoints.weight import Weight
from lowprec.formats import Format
from lowprec.torch.serving import kinds
from lowprec.torch.serving.weights import PackedWeight

TIED, UNKNOWN = "tied to another weight", "not in a known kind of layer"
ADAPTER, OVERRIDDEN = "adapter", "override"
# Nobody is surprised to find these dense.
_EXPECTED = (selection.EMBEDDING, selection.HEAD, selection.ROUTER, "skip", OVERRIDDEN, ADAPTER)
_NOTABLE_SHARE = 0.05


class Place(NamedTuple):
    module: Any
    name: str

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.name)


class Choice(NamedTuple):
    steps: dict[str, Step]  # By the weight's path.
    places: dict[str, Place]
    left: dict[str, str]  # For each matrix that stays dense, the reason.
    warnings: list[str]


def read_request(format: Any, skip: Any, overrides: Any, search: Any) -> Request:
    return parse_request(format, None, None, skip, pairs_of(overrides), search, None)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def model_dtype(weights: Iterable[Tensor]) -> str:
    sizes: Counter[str] = Counter()
    for weight in weights:
        sizes[dtype_name(weight)] += weight.numel() * weight.is_floating_point()
    return sizes.most_common(1)[0][0] if sizes else "float32"


def tied_weights(model: nn.Module) -> set[str]:
    """Those that two modules hold, or will once transformers has loaded them."""
    holders = defaultdict(list)
    for path, module, name in kinds.weights_of(model):
        if name in module._parameters:
            holders[id(module._parameters[name])].append(path)
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    shared = {path for paths in holders.values() if len(paths) > 1 for path in paths}
    return shared | {*declared, *declared.values()}


def choose(model: nn.Module, request: Request) -> Choice:
    places = {path: Place(module, name) for path, module, name in kinds.weights_of(model)}
    tensors = {path: place.weight for path, place in places.items()}
    weights = [described(path, tensor) for path, tensor in tensors.items()]
    dtype, tied = model_dtype(tensors.values()), tied_weights(model)

    adapted = tuple(
        f"{path}." for path, each in model.named_modules() if hasattr(each, "base_layer")
    )

    def declines(weight: Weight, default: Default | None) -> str | None:
        if weight.name.startswith(adapted) and ".base_layer." not in weight.name:
            return ADAPTER
        if kinds.summed_axis(*places[weight.name]) is None:
            is_table = isinstance(places[weight.name].module, nn.Embedding)
            usual = default.reason if default else UNKNOWN
            return selection.EMBEDDING if is_table else usual
        if weight.name in tied:
            return default.reason if default else TIED
        return None

    config: Any = getattr(getattr(model, "config", None), "to_dict", dict)()
    family = family_of(config)._replace(conv1d=None)  # Here their class is known.
    chosen = selection.select(
        weights, family, request, modules=True, dtype=dtype, declines=declines
    )
    planned, left = [], {}
    for weight in weights:
        if isinstance(format := chosen.formats.get(weight.name), Format):
            target = target_of(format, dtype, experts.module_of(weight) is not None)
            axis = kinds.summed_axis(*places[weight.name]) or -1
            search = request.search and can_search(target.format)
            planned.append(Step(weight, {}, target=target, axis=axis, search=search))
        elif isinstance(tensors[weight.name], PackedWeight):
            if format:
                raise ValueError(f"{weight.name} is packed, and cannot be made {format} again")
        elif len(weight.shape) > 1:
            left[weight.name] = chosen.reasons.get(weight.name, OVERRIDDEN)
    left = {name: _in_python(why) for name, why in left.items()}
    found = [*map(_in_python, chosen.warnings), *of_what_is_left(left, tensors, bool(planned))]
    by_path = {step.weight.name: step for step in steps.with_shared_amaxes(planned)}
    return Choice(by_path, places, left, found)


def described(path: str, tensor: Tensor) -> Weight:
    return Weight(path, tuple(tensor.shape), dtype_name(tensor), None, {}, NotImplemented)


def target_of(format: Format, dtype: str, for_experts: bool) -> Target:
    """`convert`'s default wherever that holds the format, so that the model can be saved to it."""
    try:
        return CompressedTensors(format, None, dtype, for_experts)
    except ValueError:
        return Native(format, None, dtype, for_experts)


def of_what_is_left(
    left: dict[str, str], tensors: dict[str, Tensor], is_any_chosen: bool
) -> list[str]:
    by_reason = defaultdict(list)
    for path, reason in left.items():
        if not (is_any_chosen and reason.startswith(_EXPECTED)):
            by_reason[reason].append(path)
    size = sum(tensors[path].numel() for paths in by_reason.values() for path in paths)
    share = size / max(sum(tensor.numel() for tensor in tensors.values()), 1)
    if is_any_chosen and share < _NOTABLE_SHARE:
        return []
    what = (
        f"{share:.0%} of the parameters are left dense" if is_any_chosen else "nothing is quantized"
    )
    return [f"{what}: {listed(by_reason) or 'the model has no matrix'}"]


def listed(by_reason: Mapping[str, list[str]]) -> str:
    return "; ".join(f"{len(paths)} like {paths[0]} ({why})" for why, paths in by_reason.items())


def _in_python(text: str) -> str:
    return text.replace("--skip", "skip").replace("--override", "override")
