"""From a text to the batches that a model is calibrated on."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lowprec.core.layout import ceil_div
from lowprec.torch.hf.building import Failure, quietly, token_arguments, tokenizer_in, window_length

MOST_TOKENS = 1 << 17
_WINDOW = 512
_MOST_BATCHES = 32  # Each takes a thread.


def windows_of(text: str, model: nn.Module, folder: Path) -> tuple[list[list[int]], bool]:
    """A text's windows of tokens, with the special ones, and whether any text was left over."""
    if model.main_input_name != "input_ids":
        raise Failure(f"takes {model.main_input_name} and not text")
    with quietly("cannot be given input"):
        tokenizer = tokenizer_in(folder)
    if tokenizer is None:
        raise Failure("has no tokenizer that transformers can load")
    with quietly("cannot be given input"):
        tokens = tokenizer(text, add_special_tokens=False).input_ids
        before, after = _special_tokens(tokenizer, text.split()[0])
        length = window_length(model, _WINDOW) - len(before) - len(after)
    if not tokens:
        raise Failure("has a tokenizer that makes no token of the text")
    used = tokens[:MOST_TOKENS]
    starts = range(0, len(used), length)
    return [[*before, *used[at : at + length], *after] for at in starts], len(tokens) > len(used)


def _special_tokens(tokenizer: Any, word: str) -> tuple[list[int], list[int]]:
    bare, whole = (tokenizer(word, add_special_tokens=flag).input_ids for flag in (False, True))
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]


def batches_of(windows: list[list[int]], model: nn.Module, device: str) -> list[dict[str, Any]]:
    """The arguments of each call. The last window may be short, so it goes alone, unpadded."""
    *whole, last = windows
    size = ceil_div(len(windows), _MOST_BATCHES)
    groups = [*(whole[at : at + size] for at in range(0, len(whole), size)), [last]]
    takes = inspect.signature(model.forward).parameters
    has_keywords = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    options = {"use_cache": False} if has_keywords or "use_cache" in takes else {}
    names = token_arguments(model)
    return [dict.fromkeys(names, torch.tensor(group, device=device)) | options for group in groups]
