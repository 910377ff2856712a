"""Giving layers a recipe and taking it off, with the roundings of weight-only QAT."""

import contextlib
from collections.abc import Iterator

from torch import nn

from lowprec.checkpoints import names
from lowprec.checkpoints.planning.steps import Step
from lowprec.checkpoints.reasons import Reason
from lowprec.core import dtypes
from lowprec.formats import Format
from lowprec.formats.recipes import Recipe
from lowprec.interop.torch import DTYPES
from lowprec.torch.serving.choosing import Choice, listed, target_of
from lowprec.torch.serving.experts import EvenExperts
from lowprec.torch.serving.kinds import dense_class, experts_class, recast
from lowprec.torch.serving.modules import Packed, mixed_class
from lowprec.torch.serving.packer import count_pieces
from lowprec.torch.training.experts import EvenTraining, RoutedTraining, TrainedExperts
from lowprec.torch.training.linear import Linear
from lowprec.torch.training.rounding import Rounded, Rounding

Roundings = dict[str, Rounding]  # Those of one module, by the weight's name.
_MIXINS = Rounded, RoutedTraining, EvenTraining


def roundings_for(choice: Choice, format: Format) -> tuple[dict[nn.Module, Roundings], list[str]]:
    """How each module is to round its chosen weights, and a warning of those that cannot be."""
    missed, found = {}, dict[nn.Module, Roundings]()
    for path, step in choice.steps.items():
        module, name = place = choice.places[path]
        if isinstance(module, Packed):
            continue
        if not place.is_only_multiplied:
            missed[path] = Reason(f"{type(module).__name__} is not a known kind of layer")
        elif names.ends_in(step.weight.module, "dt_proj"):
            missed[path] = Reason("Mamba reads this weight without calling its layer")
        else:
            found.setdefault(module, {})[name] = rounding = rounding_of(step, choice)
            for dtype in dtypes.FLOATS:  # In case the model is cast later.
                target = target_of(format, dtype, bool(step.batch_dims))
                rounding.formats.setdefault(DTYPES[dtype], str(target.format))
    if missed and not found:
        raise ValueError(f"training can round no weight of this model: {listed(missed)}")
    warning = f"quantize_model will leave dense what training does not round: {listed(missed)}"
    return found, [warning] if missed else []


def rounding_of(step: Step, choice: Choice) -> Rounding:
    """What packing does to a weight in its present dtype."""
    path, format = step.weight.name, step.record.format
    dtype = choice.places[path].weight.dtype
    fellows = tuple(choice.places[each.name].module for each in step.joined if each.name != path)
    layout = step.axis, step.batch_dims, count_pieces(step)
    return Rounding({dtype: str(format)}, dtype, *layout, fellows, format.hadamard)


def start(module: nn.Module, recipe: Recipe, roundings: Roundings, shares_scales: bool) -> None:
    """The module stays the same object, so its hooks, ties and optimizer state all hold."""
    if type(module) in (nn.Linear, Linear):
        recast(module, Linear)
        module._set_recipe(recipe, shares_scales=shares_scales)
    elif roundings:
        _mix_in(module, Rounded)
    else:
        _mix_in(module, EvenTraining if experts_class(module) is EvenExperts else RoutedTraining)
        module._set_recipe(recipe)
    module._roundings = roundings


def _mix_in(module: nn.Module, mixin: type) -> None:
    if not isinstance(module, mixin):
        stop(module)
        recast(module, mixed_class(mixin, dense_class(module), ()))


def is_trained(module: nn.Module) -> bool:
    """Whether `stop` can undo it, which it cannot once FSDP has given it a class of its own."""
    return type(module) is Linear or type(module).__bases__[0] in _MIXINS


def stop(module: nn.Module) -> None:
    """Make a module the plain one that it was before `start`."""
    if type(module) is Linear:
        module._remove_recipe()
        recast(module, nn.Linear)
    elif is_trained(module):
        for name in ("_roundings", *TrainedExperts.__annotations__):
            vars(module).pop(name, None)
        recast(module, dense_class(module))


def check_not_reused(model: nn.Module) -> None:
    if any(vars(module).get("_kept") for module in model.modules()):
        raise RuntimeError("the model is within reuse_weights; change its layers after the block")


@contextlib.contextmanager
def ending(model: nn.Module) -> Iterator[None]:
    """Take every recipe off a model. An error before anything is packed puts them back."""
    check_not_reused(model)
    modules = filter(is_trained, model.modules())
    before = {m: (type(m), vars(m) | {"_buffers": m._buffers.copy()}) for m in modules}
    for module in before:
        stop(module)
    try:
        yield
    except BaseException:
        if not any(isinstance(module, Packed) for module in before):
            for module, (kind, members) in before.items():
                recast(module, kind)
                vars(module).update(members)
        raise
