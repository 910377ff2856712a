"""Show the size, error and speed of each format on a model's weights."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from lowprec import kernels
from lowprec.checkpoints.comparison import (
    Method,
    Tally,
    generated_weights,
    measure,
    weights_to_compare,
)
from lowprec.checkpoints.devices import choose_device
from lowprec.checkpoints.planning.request import can_search, check_searchable
from lowprec.checkpoints.reading.model import open_model
from lowprec.checkpoints.weight import Value
from lowprec.cli import plot
from lowprec.cli.terminal import MODEL_HELP, Report, progress, say, show_table
from lowprec.formats import Format

_DEFAULT_FORMATS = (
    "int8-row",
    "fp8",
    "fp8-128x128",
    "mxfp8",
    "mxfp6",
    "int4-g64-asym-bf16",
    "int4-g64-bf16",
    "int4",
    "nvfp4",
    "mxfp4",
)
_WORST_TENSORS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help=f"{MODEL_HELP} (default: generated weights)")
    add(
        "--formats",
        nargs="+",
        default=_DEFAULT_FORMATS,
        metavar="NAME",
        help=f"separated by spaces or commas (default: {' '.join(_DEFAULT_FORMATS)})",
    )
    add("--search", action="store_true", help="also show what searching for scales gains")
    add(
        "--plot",
        type=Path,
        metavar="FILE.png",
        help="also draw error against bits per value (needs matplotlib)",
    )


def run(arguments: argparse.Namespace) -> Report:
    names = ",".join(arguments.formats).replace(",", " ").split() or [""]
    formats = list(dict.fromkeys(map(Format.parse, names)))
    methods = [Method(format) for format in formats]
    if arguments.search:
        check_searchable(formats)
        methods += [Method(format, search=True) for format in formats if can_search(format)]
    tallies: dict[Method, dict[str, Tally]] = {method: {} for method in methods}
    device = choose_device(arguments.device)
    if arguments.plot:
        plot.check(arguments.plot)
    readers: dict[str, list[Callable[[], Value]]]
    if arguments.model is None:
        readers, warnings = {name: [x.view] for name, x in generated_weights(device)}, []
    else:
        model = open_model(arguments.model)
        if not (weights := weights_to_compare(model)):
            raise ValueError(f"{arguments.model} holds no floating-point array to compare on")
        readers = {name: [part.read for part in parts] for name, parts in weights.items()}
        warnings = [*model.warnings, *filter(None, [model.location.incomplete])]
        if any(parts[0].format for parts in weights.values()):
            warnings.append("the model is quantized, so errors are against its dequantized values")

    with progress("comparing", sum(map(len, readers.values())), "tensor") as advance:
        for name, reads in readers.items():
            for read in reads:
                for method, tally in device.call(measure, name, read(), methods, device).items():
                    tallies[method][name] = tallies[method].get(name, Tally()) + tally
                advance(1)
    results = {format: _summary(format, tallies[Method(format)]) for format in formats}
    for format, result in results.items():
        searched = tallies.get(Method(format, search=True))
        result["searched"] = _summary(format, searched) if searched else None
    is_fallback = arguments.device == "auto" and not device.is_gpu
    report = {
        "model": arguments.model or "generated weights",
        "device": device.label,
        "why_no_gpu": kernels.why_unavailable(0) if is_fallback else None,
        "tensors": len(readers),
        "values": sum(tally.values for tally in next(iter(tallies.values())).values()),
        "formats": list(results.values()),
        "warnings": warnings,
    }
    if arguments.plot:
        plot.draw(report, arguments.plot)
    return report


def _summary(format: Format, by_tensor: dict[str, Tally]) -> Report:
    def snr(tally: Tally) -> float | None:
        return tally.snr_db if math.isfinite(tally.snr_db) else None  # JSON has no infinity.

    total = sum(by_tensor.values(), Tally())
    gigabytes = (total.input_bytes + total.stored_bytes) / 1e9
    worst = sorted(by_tensor, key=lambda name: by_tensor[name].snr_db)[:_WORST_TENSORS]
    return {
        "format": str(format),
        "bits_per_value": 8 * total.stored_bytes / total.values,
        "snr_db": snr(total),
        "largest_error": total.largest_error,
        "clipped": total.clipped / total.values,
        "flushed": total.flushed / total.values,
        "quantize_gb_per_s": gigabytes / total.quantize_seconds,
        "dequantize_gb_per_s": gigabytes / total.dequantize_seconds,
        "worst": [{"name": name, "snr_db": snr(by_tensor[name])} for name in worst],
    }


def show(report: Report) -> None:
    def snr(item: Report) -> str:
        return "exact" if item["snr_db"] is None else f"{item['snr_db']:.1f}"

    def figures(result: Report) -> list[str]:
        return [
            f"{result['bits_per_value']:.2f}",
            snr(result),
            f"{result['largest_error']:#.3g}",
            f"{result['clipped']:.2%}",
            f"{result['flushed']:.2%}",
            f"{result['quantize_gb_per_s']:.2f}",
            f"{result['dequantize_gb_per_s']:.2f}",
        ]

    say(f"{report['model']}: {report['tensors']} tensors, {report['values']:,} values")
    reason = f" (GPU not used: {report['why_no_gpu']})" if report["why_no_gpu"] else ""
    say(f"Device: {report['device']}{reason}")
    say()
    rows = [
        ["", "bits per", "SNR", "largest", "", "flushed", "quantize", "dequantize"],
        ["format", "value", "dB", "error", "clipped", "to zero", "GB/s", "GB/s"],
    ]
    worst = [["format", "SNR dB", "worst tensors"]]
    for result in report["formats"]:
        rows.append([result["format"], *figures(result)])
        if searched := result["searched"]:
            is_exact = None in (searched["snr_db"], result["snr_db"])
            gain = "" if is_exact else f", {searched['snr_db'] - result['snr_db']:+.1f} dB"
            rows.append([f"  searched{gain}", *figures(searched)])
        # With few tensors, a list of the worst three would be a list of them all.
        shown = result["worst"][: 1 if report["tensors"] <= _WORST_TENSORS else None]
        for place, tensor in enumerate(shown):
            worst.append(["" if place else result["format"], snr(tensor), tensor["name"]])
    show_table(rows, "<>>>>>>>")
    if report["tensors"] > 1:
        say()
        show_table(worst, "<><")
