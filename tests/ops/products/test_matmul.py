"""`matmul` and `@`, in every framework."""

import tracemalloc

import numpy as np
import pytest
from backends import CUPY, NUMPY, host
from checks import assert_same_bits, moved
from exact_products import assert_product
from samples import FORMATS, sample

import lowprec as lp
from lowprec.cpu.reference import products as cpu_products
from lowprec.ops.products import pieces

FAST_FORMATS = ["int4", "int4-asym-bf16", "int8", "fp8-row", "fp8-1x128", "mxfp8", "mxfp4", "nvfp4"]


def quantized(backend, shape, name="int4", dtype="bfloat16", seed=1, **options):
    return moved(lp.quantize(sample(shape, dtype, seed), name, **options), backend)


def dense(backend, shape, dtype="bfloat16", seed=0):
    return backend.array(sample(shape, dtype, seed))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_in_each_direction_and_layout(backend, name):
    x = dense(backend, (5, 151))
    for axis, layout in [(-2, "compact"), (-2, "gemm"), (-1, "gemm")]:
        q = quantized(backend, (151, 137), name, axis=axis, scale_layout=layout)
        assert_product(x @ q, x, q, rounds=backend.on_gpu and axis == -1, label=f"{axis} {layout}")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("shape", [(256,), (3, 256), (2, 3, 256), (0, 256), (900, 256)], ids=str)
def test_a_weight_with_a_bias(any_backend, shape, dtype):
    x, bias = dense(any_backend, shape, dtype), dense(any_backend, (72,), dtype)
    q = quantized(any_backend, (72, 256), "nvfp4", dtype)
    y, rounds = lp.matmul(x, q.T, bias=bias), any_backend.on_gpu and len(x) == 900
    assert any_backend.holds(y) and y.dtype == x.dtype
    assert_product(y, x, q.T, bias, rounds=rounds)
    assert_same_bits(x @ q.T, lp.matmul(x, q.T))
    assert_product(lp.matmul(x, q.T, out_dtype="float32"), x, q.T)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)], ids=str)
def test_empty_weights(any_backend, shape):
    x, bias = dense(any_backend, (3, shape[1])), dense(any_backend, shape[:1])
    y = lp.matmul(x, quantized(any_backend, shape).T, bias=bias)
    assert_same_bits(y, np.broadcast_to(host(bias), (3, shape[0])))


@pytest.mark.parametrize(
    ("shape", "name", "axis"),
    [
        ((96,), "int4-g32", -1),
        ((40, 96), "nvfp4", -1),
        ((40, 96), "mxfp8", -2),
        ((2, 20, 96), "int8-g32", -1),
        ((2, 40, 96), "fp8-32x32", -1),
        ((40, 2, 96), "mxfp4", -3),
    ],
    ids=str,
)
def test_a_quantized_left_operand(any_backend, kernel_patch, shape, name, axis):
    a, bias = quantized(any_backend, shape, name, axis=axis), dense(any_backend, (24,))
    others = dense(any_backend, (96, 24)), quantized(any_backend, (24, 96), "mxfp8").T
    for most in (1 << 20, 500):
        kernel_patch.setattr(pieces, "_HOST_VALUES", most)
        kernel_patch.setattr(pieces, "_GPU_VALUES", most)
        for b in others:
            y = lp.matmul(a, b, bias=bias)
            assert any_backend.holds(y) and host(y).dtype == "bfloat16"
            assert_product(y, a, b, bias, rounds=any_backend.on_gpu)
    for vector in (dense(any_backend, (96,)), quantized(any_backend, (96,))):
        assert_product(a @ vector, a, vector, rounds=any_backend.on_gpu)


@pytest.mark.parametrize(("name", "axis"), [("mxfp6", -2), ("fp8-32x32", -2), ("mxfp4", -1)])
def test_weights_that_are_dequantized_in_pieces(any_backend, kernel_patch, name, axis):
    kernel_patch.setattr(pieces, "_GPU_VALUES", 3000)
    kernel_patch.setattr(cpu_products, "_SIDE", 32)
    kernel_patch.setattr(cpu_products, "_PANEL_ROW_BYTES", 4 * 32)
    q = quantized(any_backend, (90, 150), name, axis=axis, scale_layout="gemm")
    for dtype in ("bfloat16", "float16"):
        x, bias = dense(any_backend, (2, 21, 90), dtype), dense(any_backend, (150,), "float32")
        assert_product(lp.matmul(x, q, bias=bias), x, q, bias, rounds=any_backend.on_gpu)


