"""Printing. Names come from other people's files, so all text is made plain first."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

Report = dict[str, Any]
MODEL_HELP = "a .safetensors or .npy file, a model folder, or a Hugging Face model id"


def plain(text: str) -> str:
    """The text with control characters spelled out, so that they cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "") -> None:
    print(plain(text))


def remark(kind: str, text: str) -> None:
    try:
        print(f"lowprec: {kind}: {plain(text)}", file=sys.stderr, flush=True)
    except OSError:  # Nobody is listening, as after a hangup.
        discard(sys.stderr)


def show_json(report: Report) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def show_table(rows: Sequence[Sequence[str]], alignment: str) -> None:
    """Print rows in columns. `alignment` has "<" or ">" for each column."""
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


@contextmanager
def progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """A function that advances a bar on standard error, if that is a terminal."""
    scaled = unit == "B"
    with tqdm(
        desc=label, total=total, unit=unit, unit_scale=scaled, leave=False, disable=None
    ) as bar:
        yield bar.update


def open_closed_streams() -> None:
    """Open closed standard streams, or the next file would get their stray output."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            os.open(os.devnull, os.O_RDWR)  # It gets the lowest free number.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None or getattr(sys, name).closed:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115


def discard(stream: TextIO) -> None:
    """Send a failed stream to the null device, or Python would complain of it as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
