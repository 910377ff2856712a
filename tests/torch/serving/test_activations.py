"""Packed layers that quantize their inputs too, and the checkpoints that ask for it."""

import copy
import json
import pickle
from unittest import mock

import pytest

import lowprec as lp
from lowprec import checkpoints, cpu

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from architectures import TOKENS, load, write_small_model
from safetensors import torch as safetensors
from torch import nn
from torch_experts import experts_in, routed_input, small_model, with_plain_experts
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec.torch as lpt
from lowprec.torch import inputs
from lowprec.torch.serving import activations

CLASSES = {"llama": "LlamaForCausalLM", "moe": "Qwen3MoeForCausalLM", "oss": "GptOssForCausalLM"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: write_small_model(root / name, kind) for name, kind in CLASSES.items()}


@pytest.fixture
def llama(folders):
    return load(folders["llama"], CLASSES["llama"])[0]


def asked(model):
    return {
        str(module._pack(name).activations)
        for module in model.modules()
        for name in vars(module).get("_packs", ())
    }


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device), use_cache=False).logits.float()


def tensors_in(folder):
    return safetensors.load((folder / "model.safetensors").read_bytes())


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@on_each_device
@pytest.mark.parametrize(
    ("format", "given", "used"),
    [
        ("fp8-row", "dynamic", "fp8-row"),
        ("fp8", "dynamic", "fp8-row"),
        ("fp8-128x128", "dynamic", "fp8-1x128"),
        ("int8-row", "dynamic", "int8-row"),
        ("nvfp4-had16", "dynamic", "nvfp4-had16"),
        ("int4", "fp8", "fp8"),
        ("nf4", lp.Int8(32), "int8-g32"),
    ],
)
def test_a_layer_computes_the_product_of_two_results(format, given, used, device):
    like = {"device": device, "dtype": torch.bfloat16}
    layer = lpt.QuantizedLinear(256, 72, **like, format=format, activations=given)
    weight = layer.weight.quantized
    assert f"activations={used}" in repr(layer)
    for shape in [(256,), (1, 256), (0, 256), (3, 90, 256)]:
        x = randn(*shape, **like).requires_grad_()
        wanted = lp.matmul(lp.quantize(x, used), weight.T, bias=layer.bias)
        for each in (layer, layer, pickle.loads(pickle.dumps(layer))):
            assert_same(y := each(x), wanted)
    gradient = randn(*y.shape, **like, seed=1)
    of_x, of_bias = torch.autograd.grad(layer(x), [x, layer.bias], gradient)
    assert_same(of_x, gradient @ weight)
    assert relative_error(of_bias, gradient.float().sum((0, 1))) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8-row", "fp8-128x128", "int8-row", "mxfp8"])
@pytest.mark.usefixtures("hopper")
def test_a_few_rows_take_no_cast_of_their_own(format, monkeypatch):
    like = {"device": "cuda", "dtype": torch.bfloat16}
    layer = lpt.QuantizedLinear(256, 72, **like, format=format, activations="dynamic")
    monkeypatch.setattr(activations, "_plain_cast", None)
    x, gradient = randn(2, 4, 256, **like).requires_grad_(), randn(2, 4, 72, **like)
    assert_same(torch.autograd.grad(layer(x), x, gradient)[0], gradient @ layer.weight.quantized)
    with pytest.raises(TypeError, match="not callable"):
        layer(randn(9, 256, **like))


def test_what_is_refused_changes_nothing(llama, folders):
    with pytest.raises(ValueError, match=r'"dynamic" goes with int8-row, .* not int4'):
        lpt.quantize_model(llama, "int4", activations="dynamic")
    with pytest.raises(ValueError, match="fp9"):
        lpt.quantize_model(llama, "int4", activations="fp9")
    with pytest.raises(ValueError, match="only beside packed weights"):
        lpt.from_pretrained(folders["llama"], activations="fp8-row")
    assert not asked(llama)
    lpt.quantize_model(llama, "int4", overrides={"down_proj": "fp8-row"}, activations="dynamic")
    assert asked(llama) == {"None", "fp8-row"}


