"""Comparisons that say where two results differ, and buffers that show stray writes."""

import tracemalloc

import numpy as np
import reference
from backends import host

import lowprec as lp
from lowprec import dispatch, interop
from lowprec.core.operations import RoundWithFeedback

FIELDS = ("data", "scale", "offset", "global_scale")
POISON = 0x7F


def fields_of(q):
    """The arrays of a result, on the host, by name."""
    if isinstance(q, dict):
        return q
    return {name: host(getattr(q, name)) for name in FIELDS if getattr(q, name) is not None}


def assert_same_bits(got, wanted, label="", any_nan=False):
    got, wanted = host(got), host(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
        f"{label}: got {got.dtype} {got.shape}, wanted {wanted.dtype} {wanted.shape}"
    )
    differs = got.view(f"u{got.itemsize}") != wanted.view(f"u{got.itemsize}")
    if any_nan:
        with np.errstate(invalid="ignore"):
            differs &= ~(np.isnan(got) & np.isnan(wanted))
    if differs.any():
        places = [tuple(place) for place in np.argwhere(differs)[:4].tolist()]
        examples = "; ".join(f"at {at} got {got[at]!r}, wanted {wanted[at]!r}" for at in places)
        raise AssertionError(f"{label}: {differs.sum()} of {got.shape} differ: {examples}")


def assert_same_values(got, wanted, label="values"):
    """Bit for bit, except that a NaN may have any pattern."""
    assert_same_bits(got, wanted, label, any_nan=True)


def assert_same_fields(got, wanted, label=""):
    got, wanted = fields_of(got), fields_of(wanted)
    assert got.keys() == wanted.keys(), label
    for name in reversed(wanted):  # Scales first: a wrong one explains wrong codes.
        assert_same_bits(got[name], wanted[name], f"{label} {name}")


def assert_follows_formulas(q, x, amax=None):
    """`q` holds the bytes that the reference gives for the NumPy array `x`."""
    assert (q.shape, q.dtype) == (x.shape, x.dtype.name)
    assert_same_fields(q, reference.quantize(x, q.format, q.axis, q.scale_layout, amax), repr(q))


def assert_round_trip_follows_formulas(q, x, amax=None):
    assert_follows_formulas(q, x, amax)
    wanted = reference.round_trip(x, q.format, q.axis, amax)
    assert_same_values(q.dequantize(), wanted, f"dequantized {q!r}")


def rebuilt(q, **changes):
    """`q` through the public constructor, with some arguments replaced."""
    names = (*FIELDS, "format", "shape", "dtype", "axis", "scale_layout")
    return lp.QuantizedArray(**{name: getattr(q, name) for name in names} | changes)


def moved(q, backend):
    """A copy of a result in another backend."""
    return rebuilt(q, **{name: backend.array(field) for name, field in fields_of(q).items()})


def peak_bytes(function):
    """The most that Python and NumPy allocate in a call, once a first one has prepared it."""
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Poisoned:
    """Makes outputs that are full of 0x7F bytes and lie between margins of the same.

    `shift` moves each array that many elements off its alignment.
    """

    def __init__(self, backend, shift=0, margin=256):
        self._backend, self._before, self._after = backend, margin + shift, margin
        self._buffers = []

    def like(self, model):
        """An output of the kind of `model`: a NumPy array, result or pair."""
        if isinstance(model, lp.QuantizedPair):
            return lp.QuantizedPair(*(half and self.like(half) for half in model))
        if isinstance(model, lp.QuantizedArray):
            return rebuilt(model, **{name: self.like(f) for name, f in fields_of(model).items()})
        size = self._before + model.size + self._after
        poison = np.full(size * model.itemsize, POISON, np.uint8).view(model.dtype)
        self._buffers.append(self._backend.array(poison))
        return self._buffers[-1][self._before : size - self._after].reshape(model.shape)

    def assert_margins_untouched(self):
        for buffer in map(host, self._buffers):
            margins = np.concatenate([buffer[: self._before], buffer[buffer.size - self._after :]])
            assert (margins.view(np.uint8) == POISON).all(), "memory beside an output was written"

    def assert_untouched(self):
        for buffer in map(host, self._buffers):
            assert (buffer.view(np.uint8) == POISON).all(), "an output was written"


def rounded_with_feedback(backend, w, q, columns):
    """GPTQ's kernel on some columns of w, under q's scales: their values and their errors."""
    values = np.ascontiguousarray(w.T[columns], np.float32)
    # One entry in each column, a power of two, leaves no sum whose order could matter.
    feedback = np.eye(len(columns), k=-1, dtype=np.float32) / 2
    inputs = values, values, feedback, columns.astype(np.int32), *q._arrays[1:]
    arrays = list(map(backend.array, inputs))
    framework, _ = interop.adopt(arrays[0])
    device, operation = framework.describe(arrays[0]).device, RoundWithFeedback(q.format._scheme)
    return dispatch.run(framework, device, operation, (*w.shape, len(columns)), *arrays)
