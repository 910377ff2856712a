"""Routing by `offsets` in the framework's own operations, which never read them on the host."""

import math
from typing import Any

from lowprec.core.types import Array
from lowprec.interop import Framework


def as_ends(framework: Framework, offsets: Array) -> Any:
    """In one of the two dtypes that the kernels take."""
    ends = framework.astype(offsets, ends_dtype(offsets.dtype.itemsize))
    if ends is offsets or "uint" not in str(offsets.dtype):
        return ends
    with framework.selecting(framework.describe(ends).device):
        return framework.namespace.where(ends < 0, (1 << 31) - 1, ends)


def ends_dtype(itemsize: int) -> str:
    return "int64" if itemsize == 8 else "int32"


def shifted(framework: Framework, offsets: Array, first: int) -> Any:
    """The offsets of the rows from `first` on."""
    return as_ends(framework, offsets).clip(first, None) - first


def _owners(framework: Framework, offsets: Array, tokens: int) -> Any:
    """`[E, T]`: whether an expert is the first to end beyond a row."""
    is_beyond = as_ends(framework, offsets)[:, None] > framework.arange(tokens, offsets)
    return is_beyond & (is_beyond.cumsum(0) == 1)


def dense_product(
    framework: Framework, x: Array, weights: Array, bias: Array | None, offsets: Array
) -> Any:
    """Every expert multiplies every token, so it takes E times the work."""
    if weights.ndim == 2:
        return _along_length(framework, x, weights, offsets)
    where, (experts, _, columns) = framework.namespace.where, weights.shape
    owners = _owners(framework, offsets, x.shape[0])[:, :, None]
    product = framework.product(x[:, :0], weights[:, :0].reshape(0, columns))  # Zeros.
    for expert in range(experts):
        own_bias = bias[expert] if bias is not None and bias.ndim == 2 else bias
        own = framework.product(where(owners[expert], x, 0), weights[expert], own_bias)
        product = where(owners[expert], own, product)
    return product


def _along_length(framework: Framework, a: Array, b: Array, offsets: Array) -> Any:
    """Both are cleared of others' tokens, since a NaN in either would survive a zero."""
    where, owners = framework.namespace.where, _owners(framework, offsets, b.shape[0])
    products = [framework.product(where(own, a, 0), where(own[:, None], b, 0)) for own in owners]
    none = framework.product(a[:, :0], b[:0])[None][:0]
    return framework.concatenate([none, *[each[None] for each in products]], 0)


def bias_of_rows(framework: Framework, bias: Any, offsets: Array, tokens: int) -> Any:
    """`[T, N]`: each row has its expert's, or zeros if it is past the last end."""
    owners = _owners(framework, offsets, tokens)
    if bias.ndim == 2:  # Any one more row serves those with no expert.
        bias = framework.concatenate([bias, bias.sum(0)[None]], 0)[(owners.cumsum(0) == 0).sum(0)]
    return framework.namespace.where(owners.any(0)[:, None], bias, 0)


def bias_gradient(
    framework: Framework, gradient: Any, rank: int, dtype: str, offsets: Array | None
) -> Any:
    """Given the product's gradient, that of a bias of this rank and dtype."""
    summed_in = "float64" if dtype == "float64" else "float32"
    gradient = framework.astype(gradient, summed_in)
    if offsets is not None:
        owners = _owners(framework, offsets, gradient.shape[0])
        gradient = framework.namespace.where(owners.any(0)[:, None], gradient, 0)
    if rank == 2:
        # The other experts would multiply an infinity by 0, so those are counted apart.
        where, is_finite = framework.namespace.where, framework.namespace.isfinite(gradient)
        total, spoilt = (
            framework.product(framework.astype(owners, summed_in), terms)
            for terms in (where(is_finite, gradient, 0), framework.astype(~is_finite, summed_in))
        )
        total = where(spoilt > 0, math.nan, total)
    else:
        total = gradient[None].sum(tuple(range(gradient.ndim)))
    return framework.astype(total, dtype)
