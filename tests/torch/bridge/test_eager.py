"""Tensors in eager mode: autograd, streams, graphs and memory."""

import gc

import numpy as np
import pytest
import torch
from processes import run_python
from torch_helpers import assert_same, fields, on_each_device, randn

import lowprec as lp


def test_pytorch_is_imported_only_on_demand_and_needs_no_jax():
    program = """
import sys
sys.modules["jax"] = None
import numpy as np, lowprec as lp
lp.quantize(np.ones(32), "mxfp4").dequantize()
assert "torch" not in sys.modules
import torch, lowprec.torch
lowprec.torch.Linear(16, 16)(torch.ones(16)).sum().backward()
"""
    run_python("-c", program)


@on_each_device
def test_a_bfloat16_parameter_gives_detached_results(device):
    weight = torch.nn.Parameter(randn(40, 64, device=device, dtype=torch.bfloat16))
    q = lp.quantize(weight, "nvfp4")
    assert_same(q, lp.quantize(weight.detach().cpu(), "nvfp4"))
    for tensor in [*fields(q), q.dequantize(), lp.amax(weight)]:
        assert type(tensor) is torch.Tensor
        assert tensor.device == weight.device
        assert not tensor.requires_grad


@on_each_device
def test_the_gradient_passes_straight_through_clipped_values_too(device):
    x, gradient = randn(8, 64, device=device).requires_grad_(), randn(8, 64, device=device, seed=1)
    y = lp.fake_quantize(x, "fp8", amax=0.5)
    assert_same(y, lp.quantize(x, "fp8", amax=0.5).dequantize())
    y.backward(gradient)
    assert_same(x.grad, gradient)


@on_each_device
@pytest.mark.parametrize("in_place", [False, True])
def test_the_gradient_passes_through_out(device, in_place):
    x = randn(8, 64, device=device).requires_grad_()
    doubled = 2 * x
    out = doubled if in_place else torch.empty_like(x)
    assert lp.fake_quantize(doubled, "mxfp4", out=out) is out
    assert_same(out, lp.fake_quantize(2 * x, "mxfp4"))
    out.sum().backward()
    assert_same(x.grad, torch.full_like(x, 2))


def test_a_leaf_is_overwritten_only_without_grad():
    x = randn(8, 64).requires_grad_()
    expected = lp.fake_quantize(x, "mxfp4")
    with pytest.raises(ValueError, match="no_grad"):
        lp.fake_quantize(x, "mxfp4", out=x)
    with torch.no_grad():
        lp.fake_quantize(x, "mxfp4", out=x)
    assert_same(x, expected)


@on_each_device
@pytest.mark.parametrize("verb", ["quantize", "options", "both", "many", "dequantize", "fake"])
def test_overwriting_a_saved_tensor_fails_the_backward_pass(device, verb):
    x = randn(8, 64, device=device)
    pair, plain = lp.quantize_both(x, "fp8"), torch.ones_like(x)
    q = pair.rowwise
    saved, overwrite = {
        "quantize": (q.scale, lambda: lp.quantize(x, "fp8", out=q)),
        "options": (q.data, lambda: lp.quantize(x, "fp8", amax=1.0, out=q)),
        "both": (pair.columnwise.scale, lambda: lp.quantize_both(x, "fp8", out=pair)),
        "many": (q.scale, lambda: lp.quantize_many([x], "fp8", out=[q])),
        "dequantize": (plain, lambda: q.dequantize(out=plain)),
        "fake": (plain, lambda: lp.fake_quantize(x, "fp8", out=plain)),
    }[verb]
    loss = (torch.ones_like(x, requires_grad=True) * saved).sum()
    loss.backward(retain_graph=True)
    overwrite()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_works_in_inference_mode():
    with torch.inference_mode():
        x = randn(8, 64)
        assert_same(lp.quantize(x, "int4", out=lp.quantize(-x, "int4")), lp.quantize(x, "int4"))


@on_each_device
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_amax_of_any_type_is_converted(device, format):
    x = randn(8, 64, device=device)
    expected = lp.quantize(x.cpu(), format, amax=3.0)
    dtypes = (torch.bfloat16, torch.float16, torch.float64, torch.int32)
    tensors = [torch.tensor(3, dtype=dtype, device=device) for dtype in dtypes]
    for amax in [3, np.float64(3), np.array([3], np.float16), torch.tensor(3.0), *tensors]:
        assert_same(lp.quantize(x, format, amax=amax), expected)


