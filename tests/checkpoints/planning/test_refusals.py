"""An output that a loader would misread is refused, unless it is for another loader."""

import json
import subprocess
import sys

import numpy as np
import pytest
from checkpoint_helpers import (
    DOWN,
    contents,
    matrix,
    read_config,
    refusal,
    report,
    ways_in,
    write_llama,
    write_model,
)

import lowprec as lp
from lowprec import checkpoints

EXPERT = "model.layers.0.mlp.experts.0.w2.weight"


@pytest.fixture
def mixture(tmp_path):
    tensors = dict.fromkeys([EXPERT, DOWN], matrix(128, 128))
    return write_model(tmp_path / "in", tensors, {"model_type": "mixtral"})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small():
    pytest.importorskip("transformers", minversion="5.17")
    import architectures

    return architectures


def test_a_refusal_changes_nothing_and_a_dry_run_refuses_alike(mixture, out):
    report("convert", mixture, out, "--format", "int4")
    before, command = contents(out), ["convert", mixture, out, "--format", "nvfp4", "--force"]
    error = refusal(*command)
    assert "transformers drops the global scale" in error and contents(out) == before
    assert refusal(*command, "--dry-run") == refusal(*command, "--for", "transformers") == error
    assert ways_in(error) == [["--override", "experts=mxfp4"], ["--for", "vllm"]]
    for way in ways_in(error):
        assert report(*command, *way)["warnings"] == []
        assert checkpoints.load(out)[DOWN].format == lp.NVFP4()


def test_a_loader_that_stops_is_warned_of_or_refuses_what_is_for_it(mixture, out):
    options = {"format": "int4-asym", "dry_run": True}
    with pytest.warns(UserWarning, match="transformers fails to load experts"):
        checkpoints.convert(mixture, out, **options)
    with pytest.raises(ValueError, match="transformers fails to load experts"):
        checkpoints.convert(mixture, out, loader="transformers", **options)
    for loader in ("vllm", "lowprec"):
        assert checkpoints.convert(mixture, out, loader=loader, **options)["warnings"] == []


@pytest.mark.parametrize("loader", ["transformers", "vllm", "lowprec"])
@pytest.mark.parametrize("format", ["bf16", "int4", "fp8-row", "mxfp8"])
def test_what_every_loader_reads_is_the_same_for_each(tmp_path, out, loader, format):
    source = write_llama(tmp_path / "in")
    assert report("convert", source, out, "--format", format)["warnings"] == []
    report("convert", source, tmp_path / "for", "--format", format, "--for", loader)
    assert contents(tmp_path / "for") == contents(out)


@pytest.mark.parametrize(("rows", "is_few"), [(128, True), (1024, False)])
def test_regrouped_weights_stay_dense_only_if_they_are_few(tmp_path, out, rows, is_few):
    name = "encoder.layers.0.attn.Wqkv.weight"
    tensors = {name: matrix(rows, 128), DOWN: matrix(512, 128)}
    source = write_model(tmp_path / "in", tensors, {"model_type": "nomic_bert"})
    command = ["convert", source, out, "--format", "int4", "--dry-run"]
    if is_few:
        assert report(*command)["skipped"] == {name: "transformers would lose its scales"}
    else:
        assert f"loses the scales of {name}" in refusal(*command)
    assert report(*command, "--for", "vllm")["skipped"] == {}


def test_saving_is_refused_with_arguments_that_work(small, tmp_path, out):
    import lowprec.torch as lpt

    source = small.write_small_model(tmp_path / "in", "Qwen3MoeForCausalLM")
    model = lpt.from_pretrained(source, "nvfp4")
    for loader, message in [
        (None, 'NVFP4 experts; use loader="vllm", or target="lowprec"$'),
        ("transformers", 'use loader="vllm", or target="lowprec" with no loader$'),
        ("sglang", "loader is 'sglang'"),
    ]:
        with pytest.raises(ValueError, match=message):
            lpt.save_pretrained(model, out, loader=loader)
    with pytest.raises(ValueError, match="vLLM does not read the lowprec target"):
        lpt.save_pretrained(model, out, target="lowprec", loader="vllm")
    assert not out.exists()
    for name, options in {"a": {"loader": "vllm"}, "b": {"target": "lowprec"}}.items():
        lpt.save_pretrained(model, tmp_path / name, **options)
        again = lpt.from_pretrained(tmp_path / name)
        assert small.distance(small.logits_of(again), small.logits_of(model)) < 0.01


