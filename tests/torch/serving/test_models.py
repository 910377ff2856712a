"""`quantize_model`, `from_pretrained` and `save_pretrained`."""

import copy
import gc
import json
import pickle
import weakref

import pytest
from checkpoint_helpers import DOWN, Q, contents, llama_tensors, write_llama

import lowprec as lp
from lowprec import checkpoints

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from architectures import TOKENS, load, write_small_model, write_tokenizer
from processes import ROOT, run_python
from torch import nn
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec.torch as lpt
from lowprec.torch.serving.kinds import Place


def formats_of(model):
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, lpt.QuantizedLinear))
    return {
        name.removeprefix("model.layers."): str(m.weight.quantized.format) for name, m in layers
    }


def test_skip_and_overrides_are_those_of_convert(dense):
    model = dense().bfloat16()
    overrides = {"down_proj": "int8", "lm_head": "fp8-row", "o_proj": "bf16"}
    assert (
        lpt.quantize_model(model, "int4", skip=["layers.0", "k_proj"], overrides=overrides) is model
    )
    assert formats_of(model) == {
        "1.mlp.gate_proj": "int4-bf16",
        "1.mlp.up_proj": "int4-bf16",
        "1.mlp.down_proj": "int8-bf16",
        "lm_head": "fp8-row",
    }
    left = model.left_dense
    assert left["model.embed_tokens.weight"] == "embedding" and left[DOWN] == "skip layers.0"
    assert "fuses it" in left["model.layers.1.self_attn.q_proj.weight"]


def test_what_is_left_by_surprise_is_warned_of(dense):
    with pytest.warns(UserWarning, match="skip dwon_proj matches no tensor"):
        lpt.quantize_model(dense(), "int8", skip="dwon_proj")
    with pytest.warns(UserWarning, match=r"left dense: 1 like 1\.weight \(not a matrix\)"):
        lpt.quantize_model(nn.Sequential(nn.Linear(8, 8), nn.Conv2d(8, 8, 3)), "int8")
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match=r"nothing is quantized.*tied"):
        lpt.quantize_model(model, "int8")


def test_dense_weights_are_freed_as_it_goes(dense, monkeypatch):
    model, alive, quantize = dense(), [], lp.ops.quantize
    weights = [weakref.ref(m.weight) for m in model.model.layers.modules() if type(m) is nn.Linear]

    def counting(*arguments, **options):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize(*arguments, **options)

    monkeypatch.setattr(lp.ops, "quantize", counting)
    lpt.quantize_model(model, "nvfp4")
    assert alive == list(range(14, 0, -1))


def test_loading_holds_few_dense_weights_at_once(folders, monkeypatch):
    counts, quantize = [], lp.ops.quantize

    def counting(*arguments, **options):
        found = [o for o in gc.get_objects() if type(o) is nn.Parameter and not o.is_meta]
        counts.append(sum(o.shape in [(128, 128), (256, 128), (128, 256)] for o in found))
        return quantize(*arguments, **options)

    gc.collect()
    counting(torch.ones(1), "int8")
    monkeypatch.setattr(lp.ops, "quantize", counting)
    lpt.from_pretrained(folders["llama"], "nvfp4")
    assert len(counts) == 15 and max(counts[1:]) - counts[0] == 3  # q, k and v share a scale.


def test_bad_input_is_named_and_changes_nothing(dense):
    model = dense()
    for arguments, error, text in [
        ({"format": "int9"}, ValueError, "int9"),
        ({"format": "fp8", "search": True}, ValueError, "has none"),
        ({"overrides": ["mlp"]}, TypeError, "overrides is"),
        ({"calibration": TOKENS}, TypeError, "list of batches"),
        ({"calibration": ["text"]}, TypeError, "batch of calibration is of type str"),
        ({"calibration": []}, ValueError, "no batch"),
        ({"calibration": [TOKENS, TOKENS + 1000]}, IndexError, "out of range"),
    ]:
        with pytest.raises(error, match=text):
            lpt.quantize_model(model, **{"format": "int4"} | arguments)
    model.model.layers[1].mlp.down_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj\.weight holds NaN"):
        lpt.quantize_model(model, "int4")
    assert not formats_of(model)
    with pytest.raises(TypeError, match=r"nn.Module"):
        lpt.quantize_model({}, "int4")


