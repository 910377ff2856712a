"""Results as arrays in PyTorch: compiled, exported, captured and loaded."""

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
    for modules in ("lowprec, torch", "torch, lowprec"):
        program = f"import {modules}; print(torch.load({str(path)!r}, weights_only=True))"
        assert run_python("-c", program).strip() == repr(saved)