@pytest.mark.parametrize("name", ["int4-row-asym", "int8-g72", "fp8"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_blocks_longer_than_a_panel(kernel_patch, name, axis):
    kernel_patch.setattr(cpu_products, "_SIDE", 32)
    kernel_patch.setattr(cpu_products, "_PANEL_ROW_BYTES", 4 * 32)
    x, q = sample((3, 150)), quantized(NUMPY, (150, 151), name, axis=axis)
    assert_product(x @ q, x, q)


OFFSETS = {
    "running": [3, 3, 30, 31, 40],
    "short": [0, 2, 2, 9, 9],
    "none": [0] * 5,
    "bad": [-7, 12, 5, 2**31 - 1, 3],
}


@pytest.mark.parametrize("kind", OFFSETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_experts(any_backend, kind, dtype):
    values = sample((40, 128), dtype)
    values[max(OFFSETS[kind]) :] = np.nan
    x, offsets = any_backend.array(values), any_backend.array(np.int32(OFFSETS[kind]))
    experts = quantized(any_backend, (5, 36, 128), "nvfp4", batch_dims=1).mT
    for bias in (None, dense(any_backend, (36,)), dense(any_backend, (5, 36))):
        y = lp.matmul(x, experts, bias=bias, offsets=offsets)
        assert_product(y, x, experts, bias, offsets)


@pytest.mark.parametrize("kind", ["short", "bad"])
def test_experts_of_every_other_kind(any_backend, kernel_patch, kind):
    kernel_patch.setattr(pieces, "_HOST_VALUES", 500)
    kernel_patch.setattr(pieces, "_GPU_VALUES", 500)
    offsets = any_backend.array(np.clip(OFFSETS[kind], -100, 100).astype(np.int8))
    x, a = dense(any_backend, (40, 64)), quantized(any_backend, (40, 64), "mxfp8")
    bias, weights = dense(any_backend, (5, 36)), dense(any_backend, (5, 64, 36))
    along = {axis: quantized(any_backend, (5, 64, 36), "int8", axis=axis) for axis in (-1, -2, -3)}
    for left, right in [(x, along[-1]), (x, along[-3]), (a, along[-2]), (a, weights)]:
        y = lp.matmul(left, right, bias=bias, offsets=offsets)
        assert_product(y, left, right, bias, offsets, rounds=any_backend.on_gpu)


@pytest.mark.parametrize("kind", [None, "short", "bad"])
def test_a_bias_is_not_rotated_with_the_product(any_backend, kind):
    offsets = kind and any_backend.array(np.int32(OFFSETS[kind]))
    x, q = dense(any_backend, (40, 24)), quantized(any_backend, (5, 24, 32), "mxfp8-had32")
    for shape in [(32,), (5, 32)] if kind else [(32,)]:
        values = sample(shape)
        values[..., 3] = 1e30
        bias = any_backend.array(values)
        assert_product(lp.matmul(x, q, bias=bias, offsets=offsets), x, q, bias, offsets)


@pytest.mark.parametrize("kind", OFFSETS)
def test_groups_along_the_length(any_backend, kind):
    """A NaN among the tokens of no expert reaches no output."""
    offsets, values = any_backend.array(np.int32(OFFSETS[kind])), sample((24, 40), "bfloat16")
    values[:, max(OFFSETS[kind]) :] = np.nan
    x, a = any_backend.array(values), moved(lp.quantize(values, "fp8", amax=99.0), any_backend)
    b, plain = quantized(any_backend, (16, 40), "fp8-1x128").T, dense(any_backend, (40, 16))
    for left, right in [(a, b), (x, b), (a, plain), (a, quantized(any_backend, (40, 16), "nf4"))]:
        y = lp.matmul(left, right, offsets=offsets)
        assert any_backend.holds(y) and y.shape == (5, 24, 16)
        assert_product(y, left, right, None, offsets, rounds=any_backend.on_gpu)


@pytest.mark.parametrize(
    ("a_shape", "leading"),
    [
        ((2, 3, 5), (2, 3)),
        ((5,), (3,)),
        ((2, 1, 5), (3,)),
        ((2, 3, 5), (2, 1)),
        ((), (3,)),
        ((5,), (0,)),
    ],
    ids=str,
)
def test_leading_dimensions_broadcast(any_backend, a_shape, leading):
    x, a = dense(any_backend, (*a_shape, 64)), quantized(any_backend, (*a_shape, 64), "fp8-row")
    bias, weights = dense(any_backend, (24,)), dense(any_backend, (*leading, 64, 24))
    along = [
        quantized(any_backend, (*leading, 64, 24), "fp8-row", axis=axis) for axis in (-1, -2, -3)
    ]
    for left, right in [*[(x, b) for b in along], (a, along[0]), (a, along[1]), (a, weights)]:
        y = lp.matmul(left, right, bias=bias)
        assert any_backend.holds(y)
        assert_product(y, left, right, bias, rounds=any_backend.on_gpu)


@pytest.mark.parametrize("name", ["int4", "int8-row", "nf4", "mxfp6", "int3-g16-asym"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_float32_keeps_its_accuracy(any_backend, name, axis):
    x = dense(any_backend, (40, 4096), "float32")
    q = quantized(any_backend, (4096, 128), name, "float32", axis=axis)
    exact = host(x).astype(float) @ q.to("numpy").dequantize("float64")
    assert np.linalg.norm(host(x @ q) - exact) < 2e-6 * np.linalg.norm(exact)


def test_an_infinity_in_float32_stays_one(backend):
    values, q = sample((3, 128)), moved(lp.quantize(np.ones((16, 128), "float32"), "int4"), backend)
    values[1, 5] = -np.inf
    y = host(backend.array(values) @ q.T)
    assert (y[1] == -np.inf).all() and np.isfinite(y[::2]).all()


@pytest.mark.gpu
def test_a_long_sum_of_int8_does_not_wrap():
    a = moved(lp.quantize(np.ones((40, 1 << 18), "float32"), "int8-row"), CUPY)
    np.testing.assert_allclose(host(a @ a.T), 1 << 18, rtol=1e-4)


@pytest.mark.parametrize("formats", [("fp8-1x128", "fp8-128x128"), ("fp8-row", "int4")], ids=str)
def test_two_large_results_of_an_odd_length(any_backend, formats):
    a, b = (
        quantized(any_backend, (n, 203), name) for n, name in zip((140, 150), formats, strict=True)
    )
    bias = dense(any_backend, (150,))
    assert_product(lp.matmul(a, b.T, bias=bias), a, b.T, bias, in_fp8=any_backend.on_gpu)


@pytest.mark.parametrize("experts", [0, 127, 128, 300])
def test_many_experts(backend, experts):
    counts = np.random.default_rng(0).choice([0, 0, 1, 11], experts)
    x, offsets = dense(backend, (counts.sum() + 20, 128)), backend.array(counts.cumsum())
    q = quantized(backend, (experts, 20, 128)).mT
    assert_product(lp.matmul(x, q, offsets=offsets), x, q, offsets=offsets)


@pytest.mark.parametrize("name", [*FAST_FORMATS, "fp8"])
def test_a_nan_reaches_its_outputs_and_no_others(backend, name):
    weights, values = sample((64, 384), "bfloat16"), sample((40, 384), "bfloat16")
    weights[5, 300] = values[1, 2] = np.nan
    amax = 100.0 if name in ("nvfp4", "fp8") else None
    q = moved(lp.quantize(weights, name, amax=amax), backend)
    for tokens in (3, 40):
        is_nan = np.isnan(host(backend.array(values[:tokens]) @ q.T).astype(np.float32))
        assert is_nan[1].all() and is_nan[:, 5].all() and is_nan.sum() == 64 + tokens - 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FAST_FORMATS)
def test_scales_of_any_size(backend, name, dtype):
    """Each row of x picks one weight, so no block can hide behind a larger one."""
    rng = np.random.default_rng(0)
    x = backend.array(np.eye(1024, dtype=dtype)[rng.permutation(1024)[:48]] / 4)
    powers = [rng.integers(-124, 127, (64, 8)).repeat(128, 1), -115, -30, 2, 30, 126]
    for power in powers:
        weights = (rng.uniform(-2, 2, (64, 1024)) * 2.0**power).astype(np.float32)
        q = moved(lp.quantize(weights, name), backend).T
        for own in (x[:3], x):
            y = lp.matmul(own, q, out_dtype="float32")
            assert_product(y, own, q)
        if dtype == "bfloat16":
            assert_product(x @ q, x, q, rounds=True)


@pytest.mark.parametrize("name", ["int4-bf16", "int8", "fp8-1x128", "mxfp8", "mxfp4-ceil", "nvfp4"])
def test_the_largest_weights_stay_finite(backend, name):
    largest = float.fromhex("0x1.fep127")
    q = moved(lp.quantize(np.full((8, 128), largest, "bfloat16"), name), backend).T
    for tokens in (1, 48):
        y = host(backend.array(np.eye(tokens, 128, dtype="bfloat16") / 4) @ q)
        np.testing.assert_allclose(y.astype(float), largest / 4, rtol=0.02)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, :128],
        lambda x: x[:, -1, 3:131],
        lambda x: x[::-1, 1:, ::2],
        lambda x: x.reshape(128, -1).T,
    ],
    ids=["cropped", "shifted", "stepped", "turned"],
)
def test_views(backend, view):
    x, q = view(dense(backend, (4, 3, 256))), quantized(backend, (48, 128)).T
    bias = dense(backend, (96,))[::2]
    assert_product(lp.matmul(x, q, bias=bias), x, q, bias, rounds=x.size > 16 * 128)


def test_out(backend):
    x, q = dense(backend, (4, 128)), quantized(backend, (48, 128)).T
    for out in (dense(backend, (4, 48), "float32"), dense(backend, (48, 4), "float16").T):
        assert lp.matmul(x, q, out=out) is out
        assert_product(out, x, q)
    out = dense(backend, (48, 4), "float32")
    assert lp.matmul(q.T, x.T, out=out) is out
    assert_product(out, q.T, x.T)
    with pytest.raises(ValueError, match="out overlaps x"):
        lp.matmul(x, quantized(backend, (128, 128)), out=x)


def test_an_out_whose_elements_meet_is_refused():
    out = np.lib.stride_tricks.as_strided(np.zeros(8, np.float32), (4, 8), (0, 4))
    with pytest.raises(ValueError, match="share memory"):
        lp.matmul(sample((4, 64)), quantized(NUMPY, (64, 8)), out=out)


def test_unsigned_offsets_do_not_wrap(any_backend):
    x, q = dense(any_backend, (6, 64)), quantized(any_backend, (2, 8, 64)).mT
    offsets = any_backend.array(np.uint32([2, 2**32 - 1]))
    assert_product(lp.matmul(x, q, offsets=offsets), x, q, offsets=offsets)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_weights_beyond_four_gigabytes(dtype):
    x = dense(CUPY, (2, 8192), dtype)
    experts = lp.empty((1025, 512, 8192), "int8", like=x)
    last = lp.quantize(dense(CUPY, (512, 8192), dtype), "int8", out=experts[-1]).T
    offsets = CUPY.array(np.int32([0] * 1024 + [2]))
    assert_product(lp.matmul(x, experts.mT, offsets=offsets), x, last)
    assert_product((x @ experts.reshape(-1, 8192).T)[:, -512:], x, last)


def test_float64_is_summed_in_float64(backend):
    x, q = dense(backend, (3, 200), "float64"), quantized(backend, (20, 200), "int8").T
    exact = host(x) @ host(q.dequantize("float64"))
    np.testing.assert_allclose(host(x @ q), exact, rtol=1e-11)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 256])
