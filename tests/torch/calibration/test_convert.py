"""`convert --calibrate`."""

import json
import shutil
import threading
import weakref

import numpy as np
import pytest
from checkpoint_helpers import (
    contents,
    fatal_warnings,
    read_config,
    read_model,
    refusal,
    report,
    run_after,
    write_llama,
    write_model,
)
from checks import assert_same_fields

import lowprec as lp
from lowprec import checkpoints, ops

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from architectures import distance, load, logits, write_small_model, write_tokenizer

from lowprec.torch.calibration import skeleton, tokens
from lowprec.torch.calibration.inputs import Inputs

pytestmark = pytest.mark.filterwarnings("ignore")

LLAMA = "LlamaForCausalLM"
# With the token that starts each, these fill four windows and part of a fifth.
WORDS = np.random.default_rng(0).integers(2, 96, 2100)
WINDOWS = [torch.tensor([[1, *WORDS[at : at + 511]]]) for at in range(0, len(WORDS), 511)]
LAST = "model.layers.1.mlp.down_proj"


def write_words(path, words):
    path.write_text(" ".join(f"w{word}" for word in words))
    return path


def small_model(folder, class_name, **changes):
    return write_tokenizer(write_small_model(folder, class_name, **changes))


def edited(source, folder, change):
    """A copy, with the tensors that `change` makes of the model's."""
    return write_tokenizer(write_model(folder, change(read_model(source)), read_config(source)))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_words(tmp_path_factory.mktemp("text") / "words.txt", WORDS)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("llama"), LLAMA, tie_word_embeddings=True)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hessians(monkeypatch):
    """What `gptq` is given, by the bytes of a weight's first row."""
    found, gptq = {}, ops.gptq

    def recording(w, format, hessian, **options):
        found[w[0].astype(np.float32).tobytes()] = torch.tensor(hessian)
        return gptq(w, format, hessian, **options)

    monkeypatch.setattr(ops, "gptq", recording)
    return found


def arguments_of_modules(folder, class_name, is_wanted):
    """Those of each call, when the whole model runs on one window after another."""
    model, found = load(folder, class_name)[0].float(), {}
    for name, module in model.named_modules():
        if is_wanted(name):
            calls = found[module] = []
            module.register_forward_pre_hook(lambda _, given, calls=calls: calls.append(given))
    with torch.no_grad():
        for window in WINDOWS:
            model(window)
    return {
        module: [torch.cat([x.flatten(0, -2) for x in each]) for each in zip(*calls, strict=True)]
        for module, calls in found.items()
    }


def assert_hessian_is_of(hessians, weight, x):
    inputs = Inputs()
    inputs.add(x)
    got = hessians.pop(weight[0].detach().numpy().tobytes())
    assert distance(got.numpy(), inputs.hessian().detach().numpy()) < 2e-3


def test_each_weight_is_rounded_for_its_inputs_in_the_whole_model(llama, text, out, hessians):
    written = checkpoints.convert(llama, out, "mxfp4", calibrate=text, device="cpu")
    assert written["rounding"] == "calibrated" and written["warnings"] == []
    assert written["calibration_tokens"] == sum(window.numel() for window in WINDOWS)
    linears = arguments_of_modules(llama, LLAMA, lambda name: name.endswith("_proj"))
    for module, (x,) in linears.items():
        assert_hessian_is_of(hessians, module.weight, x)
    assert len(linears) == 14 and not hessians


