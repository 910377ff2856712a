"""Every operand that an operation can have, declared once.

The kernels' slots, the arrays that the NumPy backend is handed, the PyTorch operators, the JAX
primitive and the checks on memory all follow from this table.
"""

from typing import Literal, NamedTuple

from lowprec.core.layout import FIELD_NAMES, Field


class Operand(NamedTuple):
    kind: Literal[
        "values",  # Floats with any strides.
        "codes",  # Contiguous, like all that follow. Values and codes move 16 bytes at a time.
        "plain",
        "scalar",  # One number, or an amax for each stacked tensor. Its dtype is compiled in.
        "typed",  # Its dtype is compiled in too.
        "state",  # An input that is updated in place.
        "number",  # No array, but an unsigned 64-bit integer that changes from call to call.
    ]
    field: Field | None = None  # Where it is the same in every call.


def field_operand(name: str, direction: int) -> str:
    """The operand that holds a field of an operation's first or second result."""
    return f"second_{name}" if direction else name


OPERANDS = {
    "x": Operand("values"),
    "restored": Operand("values"),
    "up": Operand("values"),
    "weight": Operand("values"),  # A norm's, along the last axis. Its dtype is compiled in.
    "residual": Operand("values"),
    "summed": Operand("values"),  # x + residual.
    "row_factors": Operand("values"),  # Scratch: what a norm multiplies each row by.
    "picks": Operand("plain"),  # Rows of a contiguous x, in int32. -1 stands for a row of zeros.
    "pick_weights": Operand("plain"),  # What each is multiplied by, in float32.
    "partner": Operand("values"),
    "dots": Operand("plain"),
    "choices": Operand("typed"),  # The expert of each slot.
    "places": Operand("plain"),
    **{
        field_operand(name, direction): Operand("codes" if name == "data" else "plain")
        for direction in (0, 1)
        for name in FIELD_NAMES
    },
    "statistics": Operand("plain"),  # Starts as zeros. Scratch, unless it is an output.
    "source": Operand("plain"),
    "target": Operand("plain"),
    "product": Operand("codes"),
    "bias": Operand("typed"),
    "offsets": Operand("typed"),
    "originals": Operand("plain"),
    "feedback": Operand("plain"),
    "columns": Operand("plain"),
    "errors": Operand("plain"),
    "given_scale": Operand("plain"),  # Compact, like the next.
    "given_offset": Operand("plain"),
    "importance": Operand("typed"),
    "noop": Operand("scalar"),
    "amax": Operand("scalar"),
    "amax_bits": Operand("number"),  # Those of a float32.
    "multiplier": Operand("state", Field((), "float32")),  # 0 until an update has set it.
    "headroom_bits": Operand("number"),  # With them, a cast whose multiplier is 0 finds its own.
    "history": Operand("state", Field((1,), "float32")),  # A cast touches only the first entry.
    # A seed, then the count of calls. A call's first task takes a draw from it for all its tasks.
    "random_state": Operand("state", Field((2,), "int64")),
    "draw": Operand("plain", Field((2,), "int64")),  # A random state as one call found it.
    "seed": Operand("number"),
    "tensor_index": Operand("number"),  # Present whenever rounding is stochastic.
}

TYPED = frozenset(name for name, each in OPERANDS.items() if each.kind in ("scalar", "typed"))
NUMBERS = frozenset(name for name, each in OPERANDS.items() if each.kind == "number")

# The operands that a call chose to give: each one's name and, if that is compiled in, its dtype.
Given = tuple[tuple[str, str | None], ...]
