"""Every scale rule against the formulas, on ordinary and awkward values."""

import numpy as np
import pytest
import reference
from backends import CUPY, host
from checks import assert_round_trip_follows_formulas, assert_same_values
from samples import DTYPES, EVERY_RULE, FEW_FORMATS, FORMATS, RAGGED, VALUE_KINDS, awkward, sample

import lowprec as lp


def check_awkward_values(backend, name, dtype="float32"):
    rng = np.random.default_rng(1)
    for kind in VALUE_KINDS:
        for finite in (True, False):
            print(f"{kind=} {finite=}")
            x = awkward(rng, RAGGED, dtype, kind, finite)
            assert_round_trip_follows_formulas(lp.quantize(backend.array(x), name), x)


@pytest.mark.parametrize("name", EVERY_RULE)
def test_rule(backend, name):
    check_awkward_values(backend, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4-g32-asym", "fp8-e5m2", "fp8-1x128", "mxfp6", "nvfp4"])
def test_rule_in_software(software_conversion, name):
    check_awkward_values(CUPY, name, "bfloat16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("name", FEW_FORMATS)
def test_input_dtype(backend, name, dtype):
    check_awkward_values(backend, name, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dequantizing_saturates_at_the_output_dtype(backend, dtype):
    x = awkward(np.random.default_rng(0), RAGGED, "float32", "scaled")
    x[0, :2] = reference.MAX, -reference.MAX
    y = host(lp.quantize(backend.array(x), "mxfp6").dequantize(dtype))
    assert np.isfinite(y).all()
    assert_same_values(y, reference.round_trip(x, "mxfp6", dtype=dtype))


@pytest.mark.parametrize("name", FORMATS)
def test_every_framework_answers_in_kind(any_backend, name):
    x = sample()
    q = lp.quantize(any_backend.array(x), name)
    assert all(map(any_backend.holds, (q.data, q.scale, q.dequantize())))
    assert_round_trip_follows_formulas(q, x)


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("int8-g512", 2000),
        ("int4-g4096-asym", 9000),
        ("fp8-1x16384", 40000),
        ("int4-g70000-zp", 150001),
        ("fp8-row", 16384),
        ("int8-row-asym", 300007),
    ],
)
@pytest.mark.parametrize("axis", [-1, -2])
def test_long_blocks(backend, name, length, axis):
    x = sample((3, length) if axis == -1 else (length, 3), "bfloat16")
    assert_round_trip_follows_formulas(lp.quantize(backend.array(x), name, axis=axis), x)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
@pytest.mark.parametrize("amax", [0, 1e-42, 0.5, 3, 1e4, 1e300, np.inf, np.nan])
def test_given_amax(backend, name, amax):
    x = sample()
    x[0, :3], x[5, 70] = (np.nan, np.inf, -np.inf), -np.nan
    assert_round_trip_follows_formulas(lp.quantize(backend.array(x), name, amax=amax), x, amax)


@pytest.mark.parametrize("dtype", [*DTYPES, "int8", "int16", "int32", "int64"])
def test_amax_of_any_dtype_is_converted(backend, dtype):
    x, amax = sample(), np.array(-12, dtype)
    for given in (backend.array(amax), backend.array(amax.reshape(1)), amax, abs(amax)[()]):
        assert_round_trip_follows_formulas(lp.quantize(backend.array(x), "fp8", amax=given), x, 12)


@pytest.mark.parametrize("dtype", DTYPES)
def test_amax(any_backend, dtype):
    if any_backend.framework == "jax" and dtype == "float64":
        pytest.skip("JAX has no float64 by default")
    x = sample(dtype=dtype)
    for peak in (-999, np.inf, np.nan):
        x[-1, -1] = peak
        result = lp.amax(any_backend.array(x))
        assert any_backend.holds(result)
        assert_same_values(result, np.abs(x[-1, -1].astype(np.float32)))
    assert_same_values(lp.amax(any_backend.array(x[:0])), np.float32(0))
