"""The work that a backend can be handed, described with no arrays and no sizes.

An operation names its operands from the table in `operands`: `inputs` exist, `outputs` are to be
filled, and `numbers` come last. Sizes join it in a `Task`.
"""

import itertools
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from lowprec.core.elements import FloatElement, IntElement, TableElement
from lowprec.core.fusion import Fusion, picked_fields
from lowprec.core.hadamard import rotated_dtype
from lowprec.core.layout import Field, Plan, Shape, make_plan
from lowprec.core.operands import NUMBERS, OPERANDS, Given, field_operand
from lowprec.core.scheme import Scheme
from lowprec.core.text import has_text, to_text


class Operation:
    """The base of all operations. Two are equal if their texts are."""

    given: Given = ()
    stacked_dims: int = 0  # Each index of this many dimensions has its own tensor-wide scale.
    _required: tuple[str, ...] = ()  # The inputs that come before the given ones.

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        given = (name for name, _ in self.given if name not in NUMBERS)
        return (*self._required, *given)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ()

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.given if name in NUMBERS)

    @cached_property
    def operands(self) -> tuple[str, ...]:
        return (*self.inputs, *self.outputs, *self.numbers)

    @cached_property
    def strided(self) -> tuple[str, ...]:
        return tuple(name for name in self.operands if OPERANDS[name].kind == "values")

    @cached_property
    def value_dtypes(self) -> dict[str, str]:
        """Those of the strided operands, which no size changes."""
        fields = self.fields((0, 0), self.plans((0, 0)))
        return {name: fields[name].dtype for name in self.strided}

    @cached_property
    def wide(self) -> tuple[str, ...]:
        """The operands for whose alignment a kernel is compiled."""
        return tuple(name for name in self.operands if OPERANDS[name].kind in ("values", "codes"))

    def plans(self, shape: Shape) -> tuple[Plan, ...]:
        """Of the results that it reads or writes, for values of this shape."""
        return ()

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        """The shape and dtype of each array. Sizes may be symbolic."""
        return self._given_fields

    @cached_property
    def _given_fields(self) -> dict[str, Field]:
        return {
            name: OPERANDS[name].field or Field((), str(dtype))
            for name, dtype in self.given
            if name not in self.numbers
        }

    @cached_property
    def _text(self) -> str:
        return to_text(self)

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and self._text == other._text


@dataclass(frozen=True, eq=False)
class Quantize(Operation):
    """Quantize `x` along each axis. With a `restored` dtype, write only the dequantized values."""

    scheme: Scheme
    dtype: str
    axes: tuple[int, ...]  # One, or -1 and -2.
    scale_layout: str = "compact"
    given: Given = ()
    restored: str | None = None
    stacked_dims: int = 0  # An `amax` array has these dimensions of x.
    search: bool = False
    fusion: Fusion | None = None  # A step that x takes first. Its operands are the first given.

    _required = ("x",)

    @cached_property
    def measures_tensor(self) -> bool:
        """For its amax, or else for a NaN that no code and no block's scale could show."""
        scheme, sources = self.scheme, {"amax", "amax_bits"}
        if "headroom_bits" not in self.operands:
            sources.add("multiplier")
        if scheme.is_per_tensor:
            return not scheme.element.has_nan or {*sources, "given_scale"}.isdisjoint(self.operands)
        return scheme.has_global_scale and sources.isdisjoint(self.operands)

    @cached_property
    def is_of_delayed_layer(self) -> bool:
        """A training layer keeps its history itself, so its delayed cast gives the amax as an
        output. That cast also turns infinity into NaN, since saturating would hide divergence.
        """
        return "multiplier" in self.inputs and "history" not in self.inputs

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        if self.restored:
            return ("restored",)
        names, directions = self.scheme.field_names, range(len(self.axes))
        fields = [field_operand(name, direction) for direction in directions for name in names]
        fields += ["summed"] * ("residual" in self.inputs)
        return (*fields, *["statistics"] * self.is_of_delayed_layer)

    @cached_property
    def gathers(self) -> bool:
        """Whether it quantizes picked rows of a matrix. Its shape is then as in `picked_fields`."""
        return self.fusion is not None and self.fusion.gathers

    def plans(self, shape: Shape) -> tuple[Plan, ...]:
        shape = shape[-2:] if self.gathers else shape
        return tuple([make_plan(self.scheme, shape, axis, self.scale_layout) for axis in self.axes])

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        named = {"x": Field(shape, self.dtype), **self._given_fields}
        if self.restored:
            named["restored"] = Field(shape, self.restored)
        else:
            named |= plans[0].stacked_fields(self.stacked_dims)
            for plan in plans[1:]:
                named |= _second(plan, self.stacked_dims)
        if self.fusion:
            named |= picked_fields(shape, self.dtype) if self.gathers else self.fusion.fields(named)
        if self.is_of_delayed_layer:
            named["statistics"] = Field((1,), "float32")
        if self.stacked_dims and "amax" in named:
            named["amax"] = Field(shape[: self.stacked_dims], named["amax"].dtype)
        if "importance" in named:
            named["importance"] = Field(plans[0].stored_shape[-1:], named["importance"].dtype)
        if "given_scale" in named:
            compact = make_plan(self.scheme, shape, self.axes[0], "compact")
            own = compact.stacked_fields(self.stacked_dims)
            named |= {f"given_{name}": own[name] for name in ("scale", "offset") if name in own}
        return named


