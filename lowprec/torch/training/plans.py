"""From a layer's settings to the texts of its stages.

Settings are words, which is how they cross into a compiled graph. The formats of x, w and dy come
first, and then any of these:

| Word                | Meaning                                                         |
|---------------------|-----------------------------------------------------------------|
| `hadamard=16`       | The columns of x and dy are rotated.                            |
| `stochastic`        | The state has a `dy.draw`.                                      |
| `rank=3/8/GROUP`    | A place in a group, which has a part in choosing the noise.     |
| `alike=GROUP`       | Its ranks do the same work, so they take the same noise.        |
| `delayed`           | The state has a `multiplier` and a `history` for each matrix.   |
| `starting`          | Delayed scales may be unset, so ranks still share each amax.    |
| `usual`             | The step is not overdue, so the weight is taken to be the same. |
| `x=NAME`            | The ranks of that process group share the amax of x.            |
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec.core import dtypes
from lowprec.formats import Format
from lowprec.torch.training.outlines import AXES, DENSE, text_of

MATRICES = ("x", "w", "dy")


class Source(NamedTuple):
    """One listing of a matrix among a stage's inputs, and the operands that follow it."""

    words: list[str]
    sides: list[str]
    format: str
    is_measured: bool = False  # Whether its amax is found before the stage.
    groups: Sequence[str] = ()
    hadamard: int = 0
    state: Sequence[str] = ()


class Plan(NamedTuple):
    shared: str | None  # In a graph x is cast apart, so that layers with one input can share it.
    rowwise: int  # How many of that stage's outputs the next one takes.
    forward: str
    backward: str
    sources: dict[str, list[Source]]  # Of each matrix that comes with more than itself.
    recorded: tuple[list[str], list[str]]  # The history for each amax, forward and backward.
    checks_weight: bool  # Whether it looks for a change of the weight within a step.
    saves_x: bool = False  # As it is, like the next.
    saves_w: bool = False
    needs_dx: bool = False
    needs_dw: bool = False
    gated: str = ""  # The format of x, where a graph may cast it from a gate's factors.


def _noise_index(settings: Sequence[str]) -> int:
    index = 0
    for place in _values(settings, "rank"):
        rank, size, group = place.split("/", 2)
        if group not in _values(settings, "alike"):
            index = index * int(size) + int(rank)
    return index


def _values(settings: Sequence[str], key: str) -> list[str]:
    pairs = [word.partition("=") for word in settings[len(MATRICES) :]]
    return list(dict.fromkeys(value for name, _, value in pairs if name == key))


def _sources(
    settings: Sequence[str], matrix: str, sides: list[str], in_graph: bool
) -> list[Source]:
    name = settings[MATRICES.index(matrix)]
    if name == DENSE:
        return [Source([f"{matrix}={DENSE}"], [], DENSE)]
    formats = dict.fromkeys(AXES, Format.parse(name))
    for length in _values(settings, "hadamard") * (matrix != "w"):
        formats["columns"] = dataclasses.replace(formats["rows"], hadamard=int(length))  # type: ignore[call-arg]
    state = ["multiplier"] * ("delayed" in settings)
    may_measure = formats["rows"]._scheme.needs_tensor_amax and not state
    groups = _values(settings, matrix) * (may_measure or "starting" in settings)
    state += ["draw"] * (matrix == "dy" and "stochastic" in settings)
    # Each direction of a rotated format has its own amax.
    is_split = formats["rows"] != formats["columns"] or (groups and formats["rows"].hadamard)
    listings = {matrix: sides}
    if is_split:
        listings = {matrix + "2" * (side == "columns"): [side] for side in sides}
    sources = []
    for source, own in listings.items():
        format = formats[own[0]]
        run = format.hadamard or 0
        is_measured = bool(groups) or (may_measure and in_graph and not run)
        words = [f"{source}={format}", *[f"{source}.{n}" for n in ["amax"] * is_measured + state]]
        keys = [f"{matrix}.{operand}" for operand in state]
        sources.append(Source(words, own, str(format), is_measured, groups, run, keys))
    return sources


def _words(sources: list[Source]) -> list[str]:
    return [word for source in sources for word in source.words]


def _arrays(matrix: str, side: str, sources: list[Source]) -> list[str]:
    return [f"{matrix}.{side}={source.format}" for source in sources if side in source.sides]


def _histories(*sources: Source) -> list[str]:
    keys = [key for source in sources for key in source.state if key.endswith("multiplier")]
    return [key.replace("multiplier", "history") for key in keys]


def _unusual(sources: dict[str, list[Source]]) -> dict[str, list[Source]]:
    return {matrix: own for matrix, own in sources.items() if len(_words(own)) > 1}


@functools.cache
def plan_weight(settings: tuple[str, ...]) -> Plan:
    """A forward stage that only casts the weight, both ways."""
    w = _sources(settings, "w", [*AXES], False)
    text = text_of(_words(w), ["w.rows", "w.columns"])
    return Plan(None, 0, text, "", _unusual({"w": w}), (_histories(*w), []), True)


@functools.cache
def plan_layer(
    settings: tuple[str, ...],
    dtype: Any,
    needs_dx: bool,
    needs_dw: bool,
    in_graph: bool,
    is_weight_cast: bool,
) -> Plan:
    """Eagerly the weight's transpose is saved quantized, which spares the host a launch.

    A graph saves the weight itself, which takes no memory.
    """
    text = functools.partial(text_of, dtype=dtypes.float_name(dtype))
    x = _sources(settings, "x", ["rows", *["columns"] * needs_dw], in_graph)
    w = _sources(settings, "w", ["rows", *["columns"] * needs_dx], in_graph)
    sides = ["rows"] * needs_dx + ["columns"] * needs_dw
    dy = _sources(settings, "dy", sides, in_graph) if sides else []
    is_x_dense = settings[0] == DENSE
    saves_w = needs_dx and (settings[1] == DENSE or (in_graph and not is_weight_cast))
    saves_x = needs_dw and is_x_dense
    x_kept = ["x.columns"] * (needs_dw and not saves_x)
    w_kept = ["w.columns"] * (needs_dx and not saves_w and not is_weight_cast)
    x_saved = _words(x) if saves_x else _arrays("x", "columns", x)
    w_saved = _words(w) if saves_w else _arrays("w", "columns", w)
    # Beside its arrays, a weight that was cast already gives only its shape.
    w_taken = [f"w={settings[1]}", *_arrays("w", "rows", w)] if is_weight_cast else _words(w)
    shared, forward = None, text(_words(x) + w_taken, ["y", *x_kept, *w_kept])
    if in_graph and not is_x_dense:
        shared = text(_words(x), ["x.rows", *x_kept])
        forward = text(_arrays("x", "rows", x) + w_taken, ["y"])
    rank = [f"rank={_noise_index(settings)}"] * ("stochastic" in settings)
    return Plan(
        shared,
        len(Format.parse(settings[0])._scheme.field_names) if shared else 0,
        forward,
        text(_words(dy) + x_saved + w_saved + rank, ["dx"] * needs_dx + ["dw"] * needs_dw),
        _unusual({"x": x, "w": w, "dy": dy}),
        (_histories(*x, *w * (not is_weight_cast)), _histories(*dy, *w * saves_w)),
        "usual" not in settings,
        saves_x,
        saves_w,
        needs_dx,
        needs_dw,
        x[0].format if shared and needs_dw and len(_words(x)) == 1 else "",
    )
