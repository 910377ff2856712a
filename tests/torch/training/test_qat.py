"""What weight-only QAT trains is what `quantize_model` and `save_pretrained` serve."""

import copy
import functools
import pickle
import warnings

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from architectures import TOKENS, small_settings
from processes import ROOT, run_python
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch_helpers import assert_same, randn, relative_error

import lowprec.torch as lpt


@pytest.fixture(autouse=True)
def our_warnings_are_errors():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(were trained|does not round|left dense)")
        yield


MODELS = {
    "llama": ("LlamaForCausalLM", {}),
    "moe": ("Qwen3MoeForCausalLM", {}),
    "narrow moe": ("Qwen3MoeForCausalLM", {"moe_intermediate_size": 192}),
    "deepseek": ("DeepseekV3ForCausalLM", {"v_head_dim": 64, "first_k_dense_replace": 0}),
    "oss": ("GptOssForCausalLM", {"layer_types": ["full_attention"]}),
    "llama4": ("Llama4ForCausalLM", {"num_hidden_layers": 2}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "falcon": ("FalconForCausalLM", {}),
    "mamba": ("MambaForCausalLM", {}),
}


@functools.cache
def built(name):
    class_name, changes = MODELS[name]
    kind = getattr(transformers, class_name)
    settings = small_settings(kind.config_class, **changes)
    settings |= {key: 1 for key in ("num_hidden_layers", "n_layer") if key in settings} | changes
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"][: settings["num_hidden_layers"]]
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    for index, weight in enumerate(model.parameters()):
        if weight.ndim > 1:  # Each has an amax of its own, and so has each expert.
            weight.data.normal_(0, 0.04 + index % 5 / 100)[-1] /= 3
    return model


def dense(name="llama"):
    return copy.deepcopy(built(name))


def swapped(model, format="nvfp4", **options):
    return lpt.swap_linear(model, recipe=lpt.Recipe(None, format, None), **options)


def step(model):
    """The logits, and then every gradient."""
    model.zero_grad()
    tokens = TOKENS.to(model.device)
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return [output.logits.detach(), *[p.grad for p in model.parameters() if p.grad is not None]]


def packed_weights(model):
    return {
        f"{path}.{name}": weight.dequantize()
        for path, module in model.named_modules()
        for name, weight in getattr(module, "packed_weights", dict)().items()
    }


def as_served(name, format, dtype=torch.float32):
    """The plain model, with the values that packing gives its weights."""
    model = dense(name).to(dtype)
    values = packed_weights(lpt.quantize_model(copy.deepcopy(model), format))
    assert values and not model.load_state_dict(values, strict=False).unexpected_keys
    return model


def assert_refused(model, format, message):
    expected = step(copy.deepcopy(model))
    with pytest.raises(ValueError, match=message):
        lpt.quantize_model(model, format)
    assert_same(step(copy.deepcopy(model)), expected)


class Operands(TorchFunctionMode):
    """Every tensor that PyTorch's functions are given."""

    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen += [each.detach() for each in args if isinstance(each, torch.Tensor)]
        return function(*args, **kwargs or {})

    def has(self, tensor):
        return any(each.shape == tensor.shape and torch.equal(each, tensor) for each in self.seen)


CASES = [(name, "nvfp4") for name in MODELS if name not in ("narrow moe", "mamba")]
CASES += [("llama", each) for each in ("int4-g64-asym", "nvfp4-had16", "nf4")]
CASES += [("oss", "mxfp4"), ("moe", "int4"), ("moe", "fp8"), ("narrow moe", "fp8-128x128")]


@pytest.mark.parametrize(("name", "format"), CASES)
def test_training_sees_the_packed_values_and_passes_gradients_through(name, format):
    model = swapped(dense(name).bfloat16(), format)
    assert list(model.state_dict()) == list(built(name).state_dict())
    assert_same(step(model), step(as_served(name, format, torch.bfloat16)))


@pytest.mark.parametrize(
    ("device", "name", "format"),
    [
        *[("cpu", "llama", format) for format in ("nvfp4", "int4-g64-asym")],
        *[("cpu", name, "nvfp4") for name in ("moe", "gpt2")],
        *[pytest.param("cuda", name, "nvfp4", marks=pytest.mark.gpu) for name in ("llama", "moe")],
    ],
)
def test_a_checkpoint_holds_the_weights_of_the_last_forward_pass(device, name, format, tmp_path):
    model = swapped(dense(name).to(device, torch.bfloat16), format)
    step(model)
    torch.optim.SGD(model.parameters(), 0.5).step()
    with Operands() as operands:
        model(TOKENS.to(device))
    lpt.quantize_model(model, format)
    assert all(map(operands.has, packed_weights(model).values()))
    options = {"gpt2": {"target": "lowprec"}, "moe": {"loader": "vllm"}}.get(name, {})
    lpt.save_pretrained(model, tmp_path, **options)
    loaded = packed_weights(lpt.from_pretrained(tmp_path).to(device))
    assert loaded.keys() == packed_weights(model).keys() and len(loaded) >= 4
    assert all(map(operands.has, loaded.values()))


@pytest.mark.parametrize("format", ["nvfp4", "int4-bf16"])
def test_float32_weights_under_autocast_are_served_in_bfloat16(format, tmp_path):
    model = swapped(dense(), format)
    with torch.autocast("cpu", torch.bfloat16), Operands() as operands:
        model(TOKENS)
    operands.seen = [each.bfloat16() for each in operands.seen]
    cast = copy.deepcopy(model).bfloat16()
    assert_refused(cast, format, "trained in torch.float32, but cast to torch.bfloat16")
    lpt.quantize_model(swapped(cast, format), format)
    lpt.save_pretrained(lpt.quantize_model(model, format).bfloat16(), tmp_path)
    loaded = packed_weights(lpt.from_pretrained(tmp_path))
    assert len(loaded) == 7 and all(map(operands.has, loaded.values()))


def test_scales_follow_a_model_that_is_cast_after_the_swap():
    model = swapped(dense(), "int4-g64-asym").bfloat16()
    assert_same(step(model), step(as_served("llama", "int4-g64-asym", torch.bfloat16)))
    lpt.quantize_model(model, "int4-g64-asym")


@pytest.mark.parametrize("name", ["moe", "gpt2"])
def test_copies_and_reused_weights_change_nothing(name):
    model = swapped(dense(name))
    clones, expected = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], step(model)
    for weight in model.parameters():
        weight.data.mul_(9)  # A copy must not go on measuring these.
    with lpt.reuse_weights(clones[0]):
        assert_same(step(clones[0]), expected)
    assert_same(step(clones[1]), expected)


