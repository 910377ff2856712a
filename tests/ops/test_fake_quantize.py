"""`fake_quantize`."""

import numpy as np
import pytest
import reference
from checks import Poisoned, assert_same_values
from samples import EVERY_RULE, FEW_FORMATS, FORMATS, RAGGED, VALUE_KINDS, awkward, sample

import lowprec as lp


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("name", FORMATS)
def test_equals_the_round_trip(any_backend, name, axis):
    x = sample()
    x[3, 3] = 0 if reference.takes_amax(name) else np.inf
    y = lp.fake_quantize(any_backend.array(x), name, axis=axis)
    assert any_backend.holds(y)
    assert_same_values(y, reference.round_trip(x, name, axis))


@pytest.mark.parametrize("name", EVERY_RULE)
def test_equals_the_round_trip_under_every_rule(name):
    rng = np.random.default_rng(0)
    for kind in VALUE_KINDS:
        x = awkward(rng, (5, 151), "bfloat16", kind, finite=kind != "ties")
        assert_same_values(lp.fake_quantize(x, name), lp.quantize(x, name).dequantize(), kind)


@pytest.mark.parametrize("name", FEW_FORMATS)
def test_stochastic(backend, name):
    x, options = sample(), {"rounding": "stochastic", "seed": 4}
    wanted = lp.quantize(x, name, **options).dequantize()
    assert_same_values(lp.fake_quantize(backend.array(x), name, **options), wanted)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("name", FORMATS)
def test_in_place(backend, name, axis):
    x = sample((301, 151))
    array = backend.array(x)
    assert lp.fake_quantize(array, name, axis=axis, out=array) is array
    assert_same_values(array, reference.round_trip(x, name, axis))


def test_out_sets_the_dtype(backend):
    x, outputs = sample() * 1e4, Poisoned(backend)
    y = lp.fake_quantize(backend.array(x), "mxfp4", out=outputs.like(np.empty(RAGGED, "float16")))
    assert_same_values(y, reference.round_trip(x, "mxfp4", dtype="float16"))
    outputs.assert_margins_untouched()
