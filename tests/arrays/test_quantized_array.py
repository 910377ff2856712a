"""`QuantizedArray`."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest
from checks import (
    assert_follows_formulas,
    assert_same_fields,
    assert_same_values,
    fields_of,
    moved,
    rebuilt,
)
from samples import DTYPES, FORMATS, sample

import lowprec as lp

X = sample()


@pytest.mark.parametrize("name", FORMATS)
def test_it_survives_rebuilding_pickling_and_copying(name):
    q = lp.quantize(X, name, axis=0, scale_layout="gemm")
    assert q.nbytes == sum(field.nbytes for field in fields_of(q).values())
    assert rebuilt(q).data is q.data
    for other in (rebuilt(q), pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
        assert other != q
        assert_follows_formulas(other, X)
        assert_same_values(other.dequantize(), q.dequantize())


def test_it_is_immutable_and_hashable():
    q = lp.quantize(X, "mxfp4")
    assert q in {q}
    for name in ("data", "shape", "format", "anything"):
        with pytest.raises(AttributeError):
            setattr(q, name, None)


def test_repr_describes_it():
    assert repr(lp.quantize(X, "mxfp4", axis=0)) == (
        "QuantizedArray(format='mxfp4', shape=(37, 151), dtype='float32', axis=-2, "
        "scale_layout='compact')"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": np.zeros((37, 75), np.uint8)}, r"data is uint8 \(37, 75\).*uint8 \(37, 76\)"),
        ({"data": np.zeros((37, 76), np.int8)}, "data is int8"),
        ({"data": np.zeros((76, 37), np.uint8).T}, "data is not C-contiguous"),
        ({"scale_layout": "gemm"}, r"scale is uint8 \(37, 10\).*\(32, 48\)"),
        ({"global_scale": None}, "nvfp4 needs global_scale"),
        ({"global_scale": np.ones(2, np.float32)}, "global_scale is float32"),
        ({"offset": np.zeros((37, 10), np.float32)}, "nvfp4 has no offset"),
        ({"shape": (37, -151)}, "shape is"),
        ({"axis": -3}, "out of range"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_the_constructor_validates(changes, message):
    with pytest.raises(ValueError, match=message):
        rebuilt(lp.quantize(X, "nvfp4"), **changes)


def test_typed_views_obey_the_equation():
    q = lp.quantize(X[:, :32], "mxfp8-e5m2")
    data, scale = q.typed()
    assert (data.dtype.name, scale.dtype.name) == ("float8_e5m2", "float8_e8m0fnu")
    assert np.shares_memory(data, q.data)
    assert_same_values(data.astype(np.float32) * scale.astype(np.float32), q.dequantize())


@pytest.mark.parametrize("name", ["mxfp6", "int4", "mxfp4"])
def test_typed_says_when_there_is_no_dtype(name):
    with pytest.raises(TypeError, match=r"use \.data"):
        lp.quantize(X, name).typed()


@pytest.mark.parametrize("name", ["fp8-e5m2", "mxfp8", "int8", "nvfp4"])
def test_the_constructor_takes_typed_views(any_backend, name):
    q = moved(lp.quantize(X, name), any_backend)
    try:
        data, scale = q.typed()
    except TypeError:
        pytest.skip("this framework has no such dtype")
    assert_same_fields(rebuilt(q, data=data, scale=scale), q)


def test_a_typed_view_of_another_element_is_refused():
    with pytest.raises(ValueError, match="data is float8_e5m2"):
        rebuilt(lp.quantize(X, "fp8"), data=lp.quantize(X, "fp8-e5m2").typed()[0])


@pytest.mark.parametrize(("name", "field"), [("fp8", "scale"), ("nvfp4", "global_scale")])
def test_a_tensor_wide_scale_may_have_shape_one(name, field):
    for x in (X, X[0, :1]):
        q, scale = lp.quantize(x, name), np.zeros(1, np.float32)
        lp.quantize(x, name, out=rebuilt(q, **{field: scale}))
        assert scale[0] == getattr(q, field)
    assert getattr(rebuilt(lp.stack([q])), field).shape == (1,)


def test_it_has_the_members_of_an_array(any_backend):
    q = lp.quantize(any_backend.array(X), "mxfp4", axis=0)
    assert (q.ndim, len(q), q.size, len(q[:0]), bool(q[:0])) == (2, 37, X.size, 0, True)
    assert q.device == getattr(q.data, "device", "cpu")
    assert q.to(q.device).data is q.data
    if any_backend.on_gpu:
        with pytest.raises(TypeError, match=r"to\('numpy'\)"):
            np.asarray(q)
    else:
        assert_same_values(np.asarray(q), q.dequantize())
        assert_same_values(np.asarray(q, np.float64), q.to("numpy").dequantize("float64"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_its_dtype_is_a_name_and_equals_numpys(dtype):
    own, kind = lp.quantize(X.astype(dtype), "int4").dtype, np.dtype(dtype)
    assert own != np.floating
    assert own == dtype == own and own == kind == own and own == kind.type == own
    assert not (own != kind.type or own == np.int8 or own == "int8" or own == None)  # noqa: E711
    assert {dtype: 1}[own] and np.dtype(own) == kind and json.dumps(own) == f'"{dtype}"'
    assert type(pickle.loads(pickle.dumps(own))) is str


def test_it_moves_within_its_framework(any_backend):
    q = lp.quantize(any_backend.array(X), "nvfp4")
    if any_backend.framework == "cupy":
        with pytest.raises(ValueError, match="cannot be on the cpu"):
            q.to("cpu")
        return
    on_host = q.to("cpu")
    assert dataclasses.replace(any_backend, on_gpu=False).holds(on_host.scale)
    back = on_host.to("cuda" if any_backend.on_gpu else "cpu")
    assert any_backend.holds(back.scale)
    assert_same_fields(back, q)


def test_what_numpy_cannot_do_is_refused():
    with pytest.raises(ValueError, match="use cupy, torch or jax"):
        lp.quantize(X, "fp8").to("cuda:0")
    with pytest.raises(ValueError, match="must be computed"):
        lp.quantize(X, "fp8").__array__(copy=False)
