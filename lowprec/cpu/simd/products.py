"""A product's pass: which kernel takes it, and how it is divided among items and caches."""

import math
from typing import NamedTuple

from lowprec.core.elements import IntElement
from lowprec.core.layout import Shape, ceil_div, contiguous_strides, round_up
from lowprec.core.operations import Factor, Multiply
from lowprec.core.tasks import Task
from lowprec.cpu.simd import libraries, structs
from lowprec.cpu.simd.layouts import LONGEST_SPAN, Pass, given_dtype, layout_of, operand
from lowprec.cpu.simd.structs import Dims, Layout, dims_of
from lowprec.cpu.threads import thread_count


class Tuning(NamedTuple):
    """For one kernel, as measured on Zen 3, whose nearest caches hold 32 KiB and 512 KiB."""

    most_tokens: int = 256  # Of an item.
    most_sums: int = 1 << 19
    most_columns: int = 4096
    most_dotted: int = 11  # Tokens. With more, it costs less to decode a panel once.
    dotted_values: int = 4096
    dotted_weights: int = 32768
    streamed_spans: int = 4096  # For one token. Long runs of rows suit memory.
    longest_chunk: int = 2048
    chunk_values: int = 1 << 17  # Of all an item's tokens.
    panel_rows: int = 12
    least_work: int = 1 << 16  # Weights to decode, or the like, that are worth an item.


TUNINGS = {
    "floats": Tuning(),
    "integers": Tuning(most_tokens=64, most_dotted=64, dotted_values=16384),
    "across": Tuning(most_columns=512, most_dotted=0, longest_chunk=128, panel_rows=16),
}
_ITEMS_PER_THREAD = 2


class _Batches(NamedTuple):
    """The products that a call is made of, each of `tokens` rows of a."""

    number: int
    tokens: int
    a_rows: Dims
    b_matrices: Dims

    @classmethod
    def of(cls, task: Task, operation: Multiply, a: Layout | None) -> "_Batches":
        a_shape, b_shape = operation.operand_shapes(task.shape)
        rows, none = math.prod(a_shape[:-1]), dims_of((), ())
        is_one = len(b_shape) == 2 and (a is None or a.rows == rows)
        if not operation.divides_length and (is_one or operation.has_offsets):
            return cls(1, rows, none, none)
        batch, tokens = task.fields["product"].shape[:-2], a_shape[-2]

        def broadcast(leading: Shape, each: int) -> Dims:
            pairs = zip(leading, contiguous_strides(leading), strict=True)
            steps = [step * each * (size > 1) for size, step in pairs]
            return dims_of(batch, [0] * (len(batch) - len(leading)) + steps)

        a_rows, b_matrices = broadcast(a_shape[:-2], tokens), broadcast(b_shape[:-2], 1)
        return cls(math.prod(batch), tokens, a_rows, b_matrices)


def is_in_integers(operation: Multiply) -> bool:
    """Whether the codes of a and b are multiplied as they are, which beats any float."""
    a, b = operation.a, operation.b.scheme
    if not isinstance(a, Factor) or operation.divides_length:
        return False
    is_plain = not any(each.has_offset or each.hadamard for each in (a.scheme, b))
    is_int8 = isinstance(a.scheme.element, IntElement) and a.scheme.element.bits == 8
    return is_int8 and is_plain and bool(libraries.whole_factor(b.element))


def _kernel_for(operation: Multiply) -> str:
    if operation.b.axis == -1:
        return "across"
    return "integers" if is_in_integers(operation) else "floats"


def _even_parts(count: int, most: int, unit: int) -> int:
    """The size of each of as few as can be."""
    return round_up(ceil_div(count, ceil_div(count, max(most, 1))), unit)


def multiply(task: Task) -> list[Pass]:
    operation, (*_, length, columns) = task.operation, task.shape
    assert isinstance(operation, Multiply)
    if not (outputs := math.prod(task.fields["product"].shape)):
        return []
    kernel, element = _kernel_for(operation), operation.b.scheme.element
    a, b = None, layout_of(task.plans[0], operation.b.stacked_dims)
    if isinstance(operation.a, Factor):
        a = layout_of(task.plans[1], operation.a.stacked_dims)
        if kernel == "integers":
            a, b = (each._replace(span=math.gcd(a.span, b.span)) for each in (a, b))
    # Decoding in registers reorders a row, so no end of an expert's terms may lie within one.
    has_dots = not b.hadamard and (kernel == "across" or not operation.divides_length)
    dots, in_integers = libraries.UNUSED, kernel == "integers"
    if has_dots:
        dots = libraries.dots(element, b.span, in_integers, b.has_offset)

    tuning, batches = TUNINGS[kernel], _Batches.of(task, operation, a)
    experts = task.shape[0] * operation.has_offsets
    divides_rows = operation.has_offsets and not operation.divides_length
    tokens_each = min(_even_parts(batches.tokens, tuning.most_tokens, 16), batches.tokens)
    shares = batches.number * ceil_div(batches.tokens, tokens_each)
    shares = min(shares + experts, batches.tokens) if divides_rows else shares

    # No sum depends on how the columns are divided, so the count of threads may choose.
    work = (outputs // 4 + shares * columns) * length  # Decoding costs as much as a few tokens.
    worthwhile = max(work // tuning.least_work, 1)
    across = ceil_div(min(thread_count() * _ITEMS_PER_THREAD, worthwhile), shares)
    widest = min(ceil_div(columns, across), tuning.most_columns, tuning.most_sums // tokens_each)
    columns_each = _even_parts(columns, widest, LONGEST_SPAN if kernel == "across" else 24)
    items = shares * ceil_div(columns, columns_each)

    padded, product = round_up(length or 1, LONGEST_SPAN), operand(task, "product")
    chunk = round_up(ceil_div(tuning.chunk_values, tokens_each), LONGEST_SPAN)
    streamed = tuning.streamed_spans * b.span * (b.bits % 4 == 0)  # Others are unpacked first.
    plan = structs.Multiplying(
        tokens=batches.tokens,
        length=length,
        columns=columns,
        a_rows=batches.a_rows,
        b_matrices=batches.b_matrices,
        b_rows=task.plans[0].stored_shape[-2],
        experts=experts,
        divides_rows=divides_rows,
        divides_length=operation.divides_length,
        offsets_dtype=given_dtype(task, "offsets"),
        x=product if a else operand(task, "x"),
        a=a or b,
        is_of_results=bool(a),
        b=b,
        is_across=kernel == "across",
        bias=operand(task, "bias") if "bias" in task.fields else product,
        is_bias_stacked=operation.is_bias_stacked,
        product=product,
        tokens_each=tokens_each,
        columns_each=columns_each,
        chunk=min(chunk, tuning.longest_chunk, padded),
        panel_rows=tuning.panel_rows,
        most_dotted=min(tuning.most_dotted, tokens_each) * has_dots,
        dotted_values=min(tuning.dotted_values, 4 * padded),
        dotted_weights=tuning.dotted_weights,
        streamed_weights=max(min(streamed, columns_each * padded), tuning.dotted_weights),
        b_bytes=task.plans[0].data.nbytes,
        are_codes_finite=all(map(math.isfinite, element.values)),
        is_in_integers=in_integers,
        a_denominator=1 << task.plans[-1].scheme.element.mantissa_bits,
        arrange=dots["arrange"],
        dot=dots["dot"],
        fill_panel=(libraries.UNUSED if in_integers else dots)["fill_panel"],
    )
    return [Pass(libraries.PRODUCTS["multiply"], plan, items, min(items, worthwhile))]
