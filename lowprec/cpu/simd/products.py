"""A product's pass: which kernel takes it, and how it is divided among items and caches."""

import math
from typing import Any, NamedTuple

from lowprec.core.elements import IntElement
from lowprec.core.layout import Shape, ceil_div, contiguous_strides, round_up
from lowprec.core.operations import Factor, Multiply
from lowprec.core.tasks import Task
from lowprec.cpu.simd import libraries, structs
from lowprec.cpu.simd.layouts import LONGEST_SPAN, Pass, given_dtype, layout_of, operand, strided
from lowprec.cpu.simd.structs import Dims, dims_of
from lowprec.cpu.threads import thread_count


class Tuning(NamedTuple):
    """As measured on Zen 3, whose nearest caches hold 32 KiB and 512 KiB."""

    most_dotted: int = 12  # Tokens. With more, decoding a panel once costs less.
    dotted_bytes: int = 16384  # Of up to four tokens.
    dotted_weights: int = 16384
    bytes_ahead: int = 1024
    tokens_each: int = 256
    integer_tokens_each: int = 64
    sums_each: int = 1 << 17
    chunk: int = 256
    panel_rows: int = 12
    across_chunk: int = 128
    across_columns: int = 512
    across_rows: int = 8
    least_work: int = 1 << 17  # Multiplications that are worth an item.
    items_per_thread: int = 2


TUNING = Tuning()
_WIDEST_TILE = 64


def _broadcast(leading: Shape, batch: Shape, each: int) -> Dims:
    steps = [step * each * (size > 1) for size, step in zip(leading, contiguous_strides(leading), strict=True)]
    return dims_of(batch, [0] * (len(batch) - len(leading)) + steps)


def _is_in_integers(operation: Multiply) -> bool:
    a, b = operation.a, operation.b.scheme
    if not isinstance(a, Factor) or a.scheme.has_offset or b.has_offset:
        return False
    is_int8 = isinstance(a.scheme.element, IntElement) and a.scheme.element.bits == 8
    return is_int8 and libraries.whole_factor(b.element) is not None


def _contiguous(task: Task, name: str) -> structs.Strided:
    shape, dtype = task.fields[name]
    return strided(dtype, shape, contiguous_strides(shape))


def multiply(task: Task) -> list[Pass]:
    operation, tuning = task.operation, TUNING
    assert isinstance(operation, Multiply)
    a_shape, (*b_leading, length, columns) = operation.operand_shapes(task.shape)
    if not math.prod(product_shape := task.fields["product"].shape):
        return []
    experts = task.shape[0] * operation.has_offsets
    divides_rows = operation.has_offsets and not operation.divides_length
    is_batched = (b_leading or operation.divides_length) and not divides_rows
    # The rows of a result are read a matrix at a time.
    is_batched = is_batched or (isinstance(operation.a, Factor) and not divides_rows and len(a_shape) > 2 and (operation.a.scheme.is_square or not task.plans[1].is_compact))
    batch = product_shape[:-2] if is_batched else ()
    tokens = a_shape[-2] if is_batched else math.prod(a_shape[:-1])
    a_leading = a_shape[:-2] if is_batched else ()

    b = layout_of(task.plans[0], operation.b.stacked_dims)
    a: Any = isinstance(operation.a, Factor) and layout_of(task.plans[1], operation.a.stacked_dims)
    is_across, element = operation.b.axis == -1, operation.b.scheme.element
    can_dot = not (is_across or operation.divides_length or b.hadamard)
    is_in_integers = can_dot and _is_in_integers(operation) and not a.hadamard
    if is_in_integers:
        a, b = (each._replace(span=math.gcd(a.span, b.span)) for each in (a, b))

    most_tokens = tuning.integer_tokens_each if is_in_integers else tuning.tokens_each
    tokens_each = min(round_up(ceil_div(tokens, ceil_div(tokens, most_tokens)), 16), tokens)
    most_dotted = can_dot and (tokens_each if is_in_integers else tuning.most_dotted)
    if tokens_each > most_dotted and not divides_rows:
        most_dotted = 0
    shares = math.prod(batch) * ceil_div(tokens, tokens_each)
    shares = min(shares + experts, tokens) if divides_rows else shares

    # No output's sum depends on how the columns are divided, so the count of threads may choose.
    widest = tuning.across_columns if is_across else tuning.sums_each // max(tokens_each, 32)
    work = max(length, 1) * (math.prod(batch) * tokens // shares + 1)
    wanted = ceil_div(columns, ceil_div(thread_count() * tuning.items_per_thread, shares))
    across = ceil_div(columns, min(max(wanted, tuning.least_work // work, 1), widest))
    columns_each = round_up(ceil_div(columns, across), LONGEST_SPAN if is_across else 24)
    items = shares * ceil_div(columns, columns_each)

    padded = round_up(length or 1, LONGEST_SPAN)
    arranged_bytes = 3 if is_in_integers else 4
    dotted_values = min(tuning.dotted_bytes // (2 if is_in_integers else 4), 4 * padded)
    dots = most_dotted and libraries.dots(element, b.span, is_in_integers)
    chunk = min(tuning.across_chunk if is_across else tuning.chunk, padded)
    panel_rows = tuning.across_rows if is_across else tuning.panel_rows
    panel_values = chunk * (columns_each if is_across else panel_rows)
    dotted_weights = max(tuning.dotted_weights, dotted_values)
    dotted_tokens = max(min(most_dotted, tokens_each), 4)
    product = _contiguous(task, "product")
    plan = structs.Multiplying(
        tokens=tokens,
        length=length,
        columns=columns,
        a_rows=_broadcast(a_leading, batch, tokens),
        b_matrices=_broadcast(tuple(b_leading) if is_batched else (), batch, 1),
        experts=experts,
        divides_rows=divides_rows,
        divides_length=operation.divides_length,
        offsets_dtype=given_dtype(task, "offsets"),
        x=product if a else operand(task, "x"),
        a=a or b,
        is_of_results=bool(a),
        b=b,
        is_across=is_across,
        bias=_contiguous(task, "bias") if "bias" in task.fields else product,
        is_bias_stacked=operation.is_bias_stacked,
        product=product,
        tokens_each=tokens_each,
        columns_each=columns_each,
        chunk=chunk,
        panel_rows=panel_rows,
        most_dotted=most_dotted,
        dotted_values=dotted_values,
        dotted_weights=dotted_weights,
        arranged_bytes=arranged_bytes,
        bytes_ahead=tuning.bytes_ahead,
        b_bytes=task.plans[0].data.nbytes,
        are_codes_finite=all(map(math.isfinite, element.values)),
        is_in_integers=is_in_integers,
        a_denominator=1 << task.plans[-1].scheme.element.mantissa_bits,
        arrange=dots and dots["arrange"],
        dot=dots and dots["dot"],
        a_values=max(chunk * (tokens_each if is_across else 8), dotted_values),
        b_values=max(panel_values, dotted_weights),
        arranged_values=max(
            chunk * round_up(tokens_each, _WIDEST_TILE), dotted_tokens * (dotted_values // 4 + 16)
        ),
        panel_values=panel_values,
    )
    total = math.prod(batch) * (tokens + 1) * length * columns
    return [Pass(libraries.PRODUCTS["multiply"], plan, items, max(min(items, total // tuning.least_work), 1))]
