"""What experts need beside products: sums, dots and casts of picked rows, and a gate's gradient."""

import numpy as np
import pytest
from backends import CUPY, host

import lowprec as lp
from lowprec.ops import picking
from lowprec.ops.options import Options
from lowprec.ops.values import swiglu_gradient

DTYPES = ("bfloat16", "float16", "float32")
SIZES = [(9, 5, 47), (300, 257, 256), (4, 1, 2056), (1, 130, 1), (3, 0, 8), (0, 4, 8), (3, 2, 0)]


def sample(sizes, dtype, *count):
    """Row 0 of x is never picked, and neither it nor an unused weight may reach a result."""
    (sources, rows, length), random = sizes, np.random.default_rng(sum(sizes))
    x = random.standard_normal((sources + 1, length)).astype(dtype)
    picks = random.integers(0, sources + 1, (rows, *count)).astype(np.int32)
    weights = random.standard_normal(picks.shape).astype(np.float32)
    x[0], weights[picks == 0], picks[picks == 0] = np.nan, np.nan, -1
    return x, picks, weights


def picked(x, picks, weights=1):
    rows = x[picks].astype(np.float32) * np.asarray(weights, np.float32)[..., None]
    return np.where(picks[..., None] < 0, np.float32(0), rows)


@pytest.mark.parametrize("sizes", [(1, 8, 128), (70, 5, 3), (0, 2, 4), (3, 1, 300)])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_sorting_slots(backend, sizes, dtype):
    tokens, count, experts = sizes
    choices = np.random.default_rng(0).integers(-1, experts + 1, (tokens, count)).astype(dtype)
    choices[1:2, 0] = np.iinfo(dtype).min + 1  # Its low bits name an expert.
    owners = [own if 0 <= own < experts else experts for own in choices.ravel().tolist()]
    order = sorted(range(len(owners)), key=owners.__getitem__)
    offsets, places, picks = map(host, picking.sort_slots(backend.array(choices), experts))
    assert offsets.tolist() == [sum(own <= e for own in owners) for e in range(experts)]
    wanted = [order.index(slot) if own < experts else -1 for slot, own in enumerate(owners)]
    assert (places.shape, places.ravel().tolist()) == (choices.shape, wanted)
    assert picks.tolist() == [slot // count for slot in order]


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(("dtype", "count"), [*zip(DTYPES, (8, 1, 11), strict=True)])
def test_sums_and_dots(backend, sizes, dtype, count):
    x, picks, weights = sample(sizes, dtype, count)
    for given in ([], [weights]):
        got = picking.sum_rows(*map(backend.array, (x, picks, *given)))
        wanted = sum(picked(x, picks, *given).swapaxes(0, 1)).astype(dtype)
        np.testing.assert_array_equal(host(got).astype(float), wanted.astype(float))
    partner = np.random.default_rng(0).standard_normal(sizes[1:]).astype(dtype)
    dots = picking.dot_rows(*map(backend.array, (x, picks, partner)))
    wanted = np.einsum("tjh,th->tj", picked(x, picks).astype(float), partner.astype(float))
    np.testing.assert_allclose(host(dots), wanted, atol=1e-4)


@pytest.mark.parametrize("axes", [(-1,), (-2,), (-1, -2)])
@pytest.mark.parametrize(
    ("format", "dtype", "sizes"),
    [
        ("fp8-1x128", "bfloat16", (300, 640, 1024)),
        ("fp8-1x128", "float32", (9, 5, 47)),
        ("fp8", "float16", (40, 257, 256)),
        ("nvfp4-had16", "bfloat16", (7, 128, 64)),
        ("int8-row", "bfloat16", (5, 200, 16392)),
        ("int4-g32-asym", "bfloat16", (6, 70, 40)),
        ("mxfp8", "bfloat16", (4, 1, 64)),
    ],
)
def test_a_gathered_cast_has_the_bytes_of_a_plain_one(backend, format, dtype, sizes, axes):
    x, picks, weights = sample(sizes, dtype)
    for given in ([], [weights]):
        arrays = [*map(backend.array, (x, picks, *given))]
        results = picking.quantize_rows(arrays, format, axes, Options("gemm"))
        values = picked(x, picks, *given).astype(dtype)
        for axis, q in zip(axes, results, strict=True):
            wanted = lp.quantize(values, format, axis=axis, scale_layout="gemm")
            assert q.shape == wanted.shape
            for own, other in zip(q._arrays, wanted._arrays, strict=True):
                assert host(own).tobytes() == other.tobytes()


@pytest.mark.parametrize("shape", [(130, 768), (5, 47), (1, 8), (3, 1), (0, 8)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_of_a_gate(backend, shape, dtype):
    gate, up, gradient = np.random.default_rng(0).standard_normal((3, *shape)).astype(dtype)
    gate.flat[:3] = [-200, 200, 0]
    got = swiglu_gradient(*map(backend.array, (np.hstack([gate, up]), gradient)))
    gate, up, gradient = (each.astype(float) for each in (gate, up, gradient))

    def silu(x):
        return x / (1 + np.exp(-x))

    slope = (silu(gate + 1e-6) - silu(gate - 1e-6)) / 2e-6
    wanted = np.hstack([gradient * up * slope, gradient * silu(gate)])
    tolerance = 1e-5 if dtype == "float32" else 0.005
    np.testing.assert_allclose(host(got).astype(float), wanted, tolerance, 1e-5)


@pytest.mark.gpu
def test_picks_in_64_bits(wide_indices):
    test_sums_and_dots(CUPY, SIZES[1], "bfloat16", 2)
    test_a_gathered_cast_has_the_bytes_of_a_plain_one(
        CUPY, "fp8-1x128", "bfloat16", SIZES[1], (-1, -2)
    )
