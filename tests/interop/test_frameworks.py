"""Arrays that cross between frameworks, and arrays of producers that lowprec does not know."""

import gc
import importlib
import itertools
import weakref

import numpy as np
import pytest
from backends import CUPY, NUMPY, OTHERS, host
from processes import run_python

import lowprec as lp

BACKENDS = [NUMPY, CUPY, *OTHERS]
FIELDS = ("data", "scale", "offset", "global_scale")


class Foreign:
    """Nothing but the DLPack protocol, over another array."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldForeign(Foreign):
    """A producer from before DLPack 1.0 added keywords."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


def require(*backends):
    for backend in backends:
        module = pytest.importorskip(backend.framework)
        if backend.on_gpu and backend.framework == "torch" and not module.cuda.is_available():
            pytest.skip("this PyTorch was built without CUDA")
        if backend.on_gpu and backend.framework == "jax" and module.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA plugin")


def case(*backends):
    marks = [pytest.mark.gpu] * any(backend.on_gpu for backend in backends)
    return pytest.param(*backends, id="-to-".join(map(str, backends)), marks=marks)


def values(*shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def fields(q):
    return [getattr(q, name) for name in FIELDS if getattr(q, name) is not None]


def assert_same(actual, expected):
    if isinstance(expected, lp.QuantizedArray):
        assert repr(actual) == repr(expected)
        for pair in zip(fields(actual), fields(expected), strict=True):
            assert_same(*pair)
    else:
        actual = host(actual)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(
            *(np.frombuffer(a.tobytes(), "u1") for a in (actual, expected))
        )


def address(array):
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    if hasattr(array, "unsafe_buffer_pointer"):
        return array.block_until_ready().unsafe_buffer_pointer()
    return array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr


def with_data(q, data):
    return lp.QuantizedArray(
        data=data, scale=q.scale, format=q.format, shape=q.shape, dtype=q.dtype
    )


def placed(array, offset):
    """A NumPy copy that starts `offset` bytes after a 64-byte boundary."""
    room = np.empty(array.nbytes + 128, np.uint8)
    start = -room.ctypes.data % 64 + offset
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [
        ("int4-g32-asym-bf16", "bfloat16", {}),
        ("int8-row", "float16", {}),
        ("fp8", "float32", {"rounding": "stochastic", "seed": 5}),
        ("fp8-128x128", "bfloat16", {"scale_layout": "gemm"}),
        ("mxfp6", "float32", {}),
        ("nvfp4", "bfloat16", {"scale_layout": "gemm"}),
    ],
)
def test_all_frameworks_give_the_same_bytes(any_backend, format, dtype, options):
    x = values(130, 200, dtype=dtype)
    pair = lp.quantize_both(any_backend.array(x), format, **options)
    for q, expected in zip(pair, lp.quantize_both(x, format, **options), strict=True):
        restored = q.dequantize()
        assert all(map(any_backend.holds, [*fields(q), restored]))
        assert_same(q, expected)
        assert_same(restored, expected.dequantize())


@pytest.mark.parametrize(
    ("source", "target"), [case(*p) for p in itertools.product(*[BACKENDS] * 2)]
)
def test_to(source, target):
    require(source, target)
    for format, rows in [("int4-g32-asym-bf16", 8), ("nvfp4", 8), ("nvfp4", 0)]:
        x = values(rows, 64, dtype="bfloat16")
        expected = lp.quantize(x, format)
        q = lp.quantize(source.array(x), format)
        moved = q.to(target.framework, "cuda" if target.on_gpu else "cpu")
        assert all(map(target.holds, fields(moved)))
        if rows and source.on_gpu == target.on_gpu:
            old, new = ([address(field) for field in fields(own)] for own in (q, moved))
            assert old == new or (target.framework == "jax" and any(at % 64 for at in old))
        del q
        assert_same(moved, expected)
        assert_same(moved.dequantize(), expected.dequantize())


def test_to_keeps_the_device_by_default(any_backend):
    q = lp.quantize(any_backend.array(values(8, 64)), "mxfp8")
    for target in OTHERS:
        if target.on_gpu == any_backend.on_gpu:
            require(target)
            assert target.holds(q.to(target.framework).data)
    assert NUMPY.holds(q.to("numpy").data)


@pytest.mark.parametrize("offsets", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_jax_shares_all_fields_if_they_are_aligned_and_otherwise_none(offsets):
    pytest.importorskip("jax")
    old = lp.quantize(values(8, 64), "mxfp8")
    data, scale = map(placed, fields(old), offsets)
    q = lp.QuantizedArray(data=data, scale=scale, format="mxfp8", shape=(8, 64), dtype=old.dtype)
    moved = q.to("jax")
    q[...] = 100
    assert_same(moved, old if any(offsets) else q)


@pytest.mark.gpu
def test_jax_takes_misaligned_gpu_memory():
    require(OTHERS[-1])
    expected = lp.quantize(values(8, 64), "mxfp8")
    shifted = CUPY.array(np.append(np.uint8(0), expected.data))[1:].reshape(8, 64)
    moved = with_data(expected.to("cupy"), shifted).to("jax")
    assert_same(moved.dequantize(), expected.dequantize())


def test_a_result_that_goes_to_jax_first_is_a_pytree():
    pytest.importorskip("jax")
    program = (
        "import jax, numpy, lowprec\n"
        "q = lowprec.quantize(numpy.ones(32, 'float32'), 'mxfp8').to('jax')\n"
        "print(len(jax.tree.leaves(q)), jax.jit(lambda q: q.dequantize().sum())(q))"
    )
    assert run_python("-c", program).split() == ["2", "32.0"]


def test_to_refuses_what_jax_cannot_do():
    jax = pytest.importorskip("jax")
    with pytest.raises(ValueError, match="JAX has no device cuda:99"):
        lp.quantize(values(8, 64), "mxfp8").to("jax", "cuda:99")
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda x: lp.quantize(x, "mxfp8").to("numpy"))(values(8, 64))