@dataclass(frozen=True, eq=False)
class Dequantize(Operation):
    scheme: Scheme
    axis: int
    scale_layout: str
    restored: str
    stacked_dims: int = 0

    outputs = ("restored",)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.scheme.field_names

    def plans(self, shape: Shape) -> tuple[Plan, ...]:
        return (make_plan(self.scheme, shape, self.axis, self.scale_layout),)

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        return plans[0].stacked_fields(self.stacked_dims) | {
            "restored": Field(shape, self.restored)
        }


@dataclass(frozen=True)
class Factor:
    """How a quantized operand of a product is stored."""

    format: str  # The name of the scheme's format.
    scheme: Scheme = field(hash=False)
    dtype: str  # That of the values that were quantized.
    axis: int
    scale_layout: str = "compact"
    stacked_dims: int = 0
    capacity: int = 0  # The stored rows of each matrix of a b, if only the first are multiplied.

    def plan(self, shape: Shape) -> Plan:
        """Of its arrays, given the shape of what is multiplied."""
        if self.capacity:
            matrix = (self.capacity, shape[-1]) if self.axis == -1 else (shape[-2], self.capacity)
            shape = (*shape[:-2], *matrix)
        return make_plan(self.scheme, shape, self.axis, self.scale_layout)


@dataclass(frozen=True, eq=False)
class Multiply(Operation):
    """`a @ b + bias`, for a quantized b of shape `[..., K, N]`, as `product_shape` has it.

    Its shape is the leading dimensions of b or of `offsets`, then the shape of a, and then N. A
    dense a is the operand `x`, and a quantized one has the fields of a second result.
    """

    a: Factor | str  # The dtype of a dense one.
    b: Factor
    product: str
    b_rank: int = 2
    given: Given = ()
    is_bias_stacked: bool = False  # Whether each expert has its own.
    casts_to: Factor | None = None  # What a is first cast to, where `most_cast_within` allows it.

    outputs = ("product",)

    @property
    def dtype(self) -> str:
        """That of the values of a."""
        return self.a if isinstance(self.a, str) else self.a.dtype

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        a = ["x"]
        if isinstance(self.a, Factor):
            a = [field_operand(name, 1) for name in self.a.scheme.field_names]
        return (*a, *self.b.scheme.field_names, *dict(self.given))

    @cached_property
    def wide(self) -> tuple[str, ...]:
        read_singly = ("global_scale", "second_global_scale", *dict(self.given))
        return tuple(name for name in self.operands if name not in read_singly)

    @cached_property
    def has_offsets(self) -> bool:
        return "offsets" in self.inputs

    @cached_property
    def divides_length(self) -> bool:
        """Whether offsets divide K, and not the rows of a."""
        return self.has_offsets and self.b_rank == 2

    @cached_property
    def casting(self) -> "Multiply":
        """For a quantized a, the plain product of a bfloat16 x that it first casts to that."""
        assert isinstance(self.a, Factor)
        return interned(Multiply, "bfloat16", self.b, self.product, 2, (), False, self.a)

    def operand_shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        leading = self.b_rank - 2
        return shape[leading + self.divides_length : -1], (*shape[:leading], *shape[-2:])

    def plans(self, shape: Shape) -> tuple[Plan, ...]:
        a, b = self.operand_shapes(shape)
        return (self.b.plan(b),) if isinstance(self.a, str) else (self.b.plan(b), self.a.plan(a))

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        (a, b), experts = self.operand_shapes(shape), shape[: self.has_offsets]
        shapes = {"offsets": experts, "bias": (*experts[: self.is_bias_stacked], b[-1])}
        return {
            **(_second(plans[1], self.a.stacked_dims) if isinstance(self.a, Factor) else {}),
            **plans[0].stacked_fields(self.b.stacked_dims),
            **{name: Field(shapes[name], str(dtype)) for name, dtype in self.given},
            "x": Field(a, self.dtype),
            "product": Field(product_shape(a, b, experts), self.product),
        }


