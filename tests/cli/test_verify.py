"""`lowprec verify`."""

import json
import os
import shutil

import numpy as np
import pytest
from checkpoint_helpers import (
    DOWN,
    Q,
    llama_tensors,
    matrix,
    read_config,
    read_model,
    refusal,
    report,
    run,
    run_after,
    write_llama,
    write_model,
)

from lowprec.checkpoints import verification

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def llama(tmp_path):
    return write_llama(tmp_path / "in")


def failed(*arguments):
    outcome = run("verify", *arguments, "--json", "--device", "cpu")
    assert outcome.status == 1 and outcome.err.count("\n") == 1, outcome.err
    return json.loads(outcome.out), outcome.err


@pytest.mark.parametrize("options", [[], ["--packed"]], ids=str)
def test_it_needs_no_kernels_from_the_hub(llama, tmp_path, monkeypatch, options):
    def offline(model, use_kernels, *_):
        assert not use_kernels, "on a GPU, these would be downloaded"

    pytest.importorskip("compressed_tensors")
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", offline)
    report("convert", llama, tmp_path / "out", "--format", "int8")
    assert report("verify", llama, tmp_path / "out", *options)["kl_divergence"] < 0.01


def test_the_figures_are_those_of_the_two_models(llama, tmp_path):
    noisy = write_llama(
        tmp_path / "noisy", **{DOWN: llama_tensors()[DOWN] + matrix(128, 256, size=0.02)}
    )
    (tmp_path / "text").write_text("0123456789" * 4, encoding="utf-16")
    found = report("verify", llama, noisy, "--text", tmp_path / "text")
    tokens = torch.tensor([list(b"0123456789" * 4)])
    p, q = (
        transformers.LlamaForCausalLM.from_pretrained(each)(tokens).logits.double().log_softmax(-1)
        for each in (llama, noisy)
    )
    assert found["tokens"] == 40 and found["worst_weight"] == DOWN
    assert found["kl_divergence"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item())
    assert found["top1_agreement"] == (p.argmax(-1) == q.argmax(-1)).double().mean().item()
    assert "KL divergence from the original is" in failed(llama, noisy, "--max-kl", "0")[1]


@pytest.mark.parametrize("format", ["fp8-row", "int4", "nvfp4"])
def test_a_conversion_passes(llama, tmp_path, format):
    pytest.importorskip("compressed_tensors")
    report("convert", llama, tmp_path / "out", "--format", format)
    outcome = run("verify", llama, tmp_path / "out", "--device", "cpu")
    assert (outcome.status, outcome.err) == (0, "") and " passes " in outcome.out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({Q: None}, f"1 weights are missing, such as {Q}"),
        ({"model.extra.weight": matrix(2, 2)}, "1 weights are unexpected"),
        ({Q: matrix(64, 128)}, "does not load"),
        ({Q: np.full((128, 128), np.nan, "bfloat16")}, "not finite"),
        ({Q: matrix(128, 128, seed=50, size=0.03)}, f"the relative error of {Q}"),
        ({"model.norm.weight": np.full(128, -1, "bfloat16")}, "the relative error of its output"),
    ],
)
def test_a_broken_model_fails(llama, tmp_path, changes, message):
    tensors = {name: x for name, x in (llama_tensors() | changes).items() if x is not None}
    found, error = failed(llama, write_model(tmp_path / "out", tensors, read_config(llama)))
    assert message in error and message in "; ".join(found["failures"])


def test_what_a_loader_silently_misreads_fails(tmp_path):
    pytest.importorskip("compressed_tensors")
    from architectures import write_small_model

    source = write_small_model(tmp_path / "in", "Qwen3MoeForCausalLM")
    report("convert", source, tmp_path / "out", "--format", "nvfp4", "--for", "vllm")
    assert "experts" in failed(source, tmp_path / "out")[0]["worst_weight"]


@pytest.mark.parametrize(
    "class_name", ["T5ForConditionalGeneration", "WhisperForConditionalGeneration", "ViTModel"]
)
def test_models_that_take_more_than_text(tmp_path, class_name):
    from architectures import write_small_model

    source = write_small_model(tmp_path / "in", class_name)
    report("convert", source, tmp_path / "mx", "--format", "mxfp8")
    report("convert", tmp_path / "mx", tmp_path / "out", "--format", "bf16")
    found = report("verify", source, tmp_path / "out")
    assert found["output_error"] > 0 and (found["kl_divergence"] is None) == ("ViT" in class_name)


