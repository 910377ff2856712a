"""Turning the linear layers of a model into quantized ones, for training."""

from collections.abc import Iterable

from torch import nn

from lowprec.checkpoints.notices import warn
from lowprec.formats import Format, as_format
from lowprec.formats.recipes import Recipe
from lowprec.torch.arguments import Model, check_model
from lowprec.torch.serving.choosing import choose, choose_linear, read_request
from lowprec.torch.serving.kinds import experts_class
from lowprec.torch.serving.modules import Packed
from lowprec.torch.training import trained
from lowprec.torch.training.fused_paths import unfuse
from lowprec.torch.training.linear import DEFAULT_FORMAT, Linear, choose_recipe


def swap_linear(
    model: Model,
    format: Format | str = DEFAULT_FORMAT,
    *,
    weight_format: Format | str | None = None,
    gradient_format: Format | str | None = None,
    skip: str | Iterable[str] = (),
    recipe: Recipe | str | None = None,
) -> Model:
    """Convert a model's linear layers and experts to low-precision training, and return it.

    It works in place, and each `nn.Linear` becomes a `Linear`. Parameters, hooks and tied weights
    are kept, so an existing optimizer stays valid. Give a recipe or formats, not both. With
    neither, layers get the formats of the recipe "fp8-blockwise".

    It leaves subclasses of `nn.Linear`, which may compute something else, and GPT-2's `Conv1D`. An
    output head is converted unless you skip it. A warning lists what is left if that is 5% of the
    parameters or more, not counting embeddings, routers and what was skipped.

    **Experts.** Each of transformers' 3-D experts computes what a `Linear` would on its own tokens,
    with its own scales. One with no tokens gets a gradient of zeros.

    - They work compiled, under activation checkpointing, and under DDP and FSDP2. Experts that
      tensor parallelism has made `DTensor`s run dense, with a warning.
    - Group sizes stay on the device, and results are the same from run to run. Each expert's tokens
      are padded to a multiple of 128. SiLU and GELU gates are fused into a cast, and others, such
      as gpt-oss's, run as the model wrote them.
    - They save their input and weights quantized, have no second derivatives, and hold no state. So
      a tensor-wide scale is measured for each expert, call and rank, even with `history`, and
      stochastic noise comes from PyTorch's generator, with the rank added to it.
    - With row scales, as in "fp8-row", a scale of the weights' gradient covers 128 tokens.
    - Formats that the device cannot multiply as stored are simulated. Such a weights' gradient, and
      any product by a dense weight, reads the group sizes on the host unless it is in bfloat16 on
      Hopper or later.

    **Weight-only QAT.** `Recipe(None, format, None)` trains what `quantize_model` will pack. It
    takes the same layers, so experts and `Conv1D` but no head, and reads `skip` in the same way, so
    skipping `k_proj` skips `q_proj` and `v_proj`. NVFP4's global scale is shared by q, k and v, and
    by gate and up. Integers follow compressed-tensors where it can hold the format, with integer
    zero points and scales in the model's dtype.

    - Parameters and the state dict are the dense model's, and experts keep the implementation that
      their config names. The model can be copied, pickled, compiled and checkpointed.
    - To resume, or to pack in another process, load the state dict into a dense model and call this
      as before.
    - Under FSDP2 or `DTensor` tensor parallelism, swap before sharding, and gather the state dict
      into an unsharded model to pack. An engine that gives each rank plain slices of a weight gets
      other tensor-wide scales.

    Args:
        model: An `nn.Module`.
        format: As for `Linear`. It is never read as a recipe's name: "nvfp4" here gives plain NVFP4
            operands, without that recipe's rotation and stochastic rounding.
        weight_format: As for `Linear`.
        gradient_format: As for `Linear`.
        skip: One or more patterns of layers to leave. If a pattern is the whole name of some linear
            layers or experts, with `*` as a wildcard, it leaves those alone. Otherwise it leaves
            every layer with those dotted parts in its name, as "down_proj" and "experts" do.
            "re:REGEX" matches from a name's start. Naming either of the experts' weights leaves
            both. A pattern that matches nothing is a `ValueError`.
        recipe: A `Recipe` or its name.
    """
    check_model(model)
    chosen = choose_recipe(format, weight_format, gradient_format, recipe)
    served_format = chosen.weight if chosen == Recipe(None, chosen.weight, None) else None
    if served_format:
        trained.check_not_reused(model)
        choice = choose(model, read_request(served_format, skip))
    else:
        choice = choose_linear(model, [skip] if isinstance(skip, str) else skip)
    if choice.unmatched:
        paths = [path for path, place in choice.places.items() if place.summed_axis]
        raise ValueError(
            f"skip has {choice.unmatched[0]!r}, which matches no layer; their names begin "
            f"{[path.removesuffix('.weight') for path in paths[:5]]}"
        )
    if served_format:
        layers, warnings = trained.roundings_for(choice, as_format(served_format))
    else:
        plain = filter(_takes_recipe, model.modules())
        layers, warnings = {module: {} for module in plain if module not in choice.skipped}, []
    for module in model.modules():
        if module in layers:
            trained.start(module, chosen, layers[module], shares_scales=recipe is not None)
        elif module not in choice.skipped:  # Only what is skipped keeps an earlier recipe.
            trained.stop(module)
    unfuse(model)
    warn(choice.warnings + warnings)
    return model


def _takes_recipe(module: nn.Module) -> bool:
    is_experts = experts_class(module) is not None and not isinstance(module, Packed)
    return is_experts or type(module) in (nn.Linear, Linear)
