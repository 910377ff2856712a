"""The parts of a model's config.json that say how its weights are stored."""

import copy
from typing import Any

from lowprec.core import dtypes
from lowprec.files.documents import entry

QUANTIZATION = "quantization_config"
_WEIGHTS_FILE = "transformers_weights"
_DTYPE_KEYS = ("dtype", "torch_dtype")


def _levels(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config and any `text_config`, where a multimodal model may keep these settings."""
    text = config.get("text_config")
    return [config, text] if isinstance(text, dict) else [config]


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A model's config and those of its parts, each of which transformers can load by itself."""
    parts = [config]
    for part in parts:
        inner = {key: value for key, value in part.items() if isinstance(value, dict)}
        parts += [v for key, v in inner.items() if key == "text_config" or v.get("model_type")]
    return parts


def stated_dtype(config: dict[str, Any]) -> str | None:
    stated = (level.get(key) for level in _levels(config) for key in _DTYPE_KEYS)
    return next((dtype for dtype in stated if dtype in dtypes.FLOATS), None)


def quantization(config: dict[str, Any]) -> dict[str, Any]:
    return next(filter(None, (entry(each, QUANTIZATION, dict, {}) for each in _levels(config))), {})


def ties_head(config: dict[str, Any]) -> bool:
    return any(level.get("tie_word_embeddings") for level in _levels(config))


def dense(config: dict[str, Any], old_dtype: str, dtype: str) -> dict[str, Any]:
    """A copy for the same model with no quantized weight, computing in `dtype`."""
    config = copy.deepcopy(config)
    for part in _parts(config):
        part.pop(_WEIGHTS_FILE, None)
    for level in _levels(config):
        level.pop(QUANTIZATION, None)
        level.pop("expert_dtype", None)  # DeepSeek-V4 says with it how its experts are stored.
    if config and dtype != old_dtype:
        for level in _levels(config):
            level |= {key: dtype for key in _DTYPE_KEYS if key in level}
        if not config.keys() & _DTYPE_KEYS:
            config["dtype"] = dtype
    return config


def closed_to_transformers(config: dict[str, Any]) -> dict[str, Any]:
    """A copy that names no file of weights, on which transformers raises and lowprec does not.

    transformers passes over a `quant_method` that it does not know, and fills in random weights.
    A quantizer that is registered for the method gets the config first, and can take this out.
    """
    config = copy.deepcopy(config)
    for part in _parts(config):
        part[_WEIGHTS_FILE] = ""
    return config


def open_to_transformers(config: Any) -> None:
    """Undo `closed_to_transformers` in one of transformers' config objects."""
    vars(config).pop(_WEIGHTS_FILE, None)
    for name in config.sub_configs:
        if hasattr(inner := getattr(config, name, None), "sub_configs"):
            open_to_transformers(inner)
