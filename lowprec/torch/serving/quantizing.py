"""Packing the weights of a model that is in memory."""

import sys
from collections.abc import Iterable, Mapping

from lowprec.checkpoints.notices import warn
from lowprec.formats import Format
from lowprec.torch.arguments import Model, check_model
from lowprec.torch.calibration.calibrating import calibrate
from lowprec.torch.serving.adapters import adapt
from lowprec.torch.serving.as_trained import as_trained
from lowprec.torch.serving.choosing import activations_for, choose, read_request
from lowprec.torch.serving.kinds import give_activations, holds_packed
from lowprec.torch.serving.packer import Packer
from lowprec.torch.training import trained
from lowprec.torch.training.fused_paths import unfuse


def quantize_model(
    model: Model,
    format: Format | str,
    *,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, Format | str] | None = None,
    search: bool = False,
    calibration: Iterable[object] | None = None,
    activations: Format | str | None = None,
) -> Model:
    """Pack a model's linear layers and experts in place, and return it.

    The weights are chosen and rounded as `lowprec convert` does, and `skip` and `overrides` take
    its patterns. `model.left_dense` then maps each matrix that was left to the reason.
    `activations` is a format for each packed layer's input, "dynamic" or "none".
    `calibration` holds batches of inputs for GPTQ: each a tensor, or a tuple or dict of arguments.
    Padding that a mask marks does not count. Any recipe from `swap_linear` is taken off, and after
    weight-only QAT the same format packs exactly the weights that training rounded.
    """
    check_model(model)
    request = read_request(format, skip, overrides, search, activations)
    request = request._replace(search=search or calibration is not None)
    choice = choose(model, request)
    for path in choice.steps:
        if (place := choice.places[path]).weight.is_meta and hasattr(place.module, "_hf_hook"):
            raise ValueError(f"{path} is offloaded; give the format to from_pretrained instead")
    choice = as_trained(choice, request)
    inputs = activations_for(model, choice, activations)
    packer, warnings = Packer(choice), choice.warnings
    packer.measure(choice.steps)  # So that a weight which is not finite changes nothing.
    try:
        with trained.ending(model):
            if calibration is not None and packer.waiting:
                warnings += calibrate(model, choice, packer, calibration)
            packer.pack_the_rest()
    finally:
        unfuse(model)
        if holds_packed(model):
            adapt(model)
            if sys.modules.get("transformers") or sys.modules.get("diffusers"):
                from lowprec.torch import hf

                hf.mark_packed(model)
    warnings += give_activations(model, inputs)
    vars(model)["left_dense"] = {path: why.text("") for path, why in choice.left.items()}
    warn(warnings)
    return model
