"""Quantizing a list of tensors. The list is prepared as a whole, so little is done for each."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter, iadd, itemgetter
from typing import Any, NamedTuple

from lowprec import dispatch, interop
from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.placement import Placement
from lowprec.arrays.quantized import QuantizedArray, wrap
from lowprec.arrays.state import DelayedScaling, Fresh, unbind
from lowprec.core.arguments import check_flag
from lowprec.core.layout import View
from lowprec.core.types import Array
from lowprec.dispatch import SIGNATURES, Call, prepared
from lowprec.formats import as_format
from lowprec.interop import Framework, in_graph
from lowprec.ops import outputs
from lowprec.ops.casts import BOTH, check_noop, plan_cast
from lowprec.ops.options import (
    NO_OPERANDS,
    FormatLike,
    Operands,
    Options,
    Seed,
    both_axes,
    one_axis,
    plain_format,
    read_operands,
)

_Columns = list[Sequence[Array]]  # For each operand, the array of every tensor.
_ARRAYS = attrgetter("_arrays")
_DEVICE = itemgetter(View._fields.index("device"))


@in_graph
def quantize_many(
    xs: Iterable[Array],
    formats: FormatLike | Iterable[FormatLike],
    *,
    both: bool = False,
    axis: int | None = None,
    scale_layout: str = "compact",
    batch_dims: int = 0,
    amax: Iterable[float | Array | None] | None = None,
    search: bool = False,
    importance: Iterable[Array | None] | None = None,
    scale: Iterable[Array | None] | None = None,
    offset: Iterable[Array | None] | None = None,
    rounding: str = "nearest",
    seed: Seed | None = None,
    out: Iterable[QuantizedArray | QuantizedPair] | None = None,
    noop: bool | Array | None = None,
) -> list[Any]:
    """Quantize several arrays in a few launches, and return a list of quantized arrays.

    Arrays that are alike share a launch. In JAX it makes one call for each array.

    `formats` is one format, or one for each array. With `both`, the list holds pairs, as from
    `quantize_both`. `amax`, `importance`, `scale` and `offset` are lists with an entry for each
    array, in which None gives the default. `out` is a list with a different quantized array or pair
    for each. The other options are those of `quantize`.
    """
    check_flag("both", both)
    if both:
        both_axes(axis)
    axes = BOTH if both else (-1 if axis is None else one_axis(axis),)
    xs = _listed(xs, "xs")
    if isinstance(formats, str) or not isinstance(formats, Iterable):
        as_format(plain_format(formats))  # So that even an empty list refuses a bad one.
        formats = [formats]
    else:
        formats = _listed(formats, "formats", len(xs))
    given = {"amax": amax, "importance": importance, "scale": scale, "offset": offset}
    own = {name: _listed(each, name, len(xs)) for name, each in given.items() if each is not None}
    out = None if out is None else _listed(out, "out", len(xs))
    options = Options(scale_layout, None, rounding, seed, noop, batch_dims, search)
    fresh: Fresh = []
    try:
        return _quantize_many(xs, formats, axes, options, own, out, fresh)
    except Exception:
        unbind(fresh)
        raise


def _listed(items: object, argument: str, count: int | None = None) -> list[Any]:
    if not isinstance(items, Iterable) or hasattr(items, "shape"):
        raise TypeError(f"{argument} is of type {type(items).__name__}; it must be a list")
    items = list(items)
    if count is not None and len(items) != count:
        raise ValueError(
            f"{argument} has {len(items)} entries; it needs {count}, one for each of xs"
        )
    return items


class _Group(NamedTuple):
    """The tensors of one framework and device, which share a call."""

    framework: Framework
    indices: list[int]
    placements: list[Placement]  # Of all their results in turn.
    call: Call

    def own(self, items: Sequence[Any]) -> Sequence[Any]:
        return items if len(items) == len(self.indices) else [items[n] for n in self.indices]


def _each(function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
    """`map`, whose errors say which tensor they are about."""
    results: list[Any] = []
    try:
        for arguments in zip(*columns, strict=False):
            results.append(function(*arguments))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"xs[{len(results)}]: {error}") from error
    return results


@functools.lru_cache(SIGNATURES)
def _first_equal(placements: tuple[Placement, ...]) -> tuple[Placement, ...]:
    """So that `out` from another call is seen to fit by identity, which is quicker."""
    return placements


@prepared
def _prepare(
    frameworks: tuple[Framework, ...],
    views: tuple[tuple, ...],
    *settings: tuple[Any, ...],
) -> tuple[list[_Group], list[tuple[Placement, ...]]]:
    """Each of `settings` is an argument of `plan_cast`: one for all tensors, or one for each."""
    described = [View(*view) for view in views]
    columns = [column * (len(views) // len(column)) for column in settings]
    casts = _each(plan_cast, frameworks, described, *columns)
    if not frameworks[0].is_traced:
        casts = [cast._replace(placements=_first_equal(cast.placements)) for cast in casts]
    homes: dict[tuple[str, int], list[int]] = {}
    for index, view in enumerate(described):
        homes.setdefault((frameworks[index].name, view.device), []).append(index)
    groups = []
    for (_, device), indices in homes.items():
        framework, requests = frameworks[indices[0]], [casts[index].request for index in indices]
        placements = [placement for index in indices for placement in casts[index].placements]
        call = dispatch.prepare(framework, device, requests, indices)
        groups.append(_Group(framework, indices, placements, call))
    return groups, [cast.placements for cast in casts]


def _describe(xs: list[Array]) -> tuple[tuple[Framework, ...], Sequence[Any], tuple[tuple, ...]]:
    if (framework := interop.common_framework(xs)) is not None:
        try:
            return (framework,) * len(xs), xs, tuple(framework.describe_all(xs))
        except TypeError:
            pass  # The slow way says which one it is.
    adopted = _each(interop.adopt, xs)
    views = _each(lambda pair: pair[0].describe(pair[1]), adopted)
    return tuple([pair[0] for pair in adopted]), [pair[1] for pair in adopted], tuple(views)


def _setting(column: Sequence[Any]) -> tuple[Any, ...]:
    """One entry if all are equal, which is quicker to look up."""
    return tuple(column[:1] if column.count(column[0]) == len(column) else column)


def _plain_formats(formats: list[FormatLike]) -> tuple[Any, ...]:
    if {*map(type, formats)} == {DelayedScaling}:
        return _setting([each._format for each in formats])  # type: ignore[union-attr]
    return _setting(_each(plain_format, formats))


def _halves(out: list[Any]) -> tuple[list[Any], tuple[tuple[int, ...], ...]]:
    """The results in each pair, and their axes."""
    if {*map(type, out)} == {QuantizedPair}:
        halves = [pair._halves for pair in out]
        if not [None for rows, columns in halves if rows is None or columns is None]:
            return halves, (BOTH,)
    halves = _each(outputs.kept_halves, out)
    return halves, _setting([tuple([q.axis for q in own]) for own in halves])


def _out_arrays(group: _Group, outs: list[Any], placements: Sequence[Any], both: bool) -> list[Any]:
    """Unless the group's results are known to fit, every one of `outs` is checked."""
    results = group.own(outs)
    results = functools.reduce(iadd, results, []) if both else results
    known = [q._placement for q in results if type(q) is QuantizedArray and q._is_writable]
    if not group.framework.mutable or known != group.placements:

        def check(out: Any, wanted: Sequence[Placement]) -> None:
            for result, placement in zip(out if both else [out], wanted, strict=True):
                outputs.result_arrays(result, placement)

        _each(check, outs, placements)
    return functools.reduce(iadd, map(_ARRAYS, results), [])


