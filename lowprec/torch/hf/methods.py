"""The methods of transformers' and diffusers' models that no quantizer is asked about.

They are wrapped in the base class, and differ only for a model with packed layers. A subclass would
change the model's type, and an attribute would make a cycle that keeps a deleted model's memory.
"""

import functools
import importlib
import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lowprec.checkpoints import configs
from lowprec.torch.serving import saving
from lowprec.torch.serving.adapters import load_modules_to_save
from lowprec.torch.serving.kinds import holds_packed, weights_of
from lowprec.torch.serving.unpacking import METHOD, unmark_dense

Method = Callable[..., Any]


def when_packed(kind: type, **methods: Method) -> None:
    """Each of these is given the method that it replaces, and then that one's arguments."""
    is_packed = _is_packed_model if issubclass(kind, nn.Module) else _is_packed_config
    for name, own in methods.items():
        setattr(kind, name, _choosing(is_packed, getattr(kind, name), own))


def _choosing(is_packed: Callable[[Any], bool], dense: Method, packed: Method) -> Method:
    @functools.wraps(dense)
    def method(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_packed(owner):
            return packed(dense, owner, *arguments, **keywords)
        return dense(owner, *arguments, **keywords)

    return method


def _is_packed_model(model: nn.Module) -> bool:
    if not (is_packed := holds_packed(model)):
        unmark_dense(model)  # Its layers may have been merged with adapters, or replaced.
    return is_packed


def _is_packed_config(config: Any) -> bool:
    levels = config, getattr(config, "text_config", None)
    found = (getattr(each, configs.QUANTIZATION, None) for each in levels)
    stated: Any = next(filter(None, found), {})
    method = stated.get if isinstance(stated, dict) else functools.partial(getattr, stated)
    return method("quant_method", None) == METHOD


def num_parameters(
    dense: Method, model: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """That of the dense model."""
    places = [place for place in weights_of(model).values() if place.is_packed]
    left_out = {place.identity for place in places if exclude_embeddings and place.is_table}
    sizes = {p.identity: p.weight.numel() for p in places if p.identity not in left_out}
    count = dense(model, only_trainable, exclude_embeddings)
    return count if only_trainable else count + sum(sizes.values())


def cast(dense: Method, model: nn.Module) -> nn.Module:
    """transformers refuses `half` and `float` for any quantized model, but `to` works."""
    return getattr(nn.Module, dense.__name__)(model)


def load_adapter(dense: Method, model: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """transformers passes over `modules_to_save` that are stored packed, and 5.17 over all."""
    found = dense(model, *arguments, **keywords)
    given = inspect.signature(dense).bind(model, *arguments, **keywords).arguments
    adapter_name = given.get("adapter_name") or "default"
    if missed := {key for key in found.missing_keys if f".modules_to_save.{adapter_name}." in key}:
        if (state := given.get("adapter_state_dict")) is None:
            loading: Any = given.get("load_config")
            options = getattr(loading, "download_kwargs", {}) | (given.get("adapter_kwargs") or {})
            name = given.get("peft_model_id") or loading.pretrained_model_name_or_path
            state = importlib.import_module("peft").load_peft_weights(name, "cpu", **options)
        load_modules_to_save(model, state, adapter_name)
        found.missing_keys -= missed
    return found


def save_pretrained(
    dense: Method,
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    **options: Any,
) -> None:
    """By lowprec's writer: transformers' drops the config's key that stops it without lowprec."""
    if getattr(model, "_hf_peft_config_loaded", False):  # It writes only the adapter.
        given = is_main_process, state_dict, push_to_hub, max_shard_size, variant
        return dense(model, save_directory, *given, **options)
    if push_to_hub:
        raise ValueError("a packed model is saved and pushed apart; call model.push_to_hub")
    if variant or options.get("distributed_checkpoint"):
        raise ValueError("a packed model is saved with no variant or distributed_checkpoint")
    if options.keys() & {"target", "loader"}:
        raise ValueError("target and loader are options of lowprec.torch.save_pretrained")
    if not getattr(model, "should_save_on_this_rank", bool)(is_main_process):
        return None
    if state_dict is not None and not _are_equal(state_dict, model.state_dict()):
        raise ValueError("a packed model saves its own weights; load the state_dict into it first")
    force = options.get("force", False)
    return saving.save_pretrained(
        model, save_directory, target="lowprec", max_shard_size=max_shard_size, force=force
    )


def to_json_file(dense: Method, config: Any, json_file_path: Any, use_diff: bool = True) -> None:
    """A packed model's config, when saved alone, must still stop transformers without lowprec."""
    stated = json.loads(config.to_json_string(use_diff))
    text = json.dumps(configs.closed_to_transformers(stated), indent=2)
    Path(json_file_path).write_text(text + "\n", encoding="utf-8")


def _are_equal(given: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    return given.keys() == own.keys() and all(
        saving.have_same_bytes(given[name], tensor) for name, tensor in own.items()
    )