def test_a_layer_that_runs_its_own_code_is_named():
    model = nn.Sequential(nn.Linear(64, 64), type("Own", (nn.Linear,), {})(64, 64))
    with pytest.warns(UserWarning, match="1 layers, such as 1, run their own code"):
        lpt.quantize_model(model, "fp8-row", activations="dynamic")


@on_each_device
@pytest.mark.parametrize("name", ["Qwen3-MoE", "gpt-oss"])
@pytest.mark.parametrize("format", ["fp8-128x128", "int8-row"])
def test_experts_quantize_both_their_inputs(name, format, device, monkeypatch):
    monkeypatch.setattr(inputs, "can_fuse", lambda _: True)
    model = small_model(name).to(device)
    recipe = lpt.Recipe(format.replace("128x", "1x"), format, None)
    plain = experts_in(with_plain_experts(model, recipe))[0]
    layer = experts_in(lpt.quantize_model(model, format, activations="dynamic"))[0]
    tolerance = 0.003 if device == "cpu" else 0.02
    for tokens in (1, 300):
        x, index, weights = routed_input(layer, tokens, device)
        index[0] = 0
        outputs = [each(x, index, weights) for each in (layer, plain)]
        with torch.no_grad():
            assert relative_error(layer(x, index, weights), outputs[1]) < tolerance
        gradients = [torch.autograd.grad(y.sum(), [x, weights]) for y in outputs]
        assert max(map(relative_error, *gradients)) < tolerance


def test_projections_share_one_cast(llama, monkeypatch):
    lpt.quantize_model(llama, "fp8-row", activations="dynamic")
    casts, cast = [], activations._plain_cast
    monkeypatch.setattr(activations, "_plain_cast", lambda *a: casts.append(a) or cast(*a))
    shared = logits(llama)
    assert len(casts) == 2 * 4
    with torch.inference_mode():  # Where no version would show a write.
        assert_same(logits(llama), shared)
    assert len(casts) == 2 * (4 + 7)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_changed_input_is_cast_again(llama, mode):
    mlp = lpt.quantize_model(llama, "fp8-row", activations="dynamic").model.layers[0].mlp
    with mode():
        x = randn(5, 128, dtype=torch.bfloat16)
        wanted = mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x * 2))
        mlp.up_proj.register_forward_pre_hook(lambda _, arguments: arguments[0].mul_(2))
        assert_same(mlp(x), wanted)
        with pytest.raises(ValueError, match="a is"):
            mlp(x[:, :64])
        assert not activations._scope.is_open and activations._scope.last is None
        interrupting = mock.patch.object(mlp, "forward", side_effect=KeyboardInterrupt)
        with interrupting, pytest.raises(KeyboardInterrupt):
            mlp(x)
        first = mlp.gate_proj(x)
        x.data.mul_(2)
        assert_same(mlp.gate_proj(x), 2 * first)


def test_a_weight_that_transformers_splits_keeps_its_activations(tmp_path):
    dense = write_small_model(tmp_path / "dense", "NomicBertForMaskedLM")
    model = lpt.from_pretrained(dense, "int8-row", activations="dynamic")
    lpt.save_pretrained(model, tmp_path / "packed", target="lowprec")
    assert asked(lpt.from_pretrained(tmp_path / "packed")) == {"int8-row (where faster)"}


class Block(nn.Module):
    def __init__(self, activation, norm):
        super().__init__()
        self.norm, self.activation = norm(128), activation
        self.norm.weight.data.uniform_(0.5, 2)
        self.left, self.up, self.down = (nn.Linear(128, 128) for _ in range(3))

    def forward(self, x, residual):
        normed = self.norm(x := x + residual)
        return x + self.down(self.activation(self.left(normed)) * self.up(normed))


