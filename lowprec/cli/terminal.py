"""Printing. Names come from other people's files, so all text is made plain first."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

Report = dict[str, Any]
MODEL_HELP = "a .safetensors or .npy file, a model folder, or a Hugging Face model id"


def plain(text: str) -> str:
    """With control characters spelled out, so that they cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "") -> None:
    print(plain(text))


def remark(kind: str, text: str) -> None:
    print(f"lowprec: {kind}: {plain(text)}", file=sys.stderr)


def show_json(report: Report) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def show_table(rows: Sequence[Sequence[str]], alignment: str) -> None:
    """`alignment` has "<" or ">" for each column."""
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignment, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def size_text(nbytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def progress(label: str, total: int, unit: str) -> tqdm:
    """A bar on standard error, if that is a terminal."""
    return tqdm(
        desc=label, total=total, unit=unit, unit_scale=unit == "B", leave=False, disable=None
    )
