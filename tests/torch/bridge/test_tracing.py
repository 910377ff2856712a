"""`torch.export`, `make_fx` and dispatch modes see every call, and what the compiler shares."""

import functools
import io

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import assert_same, fields, on_each_device, randn, relative_error

import lowprec as lp
import lowprec.torch as lpt
from lowprec.core.text import from_text

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def everything(x):
    q, pair = lp.quantize(x, "nvfp4"), lp.quantize_both(x, "fp8-32x32")
    pair.update_usage(columnwise=False)
    pair.update_usage(columnwise=True)
    many = lp.quantize_many([x, x.t()], "int4-asym", rounding="stochastic", seed=3)
    return [
        lp.fake_quantize(x, "mxfp4"),
        lp.amax(x),
        q.dequantize(out=torch.empty_like(x)),
        lp.to_blocked(q.scale),
        lpt.scaled_mm(q, q),
        *fields(q.with_scale_layout("gemm")),
        *fields(pair.columnwise),
        *fields(many[1]),
    ]


@on_each_device
@pytest.mark.parametrize(
    "options", [{}, {"tracing_mode": "fake"}, {"pre_dispatch": True}], ids=["real", "fake", "pre"]
)
def test_a_trace_gives_the_values_of_new_input(device, options):
    traced = make_fx(everything, **options)(randn(40, 64, device=device))
    x = randn(40, 64, device=device, seed=1)
    assert_same(traced(x), everything(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace_is_refused():
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda x: lp.fake_quantize(x, "mxfp4"), randn(4, 32))


@pytest.mark.filterwarnings("ignore")
@on_each_device
@pytest.mark.parametrize("trace", [lambda layer, x: make_fx(layer)(x), torch.jit.trace])
def test_a_layer_that_has_run_can_still_be_traced(device, trace):
    layer, x = lpt.Linear(64, 32, device=device), randn(3, 16, 64, device=device)
    expected = layer(2 * x)
    assert_same(trace(layer, x)(2 * x), expected)


def test_selective_checkpointing_beside_a_plain_layer():
    first, second, x = lpt.Linear(64, 64), lpt.Linear(64, 64), randn(16, 64).requires_grad_()
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    hidden = checkpoint(first, x, use_reentrant=False, context_fn=contexts), first(x)
    assert_same(*(torch.autograd.grad(second(each).sum(), x) for each in hidden))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = lpt.Linear(64, 32)

    def forward(self, x):
        return self.layer(lp.fake_quantize(x, "mxfp4")), lp.quantize(x, "nvfp4").dequantize()


@on_each_device
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_takes_any_batch_and_keeps_gradients(device, strict):
    model, file = Model().to(device), io.BytesIO()
    shapes = {"x": {0: torch.export.Dim("batch")}}
    example = (randn(8, 64, device=device),)
    torch.export.save(
        torch.export.export(model, example, dynamic_shapes=shapes, strict=strict), file
    )
    program = torch.export.load(io.BytesIO(file.getvalue()))
    x = randn(21, 64, device=device, seed=1).requires_grad_()
    assert_same(program.run_decompositions().module()(x.detach()), model(x))
    gradients = [torch.autograd.grad(each(x)[0].sum(), x) for each in (program.module(), model)]
    assert_same(*gradients)


def test_fake_tensors_give_shapes_and_leave_state_real():
    scaling = lp.DelayedScaling(history=2)
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(40, 72)
        assert lp.quantize(x, scaling).data.shape == (40, 72)
    assert lp.quantize(x, "mxfp4").scale.shape == (40, 3)
    assert scaling.state_dict() == {"scale": 1, "amax_history": [0, 0]}


@on_each_device
def test_a_dispatch_mode_changes_no_result(device):
    layer, x = lpt.Linear(64, 32, device=device), randn(40, 64, device=device).requires_grad_()

    def step():
        x.grad = layer.weight.grad = None
        layer(x).sum().backward()
        return everything(x.detach()), x.grad, layer.weight.grad

    step()
    with FlopCounterMode(display=False) as counter:
        watched = step()
    assert_same(watched, step())
    assert (
        counter.get_flop_counts()["Global"][torch.ops.lowprec.linear_pass] == 3 * 2 * 40 * 64 * 32
    )


def test_the_operator_checks_arrays_that_nothing_else_has():
    q = lp.quantize(randn(8, 64), "mxfp8")
    wrong = lp.QuantizedArray._wrap(q._header, [q.data, q.scale[:4]])
    with pytest.raises(ValueError, match=r"scale is uint8 \(4, 2\).*must be uint8 \(8, 2\)"):
        torch.compile(lp.dequantize, backend="aot_eager", fullgraph=True)(wrong)
    # This backend runs the function itself, so there the result's own check refuses them.
    with pytest.raises(ValueError, match=r"scale is uint8 \(4, 2\).*needs uint8 \(8, 2\)"):
        torch.compile(lp.dequantize, backend="eager", fullgraph=True)(wrong)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_gradient_passes_through_out_and_state(in_place):
    def function(x, scaling):
        doubled = 2 * x
        return lp.fake_quantize(doubled, scaling, out=doubled if in_place else torch.empty_like(x))

    outcomes = []
    for each in (torch.compile(function, backend="aot_eager", fullgraph=True), function):
        x, scaling = randn(8, 64).requires_grad_(), lp.DelayedScaling(history=1)
        y = each(x, scaling)
        outcomes.append((y, torch.autograd.grad(y.sum(), x), scaling.amax_history))
    assert_same(*outcomes)


def test_numpy_arrays_in_a_compiled_function_keep_their_bytes():
    def function(x, host):
        q = lp.quantize(x, "fp8", amax=np.float32(2))
        return (
            q.dequantize(),
            lp.quantize(host, "nvfp4").dequantize(),
            lp.fake_quantize(host, "int4"),
        )

    x = randn(8, 64)
    actual, wanted = (f(x, x.numpy()) for f in (torch.compile(function, backend="eager"), function))
    for one, other in zip(actual, wanted, strict=True):
        assert type(one) is type(other)
        assert np.array_equal(one, other)


class Projections(torch.nn.Module):
    def __init__(self, format):
        super().__init__()
        self.layers = torch.nn.ModuleList(lpt.Linear(128, n, format=format) for n in (64, 32, 32))

    def forward(self, x):
        return torch.cat([layer(x.sin()) for layer in self.layers], -1)


@pytest.mark.parametrize("format", ["fp8-1x128", "fp8"])
def test_projections_quantize_and_save_their_input_once_and_save_no_weight(format):
    graphs, saved = [], []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph),
        partition_fn=min_cut_rematerialization_partition,
    )
    model, x = Projections(format), randn(2, 96, 128).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = torch.compile(model, backend=backend, fullgraph=True)(x)
    calls = graphs[0].graph.find_nodes(
        op="call_function", target=torch.ops.lowprec.linear_pass.default
    )
    assert [from_text(node.args[0]).inputs[0].is_quantized for node in calls] == [
        False,
        *[True] * 3,
    ]
    assert [t.shape for t in saved if t.dtype == torch.uint8] == [(128, 192)]
    wanted = [x, *(layer.weight for layer in model.layers)]
    actual, expected = (torch.autograd.grad(each.square().sum(), wanted) for each in (y, model(x)))
    assert_same(actual[1:], expected[1:])
    torch.testing.assert_close(actual[0], expected[0])


