"""Small ragged, misaligned and empty inputs through every verb, for `make sanitize`.

Every array ends where its allocation does, so with the memory pool off an overrun is reported.
This file stays small, and free of PyTorch and JAX, because a sanitizer slows everything it loads.
"""

from functools import partial

import numpy as np
import pytest
from backends import CUPY, NUMPY
from checks import (
    Poisoned,
    assert_same_bits,
    assert_same_fields,
    assert_same_values,
    rounded_with_feedback,
)
from exact_fusions import safe_gates, small_integers
from exact_products import assert_product, cast_within
from samples import sample

import lowprec as lp
from lowprec import fused
from lowprec.kernels.planning import products
from lowprec.ops import picking
from lowprec.ops.options import Options
from lowprec.ops.values import swiglu_gradient

pytestmark = pytest.mark.gpu

# A shape, a dtype, and how many elements the input and outputs lie off their alignment.
INPUTS = {
    "ragged": ((2, 35, 131), "bfloat16", 0),
    "wide accesses": ((40, 136), "bfloat16", 0),
    "whole sectors": ((48, 144), "bfloat16", 0),
    "misaligned": ((33, 64), "float32", 1),
}
FORMATS = ["int4-g24-asym", "fp8-128x128", "mxfp6", "nvfp4"]


@pytest.fixture(autouse=True, params=["small", "large"])
def walks(request):
    if request.param == "large":
        request.getfixturevalue("large_walks")


def on_both(shape, dtype="bfloat16", shift=0, make=sample):
    flat = make((int(np.prod(shape)) + shift,), dtype)
    return CUPY.array(flat)[shift:].reshape(shape), flat[shift:].reshape(shape)


def assert_same_pairs(pair, wanted):
    for half, wanted_half in zip(pair, wanted, strict=True):
        assert_same_fields(half, wanted_half, repr(half))


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("name", FORMATS)
def test_each_direction_and_back(name, kind):
    x, on_cpu = on_both(*INPUTS[kind])
    outputs = Poisoned(CUPY, shift=INPUTS[kind][2], margin=0)
    wanted = lp.quantize_both(on_cpu, name, scale_layout="gemm")
    out = outputs.like(wanted) if kind == "misaligned" else None
    pair = lp.quantize_both(x, name, scale_layout="gemm", out=out)
    assert_same_pairs(pair, wanted)
    for half, wanted_half in zip(pair, wanted, strict=True):
        assert_same_values(half.dequantize(out=outputs.like(on_cpu)), wanted_half.dequantize())
    assert_same_fields(lp.quantize(x, name), lp.quantize(on_cpu, name))


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("int8-g8", (3, 13), -1),
        ("int8-g512", (3, 1100), -1),
        ("int4-row-asym", (3, 5003), -1),
        ("fp8-row", (2, 20001), -1),
        ("fp8-row", (301, 19), -2),
        ("fp8-1x128", (131, 40), -2),
        ("mxfp4", (35, 3, 5), -3),
        ("nvfp4-16x16", (17,), -1),
    ],
    ids=str,
)
def test_block_lengths(name, shape, axis):
    x, on_cpu = on_both(shape)
    assert_same_fields(lp.quantize(x, name, axis=axis), lp.quantize(on_cpu, name, axis=axis))
    assert_same_values(*(lp.fake_quantize(array, name, axis=axis) for array in (x, on_cpu)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("int3-g24-asym", (2, 35, 131)),
        ("int7-g8", (48, 128)),
        ("int5-had32", (48, 256)),
        ("nvfp4-had64", (70, 131)),
        ("fp8-64x64-had16", (70, 131)),
        ("nf4-row", (3, 5003)),
        ("int4-row-asym-had128", (2, 20001)),
    ],
    ids=str,
)
@pytest.mark.parametrize("walks", ["large"], indirect=True)
def test_searched_rotated_and_given(name, shape):
    def results(x, importance):
        weighted = lp.quantize(x, name, search=True, importance=importance)
        given = lp.quantize(x, name, scale=weighted.scale, offset=weighted.offset)
        return weighted, given, *lp.quantize_both(x, name, search=True, scale_layout="gemm")

    for q, wanted in zip(*map(results, on_both(shape), on_both(shape[-1:])), strict=True):
        assert_same_fields(q, wanted)
    assert_same_values(q.dequantize(), wanted.dequantize())