def product_shape(a: Shape, b: Shape, offsets: Shape = ()) -> Shape:
    """Of `a @ b`, whose sizes are known to fit. They may be symbolic.

    Leading dimensions broadcast. Offsets instead divide the rows of a among b's matrices, or the
    length of two matrices among as many products.
    """
    if len(b) <= 2:
        return (*offsets, *a[:-1], *b[1:])
    if offsets:
        return a[0], b[-1]
    pairs = itertools.zip_longest(a[-3::-1], b[-3::-1], fillvalue=1)
    return (*[m if n == 1 else n for m, n in pairs][::-1], *a[-2:-1], b[-1])


@dataclass(frozen=True, eq=False)
class Amax(Operation):
    dtype: str
    given: Given = ()

    _required, outputs = ("x",), ("statistics",)

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        own = {"x": Field(shape, self.dtype), "statistics": Field((), "float32")}
        return own | self._given_fields


@dataclass(frozen=True, eq=False)
class Rotate(Operation):
    """The rotation of a format with `hadamard`, or its inverse, along the last axis of `x`.

    With no `restored` dtype, it gives the very values that such a format quantizes.
    """

    dtype: str
    hadamard: int
    restored: str | None = None
    is_inverse: bool = False

    inputs, outputs = ("x",), ("restored",)

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        restored = self.restored or rotated_dtype(self.dtype)
        return {"x": Field(shape, self.dtype), "restored": Field(shape, restored)}


@dataclass(frozen=True, eq=False)
class SumRows(Operation):
    """`restored[t] = Σ x[picks[t, j]] · pick_weights[t, j]`, in float32 and in the order of j.

    Its shape is as in `picked_fields`. Without `pick_weights` they are ones.
    """

    dtype: str
    count: int  # Of picks for each row.
    given: Given = ()

    _required, outputs = ("x", "picks"), ("restored",)

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        restored = Field(shape[-2:], self.dtype)
        return picked_fields(shape, self.dtype, self.count) | {"restored": restored}


@dataclass(frozen=True, eq=False)
class DotRows(Operation):
    """`dots[t, j] = x[picks[t, j]] · partner[t]`: the gradient of the weights of a `SumRows`."""

    dtype: str
    count: int

    inputs, outputs = ("x", "picks", "partner"), ("dots",)

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        named = picked_fields(shape, self.dtype, self.count)
        return named | {"partner": Field(shape[-2:], self.dtype), "dots": named["pick_weights"]}


@dataclass(frozen=True, eq=False)
class SortSlots(Operation):
    """A stable sort of `choices[t, j]`, the experts of each token. Its shape is theirs, and then E.

    `offsets` are where each expert's rows end, `places` are the row of each choice, and `picks` the
    token of each row. Choices that name no expert come last, and have a place of -1.
    """

    given: Given

    outputs = ("offsets", "places", "picks")

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        tokens, count, experts = shape
        return {
            "choices": Field((tokens, count), str(self.given[0][1])),
            "offsets": Field((experts,), "int32"),
            "places": Field((tokens, count), "int32"),
            "picks": Field((tokens * count,), "int32"),
        }


