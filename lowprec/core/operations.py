"""The work that a backend can be handed, described without any array.

An operation names its operands: `inputs` are arrays that exist (state among them is updated in
place), `outputs` are arrays to fill, and `numbers` are unsigned 64-bit integers that change from
call to call. A backend receives them in that order. Operations are hashable, so whatever is
derived from one is worked out once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from lowprec.core.layout import Field, Plan, ScaleGrid, Shape, contiguous_strides, packed_bytes

HOST = -1  # A device is HOST or the ordinal of a GPU.


class View(NamedTuple):
    """An array of values with any strides, counted in elements."""

    dtype: str
    shape: Shape
    strides: Shape

    @classmethod
    def contiguous(cls, dtype: str, shape: Shape) -> "View":
        return cls(dtype, shape, contiguous_strides(shape))


class Operation:
    @property
    def inputs(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> dict[str, Field]:
        return {}

    @property
    def numbers(self) -> tuple[str, ...]:
        return ()

    @cached_property
    def operands(self) -> tuple[str, ...]:
        return (*self.inputs, *self.outputs, *self.numbers)

    @cached_property
    def allocations(self) -> tuple[Field, ...]:
        return tuple(self.outputs.values())

    @cached_property
    def prepared(self) -> dict:
        """A place for a backend to keep what it derives, found again without hashing."""
        return {}


class Extras(NamedTuple):
    """The optional operands of a `Quantize`."""

    amax: str | None = None  # "number" (float32 bits), or the dtype of a scalar array.
    delayed: bool = False  # The arrays `multiplier` and `history` replace the amax.
    noop: str | None = None  # The dtype of a scalar array.
    # Stochastic rounding. An "array" holds 16 bytes: the seed, then the count of calls.
    seed: Literal["number", "array"] | None = None


@dataclass(frozen=True)
class Quantize(Operation):
    """Quantize `x` along each plan's axis. With `restored`, write only the dequantized values."""

    x: View
    plans: tuple[Plan, ...]  # One, or rowwise and columnwise.
    extras: Extras
    restored: View | None = None

    @staticmethod
    def field_name(name: str, direction: int) -> str:
        return f"second_{name}" if direction else name

    @property
    def inputs(self) -> tuple[str, ...]:
        present = {
            "x": True,
            "amax": self.extras.amax not in (None, "number"),
            "multiplier": self.extras.delayed,
            "history": self.extras.delayed,
            "noop": self.extras.noop is not None,
            "random_state": self.extras.seed == "array",
        }
        return tuple(name for name in present if present[name])

    @property
    def outputs(self) -> dict[str, Field]:
        if self.restored:
            return {"restored": Field(self.restored.shape, self.restored.dtype)}
        return {
            self.field_name(name, direction): field
            for direction, plan in enumerate(self.plans)
            for name, field in plan.fields.items()
        }

    @property
    def numbers(self) -> tuple[str, ...]:
        present = {
            "amax_bits": self.extras.amax == "number",
            "seed": self.extras.seed == "number",
            "tensor_index": self.extras.seed is not None,
        }
        return tuple(name for name in present if present[name])


@dataclass(frozen=True)
class Dequantize(Operation):
    plan: Plan
    restored: View
    tensors: int = 1  # More where results were stacked, each with its own tensor-wide scale.

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.plan.fields)

    @property
    def outputs(self) -> dict[str, Field]:
        return {"restored": Field(self.restored.shape, self.restored.dtype)}


@dataclass(frozen=True)
class Amax(Operation):
    x: View

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("x",)

    @property
    def outputs(self) -> dict[str, Field]:
        return {"statistics": Field((), "float32")}


@dataclass(frozen=True)
class RearrangeScales(Operation):
    """Copy a batch of scale matrices from one grid to another."""

    source: ScaleGrid
    target: ScaleGrid
    result: Field
    transpose: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("source",)

    @property
    def outputs(self) -> dict[str, Field]:
        return {"target": self.result}


@dataclass(frozen=True)
class TransposeCodes(Operation):
    """Swap the last two axes of the packed codes of a result."""

    plan: Plan

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("data",)

    @property
    def outputs(self) -> dict[str, Field]:
        *batch, rows, columns = self.plan.stored_shape
        shape = (*batch, columns, packed_bytes(rows, self.plan.scheme.element.bits))
        return {"second_data": Field(shape, self.plan.data.dtype)}


@dataclass(frozen=True)
class UpdateScale(Operation):
    """Delayed scaling's step: a new multiplier from the history, which then moves on."""

    length: int
    most_recent: bool
    headroom: float  # The largest element, less the margin.
    epsilon: float
    power_of_two: bool

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("multiplier", "history")


@dataclass(frozen=True)
class CountCall(Operation):
    """Move a random state on by one call."""

    noop: str | None

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("random_state", "noop") if self.noop else ("random_state",)
