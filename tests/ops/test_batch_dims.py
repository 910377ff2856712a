"""`batch_dims` gives the bytes of separate calls, and `empty` a result that they can fill."""

import numpy as np
import pytest
from backends import host
from checks import assert_same_fields, assert_same_values
from samples import sample

import lowprec as lp
from lowprec.cpu.reference import pieces


def separately(x, name, batch_dims, amax=None, **options):
    if not batch_dims:
        return lp.quantize(x, name, amax=amax, **options)
    amaxes = [None] * len(x) if amax is None else np.broadcast_to(amax, x.shape[:batch_dims])
    each = zip(x, amaxes, strict=True)
    return lp.stack([separately(part, name, batch_dims - 1, a, **options) for part, a in each])


@pytest.mark.parametrize("layout", ["compact", "gemm"])
@pytest.mark.parametrize(
    ("name", "batch_dims", "axis"),
    [
        ("fp8", 1, -1),
        ("fp8-pow2", 3, -1),
        ("nvfp4", 1, -3),
        ("nvfp4", 2, -2),
        ("nvfp4", 3, -1),
        ("nvfp4-16x16", 2, -1),
        ("mxfp4", 2, -1),
    ],
)
def test_each_index_has_its_own_scale(backend, name, batch_dims, axis, layout):
    x, options = sample((2, 3, 19, 37), "bfloat16"), {"axis": axis, "scale_layout": layout}
    x[1, 0, 0, 0], x[0, 1] = np.nan, 0
    wanted = separately(x, name, batch_dims, **options)
    x, options["batch_dims"] = backend.array(x), batch_dims
    out = lp.empty(x.shape, name, like=x, **options)
    assert_same_fields(lp.quantize(x, name, **options), wanted)
    assert_same_fields(lp.quantize_many([x], name, out=[out], **options)[0], wanted)
    assert_same_values(lp.fake_quantize(x, name, **options), wanted.dequantize())


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
@pytest.mark.parametrize("amax", [None, 2.5, np.float16([1, 30, 0.25])], ids=str)
def test_both_directions_in_every_framework(any_backend, name, amax):
    x = sample((3, 19, 37))
    given = any_backend.array(amax) if isinstance(amax, np.ndarray) else amax
    pair = lp.quantize_both(any_backend.array(x), name, batch_dims=1, amax=given)
    for half in pair:
        assert_same_fields(half, separately(x, name, 1, amax, axis=half.axis))
    assert_same_values(pair.rowwise.mT.dequantize(), host(pair.dequantize()).swapaxes(1, 2))


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
@pytest.mark.parametrize("shape", [(3, 2, pieces.PIECE_VALUES // 2 + 8), (40, 90, 96)], ids=str)
def test_large_views_whose_stack_is_not_outermost(backend, name, shape):
    stored = sample(shape[::-1])
    q = lp.quantize(backend.array(stored).T, name, batch_dims=1)
    assert_same_fields(q, separately(stored.T, name, 1))


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_empty_tensors_have_scales_too(backend, name):
    for x in (sample((600, 0, 5)), sample((3, 5, 0))):
        q = lp.quantize(backend.array(x), name, batch_dims=1)
        assert_same_fields(q, separately(x, name, 1))
    none = lp.quantize(backend.array(sample((0, 3, 5))), name, batch_dims=1)
    assert getattr(none, none.format._scheme.tensor_wide_field).shape == (0,)
    assert none.dequantize().shape == (0, 3, 5)


def test_a_stack_is_filled_one_tensor_at_a_time(backend):
    x = backend.array(sample((3, 19, 37)))
    q = lp.empty(x.shape, "nvfp4", like=x, scale_layout="gemm", batch_dims=1)
    for values, part in zip(x, q, strict=True):
        lp.quantize(values, "nvfp4", scale_layout="gemm", out=part)
    assert_same_fields(q, lp.quantize(x, "nvfp4", scale_layout="gemm", batch_dims=1))


def test_empty_follows_like(any_backend):
    like = any_backend.array(sample((2, 8), "bfloat16"))
    q = lp.empty([5, 40], "int4-g32-asym", like=like, axis=0)
    assert (q.shape, q.dtype, q.axis, q.device) == (
        (5, 40),
        "bfloat16",
        -2,
        getattr(like, "device", "cpu"),
    )
    assert any_backend.holds(q.dequantize())
    assert lp.empty((3,), lp.DelayedScaling(), like=q).dtype == "bfloat16"
    assert lp.empty((3,), "fp8", like=q.data, dtype="float16").dtype == "float16"


X = sample((3, 4, 32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lp.quantize(X, "fp8", batch_dims=3), ValueError, "from 0 to 2"),
        (lambda: lp.quantize(X, "mxfp4", batch_dims=-1), ValueError, "from 0 to 2"),
        (lambda: lp.quantize(X, "fp8", batch_dims=1, axis=0), ValueError, "from 0 to 0"),
        (lambda: lp.quantize(X, "nvfp4-16x16", batch_dims=2), ValueError, "from 0 to 1"),
        (lambda: lp.quantize_both(X, "fp8", batch_dims=2), ValueError, "from 0 to 1"),
        (lambda: lp.quantize_many([X, X[0, 0]], "fp8", batch_dims=1), ValueError, r"xs\[1\]"),
        (lambda: lp.quantize(X, "fp8", batch_dims=True), TypeError, "integer"),
        (lambda: lp.quantize(X, lp.DelayedScaling(), batch_dims=1), ValueError, "one scale"),
        (lambda: lp.quantize(X, "fp8", batch_dims=1, amax=lp.amax(X)), ValueError, r"\(3,\)"),
        (
            lambda: lp.quantize(X, "fp8", batch_dims=1, out=lp.quantize(X, "fp8")),
            ValueError,
            "from 3",
        ),
        (lambda: lp.empty((3, -1), "fp8", like=X), ValueError, "tuple of sizes"),
        (lambda: lp.empty((3,), "fp8", like=np.arange(3)), TypeError, "dtype is not given"),
        (lambda: lp.empty((3,), "fp8", like="numpy"), TypeError, "like is of type str"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
