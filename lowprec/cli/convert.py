"""Write a model in another format, or refuse if a loader would misread the result."""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

from lowprec.checkpoints import api
from lowprec.checkpoints.dialects import TARGETS
from lowprec.checkpoints.dialects.target import LOADERS
from lowprec.checkpoints.planning.request import parse_request
from lowprec.cli.terminal import MODEL_HELP, Report, progress, say, show_table, size_text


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
        help="compressed-tensors (the default) and hf-fp8 are for transformers and vLLM; "
        "gpt-oss is that model's own MXFP4, and its default; "
        "lowprec takes any format, for lowprec.load",
    )
    add(
        "--for",
        dest="loader",
        choices=LOADERS,
        help="the only loader that the output need be right in (default: none of the target's may "
        "misread it)",
    )
    add(
        "--activations",
        choices=api.ACTIVATIONS,
        help="whether the loader is to quantize activations too (default: none, except in hf-fp8 "
        "and for FP8 experts); nvfp4 then needs --calibrate",
    )
    add("--search", action="store_true", help="give each block the scale with the least error")
    add(
        "--calibrate",
        type=Path,
        metavar="TEXT_FILE",
        help="run the model on this text, and round each weight for the least error in its output "
        "(needs torch and transformers)",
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
        "--override",
        action="append",
        default=[],
        type=_override,
        metavar="PATTERN=FORMAT",
        help="give these weights another format, or ask for a tower or head that would stay dense; "
        "may be repeated, and the last match counts",
    )
    add(
        "--max-shard-size",
        type=_byte_count,
        default=api.SHARD_SIZE,
        metavar="SIZE",
        help="start a new file past this size (default: %(default)s)",
    )
    add("--dry-run", action="store_true", help="check and report, but write nothing")
    add("--force", action="store_true", help="replace a checkpoint that is already at OUT")


def _byte_count(text: str) -> int:
    try:
        return api.byte_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _override(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern or not format:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT, as in down_proj=fp8-row")
    return pattern, format


def run(arguments: argparse.Namespace) -> Report:
    request = parse_request(  # Before a download that a misspelling would waste.
        arguments.format,
        arguments.target,
        arguments.activations,
        arguments.skip,
        arguments.override,
        arguments.search,
        arguments.calibrate,
        arguments.loader,
    )
    return api.run(
        arguments.model,
        arguments.out,
        request,
        arguments.max_shard_size,
        arguments.device,
        lambda total: progress("calibrating" if request.calibrate else "converting", total, "B"),
        dry_run=arguments.dry_run,
        force=arguments.force,
    )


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
    counts = Counter(
        report["overridden"].get(name, report["format"]) for name in report["converted"]
    )
    tensors = " and ".join(f"{count} tensors in {name}" for name, count in counts.items())
    rounding = {
        "searched": ", with searched scales",
        "calibrated": f", calibrated on {report['calibration_tokens']:,} tokens",
    }.get(report["rounding"], "")
    say(
        f"{verb} {report['out']}: {tensors or 'no tensor converted'}"
        f"{target}{rounding}, {size_text(report['input_bytes'])} to "
        f"{size_text(report['output_bytes'])}, on {report['device']}"
    )