def casts_when_compiled(function, *arguments, monkeypatch):
    """Its result, and the step and the count of tensors of each cast."""
    monkeypatch.setattr(inputs, "can_fuse", lambda _: True)
    with torch.no_grad(), torch._inductor.config.patch(force_disable_caches=True):
        compiled = torch.compile(function, fullgraph=True)
        for x in arguments:
            torch._dynamo.mark_dynamic(x, 1)
        compiled(*arguments)
        with torch.profiler.profile() as profile:
            result = compiled(*arguments)
    steps, quantize = [], lp.fused._Wanted.run

    def record(self, framework, x, view, format, fused):
        steps.append((fused.signature[0][0], 1 + len(fused.inputs)))
        return quantize(self, framework, x, view, format, fused)

    monkeypatch.setattr(lp.fused._Wanted, "run", record)
    with torch.no_grad():
        compiled(*arguments)
    return result, steps, sum(event.name == "lowprec::cast_input" for event in profile.events())


@on_each_device
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:dynamo_pgo")
@pytest.mark.parametrize(
    ("activation", "norm", "dtype", "steps"),
    [
        (nn.SiLU(), "llama", torch.bfloat16, [("rms_norm", 3), ("silu", 2)]),
        (nn.GELU(), "torch", torch.float32, [("rms_norm", 3), ("gelu", 2)]),
        (nn.GELU("tanh"), "gemma", torch.float16, [("rms_norm", 2), ("gelu_tanh", 2)]),
        (nn.Sigmoid(), "layer", torch.bfloat16, []),
    ],
)
def test_a_graph_fuses_what_is_in_front(
    activation, norm, dtype, steps, device, monkeypatch, fresh_compiler
):
    norms = {
        "llama": transformers.models.llama.modeling_llama.LlamaRMSNorm,
        "gemma": transformers.models.gemma.modeling_gemma.GemmaRMSNorm,
        "torch": nn.RMSNorm,
        "layer": nn.LayerNorm,
    }
    torch.manual_seed(0)
    block = Block(activation, norms[norm]).to(device, dtype)
    lpt.quantize_model(block, "int8-row", activations="dynamic")
    arguments = [randn(2, 9, 128, device=device, dtype=dtype, seed=seed) / 8 for seed in (0, 1)]
    got, fused, casts = casts_when_compiled(block, *arguments, monkeypatch=monkeypatch)
    assert (fused, casts) == (steps, 2)
    assert relative_error(got, block(*arguments)) < 0.02


@pytest.mark.slow
def test_layers_share_one_graph_and_keep_their_gradient(llama, fresh_compiler):
    lpt.quantize_model(llama.float(), "int8-row", activations="dynamic")
    compiled, graphs = copy.deepcopy(llama), []

    def backend(graph, arguments):
        return graphs.append(graph) or torch._dynamo.lookup_backend("aot_eager")(graph, arguments)

    for layer in compiled.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    for model in (llama, compiled):
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    assert len(graphs) == 1
    assert relative_error(*(m.get_input_embeddings().weight.grad for m in (compiled, llama))) < 0.01
    layer, x = llama.model.layers[0].mlp, randn(4, 128)
    assert_same(torch.export.export(layer, (x,)).module()(x), layer(x))


@on_each_device
@pytest.mark.parametrize(
    ("name", "format", "target", "used"),
    [
        ("llama", "fp8-row", None, "fp8-row"),
        ("llama", "fp8", None, "fp8-row"),
        ("llama", "int8-row", None, "int8-row"),
        ("llama", "mxfp8", None, "mxfp8"),
        ("moe", "fp8-128x128", "hf-fp8", "fp8-1x128"),
        ("moe", "int8-row", None, "int8-row"),
    ],
)
def test_a_w8a8_checkpoint_runs_and_saves_as_one(
    folders, tmp_path, name, format, target, used, device
):
    source, saved = tmp_path / "source", tmp_path / "saved"
    options = {"target": target, "loader": "vllm"}
    checkpoints.convert(folders[name], source, format, activations="dynamic", **options)
    model, forced, plain = (
        lpt.from_pretrained(source, activations=own, device_map=device)
        for own in (None, "dynamic", "none")
    )
    assert asked(model) == {f"{used} (where faster)"}
    assert 0 < relative_error(logits(forced), logits(plain)) < 0.3
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("which products are faster is known for Hopper")
    is_faster = device == "cuda" and used != "mxfp8"
    assert_same(logits(model), logits(forced if is_faster else plain))
    packed = lpt.from_pretrained(folders[name], format, activations="dynamic", device_map=device)
    assert_same(logits(packed), logits(forced))
    for each in (model, packed):
        lpt.save_pretrained(each, saved, **options | {"target": target or "compressed-tensors"})
        assert settings_in(saved) == settings_in(source)
    if not target:
        lpt.save_pretrained(plain, saved, loader="vllm")
        assert "input_activations" not in json.dumps(settings_in(saved))
    assert asked(lpt.from_pretrained(source, "int4")) == {"None"}