def changed(tensor):
    with torch.no_grad():
        tensor.mul_(2)
    return tensor


def changed_unseen(tensor):
    tensor.data.mul_(2)
    return tensor


GATES = {  # And whether the casts are fused.
    "usual": (lambda gate, up: silu(gate) * up, 1),
    "swapped": (lambda gate, up: up * silu(gate), 1),
    "broadcast": (lambda gate, up: silu(gate) * up[:1], 0),
    "frozen": (lambda gate, up: silu(gate) * up.detach(), 0),
    "product changed": (lambda gate, up: changed(silu(gate) * up), 0),
    "activation changed": (lambda gate, up: changed(silu(gate)) * up, 0),
    "product's data changed": (lambda gate, up: changed_unseen(silu(gate) * up), 0),
    "activation's data changed": (lambda gate, up: changed_unseen(silu(gate)) * up, 0),
    "other": (lambda gate, up: gate.tanh() * up, 0),
}


@on_each_device
@pytest.mark.parametrize("name", GATES)
def test_a_gated_input_is_cast_from_its_factors_and_if_large_not_saved(device, name, monkeypatch):
    monkeypatch.setattr("lowprec.torch.training.gates._LEAST_CAST_AGAIN", 128 * 256)
    monkeypatch.setattr("lowprec.torch.inputs.can_fuse", lambda x: True)  # As on a GPU.
    (gating, count), graphs = GATES[name], []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph),
        partition_fn=min_cut_rematerialization_partition,
        decompositions={torch.ops.aten.detach.default: torch.ops.aten.alias},  # As in Inductor.
    )
    layer = lpt.Linear(256, 128, True, device, torch.bfloat16)

    def block(gate, up):
        return layer(gating(gate, up))

    compiled = torch.compile(block, backend=backend, fullgraph=True)
    for rows in (64, 37) if name == "usual" else (64,):  # The second is small, and symbolic.
        like = {"device": device, "dtype": torch.bfloat16}
        xs = [randn(2, rows, 256, **like, seed=seed).requires_grad_() for seed in (0, 1)]
        dy, leaves = randn(2, rows, 128, **like, seed=2), [xs[0], *layer.parameters()]
        got, wanted = (
            (y := each(*xs), *torch.autograd.grad(y, leaves, dy)) for each in (compiled, block)
        )
        assert max(map(relative_error, got, wanted)) < 0.01
        fused = [each.code.count("ops.lowprec.run") for each in graphs[-2:]]
        assert fused == [count, count * (rows == 64)]


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = lpt.Linear(128, 32, dtype=torch.bfloat16)

    def forward(self, x):
        return self.layer(silu(x + 1) * x.cos())