# For each model's own class, the other classes that open its folder, and a pipeline's task.
OPENERS = {
    "LlamaForCausalLM": ("AutoModel AutoModelForCausalLM", "text-generation"),
    "BertForMaskedLM": ("AutoModel AutoModelForSequenceClassification", "fill-mask"),
    "T5ForConditionalGeneration": ("AutoModelForSeq2SeqLM T5EncoderModel", "feature-extraction"),
    "Qwen3_5ForConditionalGeneration": (
        "AutoModelForImageTextToText AutoModelForCausalLM Qwen3_5TextModel Qwen3_5VisionModel",
        "text-generation",
    ),
}
OPEN_ALL = """
import json, sys, transformers
for folder, classes, task in json.loads(sys.argv[1]):
    opens = [getattr(transformers, name).from_pretrained for name in classes.split()]
    for open in [*opens, lambda folder: transformers.pipeline(task, folder)]:
        try:
            open(folder)
        except ValueError as error:
            assert "file in the config" in str(error), error
        else:
            sys.exit(f"{open} loaded {folder}")
assert "lowprec" not in sys.modules
"""


def test_transformers_alone_raises_on_the_lowprec_target(small, tmp_path):
    import lowprec.torch as lpt

    cases = []
    for kind, (others, task) in OPENERS.items():
        source = small.write_tokenizer(small.write_small_model(tmp_path / kind, kind))
        whole, sharded, saved = (tmp_path / f"{kind}-{at}" for at in range(3))
        checkpoints.convert(source, whole, "nf4", target="lowprec", device="cpu")
        checkpoints.convert(whole, sharded, "nf4", target="lowprec", max_shard_size="50KB")
        lpt.save_pretrained(lpt.from_pretrained(sharded), saved, target="lowprec")
        cases += [(str(each), f"{kind} {others}", task) for each in (whole, sharded, saved)]
    command = [sys.executable, "-c", OPEN_ALL, json.dumps(cases)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-2000:]


def test_a_config_that_is_saved_alone_keeps_the_bar(small, tmp_path, out):
    import transformers

    import lowprec.torch.hf  # noqa: F401

    source = small.write_small_model(tmp_path / "in", "Gemma3ForConditionalGeneration")
    checkpoints.convert(source, out, "nf4", target="lowprec", device="cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    for config in (transformers.AutoConfig.from_pretrained(out), model.config):
        config.save_pretrained(out)
        saved = read_config(out)
        assert saved["transformers_weights"] == saved["text_config"]["transformers_weights"] == ""
        assert transformers.AutoModelForCausalLM.from_pretrained(out).is_quantized
    model.dequantize().config.save_pretrained(tmp_path / "dense")
    assert "transformers_weights" not in read_config(tmp_path / "dense")


def test_lowprec_reads_its_target_with_the_bar_or_without(small, tmp_path, out):
    import lowprec.torch as lpt

    source = small.write_small_model(tmp_path / "in", "Gemma3ForConditionalGeneration")
    checkpoints.convert(source, out, "nf4", target="lowprec", device="cpu")
    model = lpt.from_pretrained(out)
    assert "transformers_weights" not in model.config.to_json_string()
    checkpoints.convert(out, tmp_path / "dense", "bf16", device="cpu")
    assert read_config(tmp_path / "dense") == read_config(source)
    settings = {"quantization_config": read_config(out)["quantization_config"]}
    assert settings["quantization_config"]["quant_method"] == "lowprec"
    (out / "config.json").write_text(json.dumps(read_config(source) | settings))
    np.testing.assert_array_equal(small.logits_of(lpt.from_pretrained(out)), small.logits_of(model))


@pytest.mark.filterwarnings("ignore:.*left dense")
def test_quantize_model_leaves_a_tower_that_is_not_named_like_one(small):
    import lowprec.torch as lpt

    kind = small.transformers.GraniteSpeechForConditionalGeneration
    settings = small.small_settings(
        kind.config_class, projector_config={"encoder_hidden_size": 256}
    )
    model = lpt.quantize_model(kind(kind.config_class(**settings)), "int8-row")
    packed = [name for name, module in model.named_modules() if hasattr(module, "packed_weights")]
    assert packed and all("language_model" in name for name in packed)
