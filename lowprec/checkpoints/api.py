"""The functions that `lowprec.checkpoints` exports, and the whole job of `convert`."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

from lowprec import registry
from lowprec.checkpoints.devices import Device, choose_device
from lowprec.checkpoints.dialects import TARGETS
from lowprec.checkpoints.notices import needing, warn
from lowprec.checkpoints.planning.advice import plan_with_advice
from lowprec.checkpoints.planning.conversion import Conversion
from lowprec.checkpoints.planning.request import Request, pairs_of, parse_request, storage_name
from lowprec.checkpoints.planning.steps import Stage, Step
from lowprec.checkpoints.reading.model import open_model
from lowprec.checkpoints.text import MOST_CHARACTERS, read_text
from lowprec.checkpoints.writing.output import Output
from lowprec.checkpoints.writing.pipeline import Pipeline
from lowprec.core.arguments import check_choice, check_flag
from lowprec.formats import Format

ACTIVATIONS = ("none", "dynamic")
SHARD_SIZE = "5GB"

# Given a number of bytes, a context whose value is told of each number that has been written.
Progress = Callable[[int], AbstractContextManager[Callable[[int], object]]]


def load(model: str | os.PathLike[str]) -> dict[str, Any]:
    """Read anything that `convert` reads: a file, a model folder or a Hugging Face model id.

    Each quantized weight is one `QuantizedArray` under the name that it would have dense, and the
    other tensors are NumPy arrays.
    """
    opened = open_model(os.fspath(model))
    opened.location.check_complete()
    warn(opened.warnings)
    return {weight.name: weight.read() for weight in opened.weights}


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: Format | str,
    *,
    target: str | None = None,
    loader: str | None = None,
    activations: str | None = None,
    skip: Iterable[str] = (),
    overrides: Mapping[str, Format | str] | None = None,
    search: bool = False,
    calibrate: str | os.PathLike[str] | None = None,
    max_shard_size: int | str = SHARD_SIZE,
    dry_run: bool = False,
    force: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """`lowprec convert` as a function. It returns the report that `--json` prints.

    The arguments are the command's options: `loader` is `--for`, and `overrides` maps each pattern
    to its format. Each of the report's warnings is also raised as a `UserWarning`.
    """
    if target is not None:
        check_choice("target", target, TARGETS)
    if activations is not None:
        check_choice("activations", activations, ACTIVATIONS)
    if not isinstance(calibrate, str | os.PathLike | None):
        raise TypeError(
            f"calibrate is of type {type(calibrate).__name__}; it must be a file's path"
        )
    check_flag("dry_run", dry_run)
    check_flag("force", force)
    text_file = None if calibrate is None else Path(calibrate)
    pairs = pairs_of(overrides)
    request = parse_request(format, target, activations, skip, pairs, search, text_file, loader)
    shard_bytes = byte_count(str(max_shard_size))
    report = run(
        os.fspath(model), Path(out), request, shard_bytes, device, dry_run=dry_run, force=force
    )
    warn(report["warnings"])
    return report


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
    # Before a download that a wrong file or a missing package would waste.
    calibrator_for = _calibration(request.calibrate, device) if request.calibrate else None
    conversion = plan_with_advice(open_model(model), request)
    output = Output(conversion, out, force)
    conversion.model.location.check_complete()
    steps = conversion.steps
    calibrator = None
    if calibrator_for and _has_use_for_calibration(steps, device):
        calibrator = calibrator_for(conversion)
    if not dry_run:
        staging = closing(calibrator.stages()) if calibrator else nullcontext([Stage(steps, {})])
        with progress(conversion.nbytes) as advance, staging as stages:
            output.write(stages, device, shard_bytes, advance)
    parts: list[Any] = [conversion, output, *filter(None, [calibrator])]
    return {
        "model": model,
        "out": str(out),
        "format": storage_name(conversion.format),
        "target": conversion.target_name,
        "device": device.label,
        "dry_run": dry_run,
        "rounding": "calibrated" if calibrator else "searched" if request.search else "nearest",
        "calibration_tokens": calibrator.tokens if calibrator else 0,
        "input_bytes": sum(weight.nbytes for weight in conversion.model.weights),
        "output_bytes": conversion.nbytes,
        "converted": [step.weight.name for step in steps if not step.skipped],
        "overridden": {
            step.weight.name: storage_name(step.storage)
            for step in steps
            if not step.skipped and step.storage != conversion.format
        },
        "skipped": {step.weight.name: step.skipped.text() for step in steps if step.skipped},
        "notes": [note for part in parts for note in part.notes],
        "warnings": [warning for part in parts for warning in part.warnings],
    }


def _has_use_for_calibration(steps: list[Step], device: Device) -> bool:
    pipeline, quantized = Pipeline(device), (step for step in steps if step.target)
    return any(s.needs_input_amax or not device.call(pipeline.keeps_codes, s) for s in quantized)


def _calibration(path: Path, device: Device) -> Callable[[Conversion], Any]:
    text = read_text(path)
    with needing("--calibrate", 'torch "transformers>=5.17"'):
        calibrator = registry.calibrator()
    return lambda conversion: calibrator(conversion, text, len(text) == MOST_CHARACTERS, device)
