"""What Python tells the C++ text. Each class is declared there too, with 8 bytes for a number."""

import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NewType

from lowprec.core.layout import Shape
from lowprec.core.operands import OPERANDS
from lowprec.kernels.planning.geometry import merged

MOST_DIMS = 64  # NumPy's limit.
MOST_SPANS = 1024  # In a piece that is being quantized.
TURNED_ROWS = 64  # That are loaded together from a transposed array.

# A step's operands. `measured` has the amax of each tensor, and lasts for one call.
NAMES = (*OPERANDS, "measured")

# The addresses of functions, whose types are in `cpp.interface`.
Work = NewType("Work", int)
Choose = NewType("Choose", int)
Encode = NewType("Encode", int)
Decode = NewType("Decode", int)
Pack = NewType("Pack", int)
Unpack = NewType("Unpack", int)
DecodeScales = NewType("DecodeScales", int)
Propose = NewType("Propose", int)
Square = NewType("Square", int)
Arrange = NewType("Arrange", int)
Dot = NewType("Dot", int)

Dims = NewType("Dims", tuple[int, ...])
Slots = NewType("Slots", tuple[int, ...])


def dims_of(shape: Shape, steps: Iterable[int]) -> Dims:
    """As few as can be: those that continue each other are merged."""
    axes = merged([(max(size, 1), (step,)) for size, step in zip(shape, steps, strict=True)])
    flat = [number for size, (step,) in axes[::-1] for number in (size, step)] or [1, 0]
    return Dims((len(flat) // 2, *flat, *[0] * (2 * MOST_DIMS - len(flat))))


class Strided(NamedTuple):
    """An array of floats, with steps in bytes."""

    dtype: int
    column_step: int
    is_turned: bool  # Whether the values of a column lie nearer each other than those of a row.
    rows: Dims


class Grid(NamedTuple):
    """Of a `ScaleGrid`."""

    order: int
    padded_rows: int
    padded_columns: int
    height: int


class Layout(NamedTuple):
    """How a result is stored: as matrices of `rows`, with blocks along their `length`."""

    rows: int
    length: int
    rows_per_tensor: int
    bits: int
    row_bytes: int
    group: int  # A block's columns, or more than a row has.
    span: int
    hadamard: int
    is_per_tensor: bool
    has_offset: bool
    scale_bytes: int
    grid: Grid
    unpack: Unpack
    decode: Decode
    decode_scales: DecodeScales


class Cut(NamedTuple):
    """Matrices of `rows` × `length` in pieces of `height` × `width`, and those in items."""

    rows: int
    length: int
    height: int
    width: int
    pieces: int
    pieces_each: int


class Measuring(NamedTuple):
    cut: Cut  # Whose matrices are the tensors.
    x: Strided
    hadamard: int


class Quantizing(NamedTuple):
    cut: Cut
    part: int  # The most columns that are held at once.
    x: Strided
    restored: Strided
    restores: bool
    layout: Layout
    given: Grid
    axis: int
    is_square: bool
    is_stochastic: bool
    shows_infinity: bool
    has_amax_bits: bool
    has_headroom: bool
    amax_dtype: int
    importance_dtype: int
    tensors: int  # With a scale of their own to be written.
    padded_bytes: int  # Of scales with padding.
    choose: Choose
    encode: Encode
    pack: Pack
    candidates: int
    propose: Propose
    square: Square


class Dequantizing(NamedTuple):
    cut: Cut
    layout: Layout
    restored: Strided
    may_write_directly: bool  # Decoding gives final values, unless they overflow.


class Rotating(NamedTuple):
    cut: Cut
    x: Strided
    restored: Strided
    run: int
    rounds: bool
    is_inverse: bool


class Multiplying(NamedTuple):
    """Batches of `tokens` × `length` by `length` × `columns`."""

    tokens: int
    length: int
    columns: int
    a_rows: Dims  # The first of each batch.
    b_matrices: Dims
    b_rows: int  # As each matrix is stored. Only the first may be multiplied.
    experts: int
    divides_rows: bool
    divides_length: bool
    offsets_dtype: int
    x: Strided
    a: Layout
    is_of_results: bool
    b: Layout
    is_across: bool  # Whether the blocks of b run along the columns.
    bias: Strided
    is_bias_stacked: bool
    product: Strided
    tokens_each: int
    columns_each: int
    # By tiles:
    chunk: int  # Terms at a time.
    panel_rows: int
    # By dots:
    most_dotted: int
    dotted_values: int  # Of up to four tokens, which stay in the nearest cache.
    dotted_weights: int  # At a time, and no fewer than those values.
    streamed_weights: int  # The same for one token, which reads each only once.
    b_bytes: int
    are_codes_finite: bool
    is_in_integers: bool
    a_denominator: int  # Of a's integers.
    arrange: Arrange
    dot: Dot
    fill_panel: Dot


class Step(NamedTuple):
    work: Work
    items: int
    most_threads: int
    noop_dtype: int
    plan_bytes: int
    # For each of NAMES: its place in the call's row, -1 if it is absent, or else -2 less its offset
    # in the call's shared memory.
    slots: Slots


class Program(NamedTuple):
    steps: int
    shared_bytes: int  # They start as zeros.


def _numbers(value: Any) -> Iterator[int]:
    for member in value:
        if not isinstance(member, tuple):
            yield member
        else:
            yield from _numbers(member) if hasattr(member, "_fields") else member


def to_bytes(struct: tuple) -> bytes:
    return array.array("q", _numbers(struct)).tobytes()


def _declaration(struct: Any) -> str:
    kinds = {name: kind.__name__ for name, kind in struct.__annotations__.items()}
    members = (f"    {'i64' if k in ('int', 'bool') else k} {name};\n" for name, k in kinds.items())
    return f"struct {struct.__name__} {{\n{''.join(members)}}};\n"


_STRUCTS = Strided, Grid, Layout, Cut, Measuring, Quantizing, Dequantizing, Rotating, Multiplying
DECLARATIONS = (
    f"struct Operands {{ u8 *{', *'.join(NAMES)}; }};\nusing Slots = i64[{len(NAMES)}];\n"
    + "".join(map(_declaration, (*_STRUCTS, Step, Program)))
)
