"""`out=` and `noop=`."""

import numpy as np
import pytest
import reference
from backends import host
from checks import POISON, Poisoned, assert_follows_formulas, assert_same_values
from samples import FEW_FORMATS, FORMATS, sample

import lowprec as lp

X = sample()
VERBS = {
    "quantize": lp.quantize,
    "quantize_both": lp.quantize_both,
    "fake_quantize": lp.fake_quantize,
    "quantize_many": lambda x, format, out=None, **options: lp.quantize_many(
        [x], format, out=out and [out], **options
    )[0],
}


@pytest.mark.parametrize("name", FORMATS)
def test_an_earlier_result_is_overwritten(backend, name):
    out = lp.quantize(backend.array(sample(seed=1)), name)
    data = out.data
    assert lp.quantize(backend.array(X), name, out=out) is out
    assert out.data is data
    assert_follows_formulas(out, X)


@pytest.mark.parametrize("name", FEW_FORMATS)
def test_the_callers_own_buffers_are_filled(backend, name):
    outputs = Poisoned(backend)
    pair = outputs.like(lp.quantize_both(X, name))
    assert lp.quantize_both(backend.array(X), name, out=pair) is pair
    for half in pair:
        assert_follows_formulas(half, X)
    y = outputs.like(X)
    assert lp.dequantize(pair.columnwise, out=y) is y
    assert_same_values(y, reference.round_trip(X, name, axis=-2))
    outputs.assert_margins_untouched()


@pytest.mark.parametrize("axis", [-1, -2])
def test_dequantize_into_a_strided_array_of_another_dtype(backend, axis):
    canvas = Poisoned(backend).like(np.empty((151, 74), np.float16))
    lp.quantize(backend.array(X), "mxfp6", axis=axis).dequantize(out=canvas[:, ::2].T)
    wanted = reference.round_trip(X, "mxfp6", axis, dtype="float16")
    assert_same_values(host(canvas)[:, ::2].T, wanted)
    assert (host(canvas)[:, 1::2].copy().view(np.uint8) == POISON).all()


@pytest.mark.parametrize(
    "model",
    [
        lambda: lp.quantize(X, "mxfp8-floor"),
        lambda: lp.quantize(X[:-1], "mxfp8"),
        lambda: lp.quantize(X, "mxfp8", axis=-2),
        lambda: lp.quantize(X, "mxfp8", scale_layout="gemm"),
        lambda: lp.quantize(X.astype(np.float16), "mxfp8"),
    ],
    ids=["format", "shape", "axis", "layout", "dtype"],
)
def test_a_mismatched_out_is_refused_before_any_write(backend, model):
    outputs, x = Poisoned(backend), backend.array(X)
    good, bad = outputs.like(lp.quantize(X, "mxfp8")), outputs.like(model())
    with pytest.raises(ValueError, match=r"out is .* it must be mxfp8 of float32 \(37, 151\)"):
        lp.quantize(x, "mxfp8", out=bad)
    with pytest.raises(ValueError, match=r"xs\[1\]: out is"):
        lp.quantize_many([x, x], "mxfp8", out=[good, bad])
    outputs.assert_untouched()