def test_a_chain_of_products_is_the_same_each_time(tokens):
    """Each starts before the one that it reads from has ended, and writes where that one read."""
    q = moved(lp.quantize(np.eye(2048, dtype="bfloat16")[::-1], "mxfp4"), CUPY).T
    values = sample((tokens, 2048), "bfloat16")
    buffers = [CUPY.array(values), CUPY.array(np.zeros_like(values))]
    stream = lp.kernels.import_cupy().cuda.Stream()
    with stream:
        lp.matmul(buffers[0], q, out=buffers[1])
        stream.begin_capture()
        for turn in range(101):
            lp.matmul(buffers[turn % 2], q, out=buffers[1 - turn % 2])
        stream.end_capture().launch()
        assert_same_bits(buffers[1], values[:, ::-1])


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ((3, 64), (32, 64), {}, r"a is \(3, 64\) and b is \(32, 64\).*pass its \.T"),
        ((), (64, 32), {}, r"a is \(\)"),
        ((3, 5, 64), (2, 64, 32), {}, "leading dimensions do not broadcast"),
        ((2, 3, 64), (64, 32), {"offsets": np.int32([3])}, r"needs \[T, K\] and \[E, K, N\]"),
        ((3, 64), (64, 32), {"offsets": np.int32([[3]])}, "it needs a vector of integers"),
        ((3, 64), (64, 32), {"offsets": np.int32([3]), "bias": np.ones(32)}, "offsets divide K"),
        ((3, 64), (2, 64, 32), {"bias": np.ones((2, 32))}, r"must be \(32,\)$"),
        ((3, 64), (2, 32, 64), {"offsets": np.int32([1, 3])}, r"pass their \.mT"),
        ((3, 64), (2, 64, 32), {"offsets": np.int32([3])}, "it needs 2 integers"),
        ((3, 64), (2, 64, 32), {"offsets": np.ones(2)}, "offsets is float64"),
        ((3, 64), (2, 64, 32), {"offsets": [1, 3]}, "offsets is of type list"),
        ((3, 64), (64, 32), {"bias": np.ones(64)}, r"bias is \(64,\).*must be \(32,\)"),
        ((3, 64), (64, 32), {"bias": np.ones(32, int)}, "the dtype of bias is int64"),
        ((3, 64), (64,), {"bias": np.ones(1)}, "b is a vector"),
        ((3, 64), (64, 32), {"out": np.ones((3, 64))}, r"but the product is \(3, 32\)"),
        ((3, 64), (64, 32), {"out_dtype": "int8"}, "out_dtype is int8"),
        ((3, 64), (64, 32), {"out": np.ones((3, 32)), "out_dtype": "float16"}, "out alone"),
    ],
)
def test_what_does_not_fit_is_named(a, b, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lp.matmul(sample(a), quantized(NUMPY, b), **options)


def test_one_operand_must_be_quantized_and_the_other_a_float():
    with pytest.raises(TypeError, match="neither a nor b is quantized"):
        lp.matmul(sample((3, 4)), sample((4, 3)))
    with pytest.raises(TypeError, match="the dtype of a is int64"):
        lp.matmul(np.ones((3, 64), int), quantized(NUMPY, (64, 32)))


def test_operands_that_are_apart_are_both_named(any_backend):
    other = "torch" if any_backend == NUMPY else "numpy"
    q = quantized(NUMPY, (64, 32)).to(other)
    with pytest.raises(ValueError, match=f"b is in {other} .* a is in {any_backend.framework}"):
        lp.matmul(dense(any_backend, (3, 64)), q)


def test_the_cpu_holds_only_panels():
    q = lp.empty((8192, 4096), "int4", like=np.zeros(1, "bfloat16"))
    q.data[...], q.scale[...], x = 0x11, 1, np.ones((2, 4096), "bfloat16")
    tracemalloc.start()
    y, (_, peak) = x @ q.T, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (y == 4096).all() and peak < 64 << 20


@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_on_the_cpu_an_outlier_by_a_zero_weight_adds_nothing(tokens):
    x, weights = sample((tokens, 256)), sample((64, 256), seed=1) + 1
    x[:, 0], weights[:, 0] = 1e9, 0
    q = lp.quantize(weights, "int4-zp")
    np.testing.assert_allclose(x @ q.T, x[:, 1:] @ q.dequantize()[:, 1:].T, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_on_the_cpu_only_a_product_of_values_overflows(tokens):
    x, q = sample((tokens, 128)) * 1e34, lp.quantize(sample((5, 128)) / 100, "fp8-e5m2").T
    assert_product(x @ q, x, q)
    a, b = np.zeros((tokens, 128), np.float32), np.zeros((5, 128), np.float32)
    a[:, 0] = b[:, 1] = 1e22
    assert not (lp.quantize(a, "int8-row") @ lp.quantize(b, "int4").T).any()
