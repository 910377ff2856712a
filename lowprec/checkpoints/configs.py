"""The parts of a model's config.json that say how its weights are stored."""

from typing import Any

from lowprec.core import dtypes
from lowprec.files.documents import entry

QUANTIZATION = "quantization_config"
_STORAGE_KEYS = (QUANTIZATION, "transformers_weights")
_DTYPE_KEYS = ("dtype", "torch_dtype")


def _levels(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A multimodal model may keep these settings with those of its language model."""
    text = config.get("text_config")
    return [config, text] if isinstance(text, dict) else [config]


def stated_dtype(config: dict[str, Any]) -> str | None:
    stated = (level.get(key) for level in _levels(config) for key in _DTYPE_KEYS)
    return next((dtype for dtype in stated if dtype in dtypes.FLOATS), None)


def quantization(config: dict[str, Any]) -> dict[str, Any]:
    return next(filter(None, (entry(each, QUANTIZATION, dict, {}) for each in _levels(config))), {})


def ties_head(config: dict[str, Any]) -> bool:
    return any(level.get("tie_word_embeddings") for level in _levels(config))


def dense(config: dict[str, Any], old_dtype: str, dtype: str) -> dict[str, Any]:
    """A copy for the same model with no quantized weight, computing in `dtype`."""
    copies = [
        {k: v for k, v in level.items() if k not in _STORAGE_KEYS} for level in _levels(config)
    ]
    top, *text = copies
    if config and dtype != old_dtype:
        for level in copies:
            level |= {key: dtype for key in _DTYPE_KEYS if key in level}
        if not top.keys() & _DTYPE_KEYS:
            top["dtype"] = dtype
    return top | {"text_config": text[0]} if text else top