@pytest.mark.parametrize(
    ("class_name", "fused"), [("MixtralForCausalLM", False), ("Qwen3MoeForCausalLM", True)]
)
def test_each_expert_is_rounded_for_its_own_tokens(
    text, tmp_path, out, hessians, class_name, fused
):
    source = small_model(tmp_path / "in", class_name, fused=fused, num_experts_per_tok=1)
    report("convert", source, out, "--format", "mxfp4", "--calibrate", text, "--skip", "self_attn")
    layers = arguments_of_modules(source, class_name, lambda name: name.endswith(".experts"))
    for experts, (x, routes, _) in layers.items():
        for index, (gate_up, down) in enumerate(
            zip(experts.gate_up_proj, experts.down_proj, strict=True)
        ):
            own, (gate, up) = x[routes[:, 0] == index], gate_up.chunk(2)
            assert_hessian_is_of(hessians, gate, own)
            assert_hessian_is_of(hessians, up, own)
            assert_hessian_is_of(hessians, down, experts.act_fn(own @ gate.T) * (own @ up.T))
    assert len(layers) == 2 and not hessians


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        (LLAMA, "int4-g32-asym --override lm_head=int4-g32-asym"),
        (LLAMA, "fp8"),
        (LLAMA, "nvfp4-had16 --target lowprec"),
        ("GptOssForCausalLM", "mxfp4"),
        ("GptOssForCausalLM", "nvfp4-16x16 --target lowprec"),
        ("Llama4ForCausalLM", "int4"),
        ("GPTNeoXForCausalLM", "int4 --max-shard-size 20KB"),
        ("BertForMaskedLM", "int4"),
        ("RwkvForCausalLM", "int4"),
        ("T5ForConditionalGeneration", "int4 --max-shard-size 50KB"),
    ],
)
def test_calibrating_changes_only_the_rounding_and_gains(tmp_path, class_name, options):
    source = small_model(tmp_path / "in", class_name)
    text = write_words(tmp_path / "text", [*range(10, 34)] * 20)  # What `logits` runs it on.
    errors, layouts = [], []
    for name, more in {"nearest": [], "calibrated": ["--calibrate", text]}.items():
        written = report("convert", source, tmp_path / name, "--format", *options.split(), *more)
        assert not [each for each in written["warnings"] if "no token" in each]
        shapes = {name: (x.shape, x.dtype) for name, x in read_model(tmp_path / name).items()}
        layouts.append((shapes, read_config(tmp_path / name)))
        report("convert", tmp_path / name, tmp_path / "dense", "--format", "bf16", "--force")
        errors.append(
            distance(*(logits(each, class_name) for each in (tmp_path / "dense", source)))
        )
    assert layouts[0] == layouts[1]
    assert errors[1] < 0.8 * errors[0]


def test_one_block_is_held_at_a_time(llama, text, out, monkeypatch):
    loaded, most_layers, load_weights = {}, [], skeleton.Skeleton._load

    def recording(self, names):
        load_weights(self, names)
        for name in set(names) & set(self.parameters):
            loaded[name] = weakref.ref(self.model.get_parameter(name).untyped_storage())
        alive = {name for name, storage in loaded.items() if storage() and "norm" not in name}
        most_layers.append(len({tuple(name.split(".")[:3]) for name in alive}))

    monkeypatch.setattr(skeleton.Skeleton, "_load", recording)
    report("convert", llama, out, "--format", "mxfp4", "--calibrate", text)
    assert max(most_layers) == 1 and f"{LAST}.weight" in loaded


