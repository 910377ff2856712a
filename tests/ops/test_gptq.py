"""Rounding with error feedback."""

import numpy as np
import pytest
from backends import host
from checks import assert_same_fields
from samples import sample

import lowprec as lp

RNG = np.random.default_rng(0)
# Inputs that are correlated and of uneven size, as a model's are. K takes three turns of a kernel.
X = RNG.standard_normal((900, 300)) @ RNG.standard_normal((300, 300)) * RNG.lognormal(0, 0.5, 300)
HESSIAN, W = (X.T @ X).astype(np.float32), sample((40, 300))


def loss(q, w=W):
    return np.square(X @ (host(q.dequantize("float32")) - w).T).sum()


def test_it_is_the_papers_algorithm():
    """Columns by falling diagonal, each passing its error on through the inverse's factor."""
    q = lp.gptq(W, "int4-g32", HESSIAN)
    order = np.argsort(-HESSIAN.diagonal())
    damped = X.T @ X + 0.01 * HESSIAN.diagonal().mean() * np.eye(300)
    upper = np.linalg.cholesky(np.linalg.inv(damped[order][:, order])).T
    w, steps = W[:, order].astype(np.float64), q.scale[:, order // 32]
    for k in range(300):
        rounded = np.clip(np.rint(w[:, k] / steps[:, k]), -8, 7) * steps[:, k]
        w[:, k:] -= np.outer((w[:, k] - rounded) / upper[k, k], upper[k, k:])
    same_rows = np.isclose(q.dequantize()[:, order], w, atol=1e-5).all(axis=1)
    assert same_rows.mean() > 0.9  # A near tie may go the other way, and take its row along.


@pytest.mark.parametrize(
    "name",
    [
        *("int2-g32", "int4-asym-bf16", "int3-row-zp", "int8-tensor", "fp8", "fp8-32x32", "nf4"),
        *("mxfp4", "mxint8", "nvfp4", "nvfp4-16x16", "int4-had64", "nvfp4-had16"),
    ],
)
def test_the_products_error_falls_by_half(backend, name):
    w = W.astype("bfloat16")
    q, plain = lp.gptq(backend.array(w), name, backend.array(HESSIAN)), lp.quantize(w, name)
    assert repr(q.to("numpy")) == repr(plain)
    assert loss(q, w) < loss(plain, w) / 2


def test_every_framework_works_on_its_own_arrays(any_backend):
    q = lp.gptq(any_backend.array(W), "nvfp4-had16", any_backend.array(HESSIAN), amax=30)
    wanted = lp.gptq(W, "nvfp4-had16", HESSIAN, amax=30)
    assert any_backend.holds(q.data)
    assert host(q.global_scale) == lp.quantize(W, "nvfp4", amax=30).global_scale
    assert loss(q) == pytest.approx(loss(wanted), rel=0.05)


@pytest.mark.parametrize("factor", [2.0**-120, 2.0**200])
def test_the_hessians_size_does_not_matter(factor):
    assert_same_fields(lp.gptq(W, "int4", X.T @ X * factor), lp.gptq(W, "int4", X.T @ X))


@pytest.mark.parametrize("hessian", [np.eye(300), np.zeros((300, 300))], ids=["identity", "zeros"])
def test_with_nothing_to_feed_back_it_is_a_search(hessian):
    q = lp.gptq(W, "int4", hessian, damping=0)
    assert_same_fields(q, lp.quantize(W, "int4", search=True))


@pytest.mark.parametrize("damping", [0, 0.01])
def test_few_tokens_and_dead_inputs(any_backend, damping):
    x = X[:20].astype(np.float32) * (np.arange(300) % 7 > 0)
    q = lp.gptq(any_backend.array(W), "int4", any_backend.array(x.T @ x), damping=damping)
    error, plain = host(q.dequantize()) - W, lp.fake_quantize(W, "int4") - W
    assert np.linalg.norm(x @ error.T) < np.linalg.norm(x @ plain.T) / 2
    assert np.linalg.norm(error) < 3 * np.linalg.norm(plain)


def test_a_nan_stays_in_its_block(backend):
    w = W.copy()
    w[3, 200] = np.nan
    q = lp.gptq(backend.array(w), "int4", backend.array(HESSIAN))
    assert np.array_equal(np.isnan(host(q.dequantize())), np.isnan(lp.fake_quantize(w, "int4")))


def test_inputs_are_left_alone_and_may_be_empty_or_want_gradients():
    torch = pytest.importorskip("torch")
    w, hessian = torch.tensor(W, requires_grad=True), torch.tensor(HESSIAN)
    assert loss(lp.gptq(w, "int4", hessian)) < loss(lp.quantize(W, "int4")) / 2
    assert np.array_equal(host(w), W) and np.array_equal(host(hessian), HESSIAN)
    assert lp.gptq(w[:0], "int4", hessian).shape == (0, 300)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"w": W[0]}, "must be a matrix"),
        ({"w": W.astype(int)}, "the dtype of w"),
        ({"hessian": HESSIAN[1:]}, r"hessian is float32 \(299, 300\)"),
        ({"hessian": HESSIAN * np.nan}, "NaN or an infinity"),
        ({"hessian": -HESSIAN}, "positive semidefinite"),
        ({"hessian": np.triu(HESSIAN)}, "not symmetric"),
        ({"damping": -1}, "damping is -1"),
        ({"amax": 1}, "amax is given for int4"),
        ({"format": lp.DelayedScaling()}, "must be a lowprec.Format"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lp.gptq(**{"w": W, "format": "int4", "hessian": HESSIAN} | arguments)


@pytest.mark.parametrize("format", ["int4-g32", "mxfp4-had32"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_changes_nothing(format, dtype):
    torch = pytest.importorskip("torch")
    w, hessian = torch.tensor(W[:, :288]), torch.tensor(HESSIAN[:288, :288])
    with torch.autocast("cpu", getattr(torch, dtype)):
        q = lp.gptq(w, format, hessian)
    assert torch.equal(q.dequantize(), lp.gptq(w, format, hessian).dequantize())


def test_tracing_is_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda w, hessian: lp.gptq(w, "int4", hessian))(W, HESSIAN)