@pytest.mark.parametrize("walks", ["small"], indirect=True)
def test_rotating_and_rounding_with_feedback():
    x, on_cpu = on_both((35, 131))
    assert_same_values(lp.amax(x, hadamard=32), lp.amax(on_cpu, hadamard=32))
    q, columns = lp.quantize(on_cpu, "int3-g24-asym"), np.random.default_rng(0).permutation(131)
    outcomes = (rounded_with_feedback(each, on_cpu, q, columns[:77]) for each in (CUPY, NUMPY))
    for got, wanted in zip(*outcomes, strict=True):
        assert_same_values(got, wanted)


@pytest.mark.parametrize("kind", ["ragged", "whole sectors"])
@pytest.mark.parametrize("name", ["mxfp4", "int8-tensor"])
@pytest.mark.parametrize("walks", ["large"], indirect=True)
def test_pairs_and_stochastic_columns(name, kind):
    x, on_cpu = on_both(*INPUTS[kind])
    assert_same_pairs(lp.quantize_both(x, name), lp.quantize_both(on_cpu, name))
    options = {"axis": -2, "rounding": "stochastic", "seed": 1}
    assert_same_values(*(lp.fake_quantize(array, name, **options) for array in (x, on_cpu)))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "shift", "both"),
    [
        ("int4-g24-asym", (2, 35, 131), "bfloat16", 0, False),
        ("int4-g24-asym", (2, 35, 131), "bfloat16", 0, True),
        ("nvfp4", (5, 2896), "bfloat16", 0, False),
        ("mxfp6", (48, 144), "float16", 0, True),
        ("fp8-row", (3, 4096), "float32", 1, False),
        ("fp8-row", (2, 20001), "bfloat16", 0, False),
        ("nvfp4", (0, 35), "bfloat16", 0, False),
        ("nvfp4", (35, 0), "bfloat16", 0, True),
    ],
    ids=str,
)
def test_fused(name, shape, dtype, shift, both):
    def results(gate, x, weight):
        options = {"both": both, "scale_layout": "gemm"}
        normed, summed = fused.rms_norm(x, weight, name, residual=x, **options)
        each = fused.gated(gate, x, name, **options), fused.rms_norm(x, weight, name, **options)
        return summed, [q for result in (normed, *each) for q in (result if both else [result])]

    rng = np.random.default_rng(0)
    arrays = [on_both(shape, dtype, shift, partial(f, rng)) for f in (safe_gates, small_integers)]
    (summed, qs), (wanted_sum, wanted) = map(results, *arrays, on_both(shape[-1:], dtype, shift))
    assert_same_values(summed, wanted_sum)
    assert_same_pairs(qs, wanted)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[::-2, ::3]], ids=["turned", "stepped"])
def test_views(view):
    x, on_cpu = map(view, on_both((35, 131)))
    assert_same_fields(lp.quantize(x, "nvfp4"), lp.quantize(on_cpu, "nvfp4"))
    assert_same_values(lp.amax(x), lp.amax(on_cpu))


@pytest.mark.parametrize("shape", [(0, 35), (35, 0)], ids=str)
@pytest.mark.parametrize("name", ["int8-row-asym", "nvfp4"])
def test_empty(name, shape):
    x, on_cpu = on_both(shape)
    pair = lp.quantize_both(x, name, scale_layout="gemm")
    assert_same_pairs(pair, lp.quantize_both(on_cpu, name, scale_layout="gemm"))
    assert pair.dequantize().shape == shape


@pytest.mark.parametrize("shape", [(3, 35, 131), (700, 3, 5), (600, 0, 5), (0, 3, 5)], ids=str)
@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_batch_dims(name, shape):
    x, on_cpu = on_both(shape)
    for view, amaxes in [
        (lambda a: a, (None, None)),
        (lambda a: a.swapaxes(1, 2), on_both(shape[:1])),
    ]:
        pair, wanted = (
            lp.quantize_both(view(array), name, scale_layout="gemm", batch_dims=1, amax=amax)
            for array, amax in zip((x, on_cpu), amaxes, strict=True)
        )
        assert_same_pairs(pair, wanted)
        assert_same_values(pair.dequantize(), wanted.dequantize())
        options = {"scale_layout": "gemm", "batch_dims": 2}
        assert_same_fields(*(lp.quantize(view(array), name, **options) for array in (x, on_cpu)))


