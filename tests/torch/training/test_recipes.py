"""`Linear` with a recipe: its products, and its state through steps, checkpoints and graphs."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec as lp
import lowprec.torch as lpt
from lowprec.formats.recipes import NAMED, as_recipe
from lowprec.torch import Linear, Recipe

WEIGHT_ONLY = Recipe(None, "int4", None)
STATEFUL = ["fp8-delayed", "nvfp4"]
ALL_STATE = Recipe("fp8", "fp8", "fp8-e5m2", stochastic=True, history=4)
PARTLY_DENSE = [
    Recipe(None, "mxfp4", "mxfp8"),
    Recipe("mxfp4", None, "fp8"),
    Recipe(None, None, "mxfp8", stochastic=True),
    Recipe("fp8", "fp8", None, history=4),
]


def on_devices(recipes):
    """Only the named ones on the GPU, where each format has its kernels to compile."""
    on_gpu = [pytest.param("cuda", recipe, marks=pytest.mark.gpu) for recipe in NAMED]
    on_host = [("cpu", recipe) for recipe in recipes]
    return pytest.mark.parametrize(("device", "recipe"), on_host + on_gpu, ids=str)


pytestmark = pytest.mark.usefixtures("fresh_compiler")


def model_of(recipe, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128, False), nn.ReLU(), nn.Linear(128, 32, False))
    return lpt.swap_linear(model, recipe=recipe).to(device)


def train(model, forward=None, steps=range(2), micro_batches=2):
    """Every output and input gradient, and then the state dict."""
    like, outcomes = model[0].weight, []
    optimizer = torch.optim.SGD(model.parameters(), 2**-8)
    for step in steps:
        for seed in range(step * micro_batches, (step + 1) * micro_batches):
            x = randn(2, 16, 128, device=like.device, seed=seed).div(16).requires_grad_()
            torch.compiler.cudagraph_mark_step_begin()
            y = (forward or model)(x)
            y.backward(y.detach())
            outcomes += [y.detach().clone(), x.grad.clone()]
        optimizer.step()
        optimizer.zero_grad()
    assert all(each.isfinite().all() and each.any() for each in outcomes)
    return [*outcomes, *[tensor.clone() for tensor in model.state_dict().values()]]


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


@on_devices([*NAMED, *PARTLY_DENSE])
def test_the_products_are_those_of_the_recipe(device, recipe):
    layer, recipe = Linear(256, 128, device=device, recipe=recipe), as_recipe(recipe)
    formats = {"x": recipe.input, "w": recipe.weight, "dy": recipe.gradient}
    if recipe.history:
        formats = {n: own and lp.DelayedScaling(own, recipe.history) for n, own in formats.items()}
    optimizer = torch.optim.SGD(layer.parameters(), 1e-4)
    for step in range(2):
        x = randn(128, 256, device=device, seed=step).requires_grad_()
        dy = randn(128, 128, device=device, seed=step + 5)
        draw = layer.random_state.tolist() if recipe.stochastic else None
        y = layer(x)
        y.backward(dy)

        def rounded(name, matrix, axis, draw=draw):
            format, options = formats[name], {}
            if format is None:
                return matrix.double()
            if axis == -2 and name != "w" and recipe.hadamard:
                format = f"{format}-had{recipe.hadamard}"
            if name == "dy" and draw:
                options = {"rounding": "stochastic", "seed": lp.RandomState(0)}
                options["seed"].load_state_dict({"seed": draw[0], "calls": draw[1]})
            return lp.quantize(matrix, format, axis=axis, **options).dequantize(torch.float64)

        w, tolerance = layer.weight, 1e-5 if device == "cpu" else 2e-3
        assert (
            relative_error(y, rounded("x", x, -1) @ rounded("w", w, -1).T + layer.bias) < tolerance
        )
        assert relative_error(x.grad, rounded("dy", dy, -1) @ rounded("w", w, -2)) < tolerance
        assert relative_error(w.grad, rounded("dy", dy, -2).T @ rounded("x", x, -2)) < tolerance
        assert draw is None or layer.random_state.tolist() == [draw[0], step + 1]
        optimizer.step()
        optimizer.zero_grad()
        for scaling in filter(None, formats.values()) if recipe.history else ():
            scaling.update()


@on_each_device
@pytest.mark.parametrize(("input", "autocast"), [(None, False), (None, True), ("nvfp4", True)])
def test_a_dense_gradient_passes_straight_through(device, autocast, input):
    layer = Linear(128, 48, device=device, recipe=Recipe(input, "nvfp4", None))
    x = randn(2, 8, 128, device=device).requires_grad_()

    def by_hand(x):
        x = x if input is None else lp.fake_quantize(x, input)
        return functional.linear(x, lp.fake_quantize(layer.weight, "nvfp4"), layer.bias)

    outcomes = []
    for function in (layer, compiled(layer), by_hand):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = function(x)
        outcomes.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())])
    assert_same(outcomes[:2], [outcomes[2]] * 2)


@on_devices([*NAMED, *PARTLY_DENSE[:2]])
def test_a_compiled_model_trains_alike(device, recipe):
    model = model_of(recipe, device)
    assert_same(train(model, compiled(model)), train(model_of(recipe, device)))


def test_layers_of_one_graph_keep_their_own_recipes():
    outcomes = []
    for wrap in (compiled, lambda model: model):
        model = model_of("nvfp4")
        model[2].recipe = "fp8-delayed"
        forward = wrap(model)
        outcomes.append(train(model, forward))
        model[0].recipe = "fp8-delayed"
        outcomes[-1] += train(model, forward)
    assert_same(*outcomes)


def test_compiled_autograd_follows_an_eager_layer():
    model, x = model_of(ALL_STATE), randn(32, 128)
    eager, loss = copy.deepcopy(model), model(x).sum()
    with torch._dynamo.compiled_autograd._enable(compiled):
        loss.backward()
    eager(x).sum().backward()
    assert_same(*([*each.buffers(), each[0].weight.grad] for each in (model, eager)))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("graph", [None, "inside", "outside"])
def test_checkpointing_recomputes_the_same_bytes(is_reentrant, graph):
    model = model_of(ALL_STATE)
    inner = compiled(model) if graph == "inside" else model

    def forward(x):
        return checkpoint(inner, x, use_reentrant=is_reentrant)

    actual = train(model, compiled(forward) if graph == "outside" else forward)
    assert_same(actual, train(model_of(ALL_STATE)))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_forward_passes_may_run_ahead_of_their_backward_passes(is_compiled):
    ahead, in_turn = model_of(ALL_STATE)[:1], model_of(ALL_STATE)[:1]
    forward = compiled(ahead, "inductor") if is_compiled else ahead
    xs = [randn(32, 128, seed=seed) for seed in range(2)]
    for y in [forward(x) for x in xs]:
        y.backward(y.detach())
    for y in map(in_turn, xs):
        y.backward(y.detach())
    assert_same(*([*each.buffers(), each[0].weight.grad] for each in (ahead, in_turn)))


@pytest.mark.parametrize("recipe", STATEFUL)
def test_training_resumes_exactly(recipe):
    first, file = model_of(recipe), io.BytesIO()
    train(first)
    torch.save(first.state_dict(), file)
    with torch.device("meta"):
        on_meta = nn.Sequential(Linear(128, 128, False), nn.ReLU(), Linear(128, 32, False))
    on_meta = lpt.swap_linear(on_meta, recipe=recipe)
    resumed = [copy.deepcopy(first), copy.deepcopy(on_meta).to_empty(device="cpu"), on_meta]
    for model in resumed[1:]:
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=model is on_meta)
    expected = train(first, steps=range(2, 4))
    assert_same([train(model, steps=range(2, 4)) for model in resumed], [expected] * 3)


def test_state_keeps_its_dtype_and_outlives_a_dense_checkpoint():
    model = model_of("fp8-delayed")
    train(model)
    before = [buffer.clone() for buffer in model.buffers()]
    model.bfloat16().load_state_dict({}, strict=False)
    assert_same(list(model.buffers()), before)
    model.load_state_dict(model_of("fp8-current").state_dict())
    assert_same(list(model.buffers()), [each if each.ndim else 0 * each for each in before])
    partial = {key: value for key, value in model.state_dict().items() if key != "0.input_amaxes"}
    with pytest.raises(RuntimeError, match=r"Missing.*0\.input_amaxes"):
        model.load_state_dict(partial)
    fresh = Linear(8, 8, device="meta", recipe="fp8-delayed").to_empty(device="cpu")
    assert (fresh.input_multiplier, fresh.input_amaxes.any()) == (0, False)
    model[0].input_multiplier = model[0].input_multiplier.bfloat16()
    with pytest.raises(ValueError, match="must stay float32"):
        model(randn(4, 128, dtype=torch.bfloat16))


def test_a_scripted_module_is_left():
    model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)), nn.Linear(32, 32))
    assert type(lpt.swap_linear(model)[1]) is Linear


def test_an_optimizer_within_the_backward_pass_changes_no_scale_before_its_end():
    model, seen = model_of("fp8-delayed"), []
    optimizer = torch.optim.SGD(model[2].parameters(), 0.0)
    model[2].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    model[0].weight.register_hook(lambda _: seen.append(float(model[2].input_multiplier)))
    model(randn(8, 128)).sum().backward()
    assert seen == [0] != [float(model[2].input_multiplier)]


@pytest.mark.parametrize("recipe", [*STATEFUL, "fp8-current", WEIGHT_ONLY], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_reused_weight_changes_no_result(recipe, is_compiled):
    model = model_of(recipe)
    with lpt.reuse_weights(model):
        actual = train(model, compiled(model) if is_compiled else model)
    assert_same(actual, train(model_of(recipe)))


@pytest.mark.parametrize("recipe", ["fp8-blockwise", WEIGHT_ONLY], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_weight_is_quantized_once_in_the_block_and_never_after(recipe, is_compiled):
    layer, x = Linear(128, 32, False, recipe=recipe), randn(8, 128).requires_grad_()
    forward = compiled(layer) if is_compiled else layer

    def step():
        y = forward(x)
        return [y, *torch.autograd.grad(y.sum(), x)]

    with lpt.reuse_weights(layer):
        before = step()
        layer.weight.data.mul_(2)  # Nothing can see this, so it shows what the block reads.
        assert_same(step(), before)
    assert_same(step(), [2 * each for each in before])
    layer.weight.data.mul_(2)
    assert_same(step(), [4 * each for each in before])


def test_a_change_to_a_reused_weight_is_followed_or_refused():
    layer, x = Linear(128, 32, False), randn(8, 128)
    changes = [
        lambda: layer.weight.detach().mul_(3),
        lambda: setattr(layer.weight, "data", randn(32, 128)),
        lambda: setattr(layer, "weight", nn.Parameter(randn(32, 128, seed=1))),
        lambda: layer.load_state_dict({"weight": randn(32, 128, seed=2)}),
        lambda: torch.optim.AdamW(layer.parameters(), 0.5, fused=True).step(),
        lambda: setattr(layer, "recipe", "mxfp8"),
    ]
    with lpt.reuse_weights(layer):
        for change in changes:
            layer(x).sum().backward()
            change()
            assert_same(layer(x), copy.deepcopy(layer)(x))
    with (
        pytest.raises(RuntimeError, match="changed within reuse_weights"),
        lpt.reuse_weights(layer),
    ):
        changes[0]()


def test_a_recipe_can_be_set_and_a_format_cannot():
    layer, x = Linear(128, 32, format="fp8"), randn(8, 128)
    assert layer.recipe == Recipe("fp8", "fp8", "fp8")
    with pytest.raises(AttributeError, match="set its recipe"):
        layer.format = "nvfp4"
    layer.recipe = "fp8-delayed"
    assert "recipe=fp8-delayed" in repr(layer)
    layer.recipe = WEIGHT_ONLY
    assert "recipe=Recipe(None, 'int4" in repr(layer)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert_same(layer(x), functional.linear(x, lp.fake_quantize(layer.weight, "int4"), layer.bias))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Linear(8, 8, recipe="fp4"), "recipe is 'fp4'"),
        (lambda: Linear(8, 8, format="fp8-1x128", recipe="mxfp8"), "drop one"),
        (lambda: lpt.swap_linear(nn.Linear(8, 8), weight_format="fp8", recipe="mxfp8"), "drop one"),
        (lambda: Recipe("fp8", "fp8", None, stochastic=True), "gradient is None"),
        (lambda: Recipe(None, "fp8", "fp8", hadamard=16), "input is None"),
        (lambda: Recipe("fp8", "mxfp8", "fp8", history=4), "per-tensor FP8"),
        (lambda: Recipe("fp8-e3m4", "fp8", "fp8", history=4), "e4m3 or e5m2"),
    ],
)
def test_bad_recipes_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("recipe", STATEFUL)
def test_an_exported_program_keeps_the_state(recipe):
    model, x = model_of(recipe), randn(32, 128)
    program = torch.export.export(copy.deepcopy(model), (x,)).module()
    outcomes = []
    for each in (program, model):
        each(x).square().sum().backward()
        outcomes.append([each.get_parameter("0.weight").grad, *each.state_dict().values()])
    assert_same(*outcomes)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", NAMED)
def test_a_cuda_graph_holds_a_whole_step(recipe):
    def stepper(model):
        def step():
            y = model(x)
            y.backward(y.detach())
            optimizer.step()
            optimizer.zero_grad()
            return y.detach()

        optimizer = torch.optim.SGD(model.parameters(), 2**-8)
        return step

    captured, eager = model_of(recipe, "cuda"), model_of(recipe, "cuda")
    step, eager_step, x = stepper(captured), stepper(eager), randn(32, 128, device="cuda") / 16
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    eager_step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with lpt.reuse_weights(captured), torch.cuda.graph(graph, stream=stream):
        y = step()
    for seed in (1, 2):
        x.copy_(randn(32, 128, seed=seed) / 16)
        graph.replay()
        assert_same(y, eager_step())
    assert_same(*(list(each.state_dict().values()) for each in (captured, eager)))


@pytest.mark.gpu
def test_the_compilers_cuda_graphs_keep_the_state():
    model = model_of(ALL_STATE, "cuda")
    forward = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    actual = train(model, forward, range(4), micro_batches=1)
    assert_same(actual, train(model_of(ALL_STATE, "cuda"), None, range(4), micro_batches=1))
