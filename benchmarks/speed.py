"""Time every job against a copy, beside torchao and torch.compile where they are installed.

python benchmarks/speed.py [PART ...] [--match TEXT] [--json FILE]
"""

import argparse
import importlib
import json
import multiprocessing
import platform
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import lowprec as lp
from lowprec import kernels

PARTS = (
    "large",
    "h200",
    "sweep",
    "accurate",
    "fused",
    "products",
    "one_operand",
    "two_operands",
    "host",
    "cpu",
    "arrays",
    "linear",
    "training",
    "recipes",
    "generating",
    "models",
    "in_jax",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--match", default="", help="only jobs that match this regular expression")
    parser.add_argument("--no-peers", action="store_true", help="time lowprec alone")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")

    no_gpu = kernels.why_unavailable()
    report: dict = {
        "lowprec": lp.__version__,
        "python": platform.python_version(),
        "gpu": None if no_gpu else kernels.device_name(0),
    }
    print(f"GPU: {report['gpu'] or f'not used, because {no_gpu}'}")
    for part in arguments.parts or PARTS:
        if no_gpu and part not in ("cpu", "arrays"):
            continue
        print(f"\n== {part}", flush=True)
        # In a process of its own, so that no part finds the GPU's memory held by an earlier one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(run, part, arguments.match, not arguments.no_peers).result()
        if rows is not None:
            report[f"{part} again" if part in report else part] = rows
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1))


def run(part: str, match: str, with_peers: bool) -> list[dict] | None:
    """The part's rows, each printed as it comes; None if it needs a package that is missing."""
    try:
        module = importlib.import_module(f"parts.{part}")
    except ModuleNotFoundError as error:
        print(f"skipped: {error}", flush=True)
        return None
    rows = []
    for row in module.rows(re.compile(match).search, with_peers):
        rows.append(row)
        print(describe(row), flush=True)
    return rows


def describe(row: dict) -> str:
    figures = (
        f"{key} {value:.{3 if value < 10 else 1}f}"
        if isinstance(value, float)
        else f"{key} {value}"
        for key, value in row.items()
        if key not in ("job", "met")
    )
    return f"{row['job']:<46} {'  '.join(figures)}{'' if row.get('met', True) else '  MISSED'}"


if __name__ == "__main__":
    main()
