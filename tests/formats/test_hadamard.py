"""Formats that rotate runs of values before they quantize them."""

import numpy as np
import pytest
from backends import host
from checks import assert_round_trip_follows_formulas, assert_same_fields, assert_same_values
from exact_products import assert_product
from samples import sample

import lowprec as lp


def matrix(run):
    """The manual's: `y = x @ matrix`."""
    signs = [(-1) ** ((0xD7E8 >> i % 16) + (0x48 >> i // 16)) for i in range(run)]
    parities = [[(-1) ** (i & j).bit_count() for j in range(run)] for i in range(run)]
    return np.array(signs)[:, None] * parities / np.sqrt(run)


@pytest.mark.parametrize("run", [16, 32, 64, 128])
def test_codes_are_those_of_the_rotated_values(backend, run):
    """Sums of small integers are exact in any order, so only the factor 1/√n is rounded."""
    x = np.random.default_rng(0).integers(-1, 2, (5, 2 * run + 7)).astype(np.float64)
    y = x.copy()
    y[:, : 2 * run] = (x[:, : 2 * run].reshape(10, run) @ matrix(run)).reshape(5, -1)
    q = lp.quantize(backend.array(x), f"int8-row-had{run}").to("numpy")
    stored = q.data * q.scale
    assert np.abs(stored - y).max() <= q.scale.max() * 0.501
    assert np.abs(q.dequantize() - x).max() < 0.05


def test_nvfp4_has_the_bytes_of_transformer_engines_formula(backend):
    x = sample((64, 48), "bfloat16")
    y = (x.astype(np.float64).reshape(-1, 16) @ matrix(16)).astype("bfloat16").reshape(x.shape)
    assert_same_fields(lp.quantize(backend.array(x), "nvfp4-had16"), lp.quantize(y, "nvfp4"))
    assert_same_values(lp.amax(backend.array(x), hadamard=16), lp.amax(y))


def test_importance_is_of_the_positions_before_rotating():
    x = sample((64, 200))
    importance = np.random.default_rng(0).lognormal(0, 2, 200).astype(np.float32)
    plain, even, weighted = (
        (np.square(lp.fake_quantize(x, "int4-had16", **options) - x) * importance).sum()
        for options in ({}, {"search": True}, {"search": True, "importance": importance})
    )
    assert weighted < even < plain
    importance[:192] = np.tile([0, 2], 96)
    q = lp.quantize(x[:, :192], "int4-had16", search=True, importance=importance[:192])
    assert_same_fields(q, lp.quantize(x[:, :192], "int4-had16", search=True))


def test_an_outlier_costs_less():
    x = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    x[:, ::128] *= 30
    plain, rotated = (np.square(lp.fake_quantize(x, f) - x).sum() for f in ("int4", "int4-had128"))
    assert rotated < plain / 4


@pytest.mark.parametrize("name", ["fp8-had32", "nvfp4-16x16-had64", "fp8-128x128-had16"])
def test_each_direction_has_its_own_rotation_and_amax(any_backend, name):
    x = sample((2, 70, 151), "bfloat16")
    pair = lp.quantize_both(any_backend.array(x), name, scale_layout="gemm")
    for half in pair:
        assert_round_trip_follows_formulas(half, x)
    with pytest.raises(ValueError, match="cannot be derived"):
        lp.QuantizedPair(pair.rowwise).update_usage(columnwise=True)


def test_directions_cannot_share_a_scale_in_out():
    row, column = lp.quantize_both(sample(), "fp8-had16")
    options = {"format": row.format, "shape": row.shape, "dtype": row.dtype, "axis": -2}
    out = lp.QuantizedPair(row, lp.QuantizedArray(data=column.data, scale=row.scale, **options))
    with pytest.raises(ValueError, match="overlap"):
        lp.quantize_both(sample(), row.format, out=out)


def test_large_arrays_are_cut_between_runs():
    for shape, name in [((2, 300_001), "int8-row-had128"), ((900, 600), "mxfp4-had128")]:
        x = sample(shape)
        assert_round_trip_follows_formulas(lp.quantize(x.T.copy(), name, axis=0), x.T)


def test_a_nan_or_an_overflow_spoils_its_run_and_no_more():
    x = sample((2, 256), "bfloat16")
    x[0, 70], x[1, 128:192] = np.nan, 3e38 * np.sign(matrix(64)[:, 3])
    spoiled = np.isnan(lp.fake_quantize(x, "mxfp8-had64")).reshape(2, 4, 64)
    assert spoiled.all(-1).tolist() == spoiled.any(-1).tolist() == [[0, 1, 0, 0], [0, 0, 1, 0]]


def large_halves(run, rows):
    """±30,000, with some runs whose signs all add up, and a short run at each row's end."""
    signs = np.random.default_rng(0).choice([-1, 1], (rows, 2 * run + 8))
    signs[::3, :run] = np.sign(matrix(run)[:, 3])
    return (30000 * signs).astype(np.float16)


@pytest.mark.parametrize("name", ["int8-had128", "mxfp8-had32", "fp8-had16", "nvfp4-had16"])
def test_float16_values_may_rotate_beyond_its_range(any_backend, name):
    x = large_halves(run := lp.Format.parse(name).hadamard, 150)
    wanted, tolerance = x.astype(np.float64), 0.15 if "fp4" in name else 0.04
    on = any_backend.array
    for half in (*lp.quantize_both(on(x), name), lp.quantize(on(x), name)):
        assert_round_trip_follows_formulas(half, x)
        assert np.linalg.norm(host(half.dequantize()) - wanted) < tolerance * np.linalg.norm(wanted)
    assert_same_values(lp.fake_quantize(on(x), name), half.dequantize())
    assert host(lp.amax(on(x), hadamard=run)) == pytest.approx(30000 * run**0.5)
    small = on(sample((3, x.shape[1]), "float16") / np.float16(1000))
    assert_product(small @ half.T, small, half.T, rounds=True)


def test_gptq_of_large_float16_values(backend):
    x = large_halves(32, 8)
    q = lp.gptq(backend.array(x), "int8-g32-had32", backend.array(np.eye(72, dtype=np.float32)))
    assert q.dtype == "float16" and np.abs(host(q.dequantize("float32")) - x).max() < 1000


@pytest.mark.parametrize("name", ["mxfp4-had64", "fp8-had64", "int4-row-had64"])
def test_parts_keep_whole_runs(name):
    q = lp.quantize(sample((6, 200)), name)
    for key in (np.s_[:, 64:128], np.s_[2:, 128:], np.s_[3]):
        assert_same_values(q[key].dequantize(), q.dequantize()[key])
    for cut in (np.s_[:, 32:], np.s_[:, :96]):
        with pytest.raises(ValueError, match="cuts a rotated run"):
            q[cut]
    with pytest.raises(ValueError, match=r"rotated run|must stay a row"):
        q.reshape(3, 400)


def test_shards_join_between_runs():
    x = sample((100, 8))
    amax = lp.amax(x.T, hadamard=32)

    def joined(at):
        parts = np.split(x, [at])
        return lp.concatenate(lp.quantize(part, "nvfp4-had32", axis=0, amax=amax) for part in parts)

    assert_same_fields(joined(64), lp.quantize(x, "nvfp4-had32", axis=0))
    with pytest.raises(ValueError, match="cuts a rotated run"):
        joined(48)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_products(any_backend, axis, dtype):
    on, rounds = any_backend.array, dtype == "bfloat16"
    x, bias, offsets = on(sample((5, 200), dtype)), on(sample((3, 70))), on(np.int32([1, 1, 4]))
    q = lp.quantize(on(sample((3, 200, 70))), "mxfp4-had32", axis=axis)
    assert_product(lp.matmul(x, q, bias=bias, offsets=offsets), x, q, bias, offsets, rounds)
    assert_product(x @ q[0], x, q[0], rounds=rounds)


@pytest.mark.parametrize("names", [("had16", "had16"), ("had16", "had32"), ("had16", "e4m3")])
def test_rotations_cancel_only_where_they_are_alike(any_backend, names):
    a, b = (
        lp.quantize(any_backend.array(sample((32, 256), seed=seed)), f"fp8-row-{name}")
        for seed, name in enumerate(names)
    )
    wanted = host(a.dequantize()).astype(np.float64) @ host(b.dequantize()).T
    assert np.linalg.norm(host(a @ b.T) - wanted) < 1e-3 * np.linalg.norm(wanted)


def test_gradients_and_compiled_products():
    torch = pytest.importorskip("torch")
    q = lp.quantize(torch.from_numpy(sample((40, 96))), "int4-g32-had32")
    x = torch.from_numpy(sample((3, 96))).requires_grad_()

    def both(x):
        return x @ q.T, lp.matmul(lp.quantize(x, "mxfp8-had32"), q.T)

    dense, cancelled = torch.compile(both, fullgraph=True, backend="aot_eager")(x)
    dense.sum().backward()
    torch.testing.assert_close(x.grad[0], q.dequantize().sum(0), atol=1e-3, rtol=1e-4)
    wanted = lp.fake_quantize(x.detach(), "mxfp8-had32") @ q.dequantize().T
    torch.testing.assert_close(cancelled, wanted, atol=1e-3, rtol=1e-4)


def test_a_compiled_layer_measures_the_rotated_values():
    torch = pytest.importorskip("torch")
    from lowprec.torch import Linear

    layer, x = Linear(64, 32, format="nvfp4-had16"), torch.from_numpy(sample((48, 64)))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    wanted = lp.fake_quantize(x, "nvfp4-had16") @ lp.fake_quantize(layer.weight, "nvfp4-had16").T
    for each in (layer, compiled):
        torch.testing.assert_close(each(x), wanted + layer.bias, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lp.MXFP4(hadamard=8), "it must be None, 16, 32, 64 or 128"),
        (lambda: lp.NVFP4(hadamard=16.0), "hadamard is 16.0"),
        (lambda: lp.Format.parse("int4-g96-had64"), "blocks are 96 long"),
        (lambda: lp.Format.parse("int4-g8-had16"), "blocks are 8 long"),
        (lambda: lp.Format.parse("nf4-had16-had32"), "conflict"),
        (lambda: lp.DelayedScaling("fp8-had16"), "one amax for both directions"),
        (lambda: lp.quantize_both(sample(), "nvfp4-had16", amax=9), "its own rotated values"),
        (lambda: lp.amax(sample(), hadamard=0), "hadamard is 0"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
