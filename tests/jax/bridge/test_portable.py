"""The lowering for platforms with no kernel, run on the CPU and the GPU, against NumPy's bytes."""

import numpy as np
import pytest
from jax_helpers import (
    assert_same,
    every_verb,
    host_mesh,
    platform_devices,
    run_and_watch,
    sharded,
    values,
)

import lowprec as lp
from lowprec import fused

jax = pytest.importorskip("jax")
native = pytest.importorskip("lowprec.jax.bridge.native")
traced = pytest.importorskip("lowprec.jax.bridge.traced")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def portably(request, monkeypatch):
    def run(function, *arrays):
        arrays = jax.device_put(arrays, platform_devices(request.param)[0])
        lowered = jax.jit(function).lower(*arrays)
        assert "@lowprec" not in lowered.as_text()
        return lowered.compile()(*arrays)

    monkeypatch.setattr(native, "library", lambda: None)
    return run


def awkward(dtype):
    """Rows of many sizes, and blocks of zeros, of −0, of one value, and with NaN and infinity."""
    reach = 3 if dtype == "float16" else 25
    x = (
        np.random.default_rng(0).standard_normal((2, 40, 70))
        * np.logspace(-reach, reach, 40)[:, None]
    )
    x[0, 0], x[0, 1], x[0, 2], x[1, 3, 5], x[1, 4, 6] = 0, -0.0, 1.5, np.nan, -np.inf
    return x.astype(dtype)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [
        ("int4-g32-asym-bf16", "float16", {}),
        ("mxfp4", "bfloat16", {"axis": -2, "scale_layout": "gemm"}),
        ("nvfp4", "bfloat16", {"rounding": "stochastic", "seed": 2**63 + 5, "batch_dims": 1}),
        slow("int3-g32-zp-fp16", "float32", {}),
        slow("int8-row", "float32", {"axis": 0}),
        slow("fp8-32x32", "float32", {"scale_layout": "gemm"}),
        slow("fp8-e5m2", "bfloat16", {"amax": 3.5}),
        slow("mxfp6-had32", "float16", {}),
        slow("nf4", "float32", {}),
        slow("mxfp4", "float32", {"search": True}),
    ],
)
def test_casts_give_numpys_bytes(portably, format, dtype, options):
    def verbs(x):
        q = lp.quantize(x, format, **options)
        return q, jax.numpy.nan_to_num(q.dequantize(), nan=7)  # NaN has many patterns of bits.

    x = awkward(dtype)
    assert_same(portably(verbs, x), verbs(x))


def test_division_is_rounded_once(portably):
    def quotients(a, b):
        a, b = traced.Traced(a), traced.Traced(b)
        return (a / b).value, (a / 7).value, (a * b + a).value

    rng = np.random.default_rng(0)
    a, b = np.ldexp(rng.uniform(-2, 2, (2, 1 << 16)), rng.integers(-40, 40, (2, 1 << 16))).astype(
        "f4"
    )
    a[:4], b[:4] = (0, 1, np.inf, 3), (2, 0, 2, 3)
    with np.errstate(all="ignore"), jax.enable_x64():
        assert_same(portably(quotients, a, b), [a / b, a / 7, a * b + a])


def test_rearranging_and_measuring(portably):
    def function(x):
        pair = lp.QuantizedPair(q := lp.quantize(x, "nvfp4-16x16"))
        pair.update_usage(rowwise=False, columnwise=True)
        return pair, q.with_scale_layout("gemm"), lp.amax(x)

    x = values(40, 64)
    assert_same(portably(function, x), function(x))


def test_fused_casts(portably):
    def function(x, weight):
        q, summed = fused.rms_norm(x, weight, "int8-row", residual=x[::-1])
        gated = fused.gated(x, x[::-1], "int8-row", activation="gelu")
        return q.dequantize(), summed, gated.dequantize()

    arrays = values(4, 64), values(64)
    for own, expected in zip(portably(function, *arrays), function(*arrays), strict=True):
        np.testing.assert_allclose(own, expected, atol=abs(expected).max() / 120)


def test_products(portably):
    def function(x, q, bias, ends):
        return lp.matmul(x, q.mT, bias=bias, offsets=ends), x @ q.mT, lp.quantize(x, "fp8") @ q[0].T

    arrays = (
        values(8, 64),
        lp.quantize(values(3, 16, 64), "mxfp4"),
        values(3, 16),
        np.int32([2, 2, 7]),
    )
    for own, expected in zip(portably(function, *arrays), function(*arrays), strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-4, atol=1e-3)


def test_a_sharded_array_is_quantized_where_it_lies(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    x, mesh = values(8, 64), host_mesh("Explicit", a=2, b=2)
    with jax.set_mesh(mesh):
        results, sent = run_and_watch(lambda x: every_verb(x, "fp8"), sharded(x, mesh, "a", "b"))
    assert not sent
    assert_same(results, every_verb(x, "fp8"))