@pytest.mark.parametrize("name", ["llama", "moe", "gpt2"])
def test_a_graph_that_recomputes_sees_the_packed_values(name):
    torch.compiler.reset()
    blocks = []
    for model in (swapped(dense(name)), as_served(name, "nvfp4")):
        if name == "moe":  # transformers 5.17 cannot compile its grouped products in float32.
            model.set_experts_implementation("batched_mm")
        blocks.append(next(each for path, each in model.named_modules() if path.endswith("mlp")))
    recomputing = torch.compile(
        lambda x: checkpoint(blocks[0], x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    outputs = [forward(randn(1, 8, 128) / 4) for forward in (recomputing, blocks[1])]
    assert relative_error(*outputs) < 1e-5
    gradients = [
        torch.autograd.grad(y, [*block.parameters()], y.detach())
        for y, block in zip(outputs, blocks, strict=True)
    ]
    assert max(map(relative_error, *gradients)) < 1e-5


def test_weights_that_were_rounded_in_a_narrower_dtype_are_refused():
    model = swapped(dense())
    copies = {name: weight.bfloat16() for name, weight in model.named_parameters()}
    torch.func.functional_call(model, copies, TOKENS)
    lpt.quantize_model(copy.deepcopy(model).bfloat16(), "nvfp4")
    assert_refused(model, "nvfp4", "7 like .*trained on torch.bfloat16 copies")


def test_a_reused_weight_follows_those_that_share_its_scale():
    model = swapped(dense())
    with lpt.reuse_weights(model):
        model.model.layers[0].self_attn.k_proj.load_state_dict({"weight": torch.eye(128) * 3})
        assert_same(step(model), step(copy.deepcopy(model)))
        for call in (swapped, lpt.quantize_model):
            with pytest.raises(RuntimeError, match="within reuse_weights"):
                call(model, "nvfp4")


@pytest.mark.parametrize(
    "recipe", [lpt.Recipe(None, "nvfp4", None), "fp8-delayed", "nvfp4"], ids=str
)
@pytest.mark.parametrize(
    "options", [{"skip": "o_proj"}, {"calibration": [TOKENS]}], ids=["skip", "gptq"]
)
def test_packing_leaves_nothing_of_a_recipe(recipe, options):
    warnings.simplefilter("ignore")
    model = lpt.quantize_model(lpt.swap_linear(dense("moe"), recipe=recipe), "mxfp4", **options)
    plain = lpt.quantize_model(dense("moe"), "mxfp4", **options)
    assert_same(model.state_dict().values(), plain.state_dict().values())
    for one, other in zip(model.modules(), plain.modules(), strict=True):
        assert (type(one), vars(one).keys()) == (type(other), vars(other).keys())


def test_packing_that_is_refused_keeps_the_recipe():
    for recipe in (lpt.Recipe(None, "nvfp4", None), "fp8-delayed"):
        model = lpt.swap_linear(dense(), recipe=recipe)
        before = copy.deepcopy(model)
        with pytest.raises(ValueError, match="no batch"):
            lpt.quantize_model(model, "nvfp4", calibration=[])
        assert_same(step(model), step(before))


@pytest.mark.parametrize(
    ("trained", "served", "message"),
    [
        ({}, {"format": "mxfp4"}, "7 like .*trained as nvfp4, but packed as mxfp4"),
        ({}, {"skip": "down_proj"}, "1 like .*rounded in training, but left dense"),
        ({"skip": "o_proj"}, {"overrides": {"o_proj": "nvfp4"}}, "1 like .*not rounded in train"),
        ({}, {"search": True}, "search and calibration choose other codes"),
    ],
)
def test_asking_for_other_weights_than_were_trained_is_warned_of(trained, served, message):
    with pytest.warns(UserWarning, match=message):
        lpt.quantize_model(swapped(dense(), **trained), **{"format": "nvfp4", **served})


def test_layers_that_were_given_the_recipe_one_by_one_are_refused():
    model = dense()
    for module in model.model.layers.modules():
        if type(module) is nn.Linear:
            swapped(module)
    assert_refused(model, "nvfp4", "5 like .*share other scales")
    layer = lpt.Linear(64, 64, recipe=lpt.Recipe(None, "int4-g64-asym", None))
    with pytest.raises(ValueError, match="trained as int4-g64-asym, but packed as"):
        lpt.quantize_model(nn.Sequential(layer), "int4-g64-asym")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reading(nn.Module):
    """It multiplies by the weight of one of three joined layers without calling that."""

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 32) for _ in range(3))
        self.k_proj.weight.data *= 3.3

    def forward(self, x):
        return self.q_proj(x) + x @ self.k_proj.weight.T + self.v_proj(x)