def test_experts_that_saw_few_tokens_or_none_are_named(tmp_path, out):
    settings = {"num_experts": 8, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    source = small_model(tmp_path / "in", "Qwen3MoeForCausalLM", **settings)
    text = write_words(tmp_path / "text", WORDS[:4])
    options = ["--format", "nvfp4", "--for", "vllm"]
    written = report(
        "convert", source, out, *options, "--activations", "dynamic", "--calibrate", text
    )
    assert any("has only 5 tokens" in each for each in written["warnings"])
    assert any("saw fewer tokens than they have inputs" in each for each in written["notes"])
    (warning,) = [each for each in written["warnings"] if "get only --search" in each]
    report("convert", source, tmp_path / "searched", *options, "--search")
    got, searched = read_model(out), read_model(tmp_path / "searched")
    packed = [name for name in got if name.endswith("_packed")]
    same = [name for name in packed if np.array_equal(got[name], searched[name])]
    assert 9 <= len(same) <= 21 and f"reach {len(same)} of {len(packed)} matrices" in warning
    for projection in ("up_proj", "down_proj"):
        names = (
            f"model.layers.0.mlp.experts.{n}.{projection}.input_global_scale" for n in range(8)
        )
        (scale,) = {got[name].item() for name in names}
        assert 1 < scale < 1e5


def test_activation_scales_come_from_the_largest_inputs(llama, text, out):
    options = ["--format", "nvfp4", "--activations", "dynamic", "--calibrate", text]
    assert report("convert", llama, out, *options)["warnings"] == []
    tensors = read_model(out)
    ((x,),) = arguments_of_modules(llama, LLAMA, LAST.__eq__).values()
    wanted = np.float32([6 * 448 / x.abs().max()])
    np.testing.assert_allclose(tensors[f"{LAST}.input_global_scale"], wanted, 1e-2, strict=True)
    for field in ("input_global_scale", "weight_global_scale"):
        joined = (tensors[f"model.layers.1.self_attn.{x}_proj.{field}"].item() for x in "qkv")
        assert len(set(joined)) == 1

    schemes = pytest.importorskip("compressed_tensors.quantization")
    (group,) = read_config(out)["quantization_config"]["config_groups"].values()
    got, preset = schemes.QuantizationScheme(**group), schemes.preset_name_to_scheme("NVFP4", [])
    for key in (
        "num_bits",
        "type",
        "strategy",
        "group_size",
        "dynamic",
        "symmetric",
        "scale_dtype",
    ):
        assert getattr(got.input_activations, key) == getattr(preset.input_activations, key)
    model, strays = load(out, LLAMA)
    assert not strays
    assert model.get_submodule(LAST).input_global_scale == tensors[f"{LAST}.input_global_scale"][0]
    assert 0 < distance(logits(out, LLAMA), logits(llama, LLAMA)) < 0.7


def test_activation_scales_that_transformers_ignores_are_warned_of(text, tmp_path, out):
    pytest.importorskip("transformers", minversion="5.27")  # As verify needs.
    pytest.importorskip("compressed_tensors")
    source = small_model(tmp_path / "in", "BertForMaskedLM")
    options = ["--format", "nvfp4", "--activations", "dynamic", "--calibrate", text]
    (warning,) = report("convert", source, out, *options)["warnings"]
    assert "transformers rounds no activations of this model" in warning
    (warning,) = report("verify", source, out, "--text", text)["warnings"]
    assert "ignores activation scales" in warning


@pytest.mark.parametrize(
    ("class_name", "format"),
    [(LLAMA, "int4-g32"), (LLAMA, "int8-row"), ("Qwen3MoeForCausalLM", "int4-g32")],
)
def test_transformers_takes_negative_scales(tmp_path, out, class_name, format):
    pytest.importorskip("compressed_tensors")
    source = write_small_model(tmp_path / "in", class_name)
    assert not fatal_warnings(report("convert", source, out, "--format", format, "--search"), "tr")
    scales = [x for name, x in read_model(out).items() if name.endswith("_scale")]
    assert scales and all((x < 0).any() for x in scales)
    report("convert", out, tmp_path / "dense", "--format", "bf16")
    np.testing.assert_array_equal(logits(out, class_name), logits(tmp_path / "dense", class_name))


def test_a_quantized_model_is_run_dequantized(llama, text, tmp_path):
    report("convert", llama, tmp_path / "fp8", "--format", "fp8-row-pow2")
    report("convert", tmp_path / "fp8", tmp_path / "dense", "--format", "bf16")
    for name in ("fp8", "dense"):
        options = ["--format", "mxfp4", "--calibrate", text]
        report("convert", tmp_path / name, tmp_path / f"from-{name}", *options)
    assert contents(tmp_path / "from-fp8") == contents(tmp_path / "from-dense")


def test_a_model_whose_codes_are_all_kept_is_not_run(llama, text, tmp_path, out):
    def rounding(source, *options):
        options = ["--format", "nvfp4", "--calibrate", text, "--force", *options]
        return report("convert", source, out, *options)["rounding"]

    report("convert", llama, source := tmp_path / "in", "--format", "nvfp4")
    assert rounding(source) == "nearest"
    assert contents(out)["model.safetensors"] == contents(source)["model.safetensors"]
    assert rounding(source, "--activations", "dynamic", "--dry-run") == "calibrated"
    name = "model.layers.0.self_attn.q_proj.weight_global_scale"  # k and v must then be rounded.
    apart = edited(source, tmp_path / "apart", lambda t: t | {name: t[name] / 2})
    assert rounding(apart, "--dry-run") == "calibrated"


def test_a_weight_that_the_model_does_not_run_is_searched(llama, text, tmp_path, out):
    name = "model.mtp.0.down_proj.weight"
    source = edited(llama, tmp_path / "in", lambda t: t | {name: t[f"{LAST}.weight"]})
    options = ["--format", "nvfp4", "--calibrate", text]
    error = refusal("convert", source, out, *options, "--activations", "dynamic", "--dry-run")
    assert f"no token reaches {name}" in error
    (warning,) = report("convert", source, out, *options, "--target", "lowprec")["warnings"]
    assert f"1 of 15 matrices, such as {name}" in warning
    wanted = lp.quantize(read_model(source)[name], "nvfp4", search=True)
    assert_same_fields(checkpoints.load(out)[name], wanted)
    error = refusal("convert", source, tmp_path / "none", *options, "--skip", "layers")
    assert "was not seen to multiply" in error and not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        ("AlbertModel", {"max_position_embeddings": 600}),
        ("Zamba2ForCausalLM", {"layers_block_type": ["hybrid"] * 3}),
    ],
)
def test_every_call_of_a_shared_weight_counts(text, tmp_path, out, hessians, class_name, changes):
    source = small_model(tmp_path / "in", class_name, num_hidden_layers=3, **changes)
    options = ["--format", "nvfp4", "--calibrate", text, "--skip", "re:.*(adapter|pooler).*"]
    report("convert", source, out, *options, "--target", "lowprec")
    suffixes = ("ffn_output", "feed_forward.down_proj")
    calls = arguments_of_modules(source, class_name, lambda name: name.endswith(suffixes))
    x = torch.cat([x for (x,) in calls.values()])
    assert len(x) == 3 * sum(window.numel() for window in WINDOWS)
    assert_hessian_is_of(hessians, next(iter(calls)).weight, x)
    written = report("convert", source, tmp_path / "w4a4", *options, "--activations", "dynamic")
    assert written["calibration_tokens"] == len(x) // 3
    names = tuple(f"{suffix}.input_global_scale" for suffix in suffixes)
    (scale,) = [
        each for name, each in read_model(tmp_path / "w4a4").items() if name.endswith(names)
    ]
    assert scale.item() == pytest.approx(6 * 448 / x.abs().max().item(), 1e-2)


