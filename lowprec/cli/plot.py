"""The chart of `lowprec compare`: error against bits per value."""

from pathlib import Path
from typing import Any

from lowprec.checkpoints.notices import needing
from lowprec.cli.terminal import Report, plain
from lowprec.files.atomic import replacing

_SUFFIXES = (".png", ".svg", ".pdf")
# The start of a format's name, its legend entry, colour and marker.
_FAMILIES = (
    ("int", "integer", "#0072b2", "o"),
    ("fp8", "FP8", "#009e73", "s"),
    ("mx", "MX", "#d55e00", "^"),
    ("nvfp4", "NVFP4", "#cc79a7", "D"),
    ("nf4", "NF4", "#e69f00", "v"),
)
_LABEL_HEIGHT = 11  # Points.


def check(path: Path) -> None:
    """Refuse a plot that cannot be made, before the long work and not after it."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot is {path}; it must end in {' or '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot is {path}, but there is no folder {path.parent}")
    with needing("--plot", "matplotlib"):
        import matplotlib  # noqa: F401


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.8), dpi=150, layout="constrained")
    axes = figure.subplots()
    results = {result["format"]: result for result in report["formats"]}
    results |= {f"{name}, searched": r["searched"] for name, r in results.items() if r["searched"]}
    points = {
        name: (result["bits_per_value"], 100 * 10 ** (-result["snr_db"] / 20))
        for name, result in results.items()
        if result["snr_db"] is not None  # No error has no place on a logarithmic axis.
    }
    for prefix, family, colour, marker in _FAMILIES:
        if members := [point for name, point in points.items() if name.startswith(prefix)]:
            axes.scatter(
                *zip(*members, strict=True), c=colour, marker=marker, label=family, zorder=3
            )
    axes.set_title(f"Quantization error: {plain(report['model'])}", parse_math=False, loc="left")
    axes.set_xlabel("bits per value, scales included")
    axes.set_ylabel("RMS error ÷ RMS weight (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    if points:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}%")
        axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}%" if f"{x:e}"[0] in "25" else "")
        axes.margins(y=0.12)
        axes.set_xlim(right=axes.get_xlim()[1] + 0.8)
        axes.grid(which="both", color="0.92")
        axes.legend(loc="upper right", framealpha=1)
        figure.draw_without_rendering()
        _label(axes, points)
    with replacing(path) as staged:
        figure.savefig(staged, format=path.suffix[1:].lower())


def _label(axes: Any, points: dict[str, tuple[float, float]]) -> None:
    """Name each point to its right, moving a name down or up until it covers nothing."""
    from matplotlib.transforms import Bbox

    centres = axes.transData.transform(list(points.values()))
    taken = [Bbox([centre, centre]).padded(6) for centre in centres]
    for name, point in sorted(points.items(), key=lambda item: -item[1][1]):
        label = axes.annotate(
            name, point, (9, 0), textcoords="offset points", va="center", fontsize=9
        )
        label.set_in_layout(False)
        rise = 0
        while label.get_window_extent().count_overlaps(taken):
            rise = -rise if rise < 0 else -rise - _LABEL_HEIGHT
            label.set_position((14, rise))
        taken.append(label.get_window_extent())
        if rise:
            line = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.6, "shrinkB": 4}
            axes.annotate("", point, (14, rise), textcoords="offset points", arrowprops=line)