def test_tensors_without_plain_memory_are_refused():
    with pytest.raises(TypeError, match="meta"):
        lp.quantize(torch.empty(4, 8, device="meta"), "fp8")
    with pytest.raises(TypeError, match="sparse"):
        lp.quantize(torch.eye(8).to_sparse(), "fp8")


@on_each_device
def test_to_shares_memory_both_ways(device):
    q = lp.quantize(randn(8, 64, device=device), "int4-g32-asym-bf16")
    other = q.to("numpy" if device == "cpu" else "cupy")
    back = other.to("torch")
    assert not isinstance(other.data, torch.Tensor)
    assert_same(back, q)
    assert [array.data_ptr() for array in fields(back)] == [array.data_ptr() for array in fields(q)]


@on_each_device
@pytest.mark.parametrize(
    ("format", "dtypes"),
    [
        ("fp8-e5m2", (torch.float8_e5m2, torch.float32)),
        ("mxfp8", (torch.float8_e4m3fn, torch.float8_e8m0fnu)),
        ("nvfp4", (torch.float4_e2m1fn_x2, torch.float8_e4m3fn)),
    ],
)
def test_typed_gives_views(device, format, dtypes):
    q = lp.quantize(randn(8, 64, device=device), format)
    data, scale = q.typed()
    assert (data.dtype, scale.dtype) == dtypes
    assert (data.data_ptr(), scale.data_ptr()) == (q.data.data_ptr(), q.scale.data_ptr())


@pytest.mark.gpu
def test_to_moves_between_host_and_gpu():
    q = lp.quantize(randn(8, 64), "nvfp4")
    moved = q.to("torch", "cuda")
    assert all(array.is_cuda for array in fields(moved))
    assert_same(moved.dequantize(), q.dequantize())
    assert_same(moved.to("torch", "cpu"), q)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp8", "fp8"])
def test_a_slow_write_on_a_side_stream_is_seen(format):
    new = randn(256, 512, device="cuda")
    x, expected = torch.zeros_like(new), lp.quantize(new, format)
    expected_values = expected.dequantize()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        x.copy_(new)
        q = lp.quantize(x, format)
        values = q.dequantize()
    torch.cuda.synchronize()
    assert_same((q, values), (expected, expected_values))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8-1x128", "nvfp4"])
def test_a_replayed_graph_equals_eager(format):
    def step():
        pair = lp.quantize_both(x, format, scale_layout="gemm")
        return lp.quantize(x, format), pair, pair.dequantize(), lp.fake_quantize(x, format)

    x, graph = randn(200, 512, device="cuda"), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        captured = step()
    for scale in (100, 0.01):  # The second shows an amax left over from the first.
        x.copy_(scale * randn(200, 512, seed=1))
        graph.replay()
        assert_same(captured, step())


@pytest.mark.gpu
def test_a_tensor_on_another_gpu_runs_there():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = randn(64, 128)
    with torch.cuda.device(0):
        q = lp.quantize(x.to("cuda:1"), "nvfp4")
        values = q.dequantize()
        assert torch.cuda.current_device() == 0
    assert {array.device.index for array in [*fields(q), values]} == {1}
    assert_same(values, lp.fake_quantize(x, "nvfp4"))


@pytest.mark.gpu
def test_outputs_come_from_pytorchs_allocator_and_the_input_is_not_copied():
    import cupy

    def allocated(statistic):
        return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]

    x = randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    lp.quantize(x, "nvfp4")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, pool = allocated("current"), cupy.get_default_memory_pool().used_bytes()
    q = lp.quantize(x, "nvfp4")
    assert q.nbytes <= allocated("current") - before
    assert allocated("peak") - before < q.nbytes + 2**20
    assert cupy.get_default_memory_pool().used_bytes() == pool


@pytest.mark.gpu
def test_running_out_of_memory_raises_pytorchs_error_and_leaves_no_harm():
    x = randn(1, 1024, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        lp.quantize(x.expand(2**30, 1024), "mxfp8")  # A tebibyte of codes.
    assert_same(lp.quantize(x, "mxfp8"), lp.quantize(x.cpu(), "mxfp8"))
