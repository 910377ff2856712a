"""Which casts and products a linear layer runs in each pass, and what it saves between them.

A layer's configuration and its passes cross into PyTorch's operators as text. The text is also the
key of each cache, since a string keeps its hash.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lowprec.core import dtypes
from lowprec.core.text import from_text, has_text, to_text
from lowprec.formats import Format
from lowprec.formats.recipes import ROLES, Recipe
from lowprec.interop.torch.internals import constant_while_compiling

Groups = tuple[str, ...]  # The names of process groups.
Ranks = tuple[tuple[str, int, int], ...]  # A group, this process's rank in it, and its size.

# y = x·wᵀ, dx = dy·w and dw = dyᵀ·x. Each factor has its blocks along the axis that is summed.
GEMMS = {
    "fprop": ("input.rows", "weight.rows"),
    "dgrad": ("gradient.rows", "weight.columns"),
    "wgrad": ("gradient.columns", "input.columns"),
}
_PARTNERS = {**dict(GEMMS.values()), **{b: a for a, b in GEMMS.values()}}
AXES = {"rows": -1, "columns": -2}


@has_text
@dataclass(frozen=True)
class LinearConfig:
    """How a layer casts in one call. A tuple of three is for the input, weight and gradient."""

    formats: tuple[tuple[str, ...], ...]  # Along rows and along columns; none for a dense matrix.
    is_stochastic: bool = False
    ranks: Ranks = ()  # They choose this rank's noise.
    is_delayed: bool = False
    amax_groups: tuple[Groups, ...] = ((), (), ())  # Their ranks share each cast's amax.
    replicas: Groups = ()  # Their ranks do the same work, so they must draw the same noise.


def config_text(recipe: Recipe, ranks: Ranks = ()) -> str:
    pairs = [(getattr(recipe, role), recipe._column_format(role)) for role in ROLES]
    formats = tuple([tuple(map(str, filter(None, pair))) for pair in pairs])
    return to_text(LinearConfig(formats, recipe.stochastic, ranks if recipe.stochastic else ()))


@constant_while_compiling
def changed(text: str, **changes: object) -> str:
    """`dataclasses.replace` for a text. Dynamo would look inside a cache, so this wraps one."""
    return _changed(text, **changes)


@functools.cache
def _changed(text: str, **changes: object) -> str:
    return to_text(replace(from_text(text), **changes))


@has_text
@dataclass(frozen=True)
class GemmInput:
    """A matrix that a pass takes, and the factors that it gives.

    It comes as the arrays of one quantized factor, or as itself followed by its cast's `operands`.
    """

    role: str
    format: str | None  # None for a matrix that is multiplied as it is.
    sides: tuple[str, ...]
    is_quantized: bool = False
    has_amax: bool = False  # Whether its amax is found before the pass, among `amax_groups`.
    is_delayed: bool = False
    is_stochastic: bool = False
    amax_groups: Groups = ()
    hadamard: int | None = None  # That of the format.

    @property
    def factors(self) -> list[str]:
        return [f"{self.role}.{side}" for side in self.sides]

    @property
    def operands(self) -> list[str]:
        given = {"amax": self.has_amax, "multiplier": self.is_delayed, "draw": self.is_stochastic}
        return [name for name, is_given in given.items() if is_given]

    @property
    def tensor_count(self) -> int:
        if self.is_quantized and self.format:
            return len(Format.parse(self.format)._scheme.field_names)
        return 1 + len(self.operands)


GemmInputs = tuple[GemmInput, ...]


@has_text
@dataclass(frozen=True)
class LinearPass:
    """Casts in one call, and then products. It changes none of its inputs.

    Its outputs are the products, then the arrays of each cast factor that no product uses, and then
    the amax that each delayed cast found.
    """

    inputs: GemmInputs
    gemms: tuple[str, ...] = ()
    dtype: str = "float32"  # Of the products.
    noise_index: int = 0  # It gives each rank its own noise from one draw.

    def spans(self) -> Iterator[tuple[GemmInput, slice]]:
        """Each input, and where its tensors are among those of the pass."""
        end = 0
        for each in self.inputs:
            yield each, slice(end, end := end + each.tensor_count)

    def kept(self) -> dict[str, Format]:
        """The factors that are cast for the caller to keep."""
        used = [factor for gemm in self.gemms for factor in GEMMS[gemm]]
        formats = {factor: each.format for each in self.inputs for factor in each.factors}
        return {f: Format.parse(name) for f, name in formats.items() if name and f not in used}

    def factor_shapes(self, shapes: Sequence[Any]) -> dict[str, tuple[Any, Any]]:
        """With the summed axis last, from the shapes of the tensors. Sizes may be symbolic."""
        dense, rows = {}, {}
        for each, span in self.spans():
            m, n = shapes[span.start]
            if each.is_quantized:  # Its codes may be packed, so its partner gives their count.
                rows[each.factors[0]] = m
            else:
                dense.update({f"{each.role}.rows": (m, n), f"{each.role}.columns": (n, m)})
        return dense | {f: (m, dense[_PARTNERS[f]][1]) for f, m in rows.items() if f not in dense}


class LayerPlan:
    """The texts of a layer's passes, for one kind of call.

    Eagerly the weight's transpose is saved quantized, which spares the host a launch. A graph saves
    the weight itself, which takes no memory. It also casts x in a pass of its own, which layers
    with the same input then share.
    """

    def __init__(
        self,
        text: str,
        dtype: object,
        needs_dx: bool,
        needs_dw: bool,
        in_graph: bool,
        is_kept: bool,
    ) -> None:
        """`is_kept` is whether the weight comes already cast."""
        config, dtype = from_text(text), dtypes.float_name(dtype)
        x = _inputs(config, "input", ("rows",) + ("columns",) * needs_dw, in_graph)
        w = _inputs(config, "weight", ("rows",) + ("columns",) * needs_dx, in_graph)
        dy = _inputs(config, "gradient", ("rows",) * needs_dx + ("columns",) * needs_dw, in_graph)
        self.x, self.w, self.dy, self.needs_dx, self.needs_dw = x, w, dy, needs_dx, needs_dw
        # Whether each is saved as it is, and not as its quantized columns.
        self.saves_x = needs_dw and not x[0].format
        self.saves_w = needs_dx and (not w[0].format or (in_graph and not is_kept))
        self.cast_x = to_text(LinearPass(x)) if in_graph and x[0].format else None
        self.cast_w = to_text(LinearPass(w))
        self.may_fuse_gate = self.cast_x and needs_dw and len(x) == 1 and not x[0].operands

        x_rows = _quantized(x, "rows") if self.cast_x else x
        w_rows = _only(w, "rows") if self.saves_w else w
        if is_kept:  # The weight itself then gives only its shape.
            w_rows = GemmInput("weight", None, ()), *_quantized(w, "rows")
        self.x_row_count = x_rows[0].tensor_count
        self.forward = to_text(LinearPass(x_rows + w_rows, ("fprop",), dtype))

        x_columns = (_only if self.saves_x else _quantized)(x, "columns")
        w_columns = (_only if self.saves_w else _quantized)(w, "columns")
        inputs, gemms = dy + x_columns + w_columns, ("dgrad",) * needs_dx + ("wgrad",) * needs_dw
        self.backward = to_text(LinearPass(inputs, gemms, dtype, _noise_index(config)))


plan_layer = functools.cache(LayerPlan)


def _inputs(config: LinearConfig, role: str, sides: tuple[str, ...], in_graph: bool) -> GemmInputs:
    """One input for a matrix, or two where its rows and its columns cannot be cast together."""
    index = ROLES.index(role)
    if not config.formats[index]:
        return (GemmInput(role, None, sides),)
    rows, columns = map(Format.parse, config.formats[index])
    needs_amax = rows._scheme.needs_tensor_amax
    groups = tuple(dict.fromkeys(config.amax_groups[index])) if needs_amax else ()
    casts = [(rows, sides)]
    if rows != columns or (groups and rows.hadamard):  # Each rotation has its own amax.
        casts = [(rows if side == "rows" else columns, (side,)) for side in sides]
    # The compiler can fuse a search for the amax with the work that makes an unrotated matrix.
    may_fuse = in_graph and needs_amax and not config.is_delayed
    return tuple(
        GemmInput(
            role,
            str(format),
            own_sides,
            has_amax=bool(groups) or (may_fuse and not format.hadamard),
            is_delayed=config.is_delayed,
            is_stochastic=config.is_stochastic and role == "gradient",
            amax_groups=groups,
            hadamard=format.hadamard,
        )
        for format, own_sides in casts
    )


def _only(inputs: GemmInputs, side: str) -> GemmInputs:
    """The same tensors, giving the factor of one side alone."""
    return tuple(replace(each, sides=(side,) * (side in each.sides)) for each in inputs)


def _quantized(inputs: GemmInputs, side: str) -> GemmInputs:
    """The factor of one side, as an earlier pass has cast it."""
    return tuple(GemmInput(i.role, i.format, (side,), True) for i in inputs if side in i.sides)


def _noise_index(config: LinearConfig) -> int:
    index = 0
    for group, rank, size in config.ranks:
        if group not in config.replicas:
            index = index * size + rank
    return index