def test_a_packed_model_keeps_its_codes_or_is_rounded_again(dense):
    model = lpt.quantize_model(dense(), "nvfp4", search=True)
    before = copy.deepcopy(model.state_dict())
    assert_same(lpt.quantize_model(model, "nvfp4").state_dict().values(), before.values())
    wanted = model(TOKENS).logits
    lpt.quantize_model(model, "int8-row")
    assert set(formats_of(model).values()) == {"int8-row"}
    assert 0 < relative_error(model(TOKENS).logits, wanted) < 0.05


@on_each_device
@pytest.mark.parametrize(
    ("name", "format"), [("llama", "nvfp4"), ("gpt2", "int3"), ("moe", "int3"), ("llama4", "nvfp4")]
)
def test_calibration_beats_searching(name, format, device, dense):
    tokens = torch.randint(96, (12, 64), generator=torch.Generator().manual_seed(0)) // 8
    batches = [tokens[:4], (tokens[4:8],), {"input_ids": tokens[8:]}]
    model, tokens = dense(name).to(device), tokens.to(device)
    searched = lpt.quantize_model(copy.deepcopy(model), format, search=True)
    with torch.no_grad():
        wanted = model(tokens).logits
    with pytest.warns(UserWarning, match=r"only .* tokens"):
        lpt.quantize_model(model.train(), format, calibration=iter(batches))
    assert model.training and model.state_dict().keys() == searched.state_dict().keys()
    with torch.no_grad():
        errors = [relative_error(each.eval()(tokens).logits, wanted) for each in (model, searched)]
    assert errors[0] < 0.8 * errors[1]


def test_calibrating_a_plain_network_is_gptq_on_the_dense_inputs():
    torch.manual_seed(0)
    model = nn.ModuleDict({"used": nn.Linear(32, 16), "unused": nn.Linear(32, 16)})
    model.forward = lambda x: model.used(x)
    x, weight = torch.randn(4096, 4) @ torch.randn(4, 32), model.used.weight.detach().clone()
    with pytest.warns(
        UserWarning, match="no token was seen to reach 1 of 2 matrices, such as unused"
    ):
        lpt.quantize_model(model, "int4-g32", calibration=[x])
    errors = [
        (x @ (w - weight).T).norm()
        for w in (model.used.weight, lp.fake_quantize(weight, "int4-g32"))
    ]
    assert errors[0] < errors[1] / 2 and isinstance(model.unused, lpt.QuantizedLinear)


@on_each_device
@pytest.mark.parametrize("name", ["moe", "oss", "llama4"])
def test_experts_compile_whole_and_pass_gradients(name, device, dense):
    torch.compiler.reset()
    model = dense(name).to(device)
    packed = pickle.loads(pickle.dumps(lpt.quantize_model(copy.deepcopy(model), "mxfp4")))
    for path, module in packed.named_modules():
        for leaf, weight in getattr(module, "packed_weights", dict)().items():
            getattr(model.get_submodule(path), leaf).data.copy_(weight)
    blocks = [
        getattr(m.model.layers[1], "feed_forward" if name == "llama4" else "mlp")
        for m in (model, packed)
    ]
    blocks.append(torch.compile(blocks[1], fullgraph=True, backend="aot_eager"))
    x, results = torch.randn(1, 5, 128, device=device, requires_grad=True), []
    for block in blocks:
        y = y[0] if isinstance(y := block(x), tuple) else y
        results.append([y, *torch.autograd.grad(y.square().sum(), x)])
    assert all(max(map(relative_error, each, results[0])) < 1e-5 for each in results[1:])


