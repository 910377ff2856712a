"""A seeded fuzzer of products of two results, against the float64 product of their values.

Each setup fixes all that a kernel depends on, its tiling included, and is tried a few times.
"""

import itertools

import numpy as np
import pytest
from backends import CUPY, NUMPY
from checks import FIELDS, Poisoned, assert_same_values
from exact_products import assert_product, cast_within
from fuzzing import BROADCASTS, draw_ends, pick, placed, placed_fields
from samples import DTYPES, sample

import lowprec as lp
from lowprec.kernels.planning import products
from lowprec.ops.products import routes
from lowprec.ops.products.problem import read

SHARDS, CASES = 48, 4
BLOCKS = ["", "-row", "-1x128", "-128x128"]
FP8 = [f"fp8{element}{block}" for element in ("", "-e5m2") for block in BLOCKS]
INT8 = ["int8-tensor", "int8-row", "int8", "int8-g64-bf16"]
PAIRINGS = [
    *itertools.product(FP8, FP8),
    *itertools.product(INT8, [*INT8, "int4", "int4-row"]),
    *itertools.product(
        [*FP8[:5], "mxfp8"], ["int4", "int4-g32-fp16", "int4-row", "mxfp4", "mxfp8"]
    ),
    *itertools.product(["int4", "mxfp4", "mxfp8-e5m2", "fp8-1x256", "fp8-64x64"], FP8[1:4]),
    *[("fp8-1x128", "fp8-1x128"), ("fp8-1x128", "fp8-128x128"), ("fp8-row", "mxfp4")] * 8,
    *[("fp8-1x96", "fp8-32x32"), ("fp8-row", "mxfp4-e3m0"), ("int8-row", "int8-row")] * 3,
]
CASTS = [
    *itertools.product(
        ["fp8-row", "fp8-e5m2-row", "fp8-1x128"], ["fp8-row", "fp8-128x128", "int4"]
    ),
    *itertools.product(["int8-row", "int8-g64-bf16"], ["int8-row", "int4"]),
    *itertools.product(["fp8-row-pow2", "mxfp8"], ["mxfp4", "mxfp8"]),
]
LENGTHS = [32, 128, 256, 384, 528, 1024, 1056, 2176] * 2 + [0, 1, 72, 151, 1000, 1100]
KINDS = ["normal"] * 5 + ["opposed", "opposed blocks", "apart", "zeros", "nan"]


def draw_values(rng, a_shape, b_shape):
    """With the length last. Whatever the size of the scales, the product is within float32."""
    a, b = (sample(shape, seed=rng.integers(1 << 30)) for shape in (a_shape, b_shape))
    kind, length = pick(rng, KINDS), a_shape[-1]
    if kind == "opposed":
        factor = 2.0 ** pick(rng, [-116, -70, -30, 30, 70, 116])
        a, b = a * factor, b / factor
    elif kind == "opposed blocks":
        run, reach = pick(rng, [32, 128]), pick(rng, [8, 20, 50])
        powers = rng.integers(-reach, reach, length).repeat(run)[:length]
        powers[: rng.integers(length + 1)] = 0
        a, b = np.ldexp(a, powers), np.ldexp(b, -powers)
    elif kind == "apart":  # The product of the scales is beyond float32, but no term is.
        a[..., ::2], b[..., 1::2] = 0, 0
        a, b = a * 2.0**90, b * 2.0**90
    elif kind == "zeros":
        for values in (a, b):
            values *= (rng.random(length) < 0.6).repeat(pick(rng, [32, 128]))[:length]
    elif kind == "nan" and length:
        for values in (a, b):
            values.flat[rng.integers(values.size)] = np.nan
    return a, b


def quantize(values, name, layout, is_stacked):
    """A tensor-wide scale is kept finite, so that a NaN is a code and spoils only its own line."""
    scheme, options = lp.Format.parse(name)._scheme, {}
    if scheme.is_per_tensor and is_stacked and values.ndim > 2:
        options["batch_dims"] = 1
    elif scheme.is_per_tensor:
        options["amax"] = float(np.nanmax(np.abs(values), initial=0))
    return lp.quantize(values, name, scale_layout=layout, **options)