def test_the_callers_autocast_changes_nothing(llama, text, tmp_path, out):
    checkpoints.convert(llama, out, "mxfp4", calibrate=text, device="cpu")
    with torch.autocast("cpu", torch.bfloat16):
        checkpoints.convert(llama, tmp_path / "cast", "mxfp4", calibrate=text, device="cpu")
    assert contents(tmp_path / "cast") == contents(out)


def test_positions_that_are_never_saved_are_computed(text, tmp_path, out, hessians):
    sizes = {"decoder_vocab_size": 96, "decoder_start_token_id": 1, "pad_token_id": 0}
    source = small_model(tmp_path / "in", "MarianMTModel", **sizes)
    report("convert", source, out, "--format", "mxfp4", "--calibrate", text)
    model, inputs = load(source, "MarianMTModel")[0].float(), []
    first = model.model.encoder.layers[0].self_attn.q_proj
    first.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    for window in tokens.windows_of(text.read_text(), model, source)[0]:
        model.model.encoder(torch.tensor([window]))
    assert_hessian_is_of(hessians, first.weight, torch.cat(inputs).detach())


def test_a_long_text_is_cut_and_a_dry_run_writes_nothing(llama, text, out, monkeypatch):
    monkeypatch.setattr(tokens, "MOST_TOKENS", 511)
    written = report("convert", llama, out, "--format", "mxfp4", "--calibrate", text, "--dry-run")
    assert written["notes"] == ["only the first 512 tokens of the text are used"]
    assert not out.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: None, f"lacks {LAST}.weight"),
        (lambda x: x[:, :128], f"do not fit {LAST}.weight"),
        (lambda x: np.full_like(x, np.nan), f"{LAST}.weight holds NaN"),
    ],
)
def test_a_late_failure_leaves_nothing(llama, text, tmp_path, out, change, message):
    def changed(tensors):
        tensors[f"{LAST}.weight"] = change(tensors[f"{LAST}.weight"])
        return {name: x for name, x in tensors.items() if x is not None}

    source = edited(llama, tmp_path / "in", changed)
    options = ["--format", "mxfp4", "--calibrate", text, "--max-shard-size", "20KB"]
    assert message in refusal("convert", source, out, *options)
    assert list(tmp_path.iterdir()) == [source]
    assert not [each for each in threading.enumerate() if type(each).__name__ == "_BatchThread"]