@on_each_device
@pytest.mark.parametrize("name", ["moe", "oss", "normed", "partly"])
def test_an_expert_that_does_not_exist_adds_nothing(name, device, dense):
    torch.compiler.reset()
    model = lpt.quantize_model(dense("oss" if name == "oss" else "moe").to(device), "mxfp4")
    experts = model.model.layers[0].mlp.experts
    if name == "oss":
        for bias in (experts.gate_up_proj_bias, experts.down_proj_bias):
            bias.data.fill_(1)
    elif name == "normed":
        experts.has_post_expert_norm = True
        experts._apply_post_expert_norm = lambda y, ids: y / y.norm(dim=1, keepdim=True) + 1
    elif name == "partly":
        weight, experts = experts.down_proj, dense("moe").to(device).model.layers[0].mlp.experts
        Place(experts, "down_proj").pack(weight)
    x = randn(4, 128, device=device) / 8
    index = torch.tensor([[1, -1], [-1, -1], [6, 0], [-(2**63), 99]], device=device)
    is_real = (index >= 0) & (index < 6)
    wanted = experts(x, index * is_real, is_real.float())
    weights = torch.where(is_real, 1, torch.tensor([torch.nan, torch.inf], device=device))
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for run in [experts] if name == "partly" else [experts, compiled]:
        y = run(x, index, weights)
        assert relative_error(y, wanted) < 1e-5 and not y[1::2].any()


@pytest.mark.parametrize("name", ["gpt2", "moe", "oss", "llama4"])
def test_dense_weights_are_never_dropped_by_loading(name, dense):
    model = lpt.quantize_model(dense(name), "mxfp4")
    with pytest.raises(RuntimeError) as caught:
        model.load_state_dict(dense(name).state_dict(), strict=False)
    for path, module in model.named_modules():
        for leaf in getattr(module, "packed_weights", dict)():
            assert f"{path}.{leaf} is packed" in str(caught.value)
    model.load_state_dict(copy.deepcopy(model.state_dict()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "moe"])
def test_generating_in_cuda_graphs_gives_the_eager_tokens(name, folders):
    torch.compiler.reset()
    model = lpt.from_pretrained(folders[name], "int4", device_map="cuda", dtype=torch.float32)
    options = {
        "cache_implementation": "static",
        "compile_config": transformers.CompileConfig(fullgraph=True),
    }
    got, wanted = (
        model.generate(TOKENS.cuda(), max_new_tokens=12, **each) for each in (options, {})
    )
    assert hasattr(model, "_compiled_call") and torch.equal(got, wanted)


def test_a_dense_override_unpacks_on_the_way_in(folders, tmp_path):
    checkpoints.convert(folders["llama"], tmp_path, "nvfp4", device="cpu")
    model = lpt.from_pretrained(tmp_path, "int8", overrides={"down_proj": "bf16"})
    assert model.left_dense[DOWN] == "override" and len(formats_of(model)) == 12
    with pytest.raises(ValueError, match="is packed, and cannot be made bfloat16"):
        lpt.quantize_model(model, "bf16")


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "Qwen3VLMoeForConditionalGeneration"])
def test_a_wrapped_model_is_saved_as_itself(kind, tmp_path):
    model = lpt.from_pretrained(write_small_model(tmp_path / "in", kind), "mxfp4")
    lpt.save_pretrained(torch.compile(nn.DataParallel(model)), tmp_path / "out", target="lowprec")
    again = lpt.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)


def test_options_reach_transformers(folders, tmp_path):
    checkpoints.convert(folders["llama"], tmp_path / "hub" / "inner", "int8", device="cpu")
    (tmp_path / "hub/inner/generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    model = lpt.from_pretrained(
        tmp_path / "hub",
        subfolder="inner",
        dtype=torch.float16,
        attn_implementation="eager",
        rms_norm_eps=0.5,
    )
    assert model.dtype == model.model.layers[0].mlp.up_proj.weight.dtype == torch.float16
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    assert model.generate(TOKENS).shape[1] == TOKENS.shape[1] + 3
    assert copy.deepcopy(model).float().dtype == torch.float32
    for options, text in [({"skip": "mlp"}, "need a format"), ({"variant": "x"}, "variant cannot")]:
        with pytest.raises(ValueError, match=text):
            lpt.from_pretrained(folders["llama"], **options)


