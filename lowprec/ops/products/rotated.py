"""Products with a rotated operand, whose codes are read as those of the same format unrotated."""

from collections.abc import Callable
from typing import Any

from lowprec.arrays.placement import Header
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.layout import HOST
from lowprec.dispatch.caching import constant, format_of
from lowprec.formats import Format, as_format
from lowprec.formats.base import unrotated
from lowprec.ops import engine
from lowprec.ops.products.problem import Dense, Problem


@constant
def _plain_name(format: Format | str) -> str:
    return str(unrotated(as_format(format)))


def as_stored(q: QuantizedArray) -> QuantizedArray:
    """The rotated values themselves."""
    return QuantizedArray._wrap(Header(format_of(_plain_name(q.format)), *q._header[1:]), q._arrays)


def cancel(a: Any, b: Any) -> bool:
    """Whether both are rotated alike along K, which leaves their product as it is."""
    if not (isinstance(a, QuantizedArray) and isinstance(b, QuantizedArray)):
        return False
    is_along_k = a.axis == -1 and b.axis == -min(b.ndim, 2)
    return is_along_k and a.format.hadamard is not None and a.format.hadamard == b.format.hadamard


def multiply(
    by_plain: Callable[..., Any],
    problem: Problem,
    x: Any,
    q: QuantizedArray,
    bias: Any,
    offsets: Any,
    out: Any,
) -> Any:
    """Along K, x is rotated to meet the weights. Along N, the product is rotated back."""
    assert isinstance(problem.a, Dense) and q.format.hadamard
    framework, run = problem.framework, q.format.hadamard
    if q.axis == -2:
        # float16 might overflow, and bfloat16 rounds no more than such a result will.
        is_narrow = problem.device != HOST and problem.a.view.dtype == problem.dtype == "bfloat16"
        x = engine.rotate(framework, x, run, "bfloat16" if is_narrow else "float32")
        return by_plain(x, as_stored(q), bias, offsets, problem.dtype)
    bias = None if bias is None else engine.rotate(framework, bias, run, "float32")
    product = by_plain(x, as_stored(q), bias, offsets, "float32")
    return engine.rotate(framework, product, run, problem.dtype, is_inverse=True)
