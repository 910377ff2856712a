"""Routing by `offsets` in the framework's own operations, which never read them on the host."""

from typing import Any

from lowprec.interop import Framework


def as_ends(framework: Framework, offsets: Any) -> Any:
    """In one of the two dtypes that the kernels take."""
    return framework.astype(offsets, ends_dtype(offsets.dtype.itemsize))


def ends_dtype(itemsize: int) -> str:
    return "int64" if itemsize == 8 else "int32"


def shifted(framework: Framework, offsets: Any, first: int) -> Any:
    """The offsets of the rows from `first` on."""
    return as_ends(framework, offsets).clip(first, None) - first


def _owners(framework: Framework, offsets: Any, tokens: int) -> Any:
    """`[E, T]`: whether an expert is the first to end beyond a row."""
    is_beyond = as_ends(framework, offsets)[:, None] > framework.arange(tokens, offsets)
    return is_beyond & (is_beyond.cumsum(0) == 1)


def dense_product(framework: Framework, x: Any, weights: Any, bias: Any, offsets: Any) -> Any:
    """Every expert multiplies every row, so it takes E times the work."""
    where, (experts, length, columns) = framework.namespace.where, weights.shape
    owners = _owners(framework, offsets, x.shape[0])[:, :, None]
    product = framework.product(x[:, :0], weights.reshape(experts * length, columns)[:0])  # Zeros.
    for expert in range(experts):
        own_bias = bias[expert] if bias is not None and bias.ndim == 2 else bias
        own = framework.product(where(owners[expert], x, 0), weights[expert], own_bias)
        product = where(owners[expert], own, product)
    return product


def bias_gradient(framework: Framework, gradient: Any, rank: int, dtype: str, offsets: Any) -> Any:
    """Given the product's gradient, that of a bias of this rank and dtype."""
    summed_in = "float64" if dtype == "float64" else "float32"
    gradient = framework.astype(gradient, summed_in)
    if offsets is not None:
        owners = _owners(framework, offsets, gradient.shape[0])
        gradient = framework.namespace.where(owners.any(0)[:, None], gradient, 0)
    if rank == 2:
        total = framework.product(framework.astype(owners, summed_in), gradient)
    else:
        total = gradient[None].sum(tuple(range(gradient.ndim)))
    return framework.astype(total, dtype)
