"""The functions that `lowprec.checkpoints` exports, and the whole job of `convert`."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from lowprec.checkpoints.advice import plan_with_advice
from lowprec.checkpoints.devices import choose_device
from lowprec.checkpoints.dialects import TARGETS
from lowprec.checkpoints.model import open_model
from lowprec.checkpoints.output import Output
from lowprec.checkpoints.request import Request, name_of, parse_request
from lowprec.core.arguments import check_choice, check_flag
from lowprec.formats import Format

ACTIVATIONS = ("none", "dynamic")
SHARD_SIZE = "5GB"

# Given a number of bytes, a context whose value is told of each number that has been written.
Progress = Callable[[int], AbstractContextManager[Callable[[int], Any]]]


def load(model: str | os.PathLike[str]) -> dict[str, Any]:
    """Read anything that `convert` reads: a file, a model folder or a Hugging Face model id.

    Each quantized weight is one `QuantizedArray` under the name that it would have dense, and the
    other tensors are NumPy arrays.
    """
    opened = open_model(os.fspath(model))
    if opened.location.incomplete:
        raise ValueError(opened.location.incomplete)
    _warn(opened.warnings)
    return {weight.name: weight.read() for weight in opened.weights}


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: Format | str,
    *,
    target: str | None = None,
    activations: str | None = None,
    skip: Iterable[str] = (),
    overrides: Mapping[str, Format | str] | None = None,
    max_shard_size: int | str = SHARD_SIZE,
    dry_run: bool = False,
    force: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """`lowprec convert` as a function. It returns the report that `--json` prints.

    The arguments are the command's options; `overrides` maps each pattern to its format. Each of
    the report's warnings is also raised as a `UserWarning`.
    """
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides is {overrides!r}; it must be a dict of patterns and formats")
    if target is not None:
        check_choice("target", target, TARGETS)
    if activations is not None:
        check_choice("activations", activations, ACTIVATIONS)
    check_flag("dry_run", dry_run)
    check_flag("force", force)
    request = parse_request(format, target, activations, skip, (overrides or {}).items())
    shard_bytes = byte_count(str(max_shard_size))
    report = run(
        os.fspath(model), Path(out), request, shard_bytes, device, dry_run=dry_run, force=force
    )
    _warn(report["warnings"])
    return report


def _warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, stacklevel=3)


def byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMG]?)B?", text.upper())
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 500MB or 5GB")
    return int(float(match[1]) * 1000 ** ["", "K", "M", "G"].index(match[2]))


def run(
    model: str,
    out: Path,
    request: Request,
    shard_bytes: int,
    device_name: str,
    progress: Progress = lambda total: nullcontext(lambda count: None),
    *,
    dry_run: bool,
    force: bool,
) -> dict[str, Any]:
    device = choose_device(device_name)
    conversion = plan_with_advice(open_model(model), request)
    output = Output(conversion, out, force)
    if conversion.model.location.incomplete:
        raise ValueError(conversion.model.location.incomplete)
    if not dry_run:
        with progress(conversion.nbytes) as advance:
            output.write(device, shard_bytes, advance)
    steps = conversion.steps
    return {
        "model": model,
        "out": str(out),
        "format": name_of(conversion.format),
        "target": conversion.target_name,
        "device": device.label,
        "dry_run": dry_run,
        "input_bytes": sum(weight.nbytes for weight in conversion.model.weights),
        "output_bytes": conversion.nbytes,
        "converted": [step.weight.name for step in steps if not step.skipped],
        "overridden": {
            step.weight.name: name_of(step.storage)
            for step in steps
            if not step.skipped and step.storage != conversion.format
        },
        "skipped": {step.weight.name: step.skipped for step in steps if step.skipped},
        "notes": [*conversion.notes, *output.notes],
        "warnings": [*conversion.warnings, *output.warnings],
    }
