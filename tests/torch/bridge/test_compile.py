"""Compiled calls give the bytes of eager ones."""

import pytest
import torch
from processes import run_python
from torch._dynamo.testing import CompileCounter
from torch_helpers import assert_same, on_each_device, randn

import lowprec as lp
import lowprec.torch as lpt

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def every_verb(x, format, options):
    q = lp.quantize(x, format, **options)
    return (
        q,
        q.dequantize(),
        lp.dequantize(q, torch.float16),
        lp.fake_quantize(x, format, **options),
    )


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4-g32-asym", {"axis": 0}),
        (lp.Int8(group_size=64, scale_dtype="bfloat16"), {}),
        (lp.FP8(block=(1, 128), epsilon=1e-3), {"scale_layout": "gemm"}),
        ("fp8", {"amax": 2.5}),
        ("nvfp4", {"amax": torch.tensor(3.0, dtype=torch.bfloat16), "axis": -2}),
        (lp.MXFP6(), {"rounding": "stochastic", "seed": 2**64 - 3}),
    ],
    ids=str,
)
def test_verbs_match_eager(format, options):
    x = randn(3, 20, 136, dtype=torch.bfloat16)
    assert_same(compiled(every_verb)(x, format, options), every_verb(x, format, options))


def test_pairs_methods_and_formats_made_inside():
    def function(x):
        pair = lp.quantize_both(x, lp.NVFP4(), amax=lp.amax(x) * 2, scale_layout="gemm")
        _, columnwise = pair
        q = lp.FP8(block=(1, 32)).quantize(x)
        return pair, pair.dequantize(), columnwise.dequantize("float64"), q.scale * q.shape[0]

    x = randn(40, 72)
    assert_same(compiled(function)(x), function(x))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_changed_format_or_option_is_noticed(dynamic):
    function, x = compiled(every_verb, "eager", dynamic=dynamic), randn(64, 128)
    for format, options in [
        (lp.Int4(group_size=32), {"axis": -1}),
        (lp.Int4(group_size=64), {"axis": -2}),
        (lp.FP8(block=(1, 32), epsilon=50.0), {"rounding": "stochastic", "seed": 1}),
        (lp.FP8(block=(1, 64), epsilon=90.0), {"rounding": "stochastic", "seed": 2}),
        ("fp8", {"amax": 1.0}),
        ("fp8", {"amax": 2.0}),
    ]:
        assert_same(function(x, format, options), every_verb(x, format, options))


def test_results_go_in_as_arguments():
    function, x = compiled(lambda q: q.dequantize() + 1), randn(64, 128)
    for format, axis in [("mxfp8", -1), ("mxfp8-e5m2", -1), ("int4-g32", 0), ("int4-g64", 0)]:
        q = lp.quantize(x, format, axis=axis)
        assert_same(function(q), q.dequantize() + 1)


def test_one_graph_serves_many_sizes_and_seeds():
    def function(x, seed):
        q = lp.quantize(x, "mxfp4", scale_layout="gemm", rounding="stochastic", seed=seed)
        return q, q.dequantize()

    counter = CompileCounter()
    dynamic = compiled(function, counter, dynamic=True)
    for seed, shape in enumerate([(40, 96), (130, 200), (257, 75)], start=5):
        assert_same(dynamic(randn(*shape), seed), function(randn(*shape), seed))
    assert counter.frame_count == 1


def test_only_fake_quantize_has_a_gradient():
    def function(x):
        return lp.fake_quantize(x, "fp8", amax=0.5), lp.quantize(x, "fp8").dequantize()

    x, gradient = randn(8, 32).requires_grad_(), randn(8, 32, seed=1)
    fake, restored = compiled(function)(x)
    fake.backward(gradient)
    assert_same(x.grad, gradient)
    assert not restored.requires_grad


def stateful_steps(wrap, device):
    """Everything that changes something, three times, with the state that it leaves."""
    x = randn(32, 64, device=device)
    scaling, state = lp.DelayedScaling(history=4), lp.RandomState(3)
    out, plain = lp.quantize(x, "mxfp4"), torch.empty_like(x)
    pair, skip = lp.quantize_both(x, "fp8"), torch.tensor(False, device=device)

    def step(x):
        delayed = lp.quantize(x, scaling)
        scaling.update()
        noisy = lp.fake_quantize(x, "int4", rounding="stochastic", seed=state)
        lp.quantize(x + 1, "mxfp4", out=out).dequantize(out=plain)
        many = lp.quantize_many([x, x * 2], "nvfp4")
        noise = {"rounding": "stochastic", "seed": state}
        again = lp.fake_quantize(x, "int4", **noise)
        lp.quantize_many([x * 2], scaling, both=True, out=[pair], noop=skip, **noise)
        lp.quantize_both(x, scaling, out=pair, noop=~skip, **noise)
        return delayed, noisy, again, plain * 2, many, lp.to_blocked(out.scale) + 1

    step = wrap(step)
    steps = step(x), step(x * 4), step(x / 2)
    assert state.state_dict()["calls"] == 9
    return steps, out, pair, scaling.scale, scaling.amax_history


