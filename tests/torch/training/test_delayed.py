"""When a layer's delayed scales are set, used and given up."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec.torch as lpt
from lowprec.torch import Linear, Recipe

pytestmark = pytest.mark.usefixtures("fresh_compiler")
eager_or_compiled = pytest.mark.parametrize("is_compiled", [False, True])


def model_of(recipe, device="cpu", layers=2):
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(64, 64, False) for _ in range(layers)]).to(device)
    return lpt.swap_linear(model, recipe=recipe) if recipe else model


def stepped(device="cpu"):
    """A delayed model with scales for inputs near 1, and one with its weights that measures."""
    model = model_of("fp8-delayed", device)
    model(randn(32, 64, device=device)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.0).step()
    model.zero_grad()
    return model, model_of("fp8-current", device)


def runner(model, is_compiled):
    backend = "inductor" if model[0].weight.is_cuda else "aot_eager"
    return torch.compile(model, backend=backend, fullgraph=True) if is_compiled else model


def outcome(model, x, forward=None, loss_scale=1.0):
    y = (forward or model)(x)
    return [y, *torch.autograd.grad(loss_scale * y.square().mean(), list(model.parameters()))]


@on_each_device
@eager_or_compiled
def test_the_first_step_has_gradients_however_small(device, is_compiled):
    model, x = model_of("fp8-delayed", device, 6), randn(32, 64, device=device)
    actual = outcome(model, x, runner(model, is_compiled), 1e-8)
    assert_same(actual, outcome(model_of("fp8-current", device, 6), x, None, 1e-8))
    dense = outcome(model_of(None, device, 6), x, None, 1e-8)
    assert max(map(relative_error, actual, dense)) < 0.2


@pytest.mark.gpu
def test_a_cuda_graph_measures_until_it_has_a_history():
    model, x = model_of("fp8-delayed", "cuda"), randn(32, 64, device="cuda") * 1e-6
    eager, first = copy.deepcopy(model), copy.deepcopy(model.state_dict())

    def step(model):
        results = [each.detach() for each in outcome(model, x)]
        lpt.update_scales(model)
        return results

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(model)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(model)
    model.load_state_dict(first)
    for number in range(3):
        graph.replay()
        assert_same(captured, step(eager))
        measured = outcome(model_of("fp8-current", "cuda"), x)
        assert torch.equal(captured[0], measured[0]) == (number == 0)
        x *= 0.7


@on_each_device
@eager_or_compiled
def test_an_evaluation_measures(device, is_compiled):
    model, current = stepped(device)
    before, x = copy.deepcopy(model.state_dict()), 1e3 * randn(32, 64, device=device)
    for each in (model, model_of("fp8-delayed", device)):
        with torch.no_grad(), lpt.reuse_weights(each):
            assert_same(runner(each.eval(), is_compiled)(x), current(x))
    assert_same(model[0].input_amaxes, before["0.input_amaxes"])


def test_a_frozen_layer_measures_whatever_steps_beside_it():
    for model in (stepped()[0], model_of("fp8-delayed")):
        model[0].requires_grad_(False)
        optimizers = (
            torch.optim.SGD([nn.Parameter(torch.ones(1))]),
            torch.optim.SGD(model.parameters()),
        )
        for optimizer, size in zip(optimizers * 2, (1e-6, 1e4, 1, 1e-6), strict=True):
            x = size * randn(32, 64)
            assert_same(model[0](x), model_of("fp8-current")[0](x))
            optimizer.step()


@on_each_device
@eager_or_compiled
@pytest.mark.parametrize("has_scales", [False, True])
def test_steps_that_update_no_scale_leave_none_stale(device, is_compiled, has_scales):
    model, current = stepped(device)
    model = model if has_scales else model_of("fp8-delayed", device)
    forward, x = runner(model, is_compiled), randn(32, 64, device=device)
    for step in range(4):
        actual, wanted = outcome(model, x * 8**step, forward), outcome(current, x * 8**step)
        if step >= 2 * has_scales:  # The second call is the one that finds other weights.
            assert_same(actual, wanted)
        for weight in (*model.parameters(), *current.parameters()):
            weight.data.mul_(1.25)
    lpt.update_scales(model)
    assert all(layer.input_multiplier > 0 for layer in model)


def test_a_step_that_never_ends_gives_up_its_scales(monkeypatch):
    monkeypatch.setattr("lowprec.torch.training.stateful._MOST_CALLS_IN_STEP", 3)
    (model, current), x = stepped(), 100 * randn(32, 64)
    assert [torch.equal(model(x), current(x)) for _ in range(4)] == [False, False, True, True]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("has_scales", [False, True])
@pytest.mark.parametrize("spoiled", ["input", "weight", "gradient"])
def test_an_infinity_is_never_hidden(device, dtype, has_scales, spoiled):
    layer = (stepped(device)[0] if has_scales else model_of("fp8-delayed", device))[0].to(dtype)
    x, dy = (randn(32, 64, device=device, dtype=dtype, seed=seed) for seed in range(2))
    {"input": x, "weight": layer.weight.data, "gradient": dy}[spoiled][5, 7] = -torch.inf
    y = layer(x.requires_grad_())
    results = [y, *torch.autograd.grad(y, (x, layer.weight), dy)]
    unaffected = ["gradient", "input", "weight"]
    assert [bool(each.isfinite().all()) for each in results] == [n == spoiled for n in unaffected]


def test_the_scales_of_other_weights_are_not_used():
    (model, current), x = stepped(), randn(32, 64)
    current[0].weight.data.mul_(100)
    model.load_state_dict(current.state_dict())
    assert_same(outcome(model, x), outcome(current, x))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dense_distributed_checkpoint_loads_as_the_manual_says(tmp_path):
    dense, model = model_of(None), model_of("fp8-delayed")
    dense[0].weight.data.mul_(3)
    dcp.save(dense.state_dict(), checkpoint_id=tmp_path)
    state, planner = model.state_dict(), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=tmp_path, planner=planner)
    model.load_state_dict(state)
    assert relative_error(model(randn(32, 64)), dense(randn(32, 64))) < 0.1


def test_delayed_scales_move_once_for_a_step_of_their_own_optimizer():
    model, xs = model_of(Recipe("fp8", "fp8", "fp8", history=3)), torch.ones(3, 4, 64)
    layer, optimizer = model[0], torch.optim.Adam(model.parameters())
    for x, size in zip(xs, (2, 7, 4), strict=True):
        model(size * x).sum().backward()
    with torch.no_grad():
        model.eval()(100 * xs)
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    assert layer.input_multiplier == 0
    for _ in range(4):  # The layers sit out all but the first.
        optimizer.step()
        assert (layer.input_multiplier, layer.input_amaxes.tolist()) == (64, [0, 0, 7])
    model.train()(14 * xs)
    lpt.update_scales(model)
    assert (layer.input_multiplier, layer.input_amaxes.tolist()) == (32, [0, 7, 14])


def test_a_parameter_at_the_address_of_a_replaced_weight_is_not_the_layers():
    layer, data = model_of("fp8-delayed")[0], torch.ones(1)
    layer.weight = nn.Parameter(layer.weight.detach())
    others = [nn.Parameter(data) for _ in range(1000)]  # One takes the place that was just freed.
    layer(randn(32, 64)).sum().backward()
    torch.optim.SGD(others).step()
    assert layer.input_multiplier == 0
    torch.optim.SGD(layer.parameters()).step()
    assert layer.input_multiplier > 0


def test_a_step_on_master_copies_is_noticed():
    layer, x = Linear(8, 8, recipe="fp8-delayed"), torch.full((4, 8), 7.0)
    master = nn.Parameter(layer.weight.detach().clone())
    layer(x)
    torch.optim.SGD([master]).step()
    layer.weight.detach().copy_(master.detach())
    layer(x)
    assert layer.input_multiplier == 64


def test_a_step_taken_in_place_survives_moving_saving_and_copying():
    def stepped():
        torch.manual_seed(0)
        layer = Linear(8, 8, recipe="fp8-delayed")
        layer(torch.full((4, 8), 7.0))
        layer.weight.detach().mul_(2)
        return layer

    loaded = Linear(8, 8, recipe="fp8-delayed")
    loaded.load_state_dict(stepped().state_dict())
    for layer in (stepped().to("cpu"), loaded, copy.deepcopy(stepped())):
        layer(torch.ones(4, 8))
        assert layer.input_multiplier == 64


def test_a_compiled_optimizer_ends_the_step_too():
    layer = Linear(8, 8, recipe="fp8-delayed")
    step = torch.compile(torch.optim.SGD(layer.parameters()).step, backend="eager")
    for size in (7.0, 14.0):
        layer(torch.full((4, 8), size)).sum().backward()
        step()
        assert layer.input_multiplier == 448 / size


def test_delayed_scales_follow_a_weight_that_is_stepped_by_hand():
    layer = Linear(8, 8, recipe=Recipe("fp8", "fp8", "fp8", history=3))
    for size in (7, 14):
        for _ in range(2):
            layer(torch.full((4, 8), float(size))).sum().backward()
        with torch.no_grad():
            layer.weight -= 0.01 * layer.weight.grad
    assert (layer.input_multiplier, layer.input_amaxes.tolist()) == (64, [14, 0, 7])
