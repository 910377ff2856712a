"""`concatenate`."""

import numpy as np
import pytest
import reference
from backends import host
from checks import (
    assert_follows_formulas,
    assert_round_trip_follows_formulas,
    assert_same_fields,
    assert_same_values,
)
from samples import EVERY_RULE, sample

import lowprec as lp


def shards(x, cuts, name, **options):
    if reference.takes_amax(name):
        hadamard = reference.parse(name).hadamard
        options["amax"] = lp.amax(np.moveaxis(x, options.get("axis", -1), -1), hadamard=hadamard)
    return [lp.quantize(part, name, **options) for part in np.split(x, cuts)]


@pytest.mark.parametrize("layout", ["compact", "gemm"])
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("name", ["int4-g32-asym", "fp8", "fp8-1x128", "mxfp6", "nvfp4-16x16"])
def test_gives_the_bytes_of_the_whole(any_backend, name, axis, layout):
    x = sample((421, 45))
    parts = shards(x, [128, 128, 384], name, axis=axis, scale_layout=layout)
    device = "cuda" if any_backend.on_gpu else "cpu"
    whole = lp.concatenate([q.to(any_backend.framework, device) for q in parts])
    assert any_backend.holds(whole.data)
    assert (whole.axis, whole.scale_layout) == (axis, layout)
    assert_follows_formulas(whole, x)


@pytest.mark.parametrize("name", EVERY_RULE)
def test_batches_join_at_any_cut(name):
    x = sample((5, 19, 45))
    for axis in (-1, -2):
        whole = lp.concatenate(shards(x, [1, 3], name, axis=axis, scale_layout="gemm"))
        assert_round_trip_follows_formulas(whole, x)


@pytest.mark.parametrize("name", ["int4-g32-asym", "fp8", "mxfp6", "nvfp4", "nvfp4-16x16"])
def test_any_axis_gives_the_bytes_of_the_whole(name):
    x = sample((2, 3, 70, 70))
    for along, axis in ((-1, -1), (2, -1), (1, -2), (3, -2), (-2, -2)):
        options = {"axis": axis, "scale_layout": "gemm"}
        options |= {"amax": lp.amax(x)} if reference.takes_amax(name) else {}
        parts = [lp.quantize(own, name, **options) for own in np.split(x, [0, 64], along)]
        assert_same_fields(lp.concatenate(parts, along), lp.quantize(x, name, **options))


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_a_stack_keeps_its_tensor_wide_scales(backend, name):
    x = sample((3, 4, 64))
    q, plain = (lp.quantize(backend.array(x), name, batch_dims=dims) for dims in (1, 0))
    joined = lp.concatenate([q, plain, q[:1]])
    values = [host(own.dequantize()) for own in (q, plain, q[:1])]
    assert_same_values(joined.dequantize(), np.concatenate(values))
    assert_same_fields(lp.concatenate([q[:, :1], q[:, 1:]], axis=1), q)
    with pytest.raises(ValueError, match="same amax="):
        lp.concatenate([q, q[::-1]], axis=1)
    with pytest.raises(ValueError, match="leading shape"):
        lp.concatenate([q, q[1:]], axis=1)
    with pytest.raises(ValueError, match="out of range"):
        lp.concatenate([q, q], axis=3)


@pytest.mark.parametrize("name", ["int4-g32-asym", "fp8", "mxfp6", "nvfp4", "nvfp4-16x16"])
def test_one_dimension(name):
    x = sample((151,))
    assert_follows_formulas(lp.concatenate(shards(x, [64], name, scale_layout="gemm")), x)


@pytest.mark.parametrize(
    ("name", "axis", "message"),
    [
        ("mxfp8", -2, r"qs\[0\] cuts a block.*multiple of 32"),
        ("fp8-128x128", -1, "multiple of 128"),
        ("nvfp4-16x16", -1, "multiple of 16"),
        ("int8-row", -2, "cut a block"),
    ],
)
def test_a_cut_block_is_refused(name, axis, message):
    with pytest.raises(ValueError, match=message):
        lp.concatenate(shards(sample(), [20], name, axis=axis))


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_tensor_wide_scales_must_agree(backend, name):
    parts = [lp.quantize(backend.array(sample(seed=seed)), name) for seed in (0, 1)]
    with pytest.raises(ValueError, match="same amax="):
        lp.concatenate(parts)
    assert lp.concatenate(parts, check=False).shape == (74, 151)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda x: lp.quantize(x, "mxfp4"), "format mxfp4"),
        (lambda x: lp.quantize(x, "mxfp8", axis=0), "axis -2"),
        (lambda x: lp.quantize(x, "mxfp8", scale_layout="gemm"), "scale_layout gemm"),
        (lambda x: lp.quantize(x[:, :64], "mxfp8"), "trailing shape"),
        (lambda x: lp.quantize(x.astype(np.float16), "mxfp8"), "dtype float16"),
    ],
)
def test_unlike_shards_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        lp.concatenate([lp.quantize(sample(), "mxfp8"), other(sample())])


def test_there_must_be_results():
    with pytest.raises(ValueError, match="empty"):
        lp.concatenate([])
    with pytest.raises(TypeError, match=r"qs is of type QuantizedArray.*a list"):
        lp.concatenate(lp.quantize(sample(), "fp8"))
    with pytest.raises(TypeError, match=r"qs\[0\].*QuantizedArray"):
        lp.concatenate([sample()])


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_the_whole_outlives_the_reuse_of_a_shard(backend, name):
    x = sample((32, 64))
    part = lp.quantize(backend.array(x), name)
    whole = lp.concatenate([part, part])
    lp.quantize(backend.array(x * 3), name, out=part)
    assert_follows_formulas(whole, np.concatenate([x, x]))
