"""KL divergence and perplexity of a packed model, with and without quantized activations.

    python benchmarks/activations.py [MODEL]

The texts and the method are those of quality.py.
"""

import argparse

import torch
from perplexity import MODEL, in_float32, log_probabilities, versions, windows_of
from quality import figures, measured_texts

import lowprec.torch as lpt

CASES = {
    "fp8-row": ["dynamic"],
    "fp8-128x128": ["dynamic"],
    "int8-row": ["dynamic", "int8-g32"],
    "int4-g64": ["fp8-row", "int8-row"],
    "mxfp4": ["fp8-row", "dynamic"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    name = parser.parse_args().model
    texts = {title: windows_of(text, name) for title, text in measured_texts().items()}
    original = in_float32(name)
    wanted = [log_probabilities(original, windows) for windows in texts.values()]
    print(f"{name}, {versions()}")
    print(" " * 24, *(f"{title + ' KL':>12}{'perplexity':>12}" for title in texts))
    for format, formats in CASES.items():
        for activations in ("none", *formats):
            model = lpt.from_pretrained(name, format, activations=activations, dtype=torch.float32)
            pairs = zip(wanted, texts.values(), strict=True)
            row = [figures(own, log_probabilities(model, text), text) for own, text in pairs]
            print(f"{format:13}{activations:11}", *row, flush=True)


if __name__ == "__main__":
    main()
