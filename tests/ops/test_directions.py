"""`axis` and `quantize_both`."""

import numpy as np
import pytest
from checks import Poisoned, assert_follows_formulas, assert_round_trip_follows_formulas
from samples import EVERY_RULE, FEW_FORMATS, FORMATS, sample

import lowprec as lp


@pytest.mark.parametrize("name", FORMATS)
def test_columnwise(any_backend, name):
    x = sample((151, 37))
    q = lp.quantize(any_backend.array(x), name, axis=0)
    assert (q.axis, q.shape, q.data.shape[0]) == (-2, (151, 37), 37)
    assert_round_trip_follows_formulas(q, x)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("name", ["int4-g32-asym", "mxfp6"])
def test_any_axis_of_a_batch(backend, name, axis):
    x = sample((35, 3, 41))
    q = lp.quantize(backend.array(x), name, axis=axis)
    assert q.axis == axis - 3
    assert_round_trip_follows_formulas(q, x)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [((131, 151), "float32", "compact"), ((2, 160, 384), "bfloat16", "gemm")],
    ids=["ragged", "batched"],
)
@pytest.mark.parametrize("name", FORMATS)
def test_both_gives_the_bytes_of_two_calls(any_backend, name, shape, dtype, layout):
    x = sample(shape, dtype)
    x[..., 3, 140] = 0 if name in ("fp8", "nvfp4") else np.nan
    row, column = lp.quantize_both(any_backend.array(x), name, scale_layout=layout)
    assert (row.axis, column.axis) == (-1, -2)
    assert row.scale_layout == column.scale_layout == layout
    assert_follows_formulas(row, x)
    assert_follows_formulas(column, x)


@pytest.mark.parametrize("name", EVERY_RULE)
def test_both_under_every_rule(name):
    x = sample((2, 70, 45))
    for half in lp.quantize_both(x, name):
        assert_round_trip_follows_formulas(half, x)


@pytest.mark.parametrize("kept", ["rowwise", "columnwise"])
@pytest.mark.parametrize("name", FEW_FORMATS)
def test_both_skips_a_direction_that_out_has_dropped(backend, name, kept):
    x = sample()
    model, written, spared = lp.quantize_both(x, name), Poisoned(backend), Poisoned(backend)
    dropped = "columnwise" if kept == "rowwise" else "rowwise"
    out = lp.QuantizedPair(
        **{kept: written.like(getattr(model, kept)), dropped: spared.like(getattr(model, dropped))}
    )
    out.update_usage(**{dropped: False})
    assert lp.quantize_both(backend.array(x), name, out=out) is out
    assert getattr(out, dropped) is None
    assert_follows_formulas(getattr(out, kept), x)
    spared.assert_untouched()
