"""Inputs for which a fused step has one right answer, so that bytes can be compared."""

import functools
import math

import numpy as np
from checks import assert_same_fields
from samples import RAGGED, sample

import lowprec as lp

FORMULAS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
}


@functools.cache
def _safe_gates(dtype):
    """No activation of these is near a tie. In float32, only those left unchanged qualify."""
    if dtype == "float32":
        return np.linspace(20, 60, 999, dtype=dtype)
    gates = np.linspace(-2, 8, 999).astype(dtype)
    is_safe = np.ones(gates.shape, bool)
    for formula in FORMULAS.values():
        exact = formula(gates.astype(np.float64))
        is_safe &= (exact * (1 - 2**-15)).astype(dtype) == (exact * (1 + 2**-15)).astype(dtype)
    return gates[is_safe]


def safe_gates(rng, shape, dtype):
    return rng.choice(_safe_gates(dtype), shape)


def small_integers(rng, shape, dtype):
    """The squares of sums of two add up exactly in any order, in rows of up to 65,536."""
    reach = rng.integers(1, 9, (*shape[:-1], 1))
    return rng.integers(-reach, reach + 1, shape).astype(dtype)


def gated(gate, up, activation="silu"):
    activated = FORMULAS[activation](gate.astype(np.float64)).astype(gate.dtype)
    return (activated.astype(np.float64) * up.astype(np.float64)).astype(gate.dtype)


def rms_norm(x, weight, eps=1e-6):
    values = x.astype(np.float32)
    mean_square = (values * values).sum(-1, keepdims=True) / np.float32(max(x.shape[-1], 1))
    factor = 1 / np.sqrt(mean_square + np.float32(eps))
    return (values * factor * weight.astype(np.float32)).astype(x.dtype)


def inputs(shape=RAGGED, dtype="bfloat16"):
    """Gate, up, x, residual and weight."""
    rng = np.random.default_rng(0)
    x, residual = (small_integers(rng, shape, dtype) for _ in range(2))
    weight = sample(shape[-1:], dtype, seed=1)
    return safe_gates(rng, shape, dtype), sample(shape, dtype), x, residual, weight


def assert_same(result, wanted):
    assert type(result) is type(wanted)
    pairs = [(result, wanted)]
    if isinstance(wanted, lp.QuantizedPair):
        pairs = zip(result, wanted, strict=True)
    for half, wanted_half in pairs:
        assert (half.format, half.shape) == (wanted_half.format, wanted_half.shape)
        assert (half.dtype, half.axis) == (wanted_half.dtype, wanted_half.axis)
        assert_same_fields(half, wanted_half, repr(half))
