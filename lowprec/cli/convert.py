"""Write a model in another format, as a checkpoint that its loader opens unedited."""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from lowprec.checkpoints.conversion import Conversion, plan_dequantizing, plan_quantizing
from lowprec.checkpoints.devices import choose_device
from lowprec.checkpoints.dialects import TARGETS
from lowprec.checkpoints.model import open_model
from lowprec.checkpoints.output import check_output, write_output
from lowprec.cli.terminal import MODEL_HELP, Report, progress, say, show_table, size_text
from lowprec.formats import Format

_DENSE_FORMATS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add(
        "out",
        metavar="OUT",
        type=Path,
        help="the folder to write; or a .safetensors file, for the lowprec target or bf16",
    )
    add(
        "--format",
        required=True,
        metavar="NAME",
        help="such as int4-g64, int4-asym, int8-row, fp8-128x128, mxfp4 or nvfp4; "
        "bf16, fp16 and fp32 dequantize",
    )
    add(
        "--target",
        choices=TARGETS,
        default="compressed-tensors",
        help="compressed-tensors (the default) and hf-fp8 are for transformers and vLLM; "
        "lowprec takes any format, for lowprec.load",
    )
    add(
        "--activations",
        choices=("none", "dynamic"),
        help="whether the loader is to quantize activations too (default: none, except in hf-fp8)",
    )
    add(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="also leave these dense: part of a name (down_proj, 'layers.0.*') or re:REGEX; "
        "may be repeated",
    )
    add(
        "--max-shard-size",
        type=_byte_count,
        default="5GB",
        metavar="SIZE",
        help="start a new file past this size (default: %(default)s)",
    )
    add("--dry-run", action="store_true", help="check and report, but write nothing")
    add("--force", action="store_true", help="replace a checkpoint that is already at OUT")


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMG]?)B?", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 5GB")
    return int(float(match[1]) * 1000 ** ["", "K", "M", "G"].index(match[2]))


def _plan(arguments: argparse.Namespace) -> Conversion:
    if dtype := _DENSE_FORMATS.get(arguments.format.lower()):
        if arguments.activations == "dynamic":
            raise ValueError(f"--format {arguments.format} is dense; drop --activations")
        return plan_dequantizing(open_model(arguments.model), dtype, arguments.skip)
    format = Format.parse(arguments.format)  # Before a download that a misspelling would waste.
    model = open_model(arguments.model)
    return plan_quantizing(model, format, arguments.target, arguments.activations, arguments.skip)


def run(arguments: argparse.Namespace) -> Report:
    device, conversion = choose_device(arguments.device), _plan(arguments)
    target, steps = conversion.target, conversion.steps
    input_bytes = sum(step.weight.nbytes for step in steps)
    check_output(conversion, arguments.out, arguments.force)
    if not arguments.dry_run:
        with progress("converting", input_bytes, "B") as bar:
            write_output(conversion, arguments.out, device, arguments.max_shard_size, bar.update)
    return {
        "model": arguments.model,
        "out": str(arguments.out),
        "format": str(target.format) if target else arguments.format.lower(),
        "target": arguments.target if target else None,
        "device": device.label,
        "dry_run": arguments.dry_run,
        "input_bytes": input_bytes,
        "output_bytes": conversion.nbytes,
        "converted": [step.weight.name for step in steps if not step.skipped],
        "skipped": {step.weight.name: step.skipped for step in steps if step.skipped},
        "notes": target.notes if target else [],
        "warnings": conversion.warnings,
    }


def show(report: Report) -> None:
    for note in report["notes"]:
        say(f"Note: {note}")
    by_reason = defaultdict(list)
    for name, reason in report["skipped"].items():
        by_reason[reason].append(name)
    if by_reason:
        rows = [[reason, str(len(names)), names[0]] for reason, names in by_reason.items()]
        show_table([["left alone", "tensors", "such as"], *rows], "<><")
        say()
    verb = "Would write" if report["dry_run"] else "Wrote"
    target = f" ({report['target']})" if report["target"] else ""
    say(
        f"{verb} {report['out']}: {len(report['converted'])} tensors in {report['format']}"
        f"{target}, {size_text(report['input_bytes'])} to {size_text(report['output_bytes'])}, "
        f"on {report['device']}"
    )
