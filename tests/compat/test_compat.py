"""To and from DeepSpeed's and TransformerEngine's arrays."""

import enum

import numpy as np
import pytest
import reference
from backends import host
from checks import assert_follows_formulas, assert_same_bits, assert_same_fields, assert_same_values
from samples import sample

import lowprec as lp
from lowprec import compat

X = sample((2, 3, 64), "float16")


def placed(q, backend):
    return q.to(backend.framework, "cuda" if backend.on_gpu else "cpu")


def as_deepspeed_reads(data, params, bits):
    """A row of values for each group."""
    codes = np.stack([data >> 4, data << 4 >> 4], axis=-1) if bits == 4 else data
    if params.dtype == np.int32:
        params = params.astype(np.float32) / np.float32(2 ** (bits - 1) - 1)
    values = codes.reshape(len(params), -1).astype(np.float32) * params[:, :1]
    return values + params[:, 1:] if params.shape[1] == 2 else values


@pytest.mark.parametrize(
    "name",
    ["int4-g32-deepspeed", "int4-g16-asym-deepspeed", "int8-g64-asym-deepspeed", "int4-g8-integer"],
)
def test_deepspeed_both_ways(any_backend, name):
    q, bits = lp.quantize(X, name), int(name[3])
    data, params = compat.to_deepspeed(placed(q, any_backend))
    assert any_backend.holds(data) and any_backend.holds(params)
    assert (host(data).dtype, data.shape) == (np.int8, (2, 3, 8 * bits))
    assert host(params).dtype == (np.int32 if "integer" in name else np.float32)
    values = as_deepspeed_reads(host(data), host(params), bits)
    assert_same_values(values.reshape(X.shape), q.dequantize("float32"))

    back = compat.from_deepspeed(data, params, bits)
    assert any_backend.holds(back.data) and back.format == q.format
    assert_follows_formulas(back, X)


def test_deepspeed_bytes():
    data, params = compat.to_deepspeed(
        lp.quantize(np.float16([[1, -2, 6.4, 0]]), "int4-row-integer")
    )
    assert (data.view(np.uint8).tolist(), params.tolist()) == ([[0x1E, 0x60]], [[7]])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("int8-g32", (3, 64)),
        ("int4-g32-zp-bf16", (64,)),
        ("int4-row-fp16", (3, 10)),
        ("int8-g32", (0, 64)),
        ("int8-g32", (3, 0)),
        ("int8-row", (3, 0)),
    ],
    ids=str,
)
def test_other_integer_results_keep_their_values(name, shape):
    q = lp.quantize(sample(shape), name)
    back = compat.from_deepspeed(*compat.to_deepspeed(q), int(name[3]), "float32")
    assert_same_values(back.dequantize(), q.dequantize())


@pytest.mark.parametrize("rule", ["standard", "deepspeed", "integer"])
def test_negative_scales_pass_through_deepspeeds_arrays(rule):
    q = lp.quantize(20 * X, lp.Int(4, 16, rule=rule), search=True)
    assert (q.scale < 0).any()
    assert_same_values(
        compat.from_deepspeed(*compat.to_deepspeed(q), 4).dequantize(), q.dequantize()
    )


@pytest.mark.parametrize(
    ("q", "message"),
    [
        (lp.quantize(X, "fp8"), "only int4 and int8"),
        (lp.quantize(X, "int3-g32"), "only int4 and int8"),
        (lp.quantize(X, "mxint8"), "only int4 and int8"),
        (lp.quantize(X, "int4-g32-had32"), "drop -had32"),
        (lp.quantize(X, "int8-tensor"), "groups or of rows"),
        (lp.quantize(X, "int8-row-integer", scale=np.full((2, 3, 1), 0.3, "f4")), "whole number"),
        (lp.quantize(X, "int8", axis=0), "along axis -1"),
        (lp.quantize(X, "int8"), "multiple of 128"),
        (lp.quantize(X[..., :5], "int4-row"), "multiple of 2"),
        (lp.quantize(X * np.nan, "int8-g8-integer"), "NaN, infinity or values past int32"),
    ],
)
def test_what_deepspeed_cannot_hold_is_refused(q, message):
    with pytest.raises(ValueError, match=message):
        compat.to_deepspeed(q)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 6}, "bits is 6"),
        ({"data": np.zeros((4, 16), np.float16)}, "data is float16"),
        ({"params": np.ones(4, np.float32)}, r"params is float32 \(4,\)"),
        ({"params": np.ones((4, 2), np.int32)}, "params is int32"),
        ({"params": np.ones((0, 1), np.float32)}, "0 groups for 64 values"),
        ({"params": np.ones((16, 1), np.float32)}, "multiple of 8"),
        ({"params": np.ones((2, 1), np.float32)}, r"across rows.*reshape\(2, -1\)"),
    ],
)
def test_wrong_deepspeed_arrays_are_refused(changes, message):
    good = {"data": np.zeros((4, 16), np.int8), "params": np.ones((4, 1), np.float32), "bits": 8}
    with pytest.raises(ValueError, match=message):
        compat.from_deepspeed(**good | changes)


