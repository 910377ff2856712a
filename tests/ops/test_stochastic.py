"""Stochastic rounding."""

import numpy as np
import pytest
import reference
from backends import CUPY, host
from checks import assert_same_bits, assert_same_fields, fields_of
from samples import FORMATS, RAGGED, sample

import lowprec as lp
from lowprec.cpu.reference.noise import philox

# A format, a value that sets its scale to 1, and two neighbouring codes.
NEIGHBOURS = [
    ("int8", 127, 3, 4),
    ("int4", 7, -3, -2),
    ("int4-g32-asym", 7, 0, 1),
    ("fp8-1x128", 448, 16, 18),
    ("fp8-1x128", 448, 0, 2.0**-9),
    ("fp8-e5m2", 57344, -2, -1.75),
    ("mxfp6", 7.5, 1.875, 2),
    ("mxfp6-e3m2", 28, 0.0625, 0.125),
    ("mxfp4", 6, 4, 6),
    ("mxfp4", 6, -0.5, 0),
]


def stochastic(x, name, seed=1, **options):
    return lp.quantize(x, name, rounding="stochastic", seed=seed, **options)


def midway():
    """Values that mxfp4 rounds up or down by the toss of a coin, apart from each block's first."""
    x = np.full((129, 129), 1.25, np.float32)
    x[::32], x[:, ::32] = 6, 6
    return x


def assert_independent(first, second):
    is_tossed = midway() == 1.25
    agreement = np.mean(host(first)[is_tossed] == host(second)[is_tossed])
    assert abs(agreement - 0.5) < 0.025  # Six standard deviations.


@pytest.mark.parametrize(
    ("counter", "key", "wanted"),
    [
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0_A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_known_answers(counter, key, wanted):
    """Random123's published answers for Philox4x32-10."""
    assert philox([np.array([word], np.uint64) for word in counter], key).tolist() == [wanted]


@pytest.mark.parametrize(("name", "top", "low", "high"), NEIGHBOURS)
def test_unbiased_where_nearest_is_not(backend, name, top, low, high):
    x = np.empty((257, 151), np.float32)
    is_free = np.arange(151) % 32 > 1
    for share in (0, 0.1, 0.3, 0.8, 1):
        x[:] = low + share * (high - low)
        x[:, ::32], x[:, 1::32] = top, -8 if "asym" in name else top
        y = host(stochastic(backend.array(x), name).dequantize())
        assert (y[:, ~is_free] == x[:, ~is_free]).all()
        assert np.isin(y[:, is_free], [low, high]).all()
        tolerance = 1 / 256 + 5 * np.sqrt(share * (1 - share) / y[:, is_free].size)
        assert np.mean(y[:, is_free] == high) == pytest.approx(
            share, abs=tolerance * (share % 1 > 0)
        )
        assert np.mean(reference.round_trip(x, name)[:, is_free] == high) == round(share)


def test_saturated_values_do_not_move(backend):
    x = np.full(RAGGED, 7.9, np.float32)
    x[::2] *= -1
    assert (host(stochastic(backend.array(x), "mxfp4-floor").dequantize()) == np.sign(x) * 6).all()


@pytest.mark.parametrize("name", FORMATS)
def test_scales_are_those_of_nearest_and_bytes_are_the_cpus(backend, name):
    x = sample()
    x[3, 3] = 0 if reference.takes_amax(name) else np.nan
    fields, nearest = fields_of(stochastic(backend.array(x), name)), reference.quantize(x, name)
    assert_same_fields(fields, stochastic(np.asfortranarray(x), name))
    assert (fields.pop("data") != nearest.pop("data")).any()
    assert_same_fields(fields, nearest)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int8", "fp8-1x128", "mxfp8-e5m2", "mxfp6", "nvfp4"])
def test_software_conversion_gives_the_same_bytes(software_conversion, name):
    x, options = sample((160, 384), "bfloat16"), {"rounding": "stochastic", "seed": 2**63 + 5}
    pairs = [lp.quantize_both(array, name, **options) for array in (CUPY.array(x), x)]
    for half, wanted in zip(*pairs, strict=True):
        assert_same_fields(half, wanted, repr(half))


def test_an_integer_seed_repeats_and_seeds_are_independent(backend):
    x = backend.array(midway())
    first, again, *others = (
        stochastic(x, "mxfp4", seed).dequantize() for seed in (1, 1, 2, 2**32 + 1)
    )
    assert_same_bits(first, again)
    for other in others:
        assert_independent(first, other)


def test_neighbouring_positions_are_independent(backend):
    y = host(stochastic(backend.array(midway()), "mxfp4").dequantize())
    for axis in (0, 1):
        for distance in (1, 2, 4, 8, 16, 32):
            shifted = np.roll(y, distance, axis)
            both = (y != 6) & (shifted != 6)
            assert abs(np.mean(y[both] == shifted[both]) - 0.5) < 0.025


def test_tensors_and_directions_are_independent(backend):
    x = backend.array(midway())
    pairs = lp.quantize_many([x, x], "mxfp4", both=True, rounding="stochastic", seed=7)
    (row, column), (other_row, _) = ([host(half.dequantize()) for half in pair] for pair in pairs)
    assert_independent(row, other_row)
    assert_independent(row, column)
    assert_independent(row, column.T)


def test_a_random_state_moves_on_once_for_each_call(backend):
    x, state = backend.array(midway()), lp.RandomState(3)
    assert_independent(*(stochastic(x, "mxfp4", state).dequantize() for _ in range(2)))
    options = {"rounding": "stochastic", "seed": state}
    lp.quantize_many([x, x, x], ["mxfp4", "mxfp4", "int8"], **options)
    lp.quantize_both(x, "mxfp4", **options)
    lp.fake_quantize(x, "mxfp4", **options)
    assert state.state_dict() == {"seed": 3, "calls": 5}


def test_a_random_state_resumes_exactly_on_any_backend(backend):
    x, state, resumed = midway(), lp.RandomState(2**64 - 1), lp.RandomState(0)
    stochastic(x, "mxfp4", state)
    resumed.load_state_dict(state.state_dict())
    for _ in range(2):
        wanted = stochastic(x, "mxfp4", state)
        assert_same_fields(stochastic(backend.array(x), "mxfp4", resumed), wanted)
