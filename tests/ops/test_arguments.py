"""Bad arguments get an error that names the argument and what would work."""

import numpy as np
import pytest
from samples import sample

import lowprec as lp

X = sample((4, 32))
RANDOM = {"rounding": "stochastic"}


@pytest.mark.parametrize("verb", [lp.quantize, lp.quantize_both, lp.fake_quantize])
@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is of type list; it must be a NumPy"),
        ({"x": X.astype(np.int32)}, TypeError, "x is int32; it must be one of float16"),
        ({"x": X.astype(np.complex64)}, TypeError, "x is complex64"),
        ({"x": np.ma.masked_less(X, 0)}, TypeError, "x is a masked array"),
        ({"x": np.float32(1)}, ValueError, r"shape \(\)"),
        ({"format": None}, TypeError, "format must be .* not None"),
        ({"format": ["fp8"]}, TypeError, "format must be"),
        ({"format": lp.MXFP4}, TypeError, r"call it: MXFP4\(\)"),
        ({"format": lp.Format()}, TypeError, "base class"),
        ({"format": "fp9"}, ValueError, "Near names: fp8"),
        ({"scale_layout": "swizzled"}, ValueError, "'swizzled'; it must be 'compact' or 'gemm'"),
        ({"scale_layout": ["gemm"]}, ValueError, "scale_layout is"),
        ({"scale_layout": X}, ValueError, "scale_layout is array"),
        ({"scale_layout": np.array(["gemm"])}, ValueError, "scale_layout is array"),
        ({"rounding": X}, ValueError, "rounding is array"),
        ({"format": "mxfp4", "amax": 1.0}, ValueError, "only per-tensor formats and NVFP4"),
        ({"format": lp.DelayedScaling(), "amax": 1.0}, ValueError, "has its own scale"),
        ({"amax": -1.0}, ValueError, "amax is -1.0"),
        ({"amax": "big"}, TypeError, "amax is 'big'; it must be a number or a scalar array"),
        ({"amax": np.ones(2)}, ValueError, r"amax is float64 \(2,\)"),
        ({"rounding": "up"}, ValueError, "'up'; it must be 'nearest' or 'stochastic'"),
        (RANDOM, ValueError, "needs a seed"),
        ({"seed": 1}, ValueError, "add rounding='stochastic'"),
        (RANDOM | {"seed": -1}, ValueError, r"seed is -1; it must be from 0 to 2\*\*64"),
        (RANDOM | {"seed": 1.5}, TypeError, "seed is 1.5; it must be an int, a RandomState"),
        ({"noop": True}, ValueError, "noop needs out="),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_quantizing_verbs(verb, changes, kind, message):
    with pytest.raises(kind, match=message):
        verb(**{"x": X, "format": "fp8"} | changes)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: lp.quantize(X, "fp8", axis=2), ValueError, r"axis is 2.*\(4, 32\)"),
        (lambda: lp.quantize(X, "fp8", axis=1.0), TypeError, "axis is 1.0"),
        (lambda: lp.quantize(X, "fp8", axis=True), TypeError, "axis is True"),
        (lambda: lp.quantize(X, "fp8", axis=None), TypeError, "axis is None"),
        (lambda: lp.quantize(X[None], "nvfp4-16x16", axis=0), ValueError, "only -1 or -2"),
        (lambda: lp.quantize_both(X, "fp8", axis=-1), TypeError, "axis is -1"),
        (lambda: lp.quantize_both(X[0], "fp8"), ValueError, "two or more dimensions"),
        (lambda: lp.quantize_many(X, "fp8"), TypeError, "xs is of type ndarray"),
        (lambda: lp.quantize_many([X], ["fp8"] * 2), ValueError, "formats has 2 entries"),
        (lambda: lp.quantize_many([X], "fp8", amax=1.0), TypeError, "amax .* must be a list"),
        (lambda: lp.quantize_many([X], "fp8", out=[]), ValueError, "out has 0 entries"),
        (lambda: lp.quantize_many([X, None], "fp8"), TypeError, r"xs\[1\]"),
        (lambda: lp.quantize_many([X], "fp8", both=True, axis=0), TypeError, "axis is 0"),
        (lambda: lp.quantize_many([], "fp9"), ValueError, "unknown format"),
        (lambda: lp.FP8(block=np.array([1, 128])), ValueError, "block is array"),
        (lambda: lp.NVFP4(block=np.array([1, 16])), ValueError, "block is array"),
        (lambda: lp.Int4(group_size=np.array([8, 8])), ValueError, "group_size is array"),
        (lambda: lp.quantize_many([], "fp8", scale_layout="x"), ValueError, "scale_layout is 'x'"),
        (lambda: lp.quantize_many([X], lp.MXFP4), TypeError, r"call it: MXFP4\(\)"),
        (lambda: lp.quantize_both(X, "fp8").update_usage(X), TypeError, "rowwise is array"),
        (lambda: lp.MXFP4().dequantize(lp.quantize_both(X, "fp8")), ValueError, "q is in fp8"),
        (lambda: lp.concatenate([lp.quantize(X, "fp8")], check="no"), TypeError, "check is 'no'"),
        (lambda: lp.quantize(X, "fp8").to(X), ValueError, "framework is array"),
        (lambda: lp.dequantize(X), TypeError, "q is of type ndarray"),
        (lambda: lp.quantize(X, "fp8").dequantize("int8"), TypeError, "dtype is int8"),
        (lambda: lp.quantize(X, "fp8").with_scale_layout("x"), ValueError, "layout is 'x'"),
        (lambda: lp.quantize(X, "fp8").to("mlx"), ValueError, "framework is 'mlx'"),
        (lambda: lp.quantize(X, "fp8").to("numpy", "cuda:0"), ValueError, "cannot be on cuda:0"),
        (lambda: lp.amax(X > 0), TypeError, "x is bool"),
        (lambda: lp.RandomState("1"), TypeError, "seed is '1'"),
        (lambda: lp.RandomState(1).load_state_dict({}), ValueError, "state_dict"),
    ],
)
def test_other_calls(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_refused_call_leaves_state_alone():
    scaling, random = lp.DelayedScaling(history=1), lp.RandomState(1)
    with pytest.raises(TypeError):
        lp.quantize_many([X, X > 0], scaling, seed=random, **RANDOM)
    assert (scaling.state_dict()["amax_history"], random.state_dict()["calls"]) == ([0], 0)
