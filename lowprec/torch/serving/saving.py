"""Writing a packed model through `convert`'s writer, with the codes that it holds."""

import copy
import importlib
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowprec import interop
from lowprec.checkpoints import configs, experts
from lowprec.checkpoints.activations import Activations
from lowprec.checkpoints.api import SHARD_SIZE, byte_count
from lowprec.checkpoints.devices import Cpu
from lowprec.checkpoints.dialects import DEFAULT_TARGET, TARGETS
from lowprec.checkpoints.families import family_of
from lowprec.checkpoints.notices import warn
from lowprec.checkpoints.planning.conversion import plan_unchanged
from lowprec.checkpoints.planning.steps import Stage
from lowprec.checkpoints.reading.locate import Location, fetch, read_config
from lowprec.checkpoints.reading.model import Model, open_model
from lowprec.checkpoints.weight import Weight, assembled
from lowprec.checkpoints.writing import replacement
from lowprec.checkpoints.writing.output import Output
from lowprec.core.arguments import check_choice, check_flag
from lowprec.files.manifest import Record
from lowprec.interop.torch.internals import COMPILED_CHILD
from lowprec.torch.arguments import check_model
from lowprec.torch.serving.as_trained import rounding_at
from lowprec.torch.serving.choosing import described, dtype_name, model_dtype
from lowprec.torch.serving.kinds import packed_weights, unwrapped, weights_of
from lowprec.torch.serving.modules import Packed
from lowprec.torch.serving.offloading import onloaded
from lowprec.torch.serving.weights import PackedWeight

State = dict[str, Tensor]
# By the name of each packed weight, its layer's activations and any amax that they need.
Inputs = dict[str, tuple[Activations | None, float | None]]


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    target: str = DEFAULT_TARGET,
    loader: str | None = None,
    max_shard_size: int | str = SHARD_SIZE,
    force: bool = False,
) -> None:
    """Write a checkpoint with the config and exactly the codes that the model holds.

    It never rounds again. Where the target cannot hold a weight or its activations as they are, it
    raises and writes nothing. compressed-tensors stores the reciprocal of NVFP4's global scale,
    which can therefore come back different in its last bit. The activations that a checkpoint asked
    for are written back even if they ran dense. A layer's experts then share their largest
    calibrated scale, and static zero points become dynamic ones for each token.

    It refuses a model with adapters, or whose weights training rounds: merge or pack it first. It
    also refuses a weight with GPTQ's `desc_act` order until that is rounded to another format, and
    an RWKV model that has rescaled its weights.

    A quantized checkpoint in the folder is replaced in one step, as by
    `lowprec.checkpoints.convert`, and its generation config with it. A tokenizer that you saved
    there stays. The files that `convert` copied stay only if the folder that the model was loaded
    from has the same tokenizer. Another program's files are never replaced. A folder with a PEFT
    adapter is refused, since loaders would apply it even to a merged model.

    Args:
        model: A packed model. Save its tokenizer yourself.
        folder: Where to write.
        target: As for `convert`. "lowprec" holds any format and any model's weights.
        loader: "transformers", "vllm" or "lowprec": the output need only be right there. By
            default, an output that any loader of the target would misread is refused.
        max_shard_size: The size past which a new file starts.
        force: Whether to replace a dense checkpoint too.
    """
    check_model(model)
    check_choice("target", target, TARGETS)
    check_flag("force", force)
    check_savable(model)
    if not force and _holds_dense_weights(Path(folder)):
        raise dense_folder_error(folder)
    model = unwrapped(model)
    shard_bytes = byte_count(str(max_shard_size))
    with onloaded(model):
        state, inputs = _state_of(model), _activations_in(model)
    _drop_tied(model, state, inputs)
    dtype = model_dtype(state.values())
    with tempfile.TemporaryDirectory() as temporary:
        config = _write_configs(model, dtype, Path(temporary))
        state, inputs = _as_published(model, state, inputs) if config else (state, inputs)
        weights = _weights(state, inputs, config)
        source = Model(Location([], Path(temporary), {}), config, weights, dtype, [])
        conversion = plan_unchanged(source, target, loader)
        origin = _origin(model)
        output = Output(conversion, Path(folder), force=True, keeps_tokenizer=True, origin=origin)
        output.write([Stage(conversion.steps, {})], Cpu(), shard_bytes, lambda count: None)
    warn([*conversion.warnings, *output.warnings])