def any_few_tokens(turn):
    def choose(candidates, bits, sizes, gpu):
        own = [each for each in candidates if each.tiling.tokens <= 16]
        return own[turn % len(own)], [1, 1, 2, 4][turn // 64 % 4 * gpu.has_warpgroups]

    return choose


def try_setup(rng, formats, backend, patch, is_as_x=False):
    """With `is_as_x`, a goes through the kernel for a dense one, in any of its tilings."""
    grouping = pick(rng, [None, None, None, "rows", "rows", None if is_as_x else "length"])
    experts = (pick(rng, [1, 5, 5]),) if grouping else ()
    a_leading, b_leading = (
        ((), experts * (grouping == "rows")) if grouping else pick(rng, BROADCASTS)
    )
    out_dtype, bias_dtype = pick(rng, ["bfloat16", "float16", "float32"]), pick(rng, DTYPES)
    has_bias, bias_experts = grouping != "length" and rng.random() < 0.5, pick(rng, [(), experts])
    layouts, is_stacked = [pick(rng, ["compact", "gemm"]) for _ in formats], rng.random() < 0.5
    *shifts, out_shift = ({name: int(rng.random() < 0.06) for name in FIELDS} for _ in range(3))
    length, ragged = pick(rng, LENGTHS), pick(rng, [0, 0, 0, 1, 4])
    turn, chosen = rng.integers(1 << 20), []

    def choose(candidates, sizes, gpu):
        large = [each for each in candidates if max(each[1].tile) > 128]
        own = large if turn % 2 else candidates
        chosen[:] = [own[turn // 2 % len(own)]]
        return chosen[0]

    patch.setattr(products.persistent, "choose", choose)
    patch.setattr(products, "_MOST_BY_SHORT_SPANS", 9999)
    patch.setattr(products, "MOST_AS_X", 9999 * is_as_x)
    patch.setattr(products.tilings, "choose", any_few_tokens(turn))
    for _ in range(CASES if backend.on_gpu else 1):
        tokens, rows = (
            pick(rng, [1, 3, 16, 35] if is_as_x else [1, 3, 17, 64, 150, 300]),
            pick(rng, [8, 72, 136, 264, 520]) + ragged,
        )
        rows = rows if not a_leading + b_leading or rows < 200 else rows - 128
        values = draw_values(rng, (*a_leading, tokens, length), (*b_leading, rows, length))
        a, b = (
            placed_fields(backend, quantize(*own, is_stacked), shift)
            for *own, shift in zip(values, formats, layouts, shifts, strict=True)
        )
        bias = offsets = None
        if has_bias:
            bias = backend.array(rng.standard_normal((*bias_experts, rows)).astype(bias_dtype))
        if grouping:
            whole, unit = (tokens, 1) if grouping == "rows" else (length, pick(rng, [1, 128]))
            offsets = backend.array(draw_ends(rng, experts, whole, unit))
        leading = {"rows": (), "length": experts}.get(
            grouping, np.broadcast_shapes(a_leading, b_leading)
        )
        outputs = Poisoned(backend, out_shift["data"])
        out, again = (outputs.like(np.empty((*leading, tokens, rows), out_dtype)) for _ in range(2))
        for each in (out, again):
            lp.matmul(a, b.mT, bias=bias, offsets=offsets, out=each)
        label = f"{a!r} @ {b!r}, grouped by {grouping}, {[own[1] for own in chosen]}"
        in_fp8 = backend.on_gpu and "fp8" in str(formats) and not is_as_x
        rounds = backend.on_gpu and not (chosen or is_as_x)  # One of them may be dequantized.
        assert_product(
            out, a, b.mT, bias, offsets, rounds and out_dtype == "bfloat16", label, in_fp8
        )
        assert_same_values(again, out, label)
        outputs.assert_margins_untouched()
    return routes.obstacle(read(a, b.mT, bias, offsets, out_dtype)[0]) is None


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
def test_gpu(shard, kernel_patch):
    for setup in range(shard, len(PAIRINGS), SHARDS):
        is_native = try_setup(np.random.default_rng(setup), PAIRINGS[setup], CUPY, kernel_patch)
        assert is_native == lp.kernels.gpu_of(0).has_warpgroups


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_few_tokens(shard, kernel_patch):
    for setup in range(shard, len(PAIRINGS), SHARDS):
        if "4" not in PAIRINGS[setup][0].partition("-")[0]:
            try_setup(np.random.default_rng([setup, 1]), PAIRINGS[setup], CUPY, kernel_patch, True)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("formats", [("fp8-128x128",) * 2, ("fp8-1x128", "mxfp4"), (None, "nf4")])
def test_the_last_tokens_in_a_second_launch(formats, kernel_patch):
    kernel_patch.setattr(products.persistent, "_WORTH_TWO_LAUNCHES", 99)
    for tokens in (1025, 1280, 1450):
        values = sample((tokens, 384), "bfloat16"), sample((136, 384), "bfloat16")
        a, b = (
            lp.quantize(CUPY.array(own), name) if name else CUPY.array(own)
            for own, name in zip(values, formats, strict=True)
        )
        outputs = Poisoned(CUPY)
        out = lp.matmul(a, b.T, out=outputs.like(np.empty((tokens, 136), "bfloat16")))
        assert_product(out, a, b.T, rounds=not formats[0], in_fp8=bool(formats[0]))
        outputs.assert_margins_untouched()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("setup", range(3 * len(CASTS)))
def test_a_cast_within_gives_the_bits_of_one_before(setup, kernel_patch):
    rng, (name, weights) = np.random.default_rng(setup), CASTS[setup % len(CASTS)]
    kernel_patch.setattr(products.tilings, "choose", any_few_tokens(rng.integers(1 << 20)))
    length, shift, spare = pick(rng, LENGTHS), pick(rng, [0, 0, 1]), pick(rng, [0, 0, 4])
    for _ in range(CASES):
        shapes = (pick(rng, [1, 3, 16]), length), (pick(rng, [8, 136]), length)
        x, b = (values.astype("bfloat16") for values in draw_values(rng, *shapes))
        x, b = placed(CUPY, x, shift, spare), lp.quantize(b, weights).to("cupy").T
        a = lp.quantize(x, name)
        assert_same_values(cast_within(x, a, b), a @ b, f"{a!r} @ {b!r}")


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["compute_75", "compute_80"])
def test_older_gpus(architecture, kernel_patch, as_ptx):
    as_ptx(architecture)
    for setup in range(int(architecture[-2:]) % 7, len(PAIRINGS), 29):
        assert not try_setup(np.random.default_rng(setup), PAIRINGS[setup], CUPY, kernel_patch)


@pytest.mark.parametrize("shard", range(0, SHARDS, 4))
def test_cpu(shard, kernel_patch):
    for setup in range(shard, len(PAIRINGS), SHARDS):
        try_setup(np.random.default_rng(setup), PAIRINGS[setup], NUMPY, kernel_patch)