@on_each_device
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_stateful_calls_stay_in_the_graph(device, backend):
    actual = stateful_steps(lambda step: compiled(step, backend), device)
    assert_same(actual, stateful_steps(lambda step: step, device))


@pytest.mark.parametrize("kind", [int, float])
def test_numbers_that_change_between_calls_are_obeyed(kind):
    def function(x, out, amax, noop):
        return lp.quantize(x, "fp8", amax=amax, out=out, noop=noop).dequantize()

    outcomes = []
    for each in (compiled(function), function):
        out = lp.quantize(randn(4, 32), "fp8")
        calls = [(randn(4, 32, seed=n), out, kind(3 + n), kind(n % 2)) for n in range(4)]
        outcomes.append([each(*call) for call in calls])
    assert_same(*outcomes)


@pytest.mark.parametrize("how", ["budget", "checkpoint"])
def test_a_recomputing_graph_leaves_state_to_eager_calls(how):
    def gradient(wrap):
        x, w, random = randn(8, 64).requires_grad_(), randn(8, 64, seed=1), lp.RandomState(1)

        def noisy(x):
            return (lp.fake_quantize(w, "mxfp4", rounding="stochastic", seed=random) * x).sin()

        def checkpointed(x):
            return torch.utils.checkpoint.checkpoint(noisy, x, use_reentrant=False)

        function = wrap(noisy if how == "budget" else checkpointed)
        return torch.autograd.grad(function(function(x)).sum(), x), random._arrays

    with torch._functorch.config.patch(activation_memory_budget=float(how != "budget")):
        assert_same(gradient(lambda f: compiled(f, fullgraph=False)), gradient(lambda f: f))


def test_state_can_first_be_used_by_a_compiled_call_in_inference_mode():
    x, scaling = randn(8, 64), lp.DelayedScaling(history=1)
    with torch.inference_mode():
        compiled(lambda x: lp.fake_quantize(x, scaling), fullgraph=False)(x)
    assert scaling.amax_history == x.abs().max()


def test_compiled_out_may_lie_in_one_buffer():
    x, buffer = randn(8, 32), torch.zeros(260, dtype=torch.uint8)
    data, scale = buffer[:256].view(8, 32), buffer[256:].view(torch.float32).view(())
    out = lp.QuantizedArray(data=data, scale=scale, format="fp8", shape=x.shape, dtype=x.dtype)
    compiled(lambda x: lp.quantize(x, "fp8", out=out), fullgraph=False)(x)
    assert_same(out, lp.quantize(x, "fp8"))


def test_rearranging_stays_in_the_graph():
    def function(q):
        blocked = lp.to_blocked(q.scale)
        typed = [array.view(torch.uint8) for array in q.typed()]
        return *typed, q.with_scale_layout("gemm"), blocked, lp.from_blocked(blocked, 8, 2)

    q = lp.quantize(randn(8, 64), "mxfp8")
    assert_same(compiled(function)(q), function(q))


def test_a_derived_direction_stays_in_the_graph():
    def function(x):
        pair = lp.quantize_both(x, "fp8-32x32")
        pair.update_usage(columnwise=False)
        pair.update_usage(columnwise=True)
        return pair.columnwise

    x = randn(40, 64)
    assert_same(compiled(function)(x), function(x))


def test_the_backend_is_never_rewritten_by_the_compiler():
    def function(x):
        q = lp.quantize(x, "mxfp4").with_scale_layout("gemm")
        return q.to("numpy").to("torch").dequantize()

    x = randn(8, 64)
    assert_same(compiled(function, "eager", fullgraph=False)(x), function(x))


def test_fullgraph_names_what_cannot_be_compiled():
    with pytest.raises(Exception, match="PyTorch tensors only"):
        compiled(lambda x: lp.quantize(x, "fp8").to("numpy"))(randn(4, 8))


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("mxfp5", {}, "unknown format"),
        ("mxfp4", {"axis": 2}, "axis is 2"),
        ("mxfp4", {"amax": 1.0}, "only per-tensor formats and NVFP4"),
        ("fp8", {"rounding": "stochastic"}, "needs a seed"),
        ("fp8", {"rounding": "stochastic", "seed": -1}, "seed is -1"),
    ],
)
def test_bad_arguments_are_still_refused(format, options, message):
    with pytest.raises(Exception, match=message):
        compiled(every_verb, "eager")(randn(4, 32), format, options)


