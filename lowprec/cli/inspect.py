"""List a model's tensors with their formats and sizes."""

import argparse

from lowprec.checkpoints.devices import choose_device
from lowprec.checkpoints.reading.model import open_model
from lowprec.checkpoints.weight import Weight
from lowprec.cli.terminal import MODEL_HELP, Report, say, show_table, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)


def run(arguments: argparse.Namespace) -> Report:
    if arguments.device != "auto":
        choose_device(arguments.device)  # Headers need no device, but a wrong one is still wrong.
    model = open_model(arguments.model)
    return {
        "model": arguments.model,
        "values": sum(weight.size for weight in model.weights),
        "bytes": sum(weight.nbytes for weight in model.weights),
        "tensors": [
            {
                "name": weight.name,
                "format": _storage(weight),
                "shape": weight.shape,
                "bytes": weight.nbytes,
            }
            for weight in model.weights
        ],
        "warnings": [*model.warnings, *filter(None, [model.location.incomplete])],
    }


def show(report: Report) -> None:
    rows = [
        [tensor["name"], tensor["format"], str(list(tensor["shape"])), size_text(tensor["bytes"])]
        for tensor in report["tensors"]
    ]
    show_table([["tensor", "format", "shape", "size"], *rows], "<<<>")
    say()
    say(f"{len(rows)} tensors, {report['values']:,} values, {size_text(report['bytes'])}")


def _storage(weight: Weight) -> str:
    name = str(weight.codes.format or weight.dtype)
    return f"{name}, reordered" if weight.reordered else name