@pytest.mark.parametrize(
    ("name", "row_scales", "column_scales"),
    [("fp8-1x128-pow2", (3, 132), (2, 260)), ("fp8-e5m2-128x128", (2, 4), (3, 4))],
    ids=["1x128", "128x128"],
)
def test_transformer_engine_both_ways(any_backend, name, row_scales, column_scales):
    x = sample((130, 258), "bfloat16")
    pair = lp.QuantizedPair(*(placed(half, any_backend) for half in lp.quantize_both(x, name)))
    storage = compat.to_transformer_engine(pair)
    assert storage.pop("is_2D_scaled") is ("128x128" in name)
    assert all(map(any_backend.holds, storage.values()))
    assert {key: array.shape for key, array in storage.items()} == {
        "rowwise_data": (130, 258),
        "rowwise_scale_inv": row_scales,
        "columnwise_data": (258, 130),
        "columnwise_scale_inv": column_scales,
    }
    assert_same_bits(
        storage["columnwise_scale_inv"], reference.quantize(x, name, -2, "gemm")["scale"]
    )
    for half in compat.from_transformer_engine(storage, name):
        assert_follows_formulas(half, x)


def test_one_direction_is_shared_without_a_copy():
    q = lp.quantize(sample(), "fp8-1x128", axis=0, scale_layout="gemm")
    storage = compat.to_transformer_engine(q)
    assert storage["rowwise_data"] is storage["rowwise_scale_inv"] is None
    row, column = compat.from_transformer_engine(storage, q.format, "float32")
    assert row is None
    assert np.shares_memory(column.data, q.data) and column.scale is q.scale


def test_transformer_engines_leading_dimensions_are_flattened():
    pair = lp.quantize_both(X.reshape(6, 64), "fp8-1x128", scale_layout="gemm")
    storage = compat.to_transformer_engine(pair)
    storage["rowwise_data"] = storage["rowwise_data"].reshape(2, 3, 64)
    storage["columnwise_data"] = storage["columnwise_data"].reshape(64, 2, 3)
    for half, wanted in zip(
        compat.from_transformer_engine(storage, "fp8-1x128"), pair, strict=True
    ):
        assert_same_fields(half, wanted)


def test_what_transformer_engine_cannot_hold_is_refused():
    with pytest.raises(ValueError, match=r"no batched.*reshape\(-1, 64\)"):
        compat.to_transformer_engine(lp.quantize_both(X, "fp8-1x128"))
    with pytest.raises(ValueError, match="1x128 or 128x128"):
        compat.to_transformer_engine(lp.quantize(X[0], "fp8-1x64"))
    storage = compat.to_transformer_engine(lp.quantize(X[0], "fp8-1x128"))
    for format in ("fp8-1x128-had16", "fp8-e3m4-1x128"):
        with pytest.raises(ValueError, match="e4m3 or e5m2, with no rotation"):
            compat.to_transformer_engine(lp.quantize(X[0], format))
        with pytest.raises(ValueError, match="e4m3 or e5m2, with no rotation"):
            compat.from_transformer_engine(storage, format)
    with pytest.raises(TypeError, match="must be a QuantizedArray"):
        compat.to_transformer_engine(X)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_2D_scaled": True}, "is_2D_scaled=True"),
        ({"fp8_dtype": enum.IntEnum("DType", ["kFloat8E5M2"]).kFloat8E5M2}, "fp8_dtype is e5m2"),
        ({"rowwise_scale_inv": None}, "rowwise arrays: .* needs scale"),
        ({"rowwise_scale_inv": np.ones((3, 1), np.float32)}, r"needs float32 \(1, 4\)"),
        ({"rowwise_data": np.zeros(0, np.uint8)}, "two dimensions"),
        ({"rowwise_data": None}, "needs rowwise, columnwise or both"),
    ],
)
def test_wrong_transformer_engine_storage_is_refused(changes, message):
    storage = compat.to_transformer_engine(lp.quantize(X[0], "fp8-1x128"))
    with pytest.raises(ValueError, match=message):
        compat.from_transformer_engine(storage | changes, "fp8-1x128")


def test_transformer_engines_compact_storage_is_refused():
    layouts = enum.Enum("Float8BlockScaleTensorFormat", {"GEMM_READY": 0, "COMPACT": 1})
    storage = compat.to_transformer_engine(lp.quantize_both(sample((128, 128)), "fp8-1x128"))
    assert compat.from_transformer_engine(storage | {"data_format": layouts(0)}, "fp8-1x128")
    for compact in (layouts(1), 1, "Float8BlockScaleTensorFormat.COMPACT"):
        with pytest.raises(ValueError, match=r"data_format is .*only GEMM_READY"):
            compat.from_transformer_engine(storage | {"data_format": compact}, "fp8-1x128")
