"""NumPy's and CuPy's own functions give plain values, and dequantize only what they need."""

import importlib

import numpy as np
import pytest
from backends import host
from checks import assert_same_fields, assert_same_values, peak_bytes
from samples import sample

import lowprec as lp

X = sample((6, 70, 100))


def assert_close(got, wanted):
    got = host(got)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert np.linalg.norm(got - wanted) <= 1e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", ["int8-row", "int4-row", "nvfp4-16x16", "fp8", "int4-g32-had32"])
def test_take(backend, name):
    q = lp.quantize(backend.array(X), name)
    values, module = host(q.dequantize()), importlib.import_module(backend.framework)
    for ids in (np.array([[5, -1], [0, 5]]), np.array(3), np.zeros(0, int), np.arange(400) % 6):
        for axis in (None, 0, 1, -1):
            own = ids if axis == 0 else ids * 11 if axis else ids * 7001
            assert_same_values(np.take(q, backend.array(own), axis), np.take(values, own, axis))
    assert_same_values(module.take(q, [69, 2], axis=1), values[:, [69, 2]])
    for mode in ("wrap", "clip"):
        assert_same_values(np.take(q, [-9, 99], 0, mode=mode), values.take([-9, 99], 0, mode=mode))
    out = backend.array(np.empty((6, 70), np.float32))
    assert np.take(q, 40, 2, out) is out
    assert_same_values(out, values[..., 40])


def test_take_refuses_what_numpy_does():
    q = lp.quantize(X, "mxfp4")
    for axis in (None, 0, 2):
        with pytest.raises(IndexError):
            np.take(q, [X.size], axis)
    with pytest.raises(TypeError):
        np.take(q, np.array([1.0]))
    with pytest.raises(ValueError, match="out is"):
        np.take(q, [1], 0, np.empty(3))
    assert type(np.take(q, 5)) is np.float32


@pytest.mark.parametrize("function", [np.dot, np.matmul])
def test_products(backend, function):
    q, x = lp.quantize(backend.array(X), "int4-g32"), sample((2, 1, 3, 100), seed=1)
    pairs = [(x, q.mT), (x[0, 0], q[0].T), (x[0, 0, 0], q.mT), (q, x[0, 0].T), (q[0], x[0, 0, 0])]
    pairs += [(q[:1], q[1].T), (q[0, 0], q[0, 1]), (q[0], x.swapaxes(2, 3))]
    pairs += [(q[0], x[0, 0].T.astype("float64")), (np.arange(100), q[0].T)]
    for pair in pairs:
        plain = [own if isinstance(own, np.ndarray) else host(own.dequantize()) for own in pair]
        given = [backend.array(own) if isinstance(own, np.ndarray) else own for own in pair]
        assert_close(function(*given), np.asarray(function(*plain)))
    out = backend.array(np.empty((70, 70), np.float32))
    assert function(q[0], q[1].T, out=out) is out
    assert_close(out, host(q[0].dequantize()) @ host(q[1].dequantize()).T)
    assert_close(importlib.import_module(backend.framework).dot(q[0], q[1].T), host(out))


def test_none_of_them_dequantizes_the_whole():
    q, x = lp.zeros((20_000, 512), "int4", like=X), np.ones(512, np.float32)
    calls = [lambda: np.dot(q, x), lambda: np.dot(x, q.T), lambda: np.matmul(x, q.T)]
    calls += [lambda: np.matmul(q, x), lambda: np.take(q, [1, 19_999], 0), lambda: np.take(q, 5)]
    calls += [lambda: (np.shape(q), np.ndim(q), np.size(q, 0))]
    for call in calls:
        assert peak_bytes(call) < q.size  # The values would take four times that.
    assert peak_bytes(lambda: np.take(q, [0, 1], 1)) < 2 * q.size


def test_the_other_functions_see_the_values(tmp_path):
    q = lp.quantize(X, "mxfp4")
    values = q.dequantize()
    functions = [np.transpose, np.copy, np.abs, np.add.reduce, np.sum, np.shape, np.concatenate]
    functions += [lambda a: np.stack((a, a)), lambda a: np.clip(X, a_min=a, a_max=None)]
    functions += [lambda a: np.dot(a, 2.0), lambda a: np.dot(a, np.ones(100, "complex64"))]
    for function in [*functions, lambda a: np.swapaxes(a, 0, 1), lambda a: np.reshape(a, -1)]:
        got, wanted = function(q), function(values)
        assert type(got) is type(wanted) and np.array_equal(got, wanted)
    np.save(tmp_path / "values", q)
    assert_same_values(np.load(tmp_path / "values.npy"), values)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_any_result_on_the_host_gives_numpys_arrays(framework):
    pytest.importorskip(framework)
    q = lp.quantize(X[0], "mxfp4")
    for function in (np.abs, lambda a: np.take(a, [1], 0), lambda a: np.matmul(X[1].T, a)):
        got = function(q.to(framework))
        assert type(got) is np.ndarray
        assert_close(got, function(q.dequantize()))


def test_numpy_never_writes_to_a_copy_of_the_values():
    q = lp.quantize(X, "mxfp4")
    for write in (
        lambda: np.add(X, X, out=q),
        lambda: np.add.at(q, 0, 1),
        lambda: np.copyto(q, X),
        lambda: np.copyto(dst=q, src=X),
        lambda: np.put(a=q, ind=0, v=1),
        lambda: np.clip(X, 0, 1, q),
        lambda: np.concatenate([X], 0, q),
        lambda: np.dot(X, np.eye(100, dtype="float32"), q),
    ):
        with pytest.raises(TypeError, match=r"q\[index\] = x"):
            write()
    assert_same_fields(q, lp.quantize(X, "mxfp4"))


def test_cupys_operator_still_gives_way_at_once():
    """It asks the instance for `__array_ufunc__`, and without one compares priorities."""
    q = lp.quantize(X, "mxfp4")
    assert not hasattr(q, "__array_ufunc__") and hasattr(type(q), "__array_ufunc__")
