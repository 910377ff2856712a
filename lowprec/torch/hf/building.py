"""Having transformers build a model and its tokenizer. Importing this imports PyTorch."""

import contextlib
import copy
import importlib
import inspect
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowprec.checkpoints.configs import QUANTIZATION

# By name, so that a type check does not have to read all of it.
transformers: Any = importlib.import_module("transformers")
_loading: Any = importlib.import_module("transformers.core_model_loading")
_mapping: Any = importlib.import_module("transformers.conversion_mapping")
_AUTO_OPTIONS = ("name_or_path", "_from_auto")  # What `AutoConfig` adds to those it is given.


class Failure(Exception):
    """Its text follows the name of a model."""


@contextlib.contextmanager
def quietly(failure: str) -> Iterator[None]:
    """The loaders' own reports and progress bars would bury ours."""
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


def class_of(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel


def dense_config(folder: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The config for weights that lowprec reads itself, and the options that are not for it."""
    config, unused = transformers.AutoConfig.from_pretrained(
        folder, return_unused_kwargs=True, **options
    )
    return _made_dense(config), unused


def _made_dense(config: Any) -> Any:
    for level in (config, config.get_text_config()):
        vars(level).pop(QUANTIZATION, None)
    return config


def loader_for(folder: Path, dtype: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A model's class, and what its `from_pretrained` needs when it is given no folder."""
    options = dict(options)
    asked = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    is_trusted = options.pop("trust_remote_code", False)
    if (config := options.pop("config", None)) is None:
        config, options = dense_config(folder, trust_remote_code=is_trusted, **options)
    else:
        config = _made_dense(copy.deepcopy(config))
    options = {name: value for name, value in options.items() if name not in _AUTO_OPTIONS}
    options |= {"config": config, "dtype": dtype if asked == "auto" else asked}
    kind = _trusted_class(config, folder) if is_trusted else class_of(config)
    kind = kind._model_mapping[type(config)] if hasattr(kind, "_model_mapping") else kind
    if (folder / "generation_config.json").exists() and "generation_config" not in options:
        reader = getattr(kind, "generation_config_class", None) or transformers.GenerationConfig
        options["generation_config"] = reader.from_pretrained(folder)
    return kind, options


def _trusted_class(config: Any, folder: Path) -> Any:
    for reference in getattr(config, "auto_map", {}).values():
        if str(reference).rpartition(".")[2] in (config.architectures or ()):
            remote = importlib.import_module("transformers.dynamic_module_utils")
            return remote.get_class_from_dynamic_module(reference, folder)
    return class_of(config)


class Places:
    """Where in a model transformers puts each tensor of a checkpoint."""

    def __init__(self, model: Any) -> None:
        self.transforms = _mapping.get_model_conversion_mapping(model)
        self.state, self._prefix = model.state_dict(), model.base_model_prefix

    def of(self, name: str) -> str:
        """The first parameter that it goes to."""
        renamings = [t for t in self.transforms if isinstance(t, _loading.WeightRenaming)]
        converters = [t for t in self.transforms if isinstance(t, _loading.WeightConverter)]
        place, _ = _loading.rename_source_key(name, renamings, converters, self._prefix, self.state)
        return name if place not in self.state and name in self.state else place


def tokenizer_in(folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # It fails in many ways where there are no files to build one from.
        return None
    # For some models it then makes one that knows nothing but its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 8 else None


def token_arguments(model: Any) -> list[str]:
    """The arguments of its `forward` that need tokens."""
    names = ["input_ids"] if model.main_input_name == "input_ids" else []
    takes = inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder and "decoder_input_ids" in takes:
        names.append("decoder_input_ids")
    return names


def window_length(model: Any, wanted: int) -> int:
    """`wanted`, unless the model has fewer positions."""
    config = model.config.get_text_config(decoder=True)
    limits = (
        getattr(config, f"max_{key}", None) for key in ("position_embeddings", "target_positions")
    )
    return min([wanted, *(limit - 2 for limit in limits if limit and limit > 2)])