@pytest.mark.parametrize("name", ["mxfp6", "nvfp4"])
def test_parts_that_start_at_odd_addresses(name):
    q, wanted = (lp.quantize(x, name, batch_dims=1) for x in on_both((3, 35, 131)))
    for key in (np.s_[1:], np.s_[2, 33:], np.s_[2, 34, 32:]):
        assert_same_values(q[key].dequantize(), wanted[key].dequantize())


def test_a_training_step():
    def steps(xs, to_array):
        scalings = [lp.DelayedScaling(history=37, like=xs[0]) for _ in xs]
        options = {"both": True, "rounding": "stochastic", "seed": lp.RandomState(1, like=xs[0])}
        pairs = lp.quantize_many(xs, scalings, **options)
        for skip in (True, False):
            for scaling in scalings:
                scaling.update()
            lp.quantize_many(xs, scalings, out=pairs, noop=to_array(np.array(skip)), **options)
        return pairs

    xs, on_cpu = zip(*map(on_both, [(35, 131), (0, 7), (3, 5)]), strict=True)
    for pair, wanted in zip(steps(xs, CUPY.array), steps(on_cpu, np.array), strict=True):
        assert_same_pairs(pair, wanted)


def test_many_with_statistics():
    xs, on_cpu = zip(*map(on_both, [(35, 131), (0, 7), (3, 5)]), strict=True)
    for q, wanted in zip(*(lp.quantize_many(each, "nvfp4") for each in (xs, on_cpu)), strict=True):
        assert_same_fields(q, wanted)


@pytest.mark.parametrize("name", ["fp8-128x128", "nvfp4-16x16"])
def test_rearranging(name):
    wanted = lp.quantize_both(on_both((35, 131))[1], name, scale_layout="gemm")
    pair = lp.QuantizedPair(wanted.rowwise.to("cupy"))
    pair.update_usage(columnwise=True)
    assert_same_pairs(pair, wanted)