def check_savable(model: nn.Module) -> None:
    """Refuse a model that would load as another than it is."""
    if rounded := [path for path, place in weights_of(model).items() if rounding_at(place)]:
        raise ValueError(
            f"training rounds {rounded[0].lstrip('.')}, and this would save it unrounded; call "
            "quantize_model first, or save the state dict to resume training"
        )
    for path, module in model.named_modules():
        if hasattr(module, "base_layer"):
            raise ValueError(
                f"{path} has an adapter, which a checkpoint cannot hold; save the adapter by "
                "itself, and unload it"
            )
        if getattr(module, "layers_are_rescaled", False) and module.config.rescale_every > 0:
            raise ValueError(
                "RWKV has divided its weights in order to run, and would do so again once loaded; "
                "load the dense model with rescale_every=0, and quantize that"
            )


def dense_folder_error(folder: str | os.PathLike[str]) -> ValueError:
    return ValueError(
        f"{os.fspath(folder)} holds a dense checkpoint; save to another folder, or pass "
        "force=True to replace it"
    )


def _holds_dense_weights(path: Path) -> bool:
    if not (path.is_file() or replacement.checkpoint_in(path)):
        return False
    try:
        return not any(weight.codes.format for weight in open_model(os.fspath(path)).weights)
    except (OSError, ValueError):  # It is damaged, or quantized in a way that is not read.
        return path.is_file() or not configs.quantization(read_config(path))


def _origin(model: nn.Module) -> Path | None:
    """The folder that it was loaded from, if that is still to be found on this machine."""
    name = getattr(model, "name_or_path", None)
    try:
        return fetch(str(name), local_files_only=True) if name else None
    except (OSError, ImportError):
        return None


def _state_of(model: nn.Module) -> State:
    """The dense model's state dict."""
    state = model.state_dict() | packed_weights(model)
    for path, module in model.named_modules(remove_duplicate=False):
        for name in module.state_names() if isinstance(module, Packed) else ():
            del state[f"{path}.{name}".lstrip(".")]
    state = {name.replace(f"{COMPILED_CHILD}.", ""): tensor for name, tensor in state.items()}
    if moved := [n for n, tensor in state.items() if getattr(tensor, "order", None) is not None]:
        raise ValueError(
            f"{moved[0]} has reordered columns, which no target holds; give from_pretrained or "
            "lowprec convert another format, to round it again"
        )
    if absent := [name for name, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"{absent[0]} is on the meta device, so it has no values to save")
    return state


def _drop_tied(model: nn.Module, state: State, inputs: Inputs) -> None:
    """Keep each tied weight once. A packed table then stands for its head's activations too."""
    for name, first in _ties_on_loading(model).items():
        if name in state and first in state and _are_same(state[name], state[first]):
            del state[name]
            if inputs.get(name, (None, None))[0]:
                inputs[first] = inputs[name]


def _ties_on_loading(model: nn.Module) -> dict[str, str]:
    """A model still lists its ties after its config is changed to untie them, as PEFT may do."""
    return {
        f"{path}.{name}".lstrip("."): f"{path}.{first}".lstrip(".")
        for path, module in model.named_modules()
        for name, first in (vars(module).get("all_tied_weights_keys") or {}).items()
        if getattr(module.config, "tie_word_embeddings", False)
    }


def _are_same(one: Tensor, other: Tensor) -> bool:
    """By their bytes, since offloading and `assign=True` give each its own memory."""

    def layout(weight: Tensor) -> object:
        return weight.shape, weight.dtype, [q._header for q in getattr(weight, "parts", ())]

    def arrays(weight: Tensor) -> list[Tensor]:
        return [array for q in getattr(weight, "parts", ()) for array in q._arrays] or [weight]

    return layout(one) == layout(other) and all(map(have_same_bytes, arrays(one), arrays(other)))