def test_a_model_that_cannot_be_calibrated_is_refused(llama, text, tmp_path, out):
    def error_of(source):
        return refusal("convert", source, out, "--format", "mxfp4", "--calibrate", text)

    assert "has no tokenizer" in error_of(write_llama(tmp_path / "bare"))
    assert "has no config.json" in error_of(write_model(tmp_path / "loose", read_model(llama)))
    assert "takes pixel_values" in error_of(write_small_model(tmp_path / "vit", "ViTModel"))
    unknown = shutil.copytree(llama, tmp_path / "unknown")
    (unknown / "config.json").write_text(json.dumps({"model_type": "unheard_of"}))
    assert "does not load in transformers" in error_of(unknown)
    huge = {"model.layers.0.post_attention_layernorm.weight": np.full(128, 1e38, "bfloat16")}
    assert "inputs that are not finite" in error_of(
        edited(llama, tmp_path / "big", lambda t: t | huge)
    )
    assert not out.exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no text"),
        (b"\x89PNG\xff", "not UTF-8"),
        (b"a\0b", "not text"),
        (None, "No such"),
    ],
)
def test_a_file_that_is_not_text_is_refused(llama, tmp_path, out, data, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    error = refusal("convert", llama, out, "--format", "mxfp4", "--calibrate", tmp_path / "text")
    assert f"{tmp_path / 'text'}: " in error and message in error


def test_without_the_extra_it_says_what_to_install(llama, text, out):
    options = ["--format", "mxfp4", "--calibrate", text]
    done = run_after("sys.modules['torch'] = None", "convert", llama, out, *options)
    assert done.returncode == 1 and "needs torch; run: pip install torch" in done.stderr


@pytest.mark.gpu
def test_the_gpu_calibrates_as_the_cpu_does(llama, text, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    options = ["--format", "nvfp4", "--activations", "dynamic", "--calibrate", text]
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    for device in ("cpu", "cuda"):
        assert (
            report("convert", llama, tmp_path / device, *options, device=device)["warnings"] == []
        )
    assert torch.cuda.max_memory_allocated() > held
    report("convert", llama, tmp_path / "searched", "--format", "nvfp4", "--search")

    ((x,),) = arguments_of_modules(llama, LLAMA, LAST.__eq__).values()
    name, errors = f"{LAST}.weight", {}
    for folder in ("cpu", "cuda", "searched"):
        rounded = checkpoints.load(tmp_path / folder)[name].dequantize("float32")
        errors[folder] = np.linalg.norm(x.numpy() @ (rounded - read_model(llama)[name]).T)
    assert errors["cuda"] == pytest.approx(errors["cpu"], rel=0.03)
    assert errors["cuda"] < 0.95 * errors["searched"]
    scales = [read_model(tmp_path / each)[f"{LAST}.input_global_scale"] for each in ("cpu", "cuda")]
    np.testing.assert_allclose(*scales, rtol=1e-2)
