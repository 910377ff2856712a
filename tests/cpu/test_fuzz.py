"""The compiled backend against the reference, and against float64 for products.

Every array lies against a page that may not be touched, so an overrun ends the process.
"""

import functools
import itertools

import numpy as np
import pytest
from checks import assert_same_fields, assert_same_values, fields_of, rebuilt
from cpus import guarded_backend, needs_compiler, on_reference, other_compilers, shrink_pieces
from exact_products import assert_product
from fuzzing import BROADCASTS, SHARDS, check_against_reference, draw_ends, fuzz, pick
from samples import DTYPES, sample

import lowprec as lp
from lowprec.cpu.simd import libraries, products

pytestmark = needs_compiler

WEIGHTS = ["int4", "int4-g32", "int4-g24-bf16", "int4-g16-asym", "int4-row-zp", "int4-tensor"]
WEIGHTS += ["mxfp4", "mxfp4-e3m0", "nvfp4", "nvfp4-16x16", "nf4", "int2-g32", "int5-asym", "mxfp6"]
WEIGHTS += ["int8-row", "mxint8", "fp8-128x128", "fp8-e5m2", "mxfp8-e6m1", "mxfp4-had32"]
INT8 = ["int8-row", "int8-g32", "int8-g256-deepspeed", "int8-tensor", "mxint8"]
TOKENS = [1, 2, 3, 4, 5, 7, 8, 11, 12, 17, 33, 70]
LENGTHS = [0, 1, 8, 77, 128, 200, 256, 576, 1001]


def check_casts(kernel_patch, shard, cases):
    if shard % 3:
        shrink_pieces(kernel_patch)
    backend = guarded_backend(kernel_patch, is_at_end=shard % 4 > 0)
    fuzz(functools.partial(check_against_reference, backend=backend), shard, cases)


def check_product(rng, backend, name):
    def quantized(shape, name, axis=-1):
        options = {"axis": axis, "scale_layout": pick(rng, ["compact", "gemm"])}
        options["batch_dims"] = pick(rng, [0, len(shape) - 2])
        q = lp.quantize(sample(shape, seed=rng.integers(1 << 30)), name, **options)
        return rebuilt(q, **{key: backend.array(field) for key, field in fields_of(q).items()})

    tokens, length, columns = pick(rng, TOKENS), pick(rng, LENGTHS), pick(rng, [1, 7, 48, 131, 260])
    grouping = pick(rng, [None, None, None, "rows", "length"])
    groups = {"rows": ((), (4,)), "length": ((), ())}
    a_leading, b_leading = groups.get(grouping) or pick(rng, BROADCASTS)
    kind = pick(rng, [*DTYPES[:3], *DTYPES[:3], *INT8, "fp8-32x32"])
    if kind in DTYPES:
        turned = rng.random() < 0.2
        a = backend.array(sample((*a_leading, *(tokens, length)[:: -1 if turned else 1]), kind))
        a = a.mT if turned else a
    else:
        a = quantized((*a_leading, tokens, length), kind)
    b = quantized((*b_leading, length, columns), name, pick(rng, [-2, -2, -1]))
    offsets = bias = None
    if grouping:
        offsets = backend.array(draw_ends(rng, (4,), tokens if grouping == "rows" else length))
    if grouping != "length" and rng.random() < 0.5:
        stack = pick(rng, [(), b_leading]) if grouping else ()
        bias = backend.array(sample((*stack, columns), pick(rng, DTYPES)))
    product = lp.matmul(a, b, bias=bias, offsets=offsets, out_dtype=pick(rng, DTYPES[:3]))
    label = f"{kind} {a.shape} @ {b!r}, grouped by {grouping}"
    assert_product(product, a, b, bias, offsets, label=label)


def check_products(kernel_patch, name, cases):
    rng = np.random.default_rng(WEIGHTS.index(name))
    for is_shrunk, is_at_end in itertools.product((False, True), (True, False)):
        if is_shrunk:
            shrink_pieces(kernel_patch)
        backend = guarded_backend(kernel_patch, is_at_end)
        for _ in range(cases):
            check_product(rng, backend, name)


def tiers(values, every):
    """Compiling takes most of the time, so the quick tier has only some."""
    slow = pytest.mark.slow
    return [pytest.param(v, marks=[slow] * bool(n % every)) for n, v in enumerate(values)]


@pytest.mark.parametrize("shard", tiers(range(SHARDS), 13))
def test_casts(kernel_patch, shard):
    check_casts(kernel_patch, shard, 6)


@pytest.mark.parametrize("name", tiers(WEIGHTS, 8))
def test_products(kernel_patch, name):
    check_products(kernel_patch, name, 16)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", other_compilers(), ids=str)