@pytest.mark.parametrize("backend", [case(b) for b in BACKENDS if b is not CUPY])
def test_typed_views_decode_to_the_values(backend):
    require(backend)
    x = values(8, 64)
    q = lp.quantize(backend.array(x), "mxfp8-e5m2")
    data, scale = q.typed()
    assert backend.holds(data) and backend.holds(scale)
    assert str(data.dtype).endswith("float8_e5m2") and str(scale.dtype).endswith("float8_e8m0fnu")
    if backend.framework == "torch":
        data, scale = (array.cpu().float().numpy() for array in (data, scale))
    data, scale = (np.asarray(array).astype("float32") for array in (data, scale))
    assert_same(data * scale.repeat(32, axis=1), lp.fake_quantize(x, "mxfp8-e5m2"))


def test_only_torch_has_packed_float4(any_backend):
    q = lp.quantize(any_backend.array(values(8, 64)), "mxfp4")
    if any_backend.framework == "torch":
        assert str(q.typed()[0].dtype) == "torch.float4_e2m1fn_x2"
        assert address(q.typed()[0]) == address(q.data)
    else:
        with pytest.raises(TypeError, match=r"has no dtype float4.*\.to\('torch'\)"):
            q.typed()


@pytest.mark.parametrize("kind", [Foreign, OldForeign])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("producer", [case(b) for b in OTHERS])
def test_foreign_arrays_answer_in_numpy_or_cupy(producer, dtype, kind):
    require(producer)
    x = values(8, 64, dtype=dtype)
    q = lp.quantize(kind(producer.array(x)), "nvfp4", amax=kind(producer.array(x[0, :1])))
    assert (CUPY if producer.on_gpu else NUMPY).holds(q.data)
    assert_same(q, lp.quantize(x, "nvfp4", amax=x[0, :1]))


@pytest.mark.parametrize("producer", [case(b) for b in OTHERS if b.framework == "torch"])
def test_foreign_bfloat16_views_are_used_in_place(producer):
    require(producer)
    x = values(40, 70, dtype="bfloat16")
    tensor = producer.array(x)
    view, expected = tensor.T[3::2, 1:], x.T[3::2, 1:]
    assert_same(lp.quantize(Foreign(view), "mxfp8"), lp.quantize(expected, "mxfp8"))
    lp.fake_quantize(Foreign(view), "mxfp4", out=Foreign(view))
    if producer.on_gpu:
        importlib.import_module("torch").cuda.synchronize()
    expected[...] = lp.fake_quantize(expected, "mxfp4")
    assert_same(tensor, x)


def test_foreign_empty_and_float8_arrays():
    torch = pytest.importorskip("torch")
    q = lp.quantize(Foreign(torch.empty(0, 32, dtype=torch.bfloat16)), "mxfp8")
    assert (q.shape, q.dtype) == ((0, 32), "bfloat16")
    scale = np.arange(24, dtype="uint8").reshape(4, 6)
    blocked = lp.to_blocked(Foreign(torch.from_numpy(scale).view(torch.float8_e4m3fn)))
    assert_same(blocked, lp.to_blocked(scale.view("float8_e4m3fn")))


def test_foreign_memory_lives_exactly_as_long_as_the_result():
    torch = pytest.importorskip("torch")
    q = lp.quantize(values(8, 64), "int8-bf16")
    memory = q.scale.view("int16").copy()
    alive = weakref.ref(memory)
    scale = Foreign(torch.from_numpy(memory).view(torch.bfloat16))
    built = lp.QuantizedArray(
        data=q.data, scale=scale, format=q.format, shape=q.shape, dtype=q.dtype
    )
    assert address(built.scale) == address(memory)
    del memory, scale
    gc.collect()
    assert alive() is not None
    assert_same(built, q)
    del built
    gc.collect()
    assert alive() is None


def test_foreign_arrays_that_cannot_be_used():
    elsewhere = Foreign(values(8))
    elsewhere.__dlpack_device__ = lambda: (8, 0)  # Metal.
    with pytest.raises(TypeError, match="device type 8"):
        lp.quantize(elsewhere, "int8")
    with pytest.raises(TypeError, match="int32"):
        lp.quantize(Foreign(np.arange(8, dtype="int32")), "int8")
    read_only = values(8)
    read_only.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        lp.fake_quantize(values(8), "int8", out=Foreign(read_only))
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"DLPack type|float8_e4m3fnuz"):  # NumPy 2.6 reads it.
        lp.quantize(Foreign(torch.zeros(8, dtype=torch.float8_e4m3fnuz)), "int8")
