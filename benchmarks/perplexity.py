"""Size and perplexity of a model after `lowprec convert`, as transformers loads and runs it.

    python benchmarks/perplexity.py [MODEL]

Needs torch, transformers and compressed-tensors. The text is part of Python's own reference
manual, so figures are comparable only under one version of Python.
"""

import argparse
import math
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

WINDOWS, WINDOW = 4, 512
CASES = [
    ("bf16", "compressed-tensors"),
    ("int8-row", "compressed-tensors"),
    ("fp8", "compressed-tensors"),
    ("fp8-row", "compressed-tensors"),
    ("fp8-128x128", "compressed-tensors"),
    ("fp8-64x64", "hf-fp8"),
    ("mxfp8", "compressed-tensors"),
    ("nvfp4", "compressed-tensors"),
    ("int4-g64-asym", "compressed-tensors"),
    ("int4-g64", "compressed-tensors"),
    ("mxfp4", "compressed-tensors"),
]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MANUAL = " ".join((topics["execmodel"] + " " + topics["objects"]).split())


@contextmanager
def converted(model: str, *options: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "lowprec", "convert", model, out, *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        yield Path(out)


def windows_of(text: str, model: str) -> Sequence[torch.Tensor]:
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids
    return tokens[:, : WINDOWS * WINDOW].split(WINDOW, dim=1)


@torch.no_grad()
def in_float32(folder: Path | str) -> torch.nn.Module:
    """So that only the formats' rounding is measured."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model(torch.tensor([[1]]))  # compressed-tensors decodes its weights at the first call.
    return torch.nn.Module.float(model)


@torch.no_grad()
def log_probabilities(model: torch.nn.Module, windows: Sequence[torch.Tensor]) -> torch.Tensor:
    """A row for each token but the last of its window."""
    return torch.cat([model(window).logits[0, :-1].log_softmax(-1) for window in windows])


def perplexity(predicted: torch.Tensor, windows: Sequence[torch.Tensor]) -> float:
    following = torch.cat([window[0, 1:] for window in windows])
    return math.exp(torch.nn.functional.nll_loss(predicted, following))


def versions() -> str:
    return f"Python {platform.python_version()}, transformers {transformers.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    model = parser.parse_args().model
    windows = windows_of(MANUAL, model)
    print(f"{model}, {versions()}")
    print(f"{'format':15}{'target':20}{'MB':>7}{'perplexity':>12}")
    for format, target in CASES:
        with converted(model, "--format", format, "--target", target) as out:
            size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
            score = perplexity(log_probabilities(in_float32(out), windows), windows)
        print(f"{format:15}{target:20}{size / 1e6:7.1f}{score:12.2f}", flush=True)


if __name__ == "__main__":
    main()