@pytest.mark.parametrize(
    ("name", "format", "given", "target", "loaded"),
    [
        ("llama", "int4", "fp8-row", "compressed-tensors", "fp8-row (where faster)"),
        (
            "llama",
            "int8",
            "int8-row-asym-zp",
            "compressed-tensors",
            "int8-row-asym-zp (where faster)",
        ),
        ("llama", "mxfp4", "dynamic", "compressed-tensors", "mxfp4 (never)"),
        ("llama", "nvfp4", "dynamic", "lowprec", "nvfp4 (never)"),
        ("oss", "mxfp4", "fp8-1x128-pow2", "lowprec", "fp8-1x128-pow2 (where faster)"),
    ],
)
def test_saving_writes_what_was_asked_for(folders, tmp_path, name, format, given, target, loaded):
    model = lpt.from_pretrained(folders[name], format, activations=given)
    if target == "lowprec":
        with pytest.raises(ValueError, match='use target="lowprec"'):
            lpt.save_pretrained(model, tmp_path)
        assert not list(tmp_path.iterdir())
    lpt.save_pretrained(model, tmp_path, target=target)
    assert asked(lpt.from_pretrained(tmp_path)) == {loaded}
    assert_same(logits(lpt.from_pretrained(tmp_path, activations=given)), logits(model))


def test_a_cpu_quantizes_int8_activations_for_4_bit_weights(folders, tmp_path):
    forced = lpt.from_pretrained(folders["llama"], "int4", activations="int8-row")
    lpt.save_pretrained(forced, tmp_path)
    is_same = torch.equal(logits(lpt.from_pretrained(tmp_path)), logits(forced))
    assert is_same == (cpu.why_not_compiled() is None)


@pytest.mark.parametrize(
    ("name", "format", "leaf", "inputs", "loaded"),
    [
        ("llama", "fp8", "input_scale", {"num_bits": 8, "type": "float"}, "fp8"),
        ("llama", "int8-row", "input_scale", {"num_bits": 8, "type": "int"}, "int8-tensor"),
        ("moe", "nvfp4", "input_global_scale", None, "nvfp4"),
    ],
)
def test_calibrated_activations_are_not_used_but_are_saved(
    folders, tmp_path, name, format, leaf, inputs, loaded
):
    source, saved, own = (tmp_path / each for each in "abc")
    activations = "dynamic" if inputs else None
    checkpoints.convert(folders[name], source, format, activations=activations, loader="vllm")
    config, tensors = json.loads((source / "config.json").read_text()), tensors_in(source)
    for group in config["quantization_config"]["config_groups"].values():
        static = inputs and inputs | {"symmetric": True, "strategy": "tensor", "dynamic": False}
        group["input_activations"] = static or group["weights"] | {"dynamic": "local"}
    for key in [key for key in tensors if key.endswith("weight_scale")]:
        tensors[key.replace("weight_scale", leaf)] = torch.tensor(
            [len(key.replace("gate", "up")) / 7]
        )
    (source / "config.json").write_text(json.dumps(config))
    safetensors.save_file(tensors, source / "model.safetensors")
    with pytest.warns(UserWarning, match="calibration tensors"):
        model, plain = (lpt.from_pretrained(source, activations=each) for each in (None, "none"))
    assert asked(model) == {f"{loaded} (calibrated)"}
    assert_same(logits(model), logits(plain))
    lpt.save_pretrained(model, own, target="lowprec")
    lpt.save_pretrained(lpt.from_pretrained(own), saved, loader="vllm")
    assert settings_in(saved) == settings_in(source)
    wanted = {key: value.item() for key, value in tensors.items() if key.endswith(leaf)}
    assert {k: v.item() for k, v in tensors_in(saved).items() if k.endswith(leaf)} == wanted
