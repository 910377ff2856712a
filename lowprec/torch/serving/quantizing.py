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
    """Pack a model's `nn.Linear`, GPT-2 `Conv1D` and 3-D expert weights in place, and return it.

    It works on the devices where the weights are, and frees each dense weight as it goes. A weight
    that is not finite is refused before anything changes, and so are offloaded dense weights. A
    packed weight is kept if it has the format, and is otherwise rounded again. On the meta device
    it makes buffers of the right shapes, for `load_state_dict(state, assign=True)`.

    **What stays dense** is what `lowprec.checkpoints.convert` leaves, and also tied weights,
    adapters and PEFT's trainable copies. `model.left_dense` maps each such matrix to the reason. A
    warning lists them if they are 5% of the parameters or more, not counting embeddings, heads,
    routers and what was skipped.

    An embedding and the heads tied to it are one weight: an override that names any packs them all,
    and skipping any leaves them all. A lookup then decodes only its rows, unless blocks are square.
    Calibration only searches for its scales. Only the "lowprec" target holds a packed embedding,
    and one with `max_norm` is never packed.

    **It rounds as `convert` does** for compressed-tensors, so that the model can be saved there.
    Integer scales take the model's dtype, so set that first. Asymmetric integers take zero points,
    and projections that servers join share NVFP4's global scale. Formats that only the "lowprec"
    target holds are used as given.

    **Calibration** rounds each weight by GPTQ, for the inputs that the dense model gives it in
    `eval()` mode, with autocast and TF32 off. Every call counts, so shared and looped layers need
    nothing special. A weight that no token reaches is searched, with a warning. The model runs
    twice. The first run changes nothing, and refuses a batch that fails or gives inputs that are
    not finite. The second goes a block at a time, and holds each Hessian from the weight's first
    use to its last. If it is interrupted or runs out of memory, the earlier blocks stay packed.

    Padding is cut off before the model sees it, so the codes do not depend on its token, side or
    length. These arguments mark it, by keyword or position, and every other token counts:

    - `attention_mask`, `decoder_attention_mask` and `encoder_attention_mask`: 0 or False, very
      negative in an additive mask, or hidden from itself in a 3-D or 4-D mask.
    - `key_padding_mask`, `src_key_padding_mask` and the like: True or `-inf`.
    - For an encoder-decoder with no decoder mask, -100 at the end of `labels`, or else the padding
      token at the end of `decoder_input_ids`.

    The padding that Longformer adds is left out too. A batch is refused where the real tokens
    cannot be told: with another mask such as `mask` or `lengths`, with an argument that has no part
    for each sequence, such as Qwen2-VL's patches in a padded batch, or with a key padding mask that
    the model makes for PyTorch's attention. Give each sequence as a batch of its own then, with no
    padding and no mask.

    **After `swap_linear`**, it takes every recipe and its buffers off the model. Given the format
    of weight-only QAT, it packs exactly the weights that training rounded, or says why not:

    - A weight that training did not round, such as Mamba's `dt_proj`, or whose layer never ran
      while those beside it did, stays dense with a warning, unless `overrides` names it.
    - A cast since training is an error unless it only widens the weights and leaves the scales'
      dtype alone. So is training on copies in a narrower dtype, and so are layers that were given
      the recipe one by one, where packing shares their scales or takes another rule for integers.
    - Another format, more `skip`, `search`, `calibration`, or a recipe that rounds inputs too gives
      what was asked for, with a warning.
    - It can compare only on a swapped model or a copy of one. A compiled layer is taken to have
      run, in the dtype that it had at the swap. So where the model is compiled, or packed in
      another process, skip in both calls the layers whose weights it reads without calling them.

    Args:
        model: An `nn.Module`.
        format: A format or its name.
        skip: Patterns as for `convert`, matched against the model's parameter names, which are not
            always those of its checkpoint. One that matches nothing is a warning.
        overrides: Maps such patterns to other formats. A dense one, such as "bf16", leaves the
            weight unpacked.
        search: Whether to search for each block's scale. A per-tensor format alone refuses it.
        calibration: An iterable of batches for GPTQ: each a tensor, or a tuple or dict of the
            model's arguments.
        activations: A format for each packed layer's input; "none" for dense inputs; or None to
            keep what the layers have. "dynamic" takes "int8-row" for those weights, "fp8-row" for
            FP8, "fp8-1x128" for blockwise FP8, and the weight's own family for MXFP8, MXFP4, NVFP4
            and per-tensor FP8 experts. Other weights go without, and it is an error if all do.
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