def test_other_wrong_outs():
    q = lp.quantize(X, "mxfp8")
    with pytest.raises(TypeError, match="must be a QuantizedArray"):
        lp.quantize(X, "mxfp8", out=X)
    with pytest.raises(TypeError, match="must be a QuantizedPair"):
        lp.quantize_both(X, "mxfp8", out=q)
    with pytest.raises(ValueError, match=r"must be \(37, 151\)"):
        q.dequantize(out=X.T.copy())
    with pytest.raises(ValueError, match="out alone sets the dtype"):
        q.dequantize("float16", out=X.copy())
    with pytest.raises(TypeError, match="dtype of out is int32"):
        q.dequantize(out=X.astype(np.int32))
    with pytest.raises(ValueError, match="broadcast"):
        q.dequantize(out=np.broadcast_to(X[0], X.shape))
    q.scale.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        lp.quantize(X + 1, "mxfp8", out=q)
    assert_follows_formulas(q, X)


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("name", ["fp8", "fp8-1x128", "nvfp4"])
def test_noop(backend, name, verb):
    outputs, x, call = Poisoned(backend), backend.array(X), VERBS[verb]
    out = outputs.like(call(X, name, scale_layout="gemm"))
    for flag in (True, np.True_, backend.array(np.int32(256))):
        assert call(x, name, scale_layout="gemm", out=out, noop=flag) is out
    outputs.assert_untouched()
    call(x, name, scale_layout="gemm", out=out, noop=backend.array(np.int32(0)))
    if verb == "fake_quantize":
        assert_same_values(out, reference.round_trip(X, name))
    else:
        assert_follows_formulas(getattr(out, "columnwise", out), X)


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float32"])
def test_noop_of_any_dtype(backend, dtype):
    outputs, x = Poisoned(backend), backend.array(X)
    out = outputs.like(lp.quantize(X, "mxfp4"))
    lp.quantize(x, "mxfp4", out=out, noop=backend.array(np.array([2.0**32]).astype(dtype)))
    outputs.assert_untouched()
    lp.quantize(x, "mxfp4", out=out, noop=backend.array(np.array([-0.0]).astype(dtype)))
    assert_follows_formulas(out, X)


def test_noop_leaves_history_and_random_state(backend):
    x, scaling, random = backend.array(X), lp.DelayedScaling(history=2), lp.RandomState(5)
    options = {"rounding": "stochastic", "seed": random}
    out = Poisoned(backend).like(lp.quantize(X, "fp8"))
    for flag in (True, backend.array(np.True_)):
        lp.quantize(x, scaling, out=out, noop=flag, **options)
    assert (scaling.state_dict()["amax_history"], random.state_dict()["calls"]) == ([0, 0], 0)
    lp.quantize(x, scaling, out=out, noop=backend.array(np.False_), **options)
    assert scaling.state_dict()["amax_history"] == [np.abs(X).max(), 0]
    assert random.state_dict()["calls"] == 1


@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a, a.T),
        lambda a: (a[:-1], a[1:]),
        lambda a: (a[:, 1:], a[:, :-1]),
        lambda a: (a, a[::-1]),
        lambda a: (a, a.view(np.float16)[:, ::2]),
    ],
    ids=["transposed", "next-row", "previous-column", "reversed", "dtype"],
)
def test_an_out_that_overlaps_x_out_of_step_is_refused(backend, views):
    values = sample((64, 64))
    array = backend.array(values)
    x, out = views(array)
    with pytest.raises(ValueError, match="out overlaps x"):
        lp.fake_quantize(x, "mxfp4", out=out)
    assert_same_values(array, values)


@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a, a[...]),
        lambda a: (a[:1], a[::64]),
        lambda a: (a[:, ::2], a[:, 1::2]),
        lambda a: (a[:, :32], a[:, 32:]),
        lambda a: (a[32:], a[:32]),
    ],
    ids=["same", "same-row", "interleaved", "side-by-side", "above"],
)
def test_an_out_in_step_with_x_or_clear_of_it_is_filled(backend, views):
    values = sample((64, 64))
    x, out = views(backend.array(values))
    lp.fake_quantize(x, "mxfp4", out=out)
    assert_same_values(out, reference.round_trip(views(values)[0], "mxfp4"))


@pytest.mark.parametrize("both", [False, True])
def test_one_result_cannot_be_the_out_of_two_arrays(both):
    first, second = lp.quantize_many([X, X], "mxfp8", both=both)
    with pytest.raises(ValueError, match=r"out\[2\] has the same data as out\[0\]"):
        lp.quantize_many([X + 1] * 3, "mxfp8", both=both, out=[first, second, first])
    assert_same_values(first.dequantize(), reference.round_trip(X, "mxfp8"))
