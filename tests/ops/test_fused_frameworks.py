"""The fused functions under compilers, in graphs, and with gradients."""

import exact_fusions as exact
import numpy as np
import pytest
from backends import CUPY, Backend, Recording, host, overwrite
from checks import assert_same_values
from exact_fusions import assert_same, inputs

import lowprec as lp
from lowprec import fused

on_each_device = pytest.mark.parametrize(
    "on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "cuda"]
)


def block(gate, up, x, residual, weight):
    gated = fused.gated(gate, up, "nvfp4", activation="gelu", both=True, scale_layout="gemm")
    columnwise = fused.rms_norm(x, weight, "fp8", axis=-2)
    return gated, columnwise, *fused.rms_norm(x, weight, "fp8-row", eps=0.5, residual=residual)


def assert_block(results, gate, up, x, residual, weight):
    gated, columnwise, normed, summed = results
    values = exact.gated(gate, up, "gelu")
    assert_same(gated, lp.quantize_both(values, "nvfp4", scale_layout="gemm"))
    assert_same(columnwise, lp.quantize(exact.rms_norm(x, weight), "fp8", axis=-2))
    assert_same(normed, lp.quantize(exact.rms_norm(x + residual, weight, 0.5), "fp8-row"))
    assert_same_values(summed, x + residual)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    return torch


@on_each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile(torch, on_gpu, dynamic):
    def from_halves(joined, *others):
        return block(*joined.chunk(2, -1), *others)

    backend = "inductor" if on_gpu else "aot_eager"
    compiled = torch.compile(from_halves, fullgraph=True, dynamic=dynamic, backend=backend)
    for rows in (37, 50)[: 1 + dynamic]:
        arrays = inputs((rows, 64))
        joined = np.concatenate(arrays[:2], -1)
        results = compiled(*map(Backend("torch", on_gpu).array, (joined, *arrays[2:])))
        assert_block(results, *arrays)


@on_each_device
def test_a_compiled_sum_in_place(torch, on_gpu):
    def step(x, residual, weight, q):
        return fused.rms_norm(x, weight, "mxfp8", residual=residual, out=(q, residual))[1] * 2

    x, residual, weight = arrays = inputs()[2:]
    tensors = list(map(Backend("torch", on_gpu).array, arrays))
    q = lp.empty(x.shape, "mxfp8", like=tensors[0])
    doubled = torch.compile(step, fullgraph=True, backend="aot_eager")(*tensors, q)
    assert_same(q, lp.quantize(exact.rms_norm(x + residual, weight), "mxfp8"))
    assert_same_values(tensors[1], x + residual)
    assert_same_values(doubled, (x + residual) * 2)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_sum_keeps_its_gradient_in_pytorch(torch, compiles):
    def loss(x, residual, weight):
        result, summed = fused.rms_norm(x, weight, "fp8", residual=residual)
        return (summed * summed).sum() + result.dequantize().sum()

    x, residual, weight = (
        torch.from_numpy(array).requires_grad_() for array in inputs(dtype="float32")[2:]
    )
    run = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiles else loss
    run(x, residual, weight).backward()
    assert torch.equal(x.grad, 2 * (x + residual)) and torch.equal(residual.grad, x.grad)
    assert weight.grad is None


def test_arrays_of_two_frameworks_are_refused(torch):
    gate, up, *_ = inputs(dtype="float32")
    with pytest.raises(ValueError, match="up is in numpy on cpu, but gate is in torch on cpu"):
        fused.gated(torch.from_numpy(gate), up, "fp8")


@on_each_device
def test_jax_jit(on_gpu):
    jax = pytest.importorskip("jax")
    if on_gpu and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    arrays = inputs((37, 64))
    assert_block(jax.jit(block)(*map(Backend("jax", on_gpu).array, arrays)), *arrays)


def test_jax_vmap_and_gradient():
    jax = pytest.importorskip("jax")
    arrays = inputs((3, 5, 64), "float32")[2:]
    x, residual, weight = map(Backend("jax", False).array, arrays)

    def step(x, residual):
        result, summed = fused.rms_norm(x, weight, "fp8", residual=residual)
        return result.dequantize(), summed

    values, summed = jax.vmap(step)(x, residual)
    normed = exact.rms_norm(arrays[0] + arrays[1], arrays[2])
    assert_same_values(values, lp.fake_quantize(normed, "fp8", batch_dims=1))
    for gradient in jax.grad(lambda *terms: (step(*terms)[1] ** 2).sum(), (0, 1))(x, residual):
        assert_same_values(gradient, 2 * host(summed))


@pytest.mark.gpu
def test_a_graph_replays_on_changed_input():
    import cupy

    arrays, recording = inputs((37, 64)), Recording(cupy)
    on_gpu = list(map(CUPY.array, arrays))
    block(*on_gpu)
    with recording.capturing():
        results = block(*on_gpu)
    changed = [array[::-1] for array in arrays]
    changed[1] = changed[1] / 16  # A smaller amax shows statistics left from the last replay.
    for values in (arrays, changed):
        for target, array in zip(on_gpu, values, strict=True):
            overwrite(target, array)
        recording.replay()
        assert_block(results, *values)