def test_to_blocked():
    scale = np.random.default_rng(0).integers(0, 256, (129, 5), np.uint8)
    blocked = lp.to_blocked(CUPY.array(scale))
    assert_same_bits(blocked, lp.to_blocked(scale))
    assert_same_bits(lp.from_blocked(blocked, 129, 5), scale)


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "shape", "shift"),
    [
        ("int4-bf16", "bfloat16", 1, (37, 3200), 0),  # Scales that start inside a word.
        ("mxfp4", "bfloat16", 13, (70, 2880), 0),
        ("nvfp4", "float16", 7, (35, 1000), 0),
        ("int8-g96-asym", "float16", 3, (35, 1151), 1),
        ("int4-asym", "bfloat16", 60, (3, 2100, 1056), 0),
        ("fp8-1x128", "bfloat16", 50, (6500, 1152), 0),
        ("mxfp4", "bfloat16", 250, (14300, 640), 0),
        ("fp8-row", "bfloat16", 5, (60001, 120), 0),
        ("nf4", "bfloat16", 530, (200, 544), 0),
        ("nvfp4", "bfloat16", 2100, (2100, 256), 0),
        ("mxfp6", "float32", 19, (3, 35, 131), 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("walks", ["small"], indirect=True)
def test_products(name, dtype, tokens, shape, shift):
    x, bias = on_both((tokens, shape[-1]), dtype, shift)[0], on_both(shape[:-1])[0]
    q = lp.quantize(sample(shape), name).to("cupy").mT
    offsets = CUPY.array(np.int32([-4, 2 * tokens // 3, 9 * tokens])) if q.ndim == 3 else None
    y = lp.matmul(x, q, bias=bias, offsets=offsets)
    assert_product(y, x, q, bias, offsets, rounds=True)


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "shape"),
    [
        ("int4-bf16", "bfloat16", 3, (331, 288)),
        ("nf4", "float16", 140, (200, 512)),
        ("int3-g24-asym", "float32", 9, (2, 131, 147)),
        ("nf4", "bfloat16", 530, (2, 200, 160)),
        ("nvfp4", "bfloat16", 520, (96, 32)),
    ],
    ids=str,
)
@pytest.mark.parametrize("walks", ["small"], indirect=True)
def test_products_across_the_blocks(name, dtype, tokens, shape):
    x, q = on_both((tokens, shape[-2]), dtype)[0], lp.quantize(sample(shape), name).to("cupy")
    assert_product(x @ q, x, q, rounds=dtype != "float32")


@pytest.mark.parametrize(
    ("formats", "a_shape", "b_shape", "tiling"),
    [
        (("fp8-1x128", "fp8-128x128"), (300, 1024), (520, 1024), (False, 128, 256, 2)),
        (("fp8-1x128", "fp8-1x128"), (140, 1040), (136, 1040), (False, 128, 192)),
        (("fp8-row", "mxfp4"), (270, 640), (3, 72, 640), (True, 128, 256)),
        (("fp8-row", "int4-g64"), (300, 512), (136, 512), (True, 128, 128, 1, 2)),
        (("int8-row", "int8-row"), (70, 1151), (35, 1151), (True, 64, 64, 1, 2)),
        (("mxfp8", "mxfp8"), (19, 200), (3, 35, 200), (False, 64, 32)),
        (("fp8-row", "int4"), (5, 1000), (35, 1000), None),
        (("fp8-1x128", "fp8-row"), (13, 1100), (35, 1100), None),
        (("mxfp8", "mxfp8"), (7, 600), (3, 35, 600), None),
    ],
    ids=str,
)
@pytest.mark.parametrize("walks", ["small"], indirect=True)
def test_products_of_two_results(kernel_patch, formats, a_shape, b_shape, tiling):
    if tiling:
        wanted = products.persistent.Tiling(*tiling)

        def choose(candidates, *_):
            return next(each for each in candidates if each[1] == wanted)

        kernel_patch.setattr(products.persistent, "choose", choose)
    a, b = (
        lp.quantize(sample(*own[:1], "bfloat16"), own[1]).to("cupy")
        for own in zip((a_shape, b_shape), formats, strict=True)
    )
    divided = a_shape[0] if b.ndim == 3 else a_shape[1] * (formats[1] == "fp8-1x128")
    offsets = CUPY.array(np.int32([-4, 2 * divided // 3, 9 * divided])) if divided else None
    bias = None if divided and b.ndim == 2 else on_both(b_shape[:-1])[0]
    y = lp.matmul(a, b.mT, bias=bias, offsets=offsets)
    assert_product(y, a, b.mT, bias, offsets, rounds=True, in_fp8=True)


@pytest.mark.parametrize(("name", "length"), [("fp8-row", 4200), ("int8-row", 131), ("mxfp8", 600)])
@pytest.mark.parametrize("walks", ["small"], indirect=True)
@pytest.mark.usefixtures("hopper")
def test_a_cast_within_a_product(name, length):
    x, b = (on_both((rows, length))[0] for rows in (3, 35))
    a, b = lp.quantize(x, name), lp.quantize(b, name).T
    assert_product(cast_within(x, a, b), a, b)


def test_sorting_slots():
    choices = np.arange(-2, 298).reshape(60, 5) % 41 - 1
    got, wanted = (picking.sort_slots(each, 37) for each in (CUPY.array(choices), choices))
    assert [each.tolist() for each in got] == [each.tolist() for each in wanted]


@pytest.mark.parametrize(("length", "shift"), [(131, 0), (144, 0), (64, 1)])
def test_picked_rows(length, shift):
    x, partner = on_both((7, length), shift=shift), on_both((35, length), shift=shift)
    picks = (np.arange(70, dtype=np.int32) % 8 - 1).reshape(35, 2)
    picks, weights = ((CUPY.array(each), each) for each in (picks, sample((35, 2), "float32")))
    assert_same_bits(*map(picking.sum_rows, x, picks, weights))
    dots, wanted = map(picking.dot_rows, x, picks, partner)
    assert np.abs(dots.get() - wanted).max() <= 1e-4 * np.abs(wanted).max()
    got, wanted = map(swiglu_gradient, on_both((35, 2 * length), shift=shift), partner)
    assert np.allclose(got.get().astype(float), wanted.astype(float), 0.01, 1e-3)
    for axes in [(-1,), (-1, -2)]:
        sides = ([x[n], picks[n].ravel(), weights[n].ravel()] for n in (0, 1))
        assert_same_pairs(*(picking.quantize_rows(own, "mxfp8", axes, Options()) for own in sides))
