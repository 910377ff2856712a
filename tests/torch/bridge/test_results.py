"""Results as arrays in PyTorch: compiled, exported, captured and loaded."""

import numpy as np
import pytest
import torch
from processes import run_python
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch_helpers import assert_same, on_each_device, randn

import lowprec as lp

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def as_arrays(x, weight, layout):
    format, options = weight.format, {"scale_layout": layout, "batch_dims": 1}
    q = lp.quantize(x, format, out=lp.empty(x.shape, format, like=x, **options), **options)
    parts = [q.mT, q[1].T, q[:, 32:, :64], q.reshape(-1, 96), q.mT.reshape(-1, 32, 64)]
    for part in q:
        parts.append(part.reshape(2, 32, 96))
    parts += [lp.stack([q[-1], weight]), weight.T, weight[32:].to(x.device)]
    sizes = torch.tensor([len(q), q.ndim, q.device == x.device, 1 if q[:0] else 0])
    return parts, [part.dequantize() for part in parts], sizes


@on_each_device
@pytest.mark.parametrize(
    ("name", "layout"),
    [("nvfp4", "gemm"), ("fp8", "compact")],
)
def test_compiled_matches_eager(device, name, layout):
    x = randn(2, 64, 96, device=device)
    weight = lp.quantize(x[0] * 3, name, scale_layout=layout)
    compiled = torch.compile(as_arrays, backend="aot_eager", fullgraph=True)
    assert_same(compiled(x, weight, layout), as_arrays(x, weight, layout))


def test_new_sizes_and_a_kept_transpose_compile_nothing():
    def function(x, amax, weight):
        q = lp.quantize(x, "nvfp4", batch_dims=1, amax=amax)
        return q[1:, :, 16:48].reshape(-1, 32).dequantize(), weight.T.dequantize()

    counter, weight = CompileCounter(), lp.quantize(randn(8, 32), "mxfp4")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for count in (3, 5, 6):
        arguments = randn(count, count + 7, 64), randn(2 * count)[::2], weight
        assert_same(compiled(*arguments), function(*arguments))
    assert counter.frame_count == 1


@on_each_device
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_looks_up_any_ids(device, backend):
    def look_up(ids, *tables):
        return [q[ids].dequantize() for q in tables]

    x = randn(200, 64, device=device)
    tables = lp.quantize(x, "int4-g32-zp-bf16"), lp.quantize(x, "nvfp4", scale_layout="gemm")
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(look_up, backend=counter, fullgraph=True, dynamic=True)
    for shape in ((3, 5), (4, 7)):
        ids = torch.randint(-200, 200, shape, dtype=torch.int32, device=device)
        assert_same(compiled(ids, *tables), [q.dequantize()[ids] for q in tables])
    assert counter.frame_count == 1


def decode(cache, x, place, count):
    """Writes by a tensor, a slice and an integer, and the other members of an array."""
    cache[:, :, place] = x
    cache[1, 0, count] = cache[1, 1, count - 1]
    cache[0, :, count : count + 2] = lp.quantize(x[0, :, None], cache.format)
    other = cache.at[:, 1, ::2].set(1.5).swapaxes(0, 1).copy()
    blank = lp.zeros((3, 2, 1, 64), cache.format, like=x, dtype=cache.dtype, scale_layout="gemm")
    joined = lp.concatenate([other, blank], axis=2)
    is_float32 = cache.dtype == "float32" and cache.dtype == np.float32
    return joined[None], cache.dequantize(cache.dtype) * cache.size * is_float32


@on_each_device
@pytest.mark.parametrize(
    ("name", "backend"),
    [("mxfp4", "aot_eager"), pytest.param("fp8-row", "inductor", marks=pytest.mark.slow)],
)
def test_compiled_writes_reach_the_callers_result(device, name, backend):
    x, counter = randn(2, 3, 64, device=device), CompileCounterWithBackend(backend)
    ours, eager = (lp.zeros((2, 3, 20, 64), name, like=x, scale_layout="gemm") for _ in range(2))
    compiled = torch.compile(decode, backend=counter, fullgraph=True)
    for count in range(2, 6):
        given = x * count, torch.tensor(count + 9, device=device), count
        assert_same(compiled(ours, *given), decode(eager, *given))
        assert_same(ours, eager)
    assert counter.frame_count <= 2  # The second has a symbol for the count.


