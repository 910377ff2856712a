"""Values that other quantizers have got wrong."""

import numpy as np
import pytest
import reference
from backends import host
from checks import assert_round_trip_follows_formulas, assert_same_bits, fields_of
from samples import EVERY_RULE, FORMATS, RAGGED, sample

import lowprec as lp


@pytest.mark.parametrize("name", EVERY_RULE)
def test_zeros_with_a_single_one(backend, name):
    x = np.zeros(RAGGED, np.float32)
    x[3, 5] = 1
    q = lp.quantize(backend.array(x), name)
    assert all(np.isfinite(field).all() for field in fields_of(q).values())
    y = host(q.dequantize())
    assert y[3, 5] == pytest.approx(1, rel=0.15)
    y[3, 5] = 0
    if q.offset is not None and q.format.rule != "zero_point":
        y[3] = 0  # These rules keep a group of zeros exact, but not a zero beside other values.
    assert not y.any()


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("name", FORMATS)
def test_a_nonfinite_value_spoils_its_block_alone(backend, name, axis):
    format = lp.Format.parse(name)
    block = reference.block_of(format)
    options = {"axis": axis, "amax": 100} if name.startswith("nvfp4") else {"axis": axis}
    stored = sample((131, 151))
    rows, columns = {"tensor": stored.shape, "row": (1, 151)}.get(block, block)

    def round_trip(stored):
        q = lp.quantize(backend.array(np.moveaxis(stored, -1, axis)), format, **options)
        return np.moveaxis(host(q.dequantize()), axis, -1)

    wanted = round_trip(stored)
    wanted[:rows, :columns] = np.nan
    for column in range(columns):
        spoiled = stored.copy()
        spoiled[column * 7 % rows, column] = (np.nan, np.inf, -np.inf)[column % 3]
        assert_same_bits(round_trip(spoiled), wanted, f"position {column}", any_nan=True)


def test_a_nonfinite_value_spoils_all_of_nvfp4(backend):
    x = sample()
    x[9, 9] = np.inf
    fields = fields_of(lp.quantize(backend.array(x), "nvfp4"))
    assert fields["global_scale"].view(np.uint32) == 0x7FC00000
    assert (fields["scale"] == 0x7F).all()
    assert not fields["data"].any()


@pytest.mark.parametrize(
    ("name", "pattern"), [("int8", 0x7FC00000), ("int8-fp16", 0x7E00), ("int4-bf16", 0x7FC0)]
)
def test_nan_scales_have_one_pattern(backend, name, pattern):
    x = np.full(RAGGED, 0xFFC12345, np.uint32).view(np.float32)
    scale = host(lp.quantize(backend.array(x), name).scale)
    assert (scale.view(f"u{scale.itemsize}") == pattern).all()


def test_every_mx_scale_byte(backend):
    q = lp.QuantizedArray(
        data=backend.array(reference.encode(np.ones((256, 32), np.float32), "e4m3")),
        scale=backend.array(np.arange(256, dtype=np.uint8)[:, None]),
        format="mxfp8",
        shape=(256, 32),
        dtype="float32",
    )
    y = host(q.dequantize())
    assert y[:255, 0].tolist() == [2.0 ** (e - 127) for e in range(255)]
    assert np.isnan(y[255]).all()


def test_subnormal_nvfp4_scale_bytes(backend):
    q = lp.QuantizedArray(
        data=backend.array(np.full((7, 8), 0x22, np.uint8)),  # Each value is 1.
        scale=backend.array(np.arange(1, 8, dtype=np.uint8)[:, None]),
        global_scale=backend.array(np.float32(1)),
        format="nvfp4",
        shape=(7, 16),
        dtype="float32",
    )
    assert host(q.dequantize())[:, 0].tolist() == [e * 2.0**-9 for e in range(1, 8)]


@pytest.mark.parametrize("name", FORMATS)
def test_subnormal_input_is_not_flushed(backend, name):
    x = (sample(dtype="float64") * 1e-39).astype(np.float32)
    q = lp.quantize(backend.array(x), name)
    assert host(q.data).any()
    assert_round_trip_follows_formulas(q, x)


@pytest.mark.parametrize(
    ("name", "emax", "first_above"),
    [
        ("mxfp8-floor", 8, 2.0),
        ("mxfp4-floor", 2, 2.0),
        ("mxfp4-ceil", 2, 1 + 2.0**-23),
        ("mxfp6-ceil", 2, 1 + 2.0**-23),
        ("mxfp4", 2, 1.75),
        ("mxfp6", 2, 1.9375),
        ("mxfp8-e5m2-even", 15, 1.875),
        ("mxfp8", 8, 1.75 + 2.0**-23),
        ("mxfp6-e3m2-rceil", 4, 1.75 + 2.0**-23),
        ("mxfp4-rceil", 2, 1.5 + 2.0**-23),
    ],
)
def test_mx_exponent_either_side_of_each_threshold(backend, name, emax, first_above):
    """`first_above` is the least amax in (1, 2] that takes the next exponent."""
    powers = np.arange(-126, 127)
    above = (first_above * 2.0**powers).astype(np.float32)
    for amax, carry in ((np.nextafter(above, np.float32(0)), 0), (above, 1)):
        x = np.zeros((len(powers), RAGGED[1]), np.float32)
        x[:, 17] = -amax
        scale = host(lp.quantize(backend.array(x), name).scale)[:, 0]
        assert scale.tolist() == np.maximum(powers + 127 + carry - emax, 0).tolist()


@pytest.mark.parametrize(("name", "steps"), [("int4-g32-asym", 15), ("int8-g8-asym", 255)])
def test_asymmetric_groups_away_from_zero(backend, name, steps):
    x = np.random.default_rng(0).uniform(-22, -15, RAGGED).astype(np.float32)
    x[:, 0], x[:, 1], x[-1] = -22, -15, 3.3
    y = host(lp.quantize(backend.array(x), name).dequantize())
    assert np.abs(y - x).max() <= 7 / steps / 2 + 1e-5
    assert (y[-1] == x[-1]).all()


def test_float64_beyond_float32_counts_as_infinite(backend):
    x = sample(dtype="float64")
    x[0, 0] = 1e39
    y = host(lp.quantize(backend.array(x), "mxfp6").dequantize())
    assert np.isnan(y[0, :32]).all()
    assert np.isnan(y).sum() == 32


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp8-e5m2", "mxfp6", "mxfp6-e3m2", "mxfp4"])
def test_every_bfloat16_under_large_and_small_mx_scales(name, rule):
    """The CPU takes bfloat16 to MX without float32, except where a block is tiny."""
    patterns = np.resize(np.arange(1 << 16, dtype=np.uint16), (2115, 31))
    for peak in (0, 1, *range(0x0D7F, 0x1580, 0x100), 0x3F80, 0x43E1, 0x7F00, 0x7F7F, 0x7F80):
        blocks = np.where(patterns & 0x7FFF <= peak, patterns, patterns & 0x8000)
        x = np.insert(blocks, peak % 32, peak, axis=1).view("bfloat16")
        got, wanted = (lp.quantize(each, f"{name}-{rule}") for each in (x, x.astype(np.float32)))
        assert_same_bits(got.data, wanted.data, f"data under {peak:#x}")
        assert_same_bits(got.scale, wanted.scale, f"scales under {peak:#x}")
