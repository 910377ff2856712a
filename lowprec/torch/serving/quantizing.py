"""Packing the weights of a model that is in memory."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from lowprec.checkpoints.notices import warn
from lowprec.formats import Format
from lowprec.torch.arguments import check_model
from lowprec.torch.calibration.calibrating import calibrate
from lowprec.torch.serving import as_trained
from lowprec.torch.serving.choosing import choose, read_request
from lowprec.torch.serving.modules import Packed
from lowprec.torch.serving.packer import Packer
from lowprec.torch.training import trained

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: Format | str,
    *,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, Format | str] | None = None,
    search: bool = False,
    calibration: Iterable[Any] | None = None,
) -> Model:
    """Pack a model's linear layers and experts in place, and return it.

    The weights are chosen and rounded as `lowprec convert` does, and `skip` and `overrides` take
    its patterns. `model.left_dense` then maps each matrix that was left to the reason.
    `calibration` holds batches of inputs for GPTQ: each a tensor, or a tuple or dict of arguments.
    Padding that a mask marks does not count. Any recipe from `swap_linear` is taken off, and after
    weight-only QAT the same format packs exactly the weights that training rounded.
    """
    check_model(model)
    request = read_request(format, skip, overrides, search)
    request = request._replace(search=search or calibration is not None)
    choice = choose(model, request)
    for path in choice.steps:
        if (place := choice.places[path]).weight.is_meta and hasattr(place.module, "_hf_hook"):
            raise ValueError(f"{path} is offloaded; give the format to from_pretrained instead")
    verdict = as_trained.compare(choice, request)
    packer, warnings = Packer(choice), choice.warnings + verdict.warnings
    packer.measure(choice.steps)  # So that a weight which is not finite changes nothing.
    for path in verdict.left:
        del packer.waiting[path]
    try:
        with trained.ending(model):
            if calibration is not None and packer.waiting:
                warnings += calibrate(model, choice, packer, calibration)
            packer.pack_the_rest()
    finally:
        _unnest(model)
        if len(packer.waiting) < len(choice.steps) and sys.modules.get("transformers"):
            from lowprec.torch.hf.quantizer import mark_packed

            mark_packed(model)
    vars(model)["left_dense"] = choice.left | verdict.left
    warn(warnings)
    return model


def _unnest(model: nn.Module) -> None:
    """PyTorch's encoder judges by its first layer whether all of them can take nested tensors."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor &= not any(isinstance(m, Packed) for m in module.modules())