def have_same_bytes(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if (one.device, one.data_ptr()) == (other.device, other.data_ptr()):
        return True
    return torch.equal(
        *(each.to(one.device).reshape(-1).view(torch.uint8) for each in (one, other))
    )


def _write_configs(model: nn.Module, dtype: str, folder: Path) -> dict[str, Any]:
    """Write a transformers model's configs, for the writer to copy, and return the main one."""
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for level in (config, *(getattr(config, name) for name in config.sub_configs)):
        if level is not None:
            level.dtype = dtype
    if getattr(model, "_auto_class", None):  # Its class is in the checkpoint's own code.
        remote = importlib.import_module("transformers.dynamic_module_utils")
        remote.custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    return read_config(folder)


def _activations_in(model: nn.Module) -> Inputs:
    return {
        path.lstrip(".").replace(f"{COMPILED_CHILD}.", ""): (
            module._pack(name).activations,
            module._input_amaxes.get(name),
        )
        for path, (module, name) in weights_of(model, remove_duplicate=False).items()
        if name not in module._parameters
    }


def _as_published(model: nn.Module, state: State, inputs: Inputs) -> tuple[State, Inputs]:
    """The state as the model's own checkpoints arrange it, unless that would unpack a weight.

    transformers also reads a model's state dict as it is.
    """
    loading: Any = importlib.import_module("transformers.core_model_loading")
    try:
        published = loading.revert_weight_conversion(model, dict(state))
    except AttributeError:  # Some conversions look a weight up among the parameters.
        return state, inputs
    is_kept = _packed_values(published) == _packed_values(state)
    if not (is_kept and all(map(_can_write, published, published.values()))):
        return state, inputs
    if not any(activations for activations, _ in inputs.values()):
        return published, {}
    from lowprec.torch.hf.building import Places

    names = [name for name, tensor in published.items() if isinstance(tensor, PackedWeight)]
    found = [{*map(inputs.get, paths)} for paths in map(Places(model).all_of, names)]
    if any(len(own) > 1 or None in own for own in found):
        return state, inputs
    return published, {
        name: own.pop() or (None, None) for name, own in zip(names, found, strict=True)
    }


def _can_write(name: str, tensor: Tensor) -> bool:
    if not isinstance(tensor, PackedWeight):
        return True
    return experts.is_fused(described(name, tensor)) if tensor.ndim == 3 else len(tensor.parts) == 1


def _packed_values(state: State) -> int:
    return sum(tensor.numel() for tensor in state.values() if isinstance(tensor, PackedWeight))


class _Held:
    """A tensor that the writer reads as it does one in a file, when its turn comes."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.nbytes = tensor, tuple(tensor.shape), tensor.nbytes

    def slab(self, index: int) -> "_Held":
        return _Held(self.tensor[index : index + 1])

    def read(self, empty: object = None) -> np.ndarray:
        return interop.convert(self.tensor.detach().contiguous(), "numpy", None)


def _weights(state: State, inputs: Inputs, config: dict[str, Any]) -> list[Weight]:
    """A checkpoint's weights. Experts whose gate and up are not one result get a matrix each."""
    outlines = [*map(described, state, state.values())]
    stacks = experts.stacks(outlines, family_of(config).experts)
    in_parts = [w for w in outlines if len(getattr(state[w.name], "parts", ())) > 1]
    apart, weights = set(map(experts.module_of, in_parts)), list[Weight]()
    for name, tensor in state.items():
        if (stack := stacks.get(name)) and experts.module_of(stack.weight) in apart:
            oriented = tensor.mT if stack.is_transposed else tensor
            sides = oriented.chunk(len(stack.projections), 1)
            matrices = (side[index] for index in range(len(tensor)) for side in sides)
            own = [*map(_weight, stack.split_names(), matrices)]
        else:
            own = [_weight(name, tensor)]
        activations, amax = inputs.get(name, (None, None))
        weights += (weight._replace(activations=activations, input_amax=amax) for weight in own)
    return weights


def _weight(name: str, tensor: Tensor) -> Weight:
    shape, dtype = tuple(tensor.shape), dtype_name(tensor)
    if not isinstance(tensor, PackedWeight):
        return Weight(name, shape, dtype, None, {"data": _Held(tensor)}, lambda data: data)
    q, *others = tensor.parts
    if others:
        raise ValueError(
            f"{name} is joined from weights with scales of their own, so it cannot be saved"
        )
    held = dict(zip(q._header.names, map(_Held, q._arrays), strict=True))
    record = Record(q.format, shape, dtype, q.axis, q.scale_layout)
    return Weight(name, shape, dtype, q.format, held, partial(assembled, record), axis=q.axis)