def test_a_compiled_write_is_refused_as_an_eager_one_is():
    def write(q, x):
        q[0] = x

    x = randn(4, 32)
    q = lp.quantize(x, "fp8")
    with pytest.raises(ValueError, match="shares the tensor-wide scale"):
        torch.compile(write, backend="aot_eager")(q, x[1])
    with pytest.raises(ValueError, match="same scale="):
        torch.compile(write, backend="aot_eager")(q, lp.quantize(x[1] / 9, "fp8"))
    assert_same(q, lp.quantize(x, "fp8"))


def test_writes_respect_autograd_and_inference_mode():
    x = randn(4, 32).requires_grad_()
    with torch.inference_mode():
        q = lp.zeros((4, 32), "int8-row", like=x)
    q[[1, 0, 2, 3]] = x[[1, 0, 2, 3]]
    assert_same(q, lp.quantize(x, "int8-row"))
    q = q.copy()
    product = x @ q.T
    q[0] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp4", "fp8-row"])
def test_a_cuda_graph_replays_writes_and_gathers_at_other_places(name):
    def step(cache):
        cache[rows, :, places] = x
        return decode(cache, x, places[0], 0), cache[:, :, places]

    x, graph = randn(2, 3, 64, device="cuda"), torch.cuda.CUDAGraph()
    rows, places = torch.arange(2, device="cuda"), torch.tensor([3, 4], device="cuda")
    ours, eager = (lp.zeros((2, 3, 20, 64), name, like=x, scale_layout="gemm") for _ in range(2))
    step(ours.copy())
    with torch.cuda.graph(graph):
        captured = step(ours)
    for _ in range(2):
        places += 5
        x *= 3
        graph.replay()
        assert_same(captured, step(eager))
        assert_same(ours, eager)


def test_export_keeps_a_size_symbolic():
    class Model(torch.nn.Module):
        def forward(self, x):
            q = lp.quantize(
                x, "fp8", batch_dims=1, out=lp.empty(x.shape, "fp8", like=x, batch_dims=1)
            )
            return q[..., 8:].reshape(x.shape[0], -1).T.dequantize()

    shapes = {"x": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(Model(), (randn(5, 4, 32),), dynamic_shapes=shapes)
    assert_same(program.module()(randn(7, 4, 32)), Model()(randn(7, 4, 32)))


def test_the_constructor_takes_typed_views_while_compiling():
    def function(data, scale):
        q = lp.QuantizedArray(data=data, scale=scale, format="fp8", shape=(4, 32), dtype="float32")
        return q.dequantize()

    q = lp.quantize(randn(4, 32), "fp8")
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_same(compiled(q.typed()[0], q.scale[None]), q.dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "layout"), [("nvfp4", "gemm"), ("fp8", "compact")])
def test_a_cuda_graph_captures_it_all(name, layout):
    x = randn(2, 64, 96, device="cuda")
    weight, graph = lp.quantize(x[0] * 3, name, scale_layout=layout), torch.cuda.CUDAGraph()
    as_arrays(x, weight, layout)
    with torch.cuda.graph(graph):
        captured = as_arrays(x, weight, layout)
    x.copy_(randn(2, 64, 96, seed=1))
    graph.replay()
    assert_same(captured, as_arrays(x, weight, layout))


def test_torch_load_needs_no_trust_whichever_is_imported_first(tmp_path):
    x, path = randn(3, 20, 40), tmp_path / "results.pt"
    saved = [lp.quantize(x, "nvfp4", batch_dims=1).mT[1:], lp.quantize_both(x, "int4-g32-asym")]
    torch.save(saved, path)
    assert_same(torch.load(path, weights_only=True), saved)
    torch.save(saved[0].dtype, tmp_path / "dtype.pt")
    assert torch.load(tmp_path / "dtype.pt", weights_only=True) == "float32"
    for modules in ("lowprec, torch", "torch, lowprec"):
        program = f"import {modules}; print(torch.load({str(path)!r}, weights_only=True))"
        assert run_python("-c", program).strip() == repr(saved)
