"""KL divergence and perplexity after `lowprec convert`: to nearest, searched and calibrated.

    python benchmarks/quality.py [MODEL] [--formats nvfp4 ...] [--roundings search ...]

Needs torch, transformers and compressed-tensors. Two of the texts come with Python, so figures are
comparable only under one version of it.
"""

import argparse
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from perplexity import (
    MANUAL,
    MODEL,
    converted,
    in_float32,
    log_probabilities,
    perplexity,
    versions,
    windows_of,
)

from lowprec.checkpoints.text import BUILT_IN

CALIBRATION_TOKENS = 8192
ROUNDINGS = ("nearest", "search", "calibrate")


def calibration_text(model: str) -> str:
    """The manual's other topics in alphabetical order. Some are parts of the measured ones."""
    others = (" ".join(topics[name].split()) for name in sorted(topics))
    text = " ".join(each for each in others if each[-200:] not in MANUAL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer.decode(tokenizer(text, verbose=False).input_ids[:CALIBRATION_TOKENS])


def measured_texts() -> dict[str, str]:
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(encoding="utf-8")
    return {"manual": MANUAL, "licence": " ".join(licence.split()), "prose": BUILT_IN}


def figures(wanted: torch.Tensor, got: torch.Tensor, windows: Sequence[torch.Tensor]) -> str:
    divergence = (wanted.exp() * (wanted - got)).sum(-1).mean()
    return f"{divergence:12.4f}{perplexity(got, windows):12.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--formats", nargs="+", default=["int4-g64-bf16", "nvfp4", "mxfp4"])
    parser.add_argument("--roundings", nargs="+", choices=ROUNDINGS, default=ROUNDINGS)
    arguments = parser.parse_args()
    model = arguments.model
    texts = {name: windows_of(text, model) for name, text in measured_texts().items()}
    original = in_float32(model)
    wanted = {name: log_probabilities(original, windows) for name, windows in texts.items()}
    del original

    def cell(name: str, got: torch.Tensor) -> str:
        return figures(wanted[name], got, texts[name])

    print(f"{model}, {versions()}")
    print(", ".join(f"{name}: {sum(w.numel() for w in texts[name])} tokens" for name in texts))
    print(f"{'':26}{'seconds':>8}", *(f"{name + ' KL':>12}{'perplexity':>12}" for name in texts))
    print(f"{'original':34}", *(cell(name, wanted[name]) for name in texts), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        text_file = Path(scratch, "calibration.txt")
        text_file.write_text(calibration_text(model), encoding="utf-8")
        options = {"nearest": [], "search": ["--search"], "calibrate": [f"--calibrate={text_file}"]}
        for format in arguments.formats:
            for rounding in arguments.roundings:
                started = time.perf_counter()
                with converted(model, "--format", format, *options[rounding]) as out:
                    seconds = time.perf_counter() - started
                    loaded = in_float32(out)
                    row = [cell(name, log_probabilities(loaded, texts[name])) for name in texts]
                print(f"{format:15}{rounding:11}{seconds:8.0f}", *row, flush=True)


if __name__ == "__main__":
    main()
