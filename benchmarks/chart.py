"""Set the main jobs of a run of speed.py beside their strongest known peers.

python benchmarks/chart.py speed.json chart.png

It draws the README's chart.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

RATES = ("tokens/s", "share")  # More of these is better.
TIE = 0.02
# Other parts time some of the same jobs again, under the same names.
PARTS = (
    *("training", "models", "generating", "in_jax", "arrays"),
    *("products", "two_operands", "large", "fused", "host"),
)


class Match(NamedTuple):
    label: str
    job: str
    unit: str
    peer: str
    theirs: str | float  # A job or a column of the same run, or the figure of a separate one.


def _training(label: str, run: str, ours: str, peer: str) -> Match:
    return Match(f"Train {label}", f"train {run} {ours}", "ms", peer, f"train {run} {peer}")


def _model(label: str, run: str, ours: str, peer: str = "bfloat16") -> Match:
    return Match(label, f"{run} {ours}", "ms", peer.split()[0], f"{run} {peer}")


def _generating(label: str, mode: str) -> Match:
    ours, theirs = (f"generate llama-8b {mode} {each}" for each in ("int4", "bfloat16"))
    return Match(f"Generate in int4, {label}", ours, "tokens/s", "bfloat16", theirs)


def _product(label: str, job: str, peer: str, theirs: str | float) -> Match:
    return Match(f"Multiply by {label}", job, "us", peer, theirs)


def _kernel(label: str, job: str, peer: str, theirs: str | float) -> Match:
    return Match(label, job, "share", peer, theirs)


_BLOCKWISE = "fp8-1x128 by fp8-128x128 8192x8192x8192"
MATCHES = [
    _training("2 wide Llama layers, per-tensor FP8", "large compiled", "fp8", "torchao"),
    _training("2 wide Llama layers, FP8 1×128", "large compiled", "fp8-1x128", "torchao"),
    _training("4 narrow layers, CUDA graphs", "small graphs", "fp8-1x128", "bfloat16"),
    _training("4 narrow layers, no graphs", "small compiled", "fp8-1x128", "bfloat16"),
    _model("Train Qwen3-MoE, eager", "train qwen3-moe 16384 eager", "fp8-blockwise"),
    _model("Train Mixtral, compiled", "train mixtral 16384 compiled", "fp8-blockwise"),
    Match(
        "Train MLPs in JAX",
        "jax train fp8-current",
        "ms",
        "jax.numpy FP8",
        "jax train jax.numpy FP8",
    ),
    _model("LoRA on NF4, 512 tokens", "lora llama 512 eager", "nf4"),
    _model("Read a prompt in FP8", "read llama 8192 compiled", "fp8-row", "torchao fp8"),
    _model("Read a prompt in int8", "read llama 8192 compiled", "int8-row", "torchao int8"),
    _generating("compiled loop", "compiled loop"),
    _generating("compiled generate", "compiled generate"),
    _generating("eager", "eager"),
    Match("Run int4 layers in JAX", "jax chain int4", "ms", "bfloat16", "bfloat16 ms"),
    Match(
        "Attend to an FP8 cache", "arrays attention fp8-row full", "us", "bfloat16", "bfloat16 us"
    ),
    _product("int4, 1 token", "int4-bf16 8192x8192 M=1", "Best of four†", 17.8),
    _product("NVFP4, 16 tokens", "nvfp4 8192x8192 M=16", "Best of four†", 20.9),
    _product("int4, 64 tokens", "int4-bf16 8192x8192 M=64", "Best of four†", 25.6),
    _product("int4, 256 tokens", "int4-bf16 8192x8192 M=256", "cuBLAS bfloat16", "cuBLAS us"),
    Match("Multiply blockwise FP8, 8192³", _BLOCKWISE, "cupy us", "DeepGEMM†", 754),
    _kernel("Quantize int4", "quantize int4-g128", "DeepSpeed†", 1.01),
    _kernel(
        "Quantize FP8 1×128",
        "quantize fp8-1x128",
        "torch.compile",
        "torch.compile: quantize fp8-1x128",
    ),
    _kernel("Quantize MXFP8", "quantize mxfp8", "torchao†", 1.0),
    _kernel("Quantize MXFP4", "quantize mxfp4", "GemLite†", 0.64),
    _kernel("Quantize NVFP4, amax given", "quantize nvfp4 amax", "GemLite†", 0.62),
    _kernel("Dequantize MXFP8", "dequantize mxfp8", "torchao†", 0.99),
    _kernel("Dequantize NVFP4", "dequantize nvfp4", "TileKernels†", 0.66),
    _kernel("Both directions, FP8 1×128", "both fp8-1x128", "TransformerEngine†", 0.85),
    _kernel("SwiGLU and FP8 1×128", "silu fp8-1x128", "SGLang†", 1.04),
    _kernel("Residual, RMSNorm and MXFP8", "residual rms_norm mxfp8", "TileKernels†", 1.02),
    _kernel("128 tensors, in a CUDA graph", "many fp8 delayed both", "TransformerEngine†", 0.55),
    Match(
        "128 tensors, eagerly",
        "quantize_many delayed both with out=",
        "us",
        "TransformerEngine†",
        323,
    ),
]


class Outcome(NamedTuple):
    match: Match
    ours: float
    theirs: float

    @property
    def speed_up(self) -> float:
        return self.ours / self.theirs if self.match.unit in RATES else self.theirs / self.ours

    @property
    def colour(self) -> str:
        if abs(self.speed_up - 1) < TIE:
            return "0.6"
        return "#0072b2" if self.speed_up > 1 else "#d55e00"


def outcome_of(match: Match, rows: dict[str, dict]) -> Outcome:
    row, theirs = rows[match.job], match.theirs
    if isinstance(theirs, str):
        theirs = row[theirs] if theirs in row else rows[theirs][match.unit]
    return Outcome(match, row[match.unit], theirs)


def draw(outcomes: list[Outcome], gpu: str, picture: Path) -> None:
    figure = Figure(figsize=(8, 7.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    for each in outcomes:
        label, ratio = each.match.label, each.speed_up
        axes.barh(label, ratio - 1, 0.7, left=1, color=each.colour)
        axes.text(max(ratio, 1) * 1.02, label, f"{ratio:.2f}× {each.match.peer}", va="center")
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.3, 5), ylim=(len(outcomes) - 0.4, -0.6))
    axes.minorticks_off()
    axes.set_xticks([0.5, 1, 2], ["half as fast", "level", "twice as fast"])
    figure.suptitle(f"lowprec against the strongest known peer, on an {gpu}")
    figure.supxlabel("† Timed in a separate run", fontsize="small")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the output of speed.py --json, with all parts")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.figures.read_text())
    rows = {row["job"]: row for part in PARTS for row in report[part]}
    outcomes = [outcome_of(match, rows) for match in MATCHES]
    draw(outcomes, report["gpu"], arguments.picture)


if __name__ == "__main__":
    main()
