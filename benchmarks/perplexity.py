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


def perplexity(folder: Path) -> float:
    text = " ".join((topics["execmodel"] + " " + topics["objects"]).split())
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    windows = tokens[0, : WINDOWS * WINDOW].reshape(WINDOWS, 1, WINDOW)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model(windows[0, :, :1])  # compressed-tensors decodes its weights at the first call.
        model = torch.nn.Module.float(model)  # So that only the weights' rounding is measured.
        losses = [model(window, labels=window).loss.item() for window in windows]
    return math.exp(sum(losses) / WINDOWS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    print(f"{model}, Python {platform.python_version()}, transformers {transformers.__version__}")
    print(f"{'format':15}{'target':20}{'MB':>7}{'perplexity':>12}")
    for format, target in CASES:
        with tempfile.TemporaryDirectory() as out:
            command = ["convert", model, out, "--format", format, "--target", target]
            subprocess.run(
                [sys.executable, "-m", "lowprec", *command], check=True, stdout=subprocess.DEVNULL
            )
            size = sum(path.stat().st_size for path in Path(out).glob("*.safetensors"))
            score = perplexity(Path(out))
        print(f"{format:15}{target:20}{size / 1e6:7.1f}{score:12.2f}", flush=True)


if __name__ == "__main__":
    main()