def _operands_like(first: Operands, scalings: list[Any], count: int) -> _Columns:
    """Those of delayed casts that differ from the first only in their state; otherwise none."""
    if len(scalings) < count or {*map(type, scalings)} != {DelayedScaling}:
        return []
    if len(states := scalings[0]._arrays_alike(scalings, bool(first.numbers))) < count:
        return []
    return [*zip(*states, strict=True), *([shared] * count for shared in first.arrays[2:])]


def _quantize_many(
    given_xs: list[Array],
    formats: list[FormatLike],
    axes: tuple[int, ...],
    options: Options,
    own_options: dict[str, list[Any]],
    out: list[Any] | None,
    fresh: Fresh,
) -> list[Any]:
    """`formats` has one entry, or one for each of xs as all `own_options` have."""
    has_options, count, both = options.check(), len(given_xs), axes == BOTH
    if not count:
        return []
    frameworks, xs, views = _describe(given_xs)
    check_noop(options, frameworks[0], out)

    def read(index: int) -> Any:
        own = options
        if own_options:
            own = options.changed({name: values[index] for name, values in own_options.items()})
        format, view = formats[index % len(formats)], View(*views[index])
        return read_operands(own, format, frameworks[index], view, axes, index, fresh)

    operands, columns = [NO_OPERANDS], _Columns()
    if has_options or own_options or DelayedScaling in map(type, formats):
        operands = _each(read, [0])
        is_one_call = frameworks.count(frameworks[0]) == count and len({*map(_DEVICE, views)}) == 1
        is_shared = is_one_call and not own_options and options.seed is None
        if count == 1:
            columns = [[array] for array in operands[0].arrays]
        elif not (is_shared and (columns := _operands_like(operands[0], formats, count))):
            operands = _each(read, range(count))
    outs, kept = _halves(out) if both and out else (out, (axes,))
    groups, placements = _prepare[frameworks[0].is_traced](
        frameworks,
        views,
        _plain_formats(formats),
        kept,
        (options.scale_layout,),
        _setting([each.given for each in operands]),
        (None,),
        (options.batch_dims,),
        (options.search,),
    )

    runs = []
    for group in groups:
        targets = _out_arrays(group, outs, placements, both) if outs else None
        if len(operands) == 1:
            inputs = list(chain.from_iterable(zip(group.own(xs), *columns, strict=True)))
            numbers, is_skipped = [*operands[0].numbers] * count, operands[0].is_skipped
        else:
            inputs = [array for n in group.indices for array in (xs[n], *operands[n].arrays)]
            numbers = [number for n in group.indices for number in operands[n].numbers]
            is_skipped = operands[group.indices[0]].is_skipped
        if not is_skipped:
            runs.append((group, inputs, targets, numbers))
    for group, inputs, targets, _ in runs[1:]:
        group.call.check(inputs, targets)

    made: list[Any] = out or [None] * count
    for group, inputs, targets, numbers in runs:
        arrays = group.call.run(inputs, targets, numbers)
        if out is None:
            new: list[Any] = wrap(group.placements, arrays)
            new = list(map(QuantizedPair._wrap, new[::2], new[1::2])) if both else new
            for index, result in zip(group.indices, new, strict=True):
                made[index] = result
    return made
