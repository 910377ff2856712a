"""`scaled_mm` against the product of the dequantized operands."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from caches import forget_what_was_prepared
from torch.nn.functional import ScalingType
from torch_helpers import on_each_device, randn, relative_error

import lowprec as lp
from lowprec import cpu, dispatch, kernels
from lowprec.interop.base import Cublas
from lowprec.interop.numpy import array_at
from lowprec.interop.torch import PyTorch, internals
from lowprec.kernels.planning.gpu import Gpu
from lowprec.ops.products import routes
from lowprec.torch import Linear, Recipe, scaled_mm
from lowprec.torch.training import passes

ADA, BLACKWELL = Cublas((8, 9)), Cublas((10, 0))
ADA_PAIRS = [("fp8", "fp8"), ("fp8-e5m2", "fp8"), ("fp8-row", "fp8-row")]
HOPPER_PAIRS = [
    *ADA_PAIRS,
    *[("fp8-1x128", "fp8-128x128"), ("fp8-128x128", "fp8-1x128"), ("fp8-1x128", "fp8-1x128")],
    *[("fp8-128x128", "fp8-128x128"), ("fp8-e5m2", "fp8-e5m2"), ("int8-row", "int8-row")],
    *[("fp8-row", "int4"), ("fp8-row", "mxfp4"), ("mxfp8", "mxfp4")],
]
BLACKWELL_PAIRS = [("mxfp8", "mxfp8"), ("nvfp4", "nvfp4-16x16")]
# M, N, K. At K = 640 the 128×128 scales need padding, and the last two need it everywhere.
SHAPES = [(256, 384, 512), (256, 384, 640), (128, 128, 128), (48, 208, 336), (1, 10, 200)]
SHAPES += [(16, 32, 16384)]  # A sum that may be split.


def operands(formats, shape, device="cpu", **options):
    m, n, k = shape
    a = randn(*(m if isinstance(m, tuple) else (m,)), k, device=device, dtype=torch.bfloat16)
    b = randn(n, k, device=device, dtype=torch.bfloat16, seed=1)
    return lp.quantize(a / 16, formats[0], **options), lp.quantize(b, formats[1], **options)


def exact(a, b):
    return a.dequantize(torch.float64) @ b.dequantize(torch.float64).T


def assert_native_products(formats, shape, dtypes=(torch.bfloat16, torch.float32, torch.float16)):
    for layout in ("gemm", "compact"):
        a, b = operands(formats, shape, "cuda", scale_layout=layout)
        for dtype in dtypes:
            product = scaled_mm(a, b, dtype, native=True)
            assert product.dtype == dtype
            assert relative_error(product, exact(a, b)) < 4e-3, (layout, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("formats", HOPPER_PAIRS, ids="*".join)
@pytest.mark.usefixtures("hopper")
def test_native_products_on_hopper(kernel_patch, formats):
    kernel_patch.setattr(internals, "scaled_mm", None)
    for shape in SHAPES:
        assert_native_products(formats, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("formats", ADA_PAIRS + BLACKWELL_PAIRS, ids="*".join)
def test_native_products_through_pytorch(as_ptx, formats, shape):
    if formats in ADA_PAIRS:
        as_ptx("compute_89")
    elif torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs a Blackwell GPU")
    assert_native_products(formats, shape, *[[torch.bfloat16]] * ("fp8-row" in formats))


@on_each_device
@pytest.mark.parametrize(
    ("formats", "options"),
    [
        (("int8-row", "int4-asym"), {}),
        (("mxfp6", "mxfp4"), {}),
        (("fp8-1x128", "fp8-1x128"), {"axis": 0}),
        (("fp8-1x16", "fp8-128x128"), {}),
        (("fp8-row", "int8-row"), {}),
    ],
    ids=str,
)
def test_other_products_dequantize_unless_native(device, formats, options):
    a, b = operands(formats, (33, 20, 136), device, **options)
    assert scaled_mm(a, b).dtype == torch.bfloat16
    assert relative_error(scaled_mm(a, b), exact(a, b)) < 6e-3
    with torch.autocast(device, torch.bfloat16):
        assert relative_error(scaled_mm(a, b, "float32"), exact(a, b)) < 1e-5
    with pytest.raises(ValueError, match=r"no kernel|last axis|not on an NVIDIA"):
        scaled_mm(a, b, native=True)


@on_each_device
@pytest.mark.parametrize("formats", [("fp8-1x128", "fp8-128x128"), ("fp8-row", "fp8-row")])
def test_leading_and_empty_dimensions(device, formats):
    for leading in [(), (2, 3, 5)]:
        a, b = operands(formats, (leading, 32, 256), device, scale_layout="gemm")
        assert relative_error(scaled_mm(a, b), exact(a, b)) < 6e-3
    for m, n, k in [(0, 16, 128), (16, 0, 128), (16, 16, 0)]:
        product = scaled_mm(*operands(formats, (m, n, k), device))
        assert product.shape == (m, n)
        assert not product.any()


def read_as_cublas(data, scales, scalings):
    """An operand's values, from scales that must have the shape and order that PyTorch checks."""
    rows, width = data.shape
    scale, scaling = scales[0], ScalingType(scalings[0])
    assert data.is_contiguous()
    assert rows % 16 == width % 16 == data.data_ptr() % 16 == 0
    if data.dtype == torch.float4_e2m1fn_x2:
        codes = torch.stack([data.view(torch.uint8) & 15, data.view(torch.uint8) >> 4], -1)
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        data = torch.cat([magnitudes, -magnitudes])[codes.flatten(1).long()] * scales[1]
    k, block = data.shape[1], int(scaling.name.partition("x")[2] or data.shape[1])
    blocks = -(-k // block)
    scale = lp.from_blocked(scale, rows, blocks) if scale.itemsize == 1 else scale.view(-1, 1)
    return data.double() * scale.double().repeat_interleave(block, 1)[:, :k]


@pytest.mark.parametrize("shape", [(256, 128, 640), ((3, 7), 10, 200)], ids=str)
@pytest.mark.parametrize("formats", ADA_PAIRS + BLACKWELL_PAIRS, ids="*".join)
def test_operands_are_handed_over_in_pytorchs_layout(kernel_patch, formats, shape):
    handed = []

    def multiply(a, b, scales_a, scalings_a, _, scales_b, scalings_b, __, bias, output_dtype):
        assert bias is None
        handed[:] = [a, scales_a[0], b, scales_b[0]]
        left = read_as_cublas(a, scales_a, scalings_a)
        return (left @ read_as_cublas(b.t(), scales_b, scalings_b).T).to(output_dtype)

    gpu = ADA if formats in ADA_PAIRS else BLACKWELL
    kernel_patch.setattr(PyTorch, "cublas", lambda self, device: gpu)
    kernel_patch.setattr(internals, "scaled_mm", multiply)
    a, b = operands(formats, shape, scale_layout="gemm")
    dtype, most_error = (torch.bfloat16, 3e-3) if "fp8-row" in formats else (torch.float32, 1e-6)
    assert relative_error(scaled_mm(a, b, dtype, native=True), exact(a, b)) < most_error
    assert not scaled_mm(a, b)._is_view()  # Which `Linear`'s callers could not change in place.
    if shape[0] == 256:
        own = [a.data, a.scale, b.data, b.scale]
        assert [array.data_ptr() for array in handed] == [array.data_ptr() for array in own]


@pytest.mark.parametrize("tokens", [256, 21])
@pytest.mark.parametrize(
    "recipe",
    [
        *["fp8-current", "fp8-blockwise", "fp8-delayed", Recipe("fp8-row", "fp8-row", "fp8-row")],
        Recipe("fp8", "fp8", "fp8-e5m2", stochastic=True, hadamard=16),
    ],
    ids=str,
)
def test_a_layer_hands_the_right_addresses_on(kernel_patch, recipe, tokens):
    by_address = []

    def host_call(*arguments):
        def launch(row, stream, memory):
            views = call._memory._views
            slots = [*map(array_at, row, views), *row[len(views) :]]
            cpu.run(call._tasks, call._slots.named(slots))
            by_address.append(type(call._tasks[0].operation).__name__)

        call = dispatch.direct.DirectCall(*arguments)
        return SimpleNamespace(run=call.run, launcher=SimpleNamespace(run=launch))

    def step(layer):
        y = layer(x)
        gradients = torch.autograd.grad(y, [x, layer.weight], randn(tokens, 128, seed=1))
        return y, *gradients, *layer.buffers()

    layer, x = Linear(640, 128, False, recipe=recipe), randn(tokens, 640).requires_grad_()
    expected = step(copy.deepcopy(layer))
    forget_what_was_prepared()
    kernel_patch.setattr(routes, "_has_own_kernel", lambda problem: True)
    kernel_patch.setattr(kernels, "gpu_of", lambda device: Gpu("sm_90a"))
    kernel_patch.setattr(dispatch, "DirectCall", host_call)
    kernel_patch.setattr(passes, "DirectCall", host_call)
    kernel_patch.setattr(type(passes.FRAMEWORK), "stream", lambda self, device: 0)
    assert max(map(relative_error, step(layer), expected)) < 1e-5
    assert by_address == ["Quantize", "Multiply", "Quantize", "Multiply", "Multiply"]


@pytest.mark.gpu
def test_threads_keep_their_scales_apart():
    a, b = operands(("fp8", "fp8"), (64, 64, 128), "cuda")
    scaled = [lp.quantize(a.dequantize() * 2.0 ** (n % 8), "fp8") for n in range(400)]
    with ThreadPoolExecutor(4) as pool:
        products = list(pool.map(lambda each: scaled_mm(each, b), scaled))
    assert all(map(torch.equal, products, [scaled_mm(each, b) for each in scaled]))


@pytest.mark.parametrize(
    ("format", "dtype", "gpu", "reason"),
    [
        ("fp8", torch.float32, None, "not on an NVIDIA GPU"),
        ("fp8", torch.float32, Cublas((8, 0)), "Ada"),
        ("fp8", torch.float64, ADA, "out_dtype"),
        ("fp8-row", torch.float32, ADA, "Hopper"),
        ("fp8-1x128", torch.bfloat16, BLACKWELL, "no kernel"),
        ("nvfp4", torch.bfloat16, ADA, "Blackwell"),
        ("mxfp4", torch.bfloat16, BLACKWELL, "no kernel"),
    ],
)
def test_native_says_what_is_missing(kernel_patch, format, dtype, gpu, reason):
    kernel_patch.setattr(PyTorch, "cublas", lambda self, device: gpu)
    with pytest.raises(ValueError, match=reason):
        scaled_mm(*operands((format, format), (16, 16, 128)), dtype, native=True)


@pytest.mark.parametrize("gpu", [ADA, BLACKWELL], ids=str)
def test_rows_fall_back_on_windows(kernel_patch, gpu):
    kernel_patch.setattr(PyTorch, "cublas", lambda self, device: gpu._replace(has_own_rows=False))
    kernel_patch.setattr(internals, "scaled_mm", None)
    a, b = operands(("fp8-row", "fp8-row"), (16, 16, 128))
    assert relative_error(scaled_mm(a, b), exact(a, b)) < 6e-3


def test_the_private_product_takes_what_lowprec_passes():
    names = [each.name for each in torch.ops.aten._scaled_mm_v2.default._schema.arguments]
    sides = [f"{part}_{side}" for side in "ab" for part in ("scale", "recipe", "swizzle")]
    assert names[:10] == ["self", "mat2", *sides, "bias", "out_dtype"]


def test_bad_operands_are_refused():
    a, b = operands(("fp8", "fp8"), (4, 8, 16))
    with pytest.raises(TypeError, match="b is of type Tensor"):
        scaled_mm(a, b.data)
    with pytest.raises(TypeError, match=r"a\.to\('torch'\)"):
        scaled_mm(a.to("numpy"), b)
    with pytest.raises(ValueError, match=r"\(4, 16\) and b is \(16, 8\)"):
        scaled_mm(a, lp.quantize(randn(16, 8), "fp8"))
    with pytest.raises(TypeError, match="out_dtype is"):
        scaled_mm(a, b, torch.int32)