def test_a_refusal_is_the_eager_error_where_the_graph_may_break():
    with pytest.raises(ValueError, match=r"^axis is 2"):
        compiled(lambda x: lp.quantize(x + 1, "mxfp4", axis=2), fullgraph=False)(randn(4, 32))


def test_dynamo_sees_one_step_for_each_call_and_follows_nothing_below_it():
    graphs, x = [], randn(8, 64)

    def function(x):
        return x @ lp.quantize(x, "nvfp4")[4:].T

    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    assert_same(compiled(function, backend)(x), function(x))
    steps = [node.args[0] for node in graphs[0].graph.nodes if node.name.startswith("_step")]
    assert [step.rpartition(".")[2] for step in steps] == ["quantize", "__getitem__", "T", "matmul"]
    assert "torch.ops" not in graphs[0].code


def test_out_comes_back_as_itself_and_lists_may_be_generators():
    def function(x, out, scaling):
        many = lp.quantize_many((x * n for n in (1, 2)), [scaling, scaling])
        return lp.quantize(x, "mxfp4", out=out), many, scaling.amax_history

    x, out = randn(8, 64), lp.quantize(randn(8, 64, seed=1), "mxfp4")
    actual = compiled(function)(x, out, lp.DelayedScaling(history=2))
    assert actual[0] is out
    assert_same(actual, function(x, lp.quantize(-x, "mxfp4"), lp.DelayedScaling(history=2)))


def test_new_state_objects_compile_nothing_new():
    counter, x = CompileCounter(), randn(8, 64)
    function = compiled(lambda x, scaling: lp.fake_quantize(x, scaling), counter)
    for _ in range(4):
        scaling = lp.DelayedScaling(history=2)
        function(x, scaling), function(2 * x, scaling)
        assert scaling.state_dict()["amax_history"] == [2 * x.abs().max(), 0]
    assert counter.frame_count == 2  # For a first use, and for the rest.


def test_what_reads_values_runs_between_graphs():
    def function(x, random):
        halves = [lp.quantize(half, "fp8", amax=9.0) for half in x.chunk(2)]
        noisy = lp.fake_quantize(x, "int4", rounding="stochastic", seed=random)
        calls = torch.tensor(random.state_dict()["calls"])
        return lp.concatenate(halves), lp.gptq(x, "int4", x.T @ x), noisy, calls

    x = randn(8, 64)
    actual = compiled(function, fullgraph=False)(x, lp.RandomState(1))
    assert_same(actual, function(x, lp.RandomState(1)))


def test_a_first_call_with_no_tensor_is_not_rewritten_by_the_compiler():
    program = """
import lowprec as lp, numpy as np, torch
q = lp.quantize(np.random.default_rng(0).normal(size=(4, 64)), "nvfp4")
print(np.array_equal(torch.compile(lambda: q.dequantize(), backend="eager")(), q.dequantize()))
"""
    assert run_python("-c", program).split()[-1] == "True"


def test_the_first_call_of_a_process_can_be_a_compiled_one():
    program = """
import lowprec as lp, torch
function = lambda x: lp.quantize(x, "mxfp4").dequantize()
x = torch.randn(4, 64)
print(torch.compile(function, backend="eager", fullgraph=True)(x).equal(function(x)))
"""
    assert run_python("-c", program).split()[-1] == "True"


def training_step(layer, x, function):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y, [x, layer.weight], torch.ones_like(y).tril())


@on_each_device
def test_linear_with_changing_batches(device):
    layer = lpt.Linear(128, 256, device=device, dtype=torch.bfloat16)
    function = compiled(layer)
    for tokens in (32, 48, 21):
        x = randn(2, tokens, 128, device=device, dtype=torch.bfloat16)
        assert_same(training_step(layer, x, function), training_step(layer, x, layer))


@on_each_device
def test_inductor(device):
    layer = lpt.Linear(128, 128, bias=False, device=device, dtype=torch.bfloat16)

    def function(x):
        restored = lp.quantize(x.t(), "nvfp4").dequantize().t()
        return layer(lp.fake_quantize(x, "mxfp4")) + layer(restored).detach()

    x = randn(64, 128, device=device, dtype=torch.bfloat16)
    actual = training_step(layer, x, compiled(function, "inductor"))
    assert_same(actual, training_step(layer, x, function))
