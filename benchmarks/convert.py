"""Time and peak memory of `lowprec convert` on generated checkpoints.

    python benchmarks/convert.py [--device cpu] [--sizes 1 10] [--formats nvfp4 ...] [--calibrate]

Size 1 has the tensors of SmolLM2-135M; size n has more layers, for n times the bytes. Then come
one layer of fused experts, and one 480 MB matrix, which is compared and requantized. Each command
is a fresh process, so its time includes starting Python. Runs on Linux.

With --calibrate (extra `calibrate`), only the models are converted, on 2,048 random tokens.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import lowprec as lp

EMBEDDING = (49152, 576)
LAYERS = 30
PROJECTIONS = {
    "self_attn.q_proj": (576, 576),
    "self_attn.k_proj": (192, 576),
    "self_attn.v_proj": (192, 576),
    "self_attn.o_proj": (576, 576),
    "mlp.gate_proj": (1536, 576),
    "mlp.up_proj": (1536, 576),
    "mlp.down_proj": (576, 1536),
}
EXPERTS = (256, 2048, 512)  # How many, and their outer and inner sizes.
TOKENS = 2048
LLAMA = {
    "vocab_size": EMBEDDING[0],
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
LARGE = (30000, 8000)
# The child reports its own peak: getrusage would count this process's too, across the fork.
CHILD = """
import pathlib, re, sys, time
from lowprec.cli import main
status = main(sys.argv[1:])
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())
print(time.process_time(), 1024 * int(peak[1]) if peak else "nan")
sys.exit(status)
"""


def matrix(*shape: int) -> np.ndarray:
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return (0.02 * values).astype("bfloat16")


def dense_tensors(size: int) -> dict[str, np.ndarray]:
    embedding, norm = matrix(*EMBEDDING), np.ones(EMBEDDING[1], "bfloat16")
    layer = {name: matrix(*shape) for name, shape in PROJECTIONS.items()}
    layer_values = sum(weight.size for weight in layer.values())
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], norm)
    layers = round(size * LAYERS + (size - 1) * embedding.size / layer_values)
    tensors = {"model.embed_tokens.weight": embedding, "model.norm.weight": norm}
    for number in range(layers):
        tensors |= {f"model.layers.{number}.{name}.weight": layer[name] for name in layer}
    return tensors


def expert_tensors() -> dict[str, np.ndarray]:
    count, hidden, inner = EXPERTS
    shapes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
    return {
        f"model.layers.0.mlp.experts.{name}": np.broadcast_to(matrix(*shape), (count, *shape))
        for name, shape in shapes.items()
    }


@contextmanager
def checkpoint(tensors: dict[str, Any], model_type: str = "llama") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        lp.save(folder / "model.safetensors", tensors)
        layers = sum(name.endswith("q_proj.weight") for name in tensors)
        config = {"model_type": model_type, "dtype": "bfloat16", "num_hidden_layers": layers}
        (folder / "config.json").write_text(json.dumps(config | LLAMA))
        yield folder


def calibration_options(model: Path) -> list[str]:
    """Give the model a tokenizer whose words are numbers, and write a text of them."""
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(n): n for n in range(1000)}, "0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
    text = model.with_name("text.txt")
    text.write_text(" ".join(map(str, np.random.default_rng(0).integers(1000, size=TOKENS))))
    return ["--calibrate", str(text)]


def measure(
    label: str,
    model: Path,
    format: str,
    device: str,
    command: str = "convert",
    more: Sequence[str] = (),
) -> None:
    out = model.with_name("out")
    options = [out, "--format", format, *more] if command == "convert" else ["--formats", format]
    line = [sys.executable, "-c", CHILD, command, model, *options, "--device", device, "--json"]
    started = time.perf_counter()
    done = subprocess.run(line, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    text, _, usage = done.stdout.rstrip().rpartition("\n")
    cpu_seconds, peak = map(float, usage.split())
    size = (model / "model.safetensors").stat().st_size
    print(
        f"{label:15}{format:10}{size / 1e6:10.0f}{seconds:9.1f}{cpu_seconds:13.1f}"
        f"{peak / 1e6:9.0f}  {json.loads(text)['device']}",
        flush=True,
    )
    shutil.rmtree(out, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--formats", nargs="+", default=["int4-g64", "fp8-row", "nvfp4"])
    parser.add_argument("--dense-only", action="store_true", help="leave out the large tensors")
    parser.add_argument("--calibrate", action="store_true", help="calibrate the dense models")
    arguments = parser.parse_args()
    device, formats = arguments.device, arguments.formats
    print(f"{'':15}{'format':10}{'input MB':>10}{'seconds':>9}{'CPU seconds':>13}{'peak MB':>9}")
    for size in arguments.sizes:
        with checkpoint(dense_tensors(size)) as model:
            more = calibration_options(model) if arguments.calibrate else []
            for format in formats:
                measure("calibrated" if more else "dense", model, format, device, more=more)
    if arguments.dense_only or arguments.calibrate:
        return
    with checkpoint(expert_tensors(), "qwen3_5_moe") as model:
        for format in formats:
            measure("fused experts", model, format, device, more=["--for", "vllm"])
    large = matrix(*LARGE)
    with checkpoint({"proj.weight": large}) as model:
        measure("compare", model, formats[-1], device, "compare")
    with checkpoint({"proj.weight": lp.quantize(large, "fp8-row")}) as model:
        measure("from fp8-row", model, formats[-1], device)


if __name__ == "__main__":
    main()
