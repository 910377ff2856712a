"""What holds for any finite input, on every framework."""

import numpy as np
import pytest
import reference
from backends import host
from checks import assert_round_trip_follows_formulas, assert_same_bits, assert_same_fields
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from samples import DTYPES, EVERY_RULE, FEW_FORMATS, VALUE_KINDS, awkward

import lowprec as lp

SHAPE = (3, 151)
few = settings(max_examples=10)


def floats(bound=None):
    bounds = {"min_value": -bound, "max_value": bound} if bound else {}
    finite = st.floats(width=32, allow_nan=False, allow_infinity=False, **bounds)
    return arrays(np.float32, SHAPE, elements=finite)


@pytest.mark.parametrize("name", FEW_FORMATS)
@few
@given(x=floats())
def test_finite_in_finite_out(any_backend, name, x):
    q = lp.quantize(any_backend.array(x), name)
    assert np.isfinite(host(q.dequantize())).all()
    assert_round_trip_follows_formulas(q, x)


@pytest.mark.parametrize("name", ["int8", "int4-g32-asym", "int4-bf16", "int4-g32-zp-bf16"])
@few
@given(x=floats(2.0**120))
def test_integers_are_within_half_a_step(backend, name, x):
    q = lp.quantize(backend.array(x), name)
    size = q.format.group_size
    step = np.repeat(host(q.scale).astype(np.float64), size, axis=-1)[:, : SHAPE[1]]
    rounding = 2.0**-21 * np.abs(x).max(axis=-1, keepdims=True) + 2.0**-140
    assert (np.abs(host(q.dequantize()) - x.astype(np.float64)) <= step / 2 + rounding).all()


@pytest.mark.parametrize("name", ["fp8-1x128", "mxfp6", "nvfp4"])
@few
@given(x=floats())
def test_negating_the_input_negates_the_result(backend, name, x):
    y, negated = (host(lp.quantize(backend.array(v), name).dequantize()) for v in (x, -x))
    assert_same_bits(negated, -y)


@pytest.mark.parametrize("name", ["mxfp8-floor", "mxfp4-floor"])
@few
@given(x=floats(2.0**100))
def test_quantizing_twice_changes_nothing(backend, name, x):
    q = lp.quantize(backend.array(x), name)
    assert_same_bits(lp.quantize(q.dequantize(), name).dequantize(), q.dequantize())


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4-rceil"])
@few
@given(x=floats())
def test_rceil_never_clips(backend, name, x):
    q = lp.quantize(backend.array(x), name)
    limit = 2.0 ** (host(q.scale).astype(int) - 127) * reference.largest(q.format.element)
    assert (np.abs(x) <= np.repeat(limit, 32, axis=-1)[:, : SHAPE[1]]).all()


@settings(max_examples=300)
@given(
    name=st.sampled_from(EVERY_RULE),
    dtype=st.sampled_from(DTYPES),
    shape=array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=40),
    kind=st.sampled_from(VALUE_KINDS),
    layout=st.sampled_from(["compact", "gemm"]),
    data=st.data(),
)
def test_axis_is_a_move_to_the_end(name, dtype, shape, kind, layout, data):
    x = awkward(np.random.default_rng(0), shape, dtype, kind)
    axis = data.draw(st.integers(-min(len(shape), 2 if reference.is_square(name) else 3), -1))
    q = lp.quantize(x, name, axis=axis, scale_layout=layout)
    assert_same_fields(q, lp.quantize(np.moveaxis(x, axis, -1).copy(), name, scale_layout=layout))
    assert_round_trip_follows_formulas(q, x)
