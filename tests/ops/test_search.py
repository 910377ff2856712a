"""`search=`, `importance=`, `scale=` and `offset=`."""

import numpy as np
import pytest
import reference
from backends import host
from checks import assert_same_fields, assert_same_values
from samples import RAGGED, sample

import lowprec as lp

SEARCHED = ["int4-g32-bf16", "int3-row-asym", "int8-g24-zp", "int4-deepspeed", "fp8-1x40"]
SEARCHED += ["fp8-32x32", "mxfp4", "mxint8", "nvfp4", "nvfp4-16x16", "nf4"]
IMPORTANCE = np.random.default_rng(1).lognormal(0, 2, RAGGED[-1]).astype(np.float32)


def block_errors(x, q, importance=1):
    squares = (q.dequantize("float64") - x.astype(np.float64)) ** 2 * importance
    return reference._per_block(np.add, squares, reference.block_of(q.format))


@pytest.mark.parametrize("importance", [None, IMPORTANCE], ids=["even", "weighted"])
@pytest.mark.parametrize("name", SEARCHED)
def test_no_block_gets_worse_and_some_get_better(name, importance):
    x, weights = sample(), 1 if importance is None else importance
    before = block_errors(x, lp.quantize(x, name), weights)
    after = block_errors(x, lp.quantize(x, name, search=True, importance=importance), weights)
    assert (after <= before * (1 + 1e-4)).all()
    assert after.sum() < before.sum()


def listed_scales(name, x):
    """The manual's candidates."""
    own = lp.quantize(x, name).scale
    if name == "nvfp4":
        return [np.clip(own.astype(int) + n, 0, 0x7E).astype(np.uint8) for n in range(-2, 7)]
    if name == "mxfp4":
        return [own - 1, own, own + 1]
    factors = {
        "int4-g32": [sign * 7 / (7 + n / 3) for n in range(10) for sign in (1, -1)],
        "fp8-1x32": [31 / 32, *(1 + n / 8 for n in range(8))],
        "nf4": [n / 32 for n in range(26, 34)],
    }
    return [own * np.float32(factor) for factor in factors[name]]


@pytest.mark.parametrize("name", ["int4-g32", "fp8-1x32", "nf4", "mxfp4", "nvfp4"])
def test_the_best_of_the_listed_candidates_is_taken(name):
    x = sample()
    errors = [
        block_errors(x, lp.quantize(x, name, scale=scale), IMPORTANCE)
        for scale in listed_scales(name, x)
    ]
    found = block_errors(x, lp.quantize(x, name, search=True, importance=IMPORTANCE), IMPORTANCE)
    np.testing.assert_allclose(found, np.min(errors, axis=0), rtol=1e-3)


def test_a_negative_scale_gives_the_spare_code_to_the_largest_value(backend):
    q = lp.quantize(backend.array(np.arange(-7, 9, dtype=np.float32)), "int4-row", search=True)
    assert host(q.scale).tolist() == [-1]
    assert host(q.dequantize()).tolist() == list(range(-7, 9))


@pytest.mark.parametrize("power", [-100, 100])
def test_the_choice_does_not_depend_on_the_size_of_the_values(power):
    q, far = (lp.quantize(sample() * np.float32(2.0**n), "int4", search=True) for n in (0, power))
    assert np.array_equal(q.data, far.data)


@pytest.mark.parametrize("weight", [0, np.nan])
def test_weights_that_say_nothing_leave_the_formats_own_scale(weight):
    importance = np.full(RAGGED[-1], weight, np.float32)
    q = lp.quantize(sample(), "int4", search=True, importance=importance)
    assert_same_fields(q, lp.quantize(sample(), "int4"))


@pytest.mark.parametrize("name", ["int4-g32-asym", "nvfp4"])
def test_only_the_block_with_a_nan_is_lost(name):
    x, options = sample(), {"amax": 64} if name == "nvfp4" else {}
    q = lp.quantize(x, name, search=True, **options)
    x[3, 40] = np.nan
    wanted = np.isnan(lp.fake_quantize(x, name, **options))
    for choice in ({"search": True}, {"scale": q.scale, "offset": q.offset}):
        restored = lp.fake_quantize(x, name, **choice, **options)
        assert_same_values(restored, np.where(wanted, np.float32("nan"), q.dequantize()))


def test_a_row_of_many_pieces_is_searched_whole(backend):
    x, importance = sample((2, 300_001), "bfloat16"), sample((300_001,), seed=1) ** 2
    q = lp.quantize(backend.array(x), "int3-row", search=True, importance=backend.array(importance))
    own = lp.quantize(x, "int3-row").scale
    scales = [own * np.float32(sign * 3 / (3 + n / 3)) for n in range(10) for sign in (1, -1)]
    errors = [block_errors(x, lp.quantize(x, "int3-row", scale=s), importance) for s in scales]
    found = block_errors(x, q.to("numpy"), importance)
    np.testing.assert_allclose(found, np.min(errors, axis=0), rtol=1e-4)