def test_other_compilers_and_instructions(kernel_patch, compiler):
    kernel_patch.setattr(libraries, "chosen_compiler", lambda: compiler)
    for name in ("int4", "nvfp4", "nf4", "fp8-128x128"):
        check_products(kernel_patch, name, 6)
    for shard in (1, 2, 3):
        check_casts(kernel_patch, shard, 3)
    tiny = np.linspace(-1e-38, 1e-38, 64, dtype="float32")  # Its scales have no finite reciprocal.
    assert_same_values(lp.fake_quantize(tiny, "nvfp4"), lp.quantize(tiny, "nvfp4").dequantize())


@pytest.mark.parametrize("name", ["int4", "int8-row"])
@pytest.mark.parametrize("length", [200, 256])
def test_one_token_by_streams_of_rows(kernel_patch, name, length):
    """Streams may be short or empty, and a band may be the last of several."""
    for kernel, tuning in products.TUNINGS.items():
        kernel_patch.setitem(products.TUNINGS, kernel, tuning._replace(streamed_spans=320))
    backend, x = guarded_backend(kernel_patch, is_at_end=True), sample((1, length))
    for rows in (1, 2, 5, 33, 71, 1501):
        q = lp.quantize(backend.array(sample((rows, length))), name).T
        for a in (x, lp.quantize(x, "int8-row")):
            assert_product(a @ q, a, q, label=f"{rows} rows")


@pytest.mark.parametrize(("token", "weights"), [(1e34, 1e-3), (1e-3, 1e34), (1, 1e-36), (1e-36, 1)])
def test_one_token_at_the_ends_of_the_range(token, weights):
    x, q = sample((1, 256)) * token, lp.quantize(sample((9, 256)) * weights, "int4").T
    assert_product(x @ q, x, q)


def test_a_weight_of_zero_hides_an_outlier_wholly():
    x, weights = sample((1, 256)), sample((9, 256))
    x[:, ::7], weights[:, ::7] = 1e20, 0
    q = lp.quantize(weights, "int4").T
    assert_product(x @ q, x, q)


@pytest.mark.parametrize("name", ["int4", "int8-row", "mxint8", "int3-g24", "nf4", "fp8-1x128"])
def test_codes_that_are_packed_as_they_are_encoded(kernel_patch, name):
    """Ties, values far beyond a given scale's reach, and a broken block in one piece of several."""
    backend, ties = guarded_backend(kernel_patch, is_at_end=True), np.arange(-192, 192) / 2
    x = np.concatenate([sample((20, 384)), [ties, ties / 8, ties * 1e12]], dtype="float32")
    scale = lp.quantize(np.ones_like(x), name).scale
    if scale.dtype == np.float32:
        scale = np.ones_like(scale)
    x[7, 130] = np.nan
    for options in ({}, {"scale": scale}):
        got = lp.quantize(backend.array(x), name, **options)
        with on_reference():
            assert_same_fields(got, lp.quantize(x, name, **options))


@pytest.mark.parametrize("name", ["int8-row", "int4-g32-asym", "fp8-1x128", "fp8-e5m2"])
@pytest.mark.parametrize("extreme", [1, 1e38, -np.inf])
def test_any_bytes_dequantize_to_finite_values_or_nan(kernel_patch, name, extreme):
    """Infinite codes, and a huge scale or offset in the last block, where rows go straight out."""
    backend, q = guarded_backend(kernel_patch, is_at_end=True), lp.quantize(sample((20, 512)), name)
    q.data.view(np.uint8)[...] = np.arange(q.data.shape[-1]) % 256
    (q.scale if q.offset is None else q.offset).flat[-1] = extreme
    got = q.dequantize(out=backend.array(np.empty(q.shape, np.float32)))
    assert not np.isinf(got).any()
    with on_reference():
        assert_same_values(got, q.dequantize())


@pytest.mark.parametrize("name", ["int8-row", "int4-row-asym-had32", "fp8-1x32768"])
@pytest.mark.parametrize("options", [{}, {"search": True}, {"rounding": "stochastic", "seed": 1}])
def test_blocks_too_long_to_hold(name, options):
    x = sample((3, 70001), "bfloat16")
    for view in (x, np.asfortranarray(x)):
        got = lp.fake_quantize(view, name, **options)
        with on_reference():
            assert_same_values(got, lp.fake_quantize(view, name, **options))


def test_arrays_at_odd_addresses_with_odd_strides_or_in_the_other_order_of_bytes():
    x = sample((40, 200))
    shifted = np.empty(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    records = np.empty(x.shape, [("flag", "u1"), ("value", "f4")])
    q = lp.quantize(x, "int4")
    for view in (shifted, records["value"], np.empty(x.shape, ">f4")):
        view[...] = x
        assert_same_fields(lp.quantize(view, "int4"), q)
        assert_product(view @ q.T, x, q.T)
        assert_same_values(q.dequantize(out=view).astype(np.float32), q.dequantize())
