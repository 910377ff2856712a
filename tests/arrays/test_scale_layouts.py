"""The GEMM layout, `with_scale_layout` and `to_blocked`."""

import numpy as np
import pytest
import reference
from checks import (
    Poisoned,
    assert_follows_formulas,
    assert_round_trip_follows_formulas,
    assert_same_bits,
)
from samples import FORMATS, GEMM_FORMATS, sample

import lowprec as lp


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("name", GEMM_FORMATS)
def test_padding_is_zeroed_on_every_call(backend, name, axis):
    for rows in (1, 129):
        x = sample((rows, 151) if axis == -1 else (151, rows))
        outputs, options = Poisoned(backend), {"axis": axis, "scale_layout": "gemm"}
        out = outputs.like(lp.quantize(x, name, **options))
        lp.quantize(backend.array(x), name, **options, out=out)
        (assert_round_trip_follows_formulas if rows > 1 else assert_follows_formulas)(out, x)
        outputs.assert_margins_untouched()


@pytest.mark.parametrize("shape", [(151,), (37, 151), (2, 131, 151), (0, 151)], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_layouts_convert_without_loss(backend, name, shape):
    x = sample(shape)
    compact = lp.quantize(x, name).to(backend.framework)
    gemm = compact.with_scale_layout("gemm")
    assert gemm.scale_layout == "gemm"
    assert_follows_formulas(gemm, x)
    back = gemm.with_scale_layout("compact")
    assert back.scale_layout == "compact"
    assert_follows_formulas(back, x)


@pytest.mark.parametrize(
    "shape", [(1, 1), (128, 4), (129, 5), (300, 33), (2, 3, 130, 7), (0, 4), (5, 0)], ids=str
)
def test_to_blocked_and_back(any_backend, shape):
    scale = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    blocked = lp.to_blocked(any_backend.array(scale))
    assert any_backend.holds(blocked)
    assert_same_bits(blocked, reference.to_blocked(scale))
    assert_same_bits(lp.from_blocked(blocked, *shape[-2:]), scale)


@pytest.mark.parametrize("dtype", ["int8", "float8_e8m0fnu", "float8_e4m3fn"])
def test_to_blocked_takes_any_one_byte_view(dtype):
    scale = np.random.default_rng(0).integers(1, 256, (9, 130), np.uint8).view(dtype).T
    blocked = lp.to_blocked(scale)
    assert_same_bits(blocked, reference.to_blocked(scale.view(np.uint8)).view(dtype))
    assert_same_bits(lp.from_blocked(blocked.ravel(), 130, 9), scale)


def test_to_blocked_refuses_what_it_cannot_lay_out():
    with pytest.raises(TypeError, match="one-byte"):
        lp.to_blocked(np.zeros((4, 4), np.float32))
    with pytest.raises(ValueError, match="two dimensions"):
        lp.to_blocked(np.zeros(4, np.uint8))
    with pytest.raises(ValueError, match=r"need \(64, 16\)"):
        lp.from_blocked(np.zeros((32, 16), np.uint8), 129, 4)
    with pytest.raises(ValueError, match="must be sizes"):
        lp.from_blocked(np.zeros((32, 16), np.uint8), -1, 4)
