"""Time and peak memory of `lowprec convert` on generated checkpoints of growing size.

    python benchmarks/convert.py [--device cpu] [--sizes 1 10] [--formats nvfp4 ...]

Size 1 has the tensors of SmolLM2-135M; size n has more layers, for n times the bytes. Each
conversion is a fresh process, so its time includes starting Python. Runs on Linux.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
# The child reports its own peak: getrusage would count this process's too, across the fork.
CHILD = """
import pathlib, re, sys, time
from lowprec.cli import main
status = main(sys.argv[1:])
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())
print(time.process_time(), 1024 * int(peak[1]) if peak else "nan")
sys.exit(status)
"""


def generate(folder: Path, size: int) -> None:
    random = np.random.default_rng(0)

    def matrix(shape: tuple[int, int]) -> np.ndarray:
        return (0.02 * random.standard_normal(shape, np.float32)).astype("bfloat16")

    embedding = matrix(EMBEDDING)
    layer = {name: matrix(shape) for name, shape in PROJECTIONS.items()}
    layer_values = sum(weight.size for weight in layer.values())
    layers = round(size * LAYERS + (size - 1) * embedding.size / layer_values)
    tensors = {"model.embed_tokens.weight": embedding}
    for number in range(layers):
        tensors |= {f"model.layers.{number}.{name}.weight": layer[name] for name in layer}
    folder.mkdir()
    lp.save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--formats", nargs="+", default=["int4-g64", "fp8-row", "nvfp4"])
    arguments = parser.parse_args()
    print(f"{'format':10}{'input MB':>10}{'seconds':>9}{'CPU seconds':>13}{'peak MB':>9}  device")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            model, out = Path(scratch, "model"), Path(scratch, "out")
            generate(model, size)
            for format in arguments.formats:
                options = ["--format", format, "--device", arguments.device, "--json"]
                command = [sys.executable, "-c", CHILD, "convert", model, out, *options]
                started = time.perf_counter()
                done = subprocess.run(command, capture_output=True, text=True)
                seconds = time.perf_counter() - started
                if done.returncode:
                    sys.exit(done.stderr)
                text, _, usage = done.stdout.rstrip().rpartition("\n")
                report, (cpu_seconds, peak) = json.loads(text), map(float, usage.split())
                print(
                    f"{format:10}{report['input_bytes'] / 1e6:10.0f}{seconds:9.1f}"
                    f"{cpu_seconds:13.1f}{peak / 1e6:9.0f}  {report['device']}",
                    flush=True,
                )
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