def test_every_function_and_framework_agrees(any_backend):
    x, on = sample((2, *RAGGED)), any_backend.array
    weighted = {"search": True, "importance": IMPORTANCE}
    wanted = lp.quantize(x, "int4-g32-asym", **weighted)
    for options in (weighted, {"scale": wanted.scale, "offset": wanted.offset}):
        own = {key: value if value is True else on(value) for key, value in options.items()}
        listed = {key: value if value is True else [value] * 2 for key, value in own.items()}
        assert_same_fields(lp.quantize(on(x), wanted.format, **own), wanted)
        assert_same_fields(lp.quantize(on(x.mT), wanted.format, axis=-2, **own), wanted)
        assert_same_fields(lp.quantize_many([on(x), on(x)], wanted.format, **listed)[1], wanted)
        assert_same_values(lp.fake_quantize(on(x), wanted.format, **own), wanted.dequantize())
    for half in lp.quantize_both(on(x), "nvfp4", search=True, scale_layout="gemm"):
        compact = lp.quantize(x, "nvfp4", search=True, axis=half.axis)
        assert_same_fields(half.with_scale_layout("compact"), compact)


@pytest.mark.parametrize("name", [*SEARCHED[:3], *SEARCHED[6:], "int8-tensor", "fp8-1x40-pow2"])
@pytest.mark.parametrize("shape", [(3, *RAGGED), (151,), (4, 0)], ids=str)
def test_a_results_own_fields_give_its_bytes_again(name, shape):
    x, options = sample(shape), {"scale_layout": "gemm", "batch_dims": len(shape) // 3}
    q = lp.quantize(x, name, **options)
    compact = q.with_scale_layout("compact")
    assert_same_fields(lp.quantize(x, name, scale=compact.scale, offset=q.offset, **options), q)


def test_given_fields_are_used_and_kept(backend):
    x, on = np.float32([[0.4, 1.3, 2.6, 100, -100]]), backend.array
    q = lp.quantize(on(x), "int4-row", scale=on(np.float32([[-0.5]])))
    assert host(q.dequantize()).tolist() == [[0.5, 1.5, 2.5, 4, -3.5]]
    fields = {"scale": on(np.float32([[1]])), "offset": on(np.float32([[2.25]]))}
    assert host(lp.fake_quantize(on(x), "int4-row-asym", **fields))[0, 1] == 1.25
    assert host(lp.quantize(on(x), "int4-row-zp", **fields).offset).tolist() == [[2]]
    assert np.isnan(
        host(lp.fake_quantize(on(x), "int4-row", scale=on(np.float32([[np.inf]]))))
    ).all()


def test_one_given_scale_serves_both_directions():
    for half in lp.quantize_both(sample(), "fp8", scale=np.float32(0.125)):
        assert_same_fields(half, lp.quantize(sample(), "fp8", axis=half.axis, amax=56))


def test_a_typed_scale_is_taken():
    q = lp.quantize(sample(), "mxfp8", search=True)
    assert_same_fields(lp.quantize(sample(), "mxfp8", scale=q.typed()[1]), q)


ONES = np.ones((37, 2), np.float32)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fp8", {"search": True}, "fp8 has one scale"),
        ("int4", {"search": 1}, "search is 1; it must be True or False"),
        ("int4", {"importance": IMPORTANCE}, "add search=True"),
        ("int4", {"search": True, "importance": IMPORTANCE[1:]}, r"\(150,\); it must .* \(151,\)"),
        ("int4", {"search": True, "importance": np.arange(151)}, "importance is int64"),
        ("int4", {"scale": ONES.T}, r"scale is float32 \(2, 37\); it must be float32 \(37, 2\)"),
        ("int4-bf16", {"scale": ONES}, "it must be bfloat16"),
        ("int4", {"scale": 0.5}, "scale"),
        ("int4", {"scale": ONES, "offset": ONES}, "offset is given, but int4 takes only a scale"),
        ("int4-asym", {"scale": ONES}, "offset is missing"),
        ("int4-asym", {"offset": ONES}, "scale is missing"),
        ("int4", {"scale": ONES, "search": True}, "search=True, which chooses its own"),
        ("fp8", {"scale": ONES[0, 0], "amax": 1}, "amax and scale are both given"),
        (lp.DelayedScaling(), {"scale": ONES[0, 0]}, "DelayedScaling, which chooses its own"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lp.quantize(sample(), name, **options)


@pytest.mark.parametrize("options", [{"scale": ONES}, {"search": True, "importance": IMPORTANCE}])
def test_what_belongs_to_one_axis_is_refused_for_both(options):
    with pytest.raises(ValueError, match="belongs to one axis"):
        lp.quantize_both(sample(), "int4", **options)


def searched_and_given(x, importance):
    q = lp.quantize(x, "int3-g32-asym-had16", search=True, importance=importance)
    return lp.fake_quantize(x, q.format, scale=q.scale * 2, offset=q.offset)


def test_a_scale_that_would_never_learn_is_refused():
    torch = pytest.importorskip("torch")
    x, scale = torch.from_numpy(sample()), torch.ones(37, 2, requires_grad=True)
    with pytest.raises(ValueError, match="gives one only to x"):
        lp.fake_quantize(x, "int4", scale=scale)
    with torch.no_grad():
        assert torch.equal(lp.fake_quantize(x, "int4", scale=scale), x.round().clamp(-8, 7))


def test_under_torch_compile():
    torch = pytest.importorskip("torch")
    compiled = torch.compile(searched_and_given, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (sample(), sample((50, 151))):
        got = compiled(torch.from_numpy(x), torch.from_numpy(IMPORTANCE))
        assert_same_values(got, searched_and_given(x, IMPORTANCE))


def test_under_jit_and_vmap():
    jax, x = pytest.importorskip("jax"), sample((2, *RAGGED))
    got = jax.jit(jax.vmap(searched_and_given, (0, None)))(x, IMPORTANCE)
    assert_same_values(got, searched_and_given(x, IMPORTANCE))
