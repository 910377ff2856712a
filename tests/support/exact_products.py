"""The float64 product of the dequantized values, and how far a result may lie from it."""

from itertools import pairwise

import ml_dtypes
import numpy as np
from backends import host

import lowprec as lp
from lowprec.ops.products import problem, stored


def values_of(operand):
    if isinstance(operand, lp.QuantizedArray):
        operand = operand.to("numpy").dequantize("float32")
    return host(operand).astype(np.float64)


def cast_within(x, a, b):
    """`a @ b`, by the kernel that makes a from x itself."""
    dense, inputs, _ = problem.read(x, b, None, None, None)
    return stored.call_for(dense, a._header.factor()).run(inputs)[0]


def routed(x, weights, offsets):
    """`x @ weights`, row by row as the manual says."""
    if offsets is None:
        return x @ weights
    if weights.ndim == 2:
        ends = np.maximum.accumulate(np.clip([0, *host(offsets).tolist()], 0, len(weights)))
        products = [x[:, start:end] @ weights[start:end] for start, end in pairwise(ends)]
        return np.reshape(products, (len(products), len(x), weights.shape[1]))
    product, start = np.zeros((len(x), weights.shape[-1])), 0
    for expert, end in enumerate(host(offsets).tolist()):
        end = min(max(end, start), len(x))
        product[start:end], start = x[start:end] @ weights[expert], end
    return product


@np.errstate(all="ignore")
def assert_product(got, a, b, bias=None, offsets=None, rounds=False, label="", in_fp8=False):
    """Each output, against its own terms.

    With `rounds`, operands may pass through the result's 16-bit dtype. With `in_fp8`, tensor cores
    may keep only 14 bits of each 128 terms' sum.
    """
    got, x, weights = host(got), values_of(a), values_of(b)
    exact, sizes = routed(x, weights, offsets), np.abs(weights)
    if getattr(b, "offset", None) is not None and sizes.size:  # Codes and offsets may cancel.
        sizes = sizes + np.nanmax(sizes, b.axis, keepdims=True, initial=0)
    if getattr(getattr(b, "format", None), "hadamard", None) and sizes.size:  # So may a run's.
        sizes = sizes + np.nanmax(sizes, b.axis, keepdims=True, initial=0)
        x_sizes = np.abs(x).max(-1, keepdims=True, initial=0) + np.abs(x)
    else:
        x_sizes = np.abs(x)
    error = 3e-5 * routed(x_sizes, sizes, offsets)
    error += 2.0**-130 * routed(np.abs(x), np.ones_like(sizes), offsets) + 2.0**-132
    if rounds:
        is_half = got.dtype == np.float16  # Whose subnormals are within reach.
        spread = np.sqrt(routed(x**2, (sizes + is_half * 2.0**-11) ** 2, offsets))
        error += (2.0**-9 if is_half else 2.0**-6) * spread
    if in_fp8:
        error += 2.0**-7 * np.sqrt(routed(x**2, sizes**2, offsets)) + 2.0**-8 * np.abs(exact)
    if isinstance(a, lp.QuantizedArray) and isinstance(b, lp.QuantizedArray):
        largest = a.format._scheme.element.largest * b.format._scheme.element.largest
        error += 2.0**-149 * largest * x.shape[-1]  # The product of two scales may be subnormal.
    if bias is not None:
        shape = (*weights.shape[:-2], 1, weights.shape[-1])
        per_expert = np.broadcast_to(values_of(bias)[..., None, :], shape)
        added = routed(np.ones((*x.shape[:-1], 1)), per_expert, offsets)
        exact, error = exact + added, error + np.abs(added) * (2.0**-8 if rounds else 1e-6)
    limits = ml_dtypes.finfo(got.dtype)
    error += float(limits.eps) * (np.abs(exact) + error) / 2 + float(limits.smallest_subnormal)

    assert got.shape == exact.shape, label
    got, exact = (
        np.clip(y, -float(limits.max), float(limits.max)) for y in (got.astype(float), exact)
    )
    wrong = np.where(np.isnan(exact), ~np.isnan(got), ~(np.abs(got - exact) <= error))
    if wrong.any():
        places = [tuple(place) for place in np.argwhere(wrong)[:4].tolist()]
        examples = "; ".join(f"at {at} got {got[at]}, wanted {exact[at]}" for at in places)
        raise AssertionError(f"{label}: {wrong.sum()} of {got.shape} differ: {examples}")