def test_a_given_config_may_have_its_quantization_under_text_config(tmp_path):
    source = write_small_model(tmp_path / "in", "LlavaForConditionalGeneration")
    checkpoints.convert(source, tmp_path / "out", "int8", device="cpu")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    config.text_config.quantization_config = vars(config).pop("quantization_config")
    given, own = (lpt.from_pretrained(tmp_path / "out", **o) for o in ({"config": config}, {}))
    torch.testing.assert_close(given.state_dict(), own.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_does_not_fit_is_refused_by_name(tmp_path):
    short = write_llama(tmp_path / "short", **{Q: llama_tensors()[Q][:64]})
    with pytest.raises(ValueError, match=r"q_proj.weight is \(64, 128\) in the checkpoint"):
        lpt.from_pretrained(short, "int4")
    (short / "config.json").unlink()
    with pytest.raises(ValueError, match=r"has no config.json"):
        lpt.from_pretrained(short)


@pytest.mark.parametrize(
    ("name", "format", "cause"),
    [
        ("llama", "nf4", "cannot hold nf4"),
        ("llama", "int4-g96", "blocks must be whole"),
        ("gpt2", "int8", r"packed \(Conv1D weight\)"),
        ("oss", "int8", r"packed \(fused experts\)"),
    ],
)
def test_saving_never_rounds_again(name, format, cause, dense, tmp_path):
    model = lpt.quantize_model(dense(name), format)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match=f'{cause}; use target="lowprec"'):
        lpt.save_pretrained(model, tmp_path)
    assert contents(tmp_path) == {"tokenizer.json": b"{}"}
    for _ in range(2):
        lpt.save_pretrained(model, tmp_path, target="lowprec", max_shard_size="200KB")
    assert (tmp_path / "tokenizer.json").exists()
    torch.testing.assert_close(
        lpt.from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0
    )


def test_scales_in_another_dtype_than_the_models_are_not_rounded_to_it(dense, tmp_path):
    model = lpt.quantize_model(dense(), "int4").bfloat16()
    with pytest.raises(ValueError, match=r"but the target needs int4.*bf16"):
        lpt.save_pretrained(model, tmp_path)


def test_weights_that_rwkv_has_rescaled_are_not_saved(tmp_path):
    folder = write_small_model(tmp_path / "in", "RwkvForCausalLM", rescale_every=1)
    model = load(folder, "RwkvForCausalLM")[0]
    model(TOKENS)
    with pytest.raises(ValueError, match="rescale_every=0"):
        lpt.save_pretrained(lpt.quantize_model(model, "int8"), tmp_path / "out")
    model = lpt.from_pretrained(folder, "int8", rescale_every=0)
    wanted = model(TOKENS).logits
    lpt.save_pretrained(model, tmp_path / "out")
    assert_same(lpt.from_pretrained(tmp_path / "out")(TOKENS).logits, wanted)


def test_without_transformers_it_says_what_to_install(tmp_path):
    code = f"""
import sys, torch; sys.modules["transformers"] = None
import lowprec.torch as lpt
model = lpt.quantize_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), "int8")
lpt.save_pretrained(model, {str(tmp_path)!r}, target="lowprec")
try: lpt.from_pretrained("any")
except ImportError as error: print(error)"""
    assert 'pip install "transformers' in run_python("-c", code)
    assert str(checkpoints.load(tmp_path)["0.weight"].format).startswith("int8")


@pytest.mark.slow
def test_the_example_generates(folders):
    folder = write_tokenizer(folders["llama"])
    output = run_python(ROOT / "examples/generate.py", "w5 w6", "--model", folder, "--tokens", 4)
    assert output.startswith("w") and "tokens a second" in output