@pytest.mark.parametrize("how", ["checkpoint inside", "checkpoint outside", "export"])
def test_a_gated_input_can_be_recomputed_or_exported(how, monkeypatch):
    monkeypatch.setattr("lowprec.torch.training.gates._LEAST_CAST_AGAIN", 0)
    model, x = Gated(), randn(48, 128, dtype=torch.bfloat16).requires_grad_()
    compiling = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    if how == "checkpoint inside":
        y = compiling(lambda x: checkpoint(model, x, use_reentrant=False))(x)
    elif how == "checkpoint outside":
        y = checkpoint(compiling(model), x, use_reentrant=False)
    else:
        y = torch.export.export(model, (x,)).module()(x)
    leaves = [x, *model.parameters()]
    got, wanted = ((each, *torch.autograd.grad(each.sum(), leaves)) for each in (y, model(x)))
    assert max(map(relative_error, got, wanted)) < 0.01


@on_each_device
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("odd", [None, 0.0, float("inf"), float("nan")])
def test_an_amax_that_the_graph_finds_is_the_kernels(device, format, odd):
    layer = lpt.Linear(64, 32, False, device, torch.bfloat16, format=format)
    x = randn(48, 64, device=device, dtype=torch.bfloat16)
    if odd is not None:
        x[slice(None) if odd == 0 else 3] = -odd
    outcomes = []
    for each in (torch.compile(layer, backend="aot_eager", fullgraph=True), layer):
        for rows in (x.requires_grad_(), x[:0]):
            y = each(rows)
            outcomes.append([y, *torch.autograd.grad(y, [rows, layer.weight], y.detach())])
    torch.testing.assert_close(outcomes[:2], outcomes[2:], rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_cuda_graphs_capture_a_model_and_its_state():
    from torch._dynamo.utils import counters

    def steps(wrap):
        torch.manual_seed(0)
        model = Projections("fp8-1x128").cuda().bfloat16()
        like = model.layers[0].weight
        scaling, random = lp.DelayedScaling(like=like), lp.RandomState(1, like=like)

        def function(x):
            noisy = lp.fake_quantize(x, scaling, rounding="stochastic", seed=random)
            scaling.update()
            return model.layers[0](noisy)

        function, outcomes = wrap(function), []
        for seed in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            y = function(randn(64, 128, device="cuda", dtype=torch.bfloat16, seed=seed))
            outcomes.append([y.clone(), torch.autograd.grad(y.sum(), like)[0].clone()])
        return outcomes, scaling.scale

    counters.clear()
    captured = steps(lambda f: torch.compile(f, mode="reduce-overhead", fullgraph=True))
    assert not counters["inductor"]["cudagraph_skips"]
    assert_same(captured, steps(lambda f: f))
