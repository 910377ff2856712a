"""Memory that overlaps, memory that is gone, and memory that a call must leave as it found it."""

import numpy as np
import pytest
from backends import host
from checks import assert_follows_formulas, rebuilt
from samples import sample

import lowprec as lp

X = sample((8, 64))


@pytest.fixture
def mutable(any_backend):
    if any_backend.framework == "jax":
        pytest.skip("JAX has no out=")
    return any_backend


def as_dtype(array, name):
    return array.view(
        name if isinstance(array.dtype, np.dtype) else getattr(__import__("torch"), name)
    )


def bytes_in(array, shape, start=0):
    return as_dtype(array.reshape(-1), "uint8")[start : start + np.prod(shape)].reshape(shape)


def test_dequantizing_over_the_codes_is_refused(mutable):
    room = mutable.array(X)
    q = lp.quantize(mutable.array(X), "mxfp8")
    q = rebuilt(q, data=bytes_in(room, (8, 64), 1024))
    with pytest.raises(ValueError, match="out overlaps data"):
        q.dequantize(out=room)
    assert np.array_equal(host(room), X)


@pytest.mark.parametrize("field", ["data", "scale"])
def test_fields_that_lie_in_x_are_refused(mutable, field):
    x, q = mutable.array(X), lp.quantize(mutable.array(X), "mxfp8")
    other = lp.quantize(x, "mxfp8")
    inside = rebuilt(q, **{field: bytes_in(x, tuple(getattr(q, field).shape), 64)})
    with pytest.raises(ValueError, match="out overlaps x"):
        lp.quantize(x, "mxfp8", out=inside)
    with pytest.raises(ValueError, match=r"out\[0\] overlaps xs\[1\]"):
        lp.quantize_many([mutable.array(X), x], "mxfp8", out=[inside, other])
    assert np.array_equal(host(x), X)


def test_outs_that_share_a_buffer_must_keep_apart(mutable):
    x, room = mutable.array(X), mutable.array(np.zeros(2048, np.uint8))
    first, second = lp.quantize_many([x, x], "mxfp8")

    def placed(*starts):
        pairs = zip((first, second), starts, strict=True)
        return [rebuilt(q, data=bytes_in(room, (8, 64), start)) for q, start in pairs]

    for q in lp.quantize_many([x, x], "mxfp8", out=placed(0, 512)):
        assert_follows_formulas(q, X)
    with pytest.raises(ValueError, match=r"out\[1\] overlaps out\[0\]"):
        lp.quantize_many([x, x], "mxfp8", out=placed(0, 511))
    with pytest.raises(ValueError, match="the fields of out overlap"):
        lp.quantize(x, "mxfp8", out=rebuilt(first, scale=bytes_in(first.data, (8, 2))))


def test_a_result_cannot_be_its_own_amax_but_its_halves_may_share_a_scale(mutable):
    x = mutable.array(X)
    row, column = lp.quantize_both(-x, "fp8")
    with pytest.raises(ValueError, match="out overlaps amax"):
        lp.quantize(x, "fp8", amax=row.scale, out=row)
    for half in lp.quantize_both(
        x, "fp8", out=lp.QuantizedPair(row, rebuilt(column, scale=row.scale))
    ):
        assert_follows_formulas(half, X)


def test_an_out_whose_own_elements_meet_is_refused():
    room = np.zeros(1024, np.float32)
    windows = np.lib.stride_tricks.as_strided(room, X.shape, (63 * 4, 4))
    with pytest.raises(ValueError, match="elements share memory"):
        lp.quantize(X, "mxfp8").dequantize(out=windows)
    assert not room.any()


def test_a_refused_call_gives_no_state_a_home_and_draws_nothing(mutable):
    x, scaling, random = mutable.array(X), lp.DelayedScaling(), lp.RandomState(0)
    noise = {"rounding": "stochastic", "seed": random}
    overlapping = rebuilt(lp.quantize(x, "fp8"), data=bytes_in(x, (8, 64)))
    for refused in (
        lambda: lp.quantize_many([x, x[0, 0]], scaling, **noise),
        lambda: lp.quantize_many([x, x], scaling, axis=5, **noise),
        lambda: lp.quantize_many([x], scaling, out=[overlapping], **noise),
        lambda: lp.quantize(x, scaling, out=overlapping, **noise),
        lambda: lp.quantize(x, scaling, rounding="stochastic", seed=-1),
    ):
        with pytest.raises(ValueError, match=r"shape|overlaps|seed"):
            refused()
        assert (scaling._home, random._home, random.state_dict()["calls"]) == (None, None, 0)
    lp.quantize(X, scaling, **noise)


class TestPyTorchStorage:
    @pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
    def x(self, request):
        return pytest.importorskip("torch").tensor(X, device=request.param)

    @pytest.mark.parametrize("kept", [0, 2044])
    def test_a_freed_or_shrunk_input_is_refused(self, x, kept, tmp_path):
        calls = [
            lambda x: lp.quantize(x, "mxfp8"),
            lambda x: lp.quantize_many([x, x], "mxfp8"),
            lambda x: lp.fake_quantize(x, "nvfp4"),
            lambda x: lp.amax(x),
            lambda x: lp.save(tmp_path / "x.safetensors", {"x": x}),
        ]
        views = [x, x[4:], x.t()]
        for call in calls[:-1]:
            call(x)
        x.untyped_storage().resize_(kept)
        for call in calls:
            for view in views:
                with pytest.raises(ValueError, match="freed or shrunk"):
                    call(view)

    def test_freed_fields_are_refused(self, x):
        from lowprec.torch import scaled_mm

        q = lp.quantize(x, "fp8-1x128", scale_layout="gemm")
        calls = [
            q.dequantize,
            lambda: lp.quantize(x, "fp8-1x128", scale_layout="gemm", out=q),
            lambda: q.with_scale_layout("compact"),
            lambda: lp.concatenate([q, q]),
            lambda: scaled_mm(q, q),
        ]
        for call in calls:
            call()
        q.scale.untyped_storage().resize_(0)
        for call in (*calls, lambda: q.to("numpy")):
            with pytest.raises(ValueError, match="freed or shrunk"):
                call()

    def test_storage_can_still_be_resized_after_any_call(self, x, tmp_path):
        amax, out = x.new_tensor(3.0), x.clone()
        q = lp.quantize(x, "nvfp4", amax=amax)
        lp.quantize(X, "nvfp4", amax=amax)
        lp.concatenate([q, q])
        q.dequantize(out=out)
        lp.save(tmp_path / "x.safetensors", {"x": x, "q": q})
        for tensor in (x, amax, out, q.data, q.global_scale):
            tensor.untyped_storage().resize_(0)

    def test_state_first_used_in_inference_mode_can_be_loaded(self, x):
        import torch

        scaling, random = lp.DelayedScaling(history=2), lp.RandomState(1)
        with torch.inference_mode():
            lp.quantize(x, scaling, rounding="stochastic", seed=random)
        scaling.amax_history.mul_(2)  # As an all-reduce would change it.
        for state, saved in [
            (scaling, {"scale": 2.0, "amax_history": [1.0, 3.0]}),
            (random, {"seed": 5, "calls": 6}),
        ]:
            state.load_state_dict(saved)
            assert state.state_dict() == saved
