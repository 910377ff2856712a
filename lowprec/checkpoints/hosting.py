"""Having transformers build a model and its tokenizer. Importing this imports PyTorch."""

import contextlib
import importlib
import inspect
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# By name, so that a type check does not have to read all of it.
transformers: Any = importlib.import_module("transformers")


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
