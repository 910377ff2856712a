"""Load a model and its conversion with transformers, and say how far apart they are."""

import argparse
from pathlib import Path

from lowprec.checkpoints.notices import needing
from lowprec.cli.terminal import Report, say, show_table

_NAMES_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("original", metavar="ORIGINAL", help="a model folder, or a Hugging Face model id")
    add("converted", metavar="CONVERTED", help="the same, after converting")
    add("--text", type=Path, metavar="FILE", help="text to run them on (default: built-in English)")
    add(
        "--max-kl",
        type=_limit,
        default=1.0,
        metavar="NATS",
        help="fail above this mean KL divergence (default: %(default)s)",
    )
    add("--packed", action="store_true", help="load with lowprec.torch.from_pretrained instead")


def _limit(text: str) -> float:
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number, 0 or more")


def run(arguments: argparse.Namespace) -> Report:
    with needing("verify", "torch transformers compressed-tensors accelerate"):
        from lowprec.torch.hf.verification import verify
    models = arguments.original, arguments.converted
    return verify(*models, arguments.text, arguments.device, arguments.max_kl, arguments.packed)


def show(report: Report) -> None:
    def figure(key: str, spec: str) -> str:
        return "not measured" if report[key] is None else format(report[key], spec)

    def listed(key: str) -> str:
        found = report[key]
        return f"{len(found)}, such as {', '.join(found[:_NAMES_SHOWN])}" if found else "none"

    for note in report["notes"]:
        say(f"Note: {note}")
    worst = f" ({report['worst_weight']})" if report["worst_weight"] else ""
    rows = [
        ["missing weights", listed("missing")],
        ["unexpected weights", listed("unexpected")],
        ["tokens", str(report["tokens"])],
        ["KL divergence", figure("kl_divergence", ".3g")],
        ["top-1 agreement", figure("top1_agreement", ".1%")],
        ["relative error of the output", figure("output_error", ".3g")],
        ["and of the worst weight", figure("weight_error", ".3g") + worst],
    ]
    show_table(rows, "<<")
    say()
    verdict = "fails" if report["failures"] else "passes"
    say(f"{report['converted']} {verdict} against {report['original']}, on {report['device']}")
