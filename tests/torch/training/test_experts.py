"""`swap_linear` on transformers' experts."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5.17")

from torch_experts import MODELS, experts_in, routed_input, small_model, with_plain_experts
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec.torch as lpt
from lowprec.torch import inputs

TOKENS = torch.randint(96, (2, 80), generator=torch.Generator().manual_seed(0))
RECIPES = [
    *("fp8-blockwise", "fp8-current", "fp8-delayed", "mxfp8"),
    lpt.Recipe("nvfp4", "nvfp4-16x16", "nvfp4", hadamard=16),
    lpt.Recipe("int8-row", "int8-row", "int8-row"),
    lpt.Recipe("fp8-row", "int4", None),
    lpt.Recipe(None, "fp8-row", "mxfp8"),
    lpt.Recipe("fp8-1x128", None, "fp8-1x128"),
]


def layer_of(name="Qwen3-MoE", device="cpu", dtype=torch.float32, **changes):
    return experts_in(small_model(name, **changes))[0].to(device, dtype)


def step(layer, *arguments, run=None):
    """The output, and the gradient of all that wants one."""
    y = (layer if run is None else run)(*arguments)
    leaves = [each for each in (*arguments, *layer.parameters()) if each.requires_grad]
    return [y, *torch.autograd.grad(y, leaves, randn(*y.shape, device=y.device, seed=1).to(y))]


def assert_near(got, wanted, tolerance):
    assert max(map(relative_error, got, wanted)) < tolerance and len(got) == len(wanted)


def tolerance_on(device):
    """A sum that differs in its last place changes a few codes of the next cast, each by 6%."""
    return 0.003 if device == "cpu" else 0.02


@on_each_device
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("name", ["Qwen3-MoE", "gpt-oss"])
def test_each_expert_is_a_linear_layer_of_its_own(name, recipe, device):
    layer = layer_of(name, device)
    arguments = routed_input(layer, device=device)
    wanted = step(with_plain_experts(layer, recipe), *arguments)
    got = step(lpt.swap_linear(layer, recipe=recipe), *arguments)
    tolerance = tolerance_on(device) * (3 if "nvfp4" in str(recipe) else 1)
    assert_near(got, wanted, tolerance)
    for own, other in zip(got[3:], wanted[3:], strict=True):
        assert not own[1].any()
        assert relative_error(own[-1], other[-1]) < 2 * tolerance
    assert_same(step(layer, *arguments), got)


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_a_models_gradients_are_those_of_a_plain_loop(name, device):
    model, tokens = small_model(name).to(device), TOKENS.to(device)
    plain, dense = with_plain_experts(model, "fp8-blockwise"), copy.deepcopy(model)
    for experts in experts_in(model):
        lpt.swap_linear(experts, recipe="fp8-blockwise")
    gradients = []
    for each in (model, plain, dense):
        each(tokens, labels=tokens).loss.backward()
        gradients.append(
            torch.cat([w.grad.flatten() for w in each.parameters() if w.grad is not None])
        )
    error, rounding = (relative_error(gradients[0], other) for other in gradients[1:])
    assert error < rounding * (0.2 if device == "cpu" else 0.7) < 0.2


@on_each_device
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "sigmoid"])
def test_gates_in_bfloat16(activation, device, monkeypatch):
    monkeypatch.setattr(inputs, "can_fuse", lambda _: True)
    layer = layer_of("Mixtral", device, torch.bfloat16, hidden_act=activation)
    arguments = routed_input(layer, device=device, dtype=torch.bfloat16)
    wanted = step(with_plain_experts(layer, "fp8-blockwise"), *arguments)
    assert_near(step(lpt.swap_linear(layer), *arguments), wanted, 0.025)


@on_each_device
@pytest.mark.parametrize("recipe", ["fp8-current", "mxfp8", "nvfp4"])
def test_other_recipes_in_bfloat16_and_an_idle_expert(recipe, device):
    layer = layer_of("Mixtral", device, torch.bfloat16)
    arguments = routed_input(layer, device=device, dtype=torch.bfloat16)
    wanted = step(with_plain_experts(layer, lpt.Recipe(None, None, None)), *arguments)
    got = step(lpt.swap_linear(layer, recipe=recipe), *arguments)
    assert_near(got, wanted, 0.4 if recipe == "nvfp4" else 0.15)
    assert not got[3][1].any() and not got[4][1].any()
    torch.manual_seed(0)
    first, second = step(layer, *arguments), step(layer, *arguments)
    assert torch.equal(first[1], second[1]) != (recipe == "nvfp4")
    torch.manual_seed(0)
    assert_same(step(layer, *arguments), first)


@on_each_device
@pytest.mark.parametrize("recipe", ["fp8-blockwise", "fp8-current"])
def test_a_nan_stays_with_its_expert(recipe, device):
    layer = lpt.swap_linear(layer_of(device=device), recipe=recipe)
    x, index, weights = routed_input(layer, device=device)
    index[0], x.data[0, 3] = 2, torch.nan
    weights.data[index < 0] = torch.nan
    y, _, _, *of_weights = step(layer, x, index, weights)
    assert y[0].isnan().all() and y[(index != 2).all(1)].isfinite().all()
    for gradient in of_weights:
        assert gradient.isnan().flatten(1).any(1).tolist() == [False, False, True, False, False]


@on_each_device
def test_no_tokens_frozen_weights_and_autocast(device):
    layer = lpt.swap_linear(layer_of("gpt-oss", device))
    y, *gradients = step(layer, *routed_input(layer, 0, device))
    assert y.shape == (0, 128) and not any(each.any() for each in gradients)
    x, index, weights = routed_input(layer, device=device)
    whole = step(layer, x, index, weights)
    assert_same(step(layer, x.detach(), index, weights.detach())[1:], whole[3:])
    with torch.autocast(device, torch.bfloat16):
        narrow = step(layer, x, index, weights)
    assert {each.dtype for each in narrow} == {torch.float32}
    assert_near(narrow, whole, 0.08)
    assert_same(step(layer.requires_grad_(False), x, index, weights), whole[:3])
    with torch.inference_mode():
        assert_same(layer(x, index, weights), whole[0])


def test_a_norm_after_each_expert():
    layer = layer_of()
    layer.has_post_expert_norm = True
    layer._apply_post_expert_norm = lambda y, owners: y * 2.0 ** owners[:, None]
    x, index, weights = routed_input(layer)
    wanted = with_plain_experts(layer, "fp8-blockwise")
    wanted = step(wanted, x, index, weights, run=lambda x, i, w: wanted(x, i, w * 2.0**i))
    assert_near(step(lpt.swap_linear(layer), x, index, weights), wanted, 0.003)


def test_swapping_skipping_and_undoing(recwarn):
    model = small_model("Mixtral")
    experts, names = experts_in(model)[0], list(model.state_dict())
    kind = type(experts)
    for pattern in ("experts", "model.layers.0.*", "layers.0"):
        assert type(experts_in(lpt.swap_linear(model, skip=pattern))[0]) is kind
    lpt.swap_linear(model, recipe="mxfp8")
    assert "recipe=mxfp8" in repr(experts) and list(model.state_dict()) == names
    assert not recwarn.list
    assert_same(pickle.loads(pickle.dumps(model))(TOKENS).logits, model(TOKENS).logits)
    lpt.swap_linear(model, recipe=lpt.Recipe(None, "int4", None))
    assert "recipe" not in repr(experts) and "down_proj=int4" in repr(experts)
    lpt.swap_linear(model)
    assert "recipe=fp8-blockwise" in repr(experts) and "int4" not in repr(experts)
    packed = lpt.quantize_model(small_model("Mixtral"), "int4")
    assert_same(lpt.quantize_model(model, "int4")(TOKENS).logits, packed(TOKENS).logits)


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant, device):
    model, tokens = lpt.swap_linear(small_model("Qwen3-MoE").to(device)), TOKENS.to(device)
    other = copy.deepcopy(model)
    other.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, other):
        each.train()(tokens, labels=tokens).loss.backward()
    assert_same(*([w.grad for w in experts_in(each).parameters()] for each in (model, other)))


@on_each_device
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "backend"),
    [
        ("Qwen3-MoE", "fp8-blockwise", "inductor"),
        ("gpt-oss", "fp8-current", "aot_eager"),
        ("Mixtral", "nvfp4", "aot_eager"),
    ],
)
def test_one_graph_serves_any_count_of_tokens(name, recipe, backend, device, fresh_compiler):
    layer = lpt.swap_linear(layer_of(name, device), recipe=recipe)
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for tokens in (300, 40, 77):
        arguments = routed_input(layer, tokens, device)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 77 else "default"):
            got = step(layer, *arguments, run=compiled)
        assert_near(got, step(layer, *arguments), 0.4 if recipe == "nvfp4" else 0.01)


@pytest.mark.parametrize(("name", "gate"), [("Mixtral", "silu"), ("gpt-oss", "")])
def test_a_graph_has_the_steps_of_an_eager_layer(name, gate, fresh_compiler):
    layer, steps = lpt.swap_linear(layer_of(name)), []

    def backend(graph, _):
        steps.extend(n.args[1] for n in graph.graph.nodes if n.target is torch.ops.lowprec.project)
        return graph

    torch.compile(layer, backend=backend, fullgraph=True)(*routed_input(layer))
    assert steps == ["gather", gate]


@pytest.mark.gpu
def test_group_sizes_never_leave_the_device():
    layer = lpt.swap_linear(layer_of("gpt-oss", "cuda", torch.bfloat16))
    x, index, weights = routed_input(layer, device="cuda", dtype=torch.bfloat16)
    wanted = torch.autograd.grad(layer(x, index, weights).sum(), [x, *layer.parameters()])
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = torch.autograd.grad(layer(x, index, weights).sum(), [x, *layer.parameters()])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(got, wanted)


@on_each_device
@pytest.mark.slow
def test_the_loss_follows_that_of_bfloat16(device):
    """Each token is a function of the one before. Only the experts and their routers learn it."""
    successors, losses = torch.randperm(96, generator=torch.Generator().manual_seed(0)), []
    for is_swapped in (False, True):
        model = small_model("Qwen3-MoE").to(device, torch.bfloat16)
        model = lpt.swap_linear(model, recipe="fp8-blockwise") if is_swapped else model
        learning = [weight for name, weight in model.named_parameters() if ".mlp." in name]
        optimizer, generator = torch.optim.AdamW(learning, 3e-3), torch.Generator().manual_seed(1)
        losses.append([])
        for _ in range(40):
            tokens = torch.randint(96, (4, 32), generator=generator)
            logits = model(tokens.to(device)).logits.flatten(0, 1).float()
            loss = torch.nn.functional.cross_entropy(
                logits, successors[tokens].flatten().to(device)
            )
            loss.backward(), optimizer.step(), model.zero_grad()
            losses[-1].append(loss.item())
    dense, ours = torch.tensor(losses)
    assert dense[-1] < dense[0] - 1 and not torch.equal(ours, dense)
    assert (ours - dense).abs().mean() < 0.02 * (dense[0] - dense[-1])
