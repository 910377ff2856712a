"""Having transformers build a model and its tokenizer. This imports transformers."""

import contextlib
import copy
import importlib
import inspect
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from lowprec.checkpoints.configs import QUANTIZATION, open_to_transformers
from lowprec.checkpoints.reading.model import Model

# By name, so that a type check does not have to read all of it.
transformers: Any = importlib.import_module("transformers")
_loading: Any = importlib.import_module("transformers.core_model_loading")
_mapping: Any = importlib.import_module("transformers.conversion_mapping")
_AUTO_OPTIONS = ("name_or_path", "_from_auto")  # What `AutoConfig` adds to those it is given.


class Failure(Exception):
    """A model cannot be used. The message is a phrase to follow its name, as "does not load" is."""


@contextlib.contextmanager
def quietly(failure: str) -> Iterator[None]:
    """Silence transformers' reports and progress bars, and turn any error into a `Failure`."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # A model's own code may raise anything.
        reason = " ".join(str(error).split())[:400]
        raise Failure(f"{failure} in transformers: {type(error).__name__}: {reason}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def class_of(config: Any) -> type[nn.Module]:
    """The model class that a config names, or else the Auto class that suits it."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel


def dense_config(folder: Path | None, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The config for weights that lowprec reads itself, and the options that are not for it."""
    config, unused = transformers.AutoConfig.from_pretrained(
        folder, return_unused_kwargs=True, **options
    )
    return _made_dense(config), unused


def _made_dense(config: Any) -> Any:
    for level in (config, config.get_text_config()):
        vars(level).pop(QUANTIZATION, None)
    return config


def loader_for(source: Model, options: dict[str, Any]) -> tuple[type[nn.Module], dict[str, Any]]:
    """A model's class, and what its `from_pretrained` needs when it is given no folder."""
    folder, options = source.location.folder, dict(options)
    assert folder is not None
    asked = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    is_trusted = options.pop("trust_remote_code", False)
    if (config := options.pop("config", None)) is None:
        config, options = dense_config(folder, trust_remote_code=is_trusted, **options)
    else:
        config = _made_dense(copy.deepcopy(config))
    open_to_transformers(config)
    options = {name: value for name, value in options.items() if name not in _AUTO_OPTIONS}
    options |= {"config": config, "dtype": source.dtype if asked == "auto" else asked}
    kind = _trusted_class(config, folder) if is_trusted else class_of(config)
    kind = kind._model_mapping[type(config)] if hasattr(kind, "_model_mapping") else kind
    if (folder / "generation_config.json").exists() and "generation_config" not in options:
        reader = getattr(kind, "generation_config_class", None) or transformers.GenerationConfig
        options["generation_config"] = reader.from_pretrained(folder)
    return kind, options


def _trusted_class(config: Any, folder: Path) -> type[nn.Module]:
    """The class in the checkpoint's own code, if it has one."""
    for reference in getattr(config, "auto_map", {}).values():
        if str(reference).rpartition(".")[2] in (config.architectures or ()):
            remote = importlib.import_module("transformers.dynamic_module_utils")
            return remote.get_class_from_dynamic_module(reference, folder)
    return class_of(config)


class Places:
    """Where in a model transformers puts each tensor of a checkpoint."""

    def __init__(self, model: nn.Module, transforms: list[Any] | None = None) -> None:
        self.transforms = transforms or _mapping.get_model_conversion_mapping(model)
        self.state, self._prefix = model.state_dict(), model.base_model_prefix

    def of(self, name: str) -> str:
        """The path of the first parameter that the tensor of this name goes to."""
        return self.all_of(name)[0]

    def all_of(self, name: str) -> list[str]:
        """There are several where transformers splits it."""
        renamings = [t for t in self.transforms if isinstance(t, _loading.WeightRenaming)]
        converters = [t for t in self.transforms if isinstance(t, _loading.WeightConverter)]
        place, source = _loading.rename_source_key(
            name, renamings, converters, self._prefix, self.state
        )
        if place not in self.state and name in self.state:
            return [name]
        targets = next((t.target_patterns for t in converters if source in t.source_patterns), [""])
        return [place.replace(targets[0], target) for target in targets]


def tokenizer_in(folder: Path) -> Any:
    """The folder's tokenizer, or None if it has no usable one."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # It fails in many ways where there are no files to build one from.
        return None
    # For some models it then makes one that knows nothing but its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 8 else None


def token_arguments(model: nn.Module) -> list[str]:
    """The names of the arguments of a model's `forward` that need tokens."""
    names = ["input_ids"] if model.main_input_name == "input_ids" else []
    takes = inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder and "decoder_input_ids" in takes:
        names.append("decoder_input_ids")
    return names


def window_length(model: nn.Module, wanted: int) -> int:
    """The tokens to give a model at once: `wanted`, unless it has fewer positions."""
    config = model.config.get_text_config(decoder=True)
    limits = (
        getattr(config, f"max_{key}", None) for key in ("position_embeddings", "target_positions")
    )
    return min([wanted, *(limit - 2 for limit in limits if limit and limit > 2)])
