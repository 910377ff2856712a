"""Loading and running one model with transformers, just as its user would."""

import inspect
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowprec.checkpoints.devices import gpu_ordinal
from lowprec.torch.hf.building import (
    class_of,
    quietly,
    token_arguments,
    tokenizer_in,
    transformers,
    window_length,
)
from lowprec.torch.serving.kinds import packed_weights
from lowprec.torch.serving.loading import from_pretrained

_WINDOW, _MOST_WINDOWS = 256, 8  # Tokens.
_MASK_EVERY = 7
_SAMPLE_SIZE = 1 << 14  # Values of each weight.
_QUANTIZER_FIELDS = ("weight_scale", "_scale_inv", "_global_scale", "_zero_point", "input_scale")

Batch = dict[str, Tensor]


class Observation(NamedTuple):
    """What loading and running a model showed."""

    missing: list[str]
    unexpected: list[str]
    outputs: list[Tensor]  # For each batch, a row for each token.
    are_logits: bool
    samples: dict[str, Tensor]  # The same places of each finite weight, in any model.
    not_finite: list[str]


def choose_device(name: str) -> str:
    """PyTorch's name for the device that `--device` asks for."""
    ordinal = gpu_ordinal(name)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if ordinal >= torch.cuda.device_count():
        raise RuntimeError(f"--device {name} cannot be used: PyTorch sees no such GPU")
    return f"cuda:{ordinal}"


class LoadedModel:
    """A model on one device, opened by transformers or, with `is_packed`, by lowprec."""

    def __init__(self, folder: Path, device: str, is_packed: bool) -> None:
        # Some of what loaders allocate goes to the current GPU, whichever they are given.
        self._selecting = partial(torch.cuda.device, -1 if device == "cpu" else device)
        with quietly("does not load"), self._selecting():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            torch.manual_seed(0)  # For any weights that both models lack.
            load = from_pretrained if is_packed else class_of(config).from_pretrained
            self.model, self._report = load(
                folder,
                device_map=device,
                output_loading_info=True,
                trust_remote_code=False,
                use_kernels=False,  # Their download would fail a sound model offline, on a GPU.
            )

    def observe(self, batches: Sequence[Batch]) -> Observation:
        missing, model = sorted(self._report["missing_keys"]), self.model
        with quietly("does not run"), self._selecting(), torch.no_grad():
            results = [self._run(batch) for batch in batches]
            # Only now, since compressed-tensors unpacks its weights in the first call.
            weights = dict(model.named_parameters()) | packed_weights(model)
            weights = {n: w for n, w in weights.items() if w.is_floating_point() and w.itemsize > 1}
            not_finite = [name for name, weight in weights.items() if not weight.isfinite().all()]
            samples = {
                name: _sample(weight)
                for name, weight in weights.items()
                if weight.numel() and name not in (*not_finite, *missing)
                if not name.endswith(_QUANTIZER_FIELDS)
            }
        outputs = [output for output, _ in results]
        unexpected = sorted(self._report["unexpected_keys"])
        return Observation(missing, unexpected, outputs, results[0][1], samples, not_finite)

    def _run(self, batch: Batch) -> tuple[Tensor, bool]:
        """The output, with a row for each token, and whether it holds logits."""
        model = self.model
        result = model(
            **{
                name: x.to(model.device, model.dtype if x.is_floating_point() else x.dtype)
                for name, x in batch.items()
            }
        )
        keys = ("logits", "prediction_logits", "last_hidden_state", *result)
        key = next(key for key in keys if torch.is_tensor(result.get(key)))
        rows = result[key].reshape(-1, result[key].shape[-1]).float().cpu()
        return rows, key in keys[:2] and rows.shape[1] > 1


def _sample(weight: Tensor) -> Tensor:
    places = np.random.default_rng(0).integers(weight.numel(), size=_SAMPLE_SIZE)
    return weight.reshape(-1)[torch.from_numpy(places)].double().cpu()


def batches_for(
    model: nn.Module, folders: Sequence[Path], text: str
) -> tuple[list[Batch], list[str]]:
    """The arguments of each call, and notes on what they are."""
    with quietly("cannot be given input"):
        signal = _signal(model)
        notes = [f"its {name} are seeded noise" for name in signal]
        if not (names := token_arguments(model)):
            return [signal], notes
        tokenizer = next(filter(None, map(tokenizer_in, folders)), None)
        if tokenizer is None:
            notes.append("there is no tokenizer, so the text's bytes stand for tokens")
        windows = _windows(model, tokenizer, text)
    return [signal | dict.fromkeys(names, window) for window in windows], notes


def has_same_tokens(folders: Sequence[Path], text: str) -> bool:
    """Whether the second folder's tokenizer agrees with the first's, if that has one."""
    with quietly("cannot be given input"):
        original, converted = map(tokenizer_in, folders)
        if original is None or converted is None:
            return original is None
        return original(text).input_ids == converted(text).input_ids


def _windows(model: nn.Module, tokenizer: Any, text: str) -> list[Tensor]:
    config = model.config.get_text_config(decoder=True)
    length = window_length(model, _WINDOW)
    if tokenizer is None:
        tokens = torch.tensor([byte % config.vocab_size for byte in text.encode()])
    else:
        tokens = torch.tensor(tokenizer(text).input_ids)
        is_masked_lm = type(model).__name__.endswith(("ForMaskedLM", "ForPreTraining"))
        if is_masked_lm and tokenizer.mask_token_id is not None:  # Or it would only have to copy.
            tokens[_MASK_EVERY // 2 :: _MASK_EVERY] = tokenizer.mask_token_id
    return [window[None] for window in tokens.split(length)[:_MOST_WINDOWS]]


def _signal(model: nn.Module) -> Batch:
    """What a model of sound or pictures needs beside, or in place of, text."""
    name, config = model.main_input_name, model.config
    takes = inspect.signature(model.forward).parameters
    if "pixel_values" in takes and "return_loss" in takes:  # It scores pictures against text.
        name, config = "pixel_values", config.vision_config
    if name == "input_ids":
        return {}
    if name == "input_features":
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    elif name == "pixel_values":
        config = getattr(config, "encoder", config)
        size = getattr(config, "image_size", 224)
        sides = [size, size] if isinstance(size, int) else size
        shape = [getattr(config, "num_channels", 3), *sides]
    elif name == "input_values":
        shape = [16_000]
    else:
        raise ValueError(f"verify cannot make its {name}")
    return {name: 0.5 * torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))}
