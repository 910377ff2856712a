"""Draw the main jobs of a run of speed.py, with the peers that it timed.

python benchmarks/chart.py speed.json chart.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

JOBS = [
    *(f"quantize {name}" for name in ("int8-g128", "int4-g128", "fp8-1x128", "fp8-row")),
    *(f"quantize {name}" for name in ("fp8-128x128", "mxfp8", "mxfp6", "mxfp4", "nvfp4 amax")),
    *(f"dequantize {name}" for name in ("int4", "mxfp8", "nvfp4")),
    *(f"both {name}" for name in ("fp8-1x128", "fp8-128x128", "mxfp8", "mxfp4")),
    "quantize mxfp8 columnwise",
    "many fp8 delayed both",
    "fake mxfp4",
    "quantize mxfp4 stochastic",
    "quantize mxfp8 16384x8191",
]
# For a job, the row of the peer that does the same work.
PEERS = {
    "quantize fp8-1x128": "torch.compile: quantize fp8-1x128",
    "quantize fp8-row": "torch.compile: quantize fp8-row",
    "quantize mxfp8": "torchao: quantize mxfp8",
    "quantize mxfp4": "torchao: quantize mxfp4-floor",
    "quantize nvfp4 amax": "torchao: quantize nvfp4",
}
MARKERS = {"torch.compile": ("s", "#009e73"), "torchao": ("D", "#d55e00")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the output of speed.py --json")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.figures.read_text())
    shares = {row["job"]: row["share"] for row in report["large"]}
    jobs = [job for job in JOBS if job in shares]

    figure = Figure(figsize=(8, 6), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.barh(jobs, [shares[job] for job in jobs], 0.7, color="#9ecae9", label="lowprec")
    for job in jobs:
        axes.text(1.04, job, f"{shares[job]:.2f}", va="center", fontsize=9)
    for peer, (marker, colour) in MARKERS.items():
        timed = [job for job in jobs if PEERS.get(job) in shares and PEERS[job].startswith(peer)]
        their_shares = [shares[PEERS[job]] for job in timed]
        axes.scatter(their_shares, timed, marker=marker, c=colour, label=peer, zorder=3)
    axes.axvline(1, color="0.4", linewidth=0.8)
    axes.set(xlim=(0, 1.1), ylim=(len(jobs) - 0.4, -0.6))
    axes.set_xlabel("share of a device-to-device copy's speed (higher is better)")
    axes.set_title(f"16384 × 8192 bfloat16 on {report['gpu']}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