@dataclass(frozen=True, eq=False)
class SwigluGradient(Operation):
    """That of `x = [gate, up]`, if `partner` is that of `silu(gate) · up`, and has its shape."""

    dtype: str

    inputs, outputs = ("x", "partner"), ("restored",)

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        both = Field((shape[0], 2 * shape[1]), self.dtype)
        return {"x": both, "partner": Field(shape, self.dtype), "restored": both}


@dataclass(frozen=True, eq=False)
class RoundWithFeedback(Operation):
    """GPTQ's inner loop, on the listed `columns` of a matrix whose scales are known.

    Its shape is the matrix's and then their count. Each is a row of the other arrays. From the last
    to the first, k is rounded from `source[k] + Σ feedback[j, k] · errors[j]` over j > k, giving
    `target[k]`, and `errors[k]` is `originals[k] − target[k]`, or 0 where that is not finite.
    """

    scheme: Scheme

    MOST_COLUMNS = 128
    outputs = ("target", "errors")

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("source", "originals", "feedback", "columns", *self.scheme.field_names[1:])

    def plans(self, shape: Shape) -> tuple[Plan, ...]:
        return (make_plan(self.scheme, shape[:2], -1, "compact"),)

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        rows, _, count = shape
        values = ("source", "originals", *self.outputs)
        return {
            **plans[0].fields,
            **dict.fromkeys(values, Field((count, rows), "float32")),
            "feedback": Field((count, count), "float32"),
            "columns": Field((count,), "int32"),
        }


@dataclass(frozen=True, eq=False)
class RearrangeScales(Operation):
    """Copy scales from one layout to another, or to the other of the last two axes."""

    scheme: Scheme
    axes: tuple[int, int]  # The source's and the target's, as for the layouts.
    scale_layouts: tuple[str, str]

    inputs, outputs = ("source",), ("target",)

    def plans(self, shape: Shape) -> tuple[Plan, ...]:
        ends = zip(self.axes, self.scale_layouts, strict=True)
        return tuple(make_plan(self.scheme, shape, *end) for end in ends)

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        return {"source": plans[0].scale, "target": plans[1].scale}


@dataclass(frozen=True, eq=False)
class TransposeCodes(Operation):
    """Swap the last two axes of the packed codes of a result."""

    scheme: Scheme
    axes: tuple[int, int]  # The source's and the target's.

    inputs, outputs = ("data",), ("second_data",)

    def plans(self, shape: Shape) -> tuple[Plan, ...]:
        return tuple(make_plan(self.scheme, shape, axis, "compact") for axis in self.axes)

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        return {"data": plans[0].data, "second_data": plans[1].data}


@dataclass(frozen=True, eq=False)
class UpdateScale(Operation):
    """Delayed scaling's step: a new multiplier from the history, whose shape the task has."""

    most_recent: bool
    headroom: float  # The largest element, less the margin.
    epsilon: float
    power_of_two: bool

    given = (("multiplier", None), ("history", None))

    def fields(self, shape: Shape, plans: tuple[Plan, ...]) -> dict[str, Field]:
        return self._given_fields | {"history": Field(shape, "float32")}


@lru_cache(maxsize=1024)
def interned(kind: type[Operation], *settings: object) -> Any:
    """One object for all sizes, since each works out its text and its operands once."""
    return kind(*settings)


def _second(plan: Plan, stacked_dims: int) -> dict[str, Field]:
    """The fields of an operation's second result, by the names of their operands."""
    return {field_operand(name, 1): own for name, own in plan.stacked_fields(stacked_dims).items()}


_PARTS = Scheme, Fusion, Factor, FloatElement, IntElement, TableElement
for _kind in (*Operation.__subclasses__(), *_PARTS):
    has_text(_kind)