@pytest.mark.parametrize("target", ["compressed-tensors", "lowprec"])
def test_the_packed_loader_is_verified_weights_and_all(llama, tmp_path, target):
    report("convert", llama, tmp_path / "out", "--format", "int4", "--target", target)
    found = report("verify", llama, tmp_path / "out", "--packed")
    assert found["kl_divergence"] > 0 and 0.05 < found["weight_error"] < 0.2
    wrong = write_llama(tmp_path / "wrong", **{DOWN: -llama_tensors()[DOWN]})
    assert DOWN in " ".join(failed(wrong, tmp_path / "out", "--packed")[0]["failures"])


def test_bad_input_is_named(llama, tmp_path):
    for data, message in [(b" \n", "holds no text"), (b"\xff\xd8\xff", "not UTF-8")]:
        (tmp_path / "text").write_bytes(data)
        assert message in refusal("verify", llama, llama, "--text", tmp_path / "text")
    assert "No such file" in refusal("verify", llama, tmp_path / "absent")
    assert "not a number" in refusal("verify", llama, llama, "--max-kl", "nan")
    report("convert", llama, tmp_path / "own", "--format", "int8", "--target", "lowprec")
    assert "add --packed" in refusal("verify", llama, tmp_path / "own")
    bare = write_model(tmp_path / "bare", read_model(llama))
    assert "has no config.json" in refusal("verify", bare, llama)
    shutil.copy(llama / "config.json", bare)
    (bare / "model.safetensors").write_bytes(b"")
    assert "the original" in refusal("verify", bare, llama)


def test_without_the_extra_it_says_what_to_install(llama):
    done = run_after("sys.modules['torch'] = None", "verify", llama, llama)
    assert done.returncode == 1 and "verify needs torch; run: pip install" in done.stderr


@pytest.mark.parametrize("model", ["openai/whisper-tiny", "google-bert/bert-base-uncased"])
@pytest.mark.slow
def test_published_models_pass_in_fp8(tmp_path, model):
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("huggingface_hub")
    outcome = run("convert", model, tmp_path / "out", "--format", "fp8-row", "--device", "cpu")
    if "did not supply it" in outcome.err and not os.environ.get("CI"):
        pytest.skip("Hugging Face cannot be reached")
    assert outcome.status == 0, outcome.err
    found = report("verify", model, tmp_path / "out")
    assert 0 < found["kl_divergence"] < 0.05 and found["top1_agreement"] > 0.8
    shutil.rmtree(tmp_path / "out")


def test_a_file_that_transformers_would_not_read_is_refused(llama, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other") / "model-other.safetensors"
    shutil.copy(next(llama.glob("*.safetensors")), other)
    assert "other weights than" in refusal("verify", llama, other)


def test_vectors_are_compared_too(llama, tmp_path):
    name = "model.layers.0.input_layernorm.weight"
    zeroed = write_llama(tmp_path / "zeroed", **{name: np.zeros(128, "bfloat16")})
    assert failed(llama, zeroed)[0]["worst_weight"] == name


def test_a_lost_tokenizer_fails(llama, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    other = shutil.copytree(llama, tmp_path / "other")
    letters = {letter: at for at, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=model).save_pretrained(llama)
    assert "its tokenizer is missing" in failed(llama, other)[1]


@pytest.mark.parametrize("key", ["targets", "ignore", "modules_to_not_convert"])
def test_a_pattern_that_transformers_would_hang_on_is_refused(llama, tmp_path, monkeypatch, key):
    monkeypatch.setattr(verification, "_SECONDS", 0.5)
    report("convert", llama, tmp_path / "out", "--format", "int8")
    config = read_config(tmp_path / "out")
    settings = config["quantization_config"]
    holder = next(iter(settings["config_groups"].values())) if key == "targets" else settings
    holder[key] = ["(.*.*)*X" if key.startswith("modules") else "re:(.*.*)*X"]
    (tmp_path / "out" / "config.json").write_text(json.dumps(config))
    assert "take too long" in refusal("verify", llama, tmp_path / "out")