@pytest.mark.parametrize(
    ("build", "x", "skip", "left"),
    [
        (lambda: nn.Sequential(nn.Linear(32, 32), Doubled(32, 32)), randn(3, 32), (), "1.weight"),
        (lambda: nn.Sequential(Reading()), randn(3, 32), (), "0.k_proj.weight"),
        (lambda: dense("mamba"), TOKENS, (), "backbone.layers.0.mixer.dt_proj.weight"),
        (dense, TOKENS, "o_proj", "model.layers.0.self_attn.o_proj.weight"),
    ],
)
def test_weights_that_training_did_not_round_are_served_dense(build, x, skip, left):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model = swapped(build(), skip=skip)
    trained = model(x)[0]
    with pytest.warns(UserWarning, match=f"left dense, as in training.*1 like {left}"):
        lpt.quantize_model(model, "nvfp4")
    assert left in model.left_dense and len(packed_weights(model)) > 0
    assert relative_error(model(x)[0], trained) < 1e-5


def test_a_swap_says_which_weights_it_cannot_round():
    with pytest.warns(UserWarning, match=r"does not round: 1 like 1\.weight \(Doubled"):
        swapped(nn.Sequential(nn.Linear(32, 32), Doubled(32, 32)))
    with pytest.raises(ValueError, match="can round no weight"):
        swapped(nn.Sequential(Doubled(32, 32)))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_experts_treat_an_id_past_the_last_as_the_dense_model_does(implementation):
    if implementation == "eager":
        pytest.importorskip("transformers", minversion="5.27")  # The dense model raises in 5.17.
    outputs = []
    for model in (swapped(dense("moe")), as_served("moe", "nvfp4")):
        model.set_experts_implementation(implementation)
        experts = model.model.layers[0].mlp.experts
        experts._is_expert_parallel = True
        index = torch.tensor([[1, 2], [2, 2], [0, 1]])
        outputs.append(experts(randn(3, 128), index, (index < 2).float()))
    assert_same(*outputs)


def test_another_swap_replaces_the_first():
    model = swapped(lpt.swap_linear(dense(), "mxfp4"))
    assert_same(step(model), step(as_served("llama", "nvfp4")))
    models = [lpt.swap_linear(each, "fp8") for each in (swapped(dense("moe")), dense("moe"))]
    assert_same(*map(step, models))


def test_a_swap_says_what_it_leaves():
    message = r"\d% of the parameters are left dense: 4 like .*c_attn.*Conv1D takes only"
    with pytest.warns(UserWarning, match=message):
        lpt.swap_linear(dense("gpt2"))
    lpt.swap_linear(dense("gpt2"), skip="re:.*(c_attn|c_proj|c_fc)")


@pytest.mark.slow
def test_the_example_trains_under_every_recipe(tmp_path):
    pytest.importorskip("matplotlib")
    output = run_python(ROOT / "examples/train_recipes.py", "--steps=3", cwd=tmp_path)
    losses = [[float(word) for word in line.split()[-3::2]] for line in output.splitlines()[:-1]]
    assert len(losses) == 7 and len({*map(tuple, losses)}) >= 5
    assert all(last < first and last == pytest.approx(losses[0][1], 0.02) for first, last in losses)
    assert (tmp_path / "recipes.png").read_bytes().startswith(b"\x89PNG")
