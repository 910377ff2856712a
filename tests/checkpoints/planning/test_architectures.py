"""For each architecture and format, transformers computes with the dequantized weights, or stops
as `convert` warned, or `convert` refuses. The manual's table is made of the outcomes: to write it,

    LOWPREC_WRITE_TABLE=1 pytest tests/checkpoints/planning/test_architectures.py
"""

import functools
import json
import os
import re
import shutil

import numpy as np
import pytest
from checkpoint_helpers import fatal_warnings, read_config, read_model, report, run, ways_in
from processes import ROOT

pytest.importorskip("transformers", minversion="5.27")  # The findings are about this version.
pytest.importorskip("compressed_tensors")

import torch
from architectures import (
    ARCHITECTURES,
    ROPE,
    TOKENS,
    distance,
    load,
    logits,
    logits_of,
    write_small_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PAGE = ROOT / "docs" / "loaders.md"
FORMATS = ("fp8-row", "int4", "mxfp4", "nvfp4")
MODELS = ARCHITECTURES | {
    "Qwen3-VL-MoE": (
        *("", "Qwen3VLMoeForConditionalGeneration", ""),
        {"text_config": {"rope_parameters": ROPE}},
    ),
    "Gemma 4": (
        *("", "Gemma4ForCausalLM", ""),
        {"enable_moe_block": True, "vocab_size_per_layer_input": 96},
    ),
    "GTE": ("", "GteModel", "", {}),
    "Wide DeepSeek-V3": ("", "DeepseekV3ForCausalLM", "", {"v_head_dim": 64, "kv_lora_rank": 512}),
    "DeepSeek-V4": ("", "DeepseekV4ForCausalLM", "", {}),
    "Kimi Linear": ("", "KimiLinearForCausalLM", "", {}),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def build(name):
        _, class_name, _, settings = MODELS[name]
        folder = write_small_model(tmp_path_factory.mktemp("model"), class_name, **settings)
        return folder, logits(folder, class_name)

    return build


def assert_dequantized_is_near(source, dense, class_name):
    """So that a fault which the writer and the reader share does not pass."""
    before, after = read_model(source), read_model(dense)
    if before.keys() != after.keys():  # Experts that are still apart.
        before, after = (
            {
                name: x.float().numpy()
                for name, x in load(folder, class_name)[0].state_dict().items()
            }
            for folder in (source, dense)
        )
    moved = [
        distance(after[name].astype(np.float32), x.astype(np.float32))
        for name, x in before.items()
        if not np.array_equal(after[name], x)
    ]
    assert moved and max(moved) < 0.2


def outcome(name, original, folder, *options):
    """What becomes of a conversion, and the message if it is not right."""
    (source, unrounded), class_name = original(name), MODELS[name][1]
    shutil.rmtree(folder, ignore_errors=True)
    out, dense = folder / "out", folder / "dense"
    status, printed, error = run("convert", source, out, "--json", "--device", "cpu", *options)
    if status:
        assert not folder.exists()
        return "refused", error
    written = json.loads(printed)
    assert not [text for text in written["warnings"] if "matches no tensor" in text]
    report("convert", out, dense, "--format", "bf16")
    assert_dequantized_is_near(source, dense, class_name)
    wanted, warnings = logits(dense, class_name), fatal_warnings(written, "transformers")
    try:
        model, strays = load(out, class_name)
        got = logits_of(model)
    except Exception:
        if not warnings:
            raise
        return "stops", warnings[0]
    formats = [written["format"], *written["overridden"].values()]
    if written["target"] != "hf-fp8" and any(re.match("nvfp4|fp8(?!.*pow2)", f) for f in formats):
        # The loader rounds scales its own way, so some weights differ by one bfloat16 step.
        is_right = distance(got, wanted) < distance(unrounded, wanted) / 2
    else:
        is_right = np.array_equal(got, wanted)
    assert not warnings
    return "right" if is_right and not strays else "misread", ""


def skip_beside_a_gpu(target):
    if torch.cuda.is_available():
        pytest.skip(f"beside a GPU, transformers runs {target} through kernels that it downloads")


def follow_advice(name, original, folder, options, message):
    """Options for all loaders give a right model. Those for another show why it was refused."""
    assert ways_in(message)
    for way in ways_in(message):
        is_for_another = "--for" in way and "transformers" not in way
        kept = options
        if "without --override" in message and "--for" not in way:
            kept = re.sub(r" --override \S+", "", options)
        word, _ = outcome(name, original, folder, *kept.split(), *way)
        assert word == ("misread" if is_for_another else "right"), (options, way)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_output_loads_and_computes_something_else(name, original, tmp_path):
    if name == "gpt-oss":
        skip_beside_a_gpu(name)
    kind, _, skip, _ = ARCHITECTURES[name]
    cells, folder = [], tmp_path / "work"
    for format in FORMATS:
        words = []
        for options in (f"--format {format}", f"--format {format} --skip {skip}"):
            word, message = outcome(name, original, folder, *options.split())
            assert word != "misread", options
            if message and word not in words:
                follow_advice(name, original, folder, options, message)
            words.append(word)
        cells.append(" / ".join(dict.fromkeys(words)))
    row = "| " + " | ".join([name, kind, f"`{skip}`", *cells]) + " |"
    text = PAGE.read_text(encoding="utf-8")
    if os.environ.get("LOWPREC_WRITE_TABLE"):
        text = re.sub(rf"^\| {re.escape(name)} \|.*", row, text, count=1, flags=re.MULTILINE)
        PAGE.write_text(text, encoding="utf-8")
    assert row in text.splitlines()


def test_the_manual_lists_no_other_architecture():
    text = PAGE.read_text("utf-8")
    rows = re.findall(r"^\| (.*?) \|.* (?:right|refused|stops) \|$", text, re.MULTILINE)
    assert rows == list(ARCHITECTURES)


@pytest.mark.parametrize(
    "name", ["Llama", "LLaVA", "Qwen2.5-VL", "BERT", "Whisper", "OPT", "Jamba"]
)
def test_the_targets_are_just_the_modules_that_were_quantized(name, original, tmp_path):
    """With none of the help that `dequantize` gives, and in a class that has a head of its own."""
    from compressed_tensors.utils import match_named_modules

    (source, _), (_, class_name, skip, _) = original(name), ARCHITECTURES[name]
    report("convert", source, tmp_path / "out", "--format", "int4", "--skip", skip)
    report("convert", tmp_path / "out", tmp_path / "dense", "--format", "bf16")
    settings = read_config(tmp_path / "out")["quantization_config"]
    (group,) = settings["config_groups"].values()
    for kind in (class_name, "AutoModel"):
        before, after = load(source, kind)[0], load(tmp_path / "dense", kind)[0]
        after.unseen_head = torch.nn.Linear(2, 2)
        changed = {
            place
            for place, module in before.named_modules()
            if isinstance(module, torch.nn.Linear)
            and not torch.equal(module.weight, after.get_submodule(place).weight)
        }
        matched = match_named_modules(after, group["targets"], settings["ignore"])
        assert changed and {place for place, _ in matched} == changed


HF_FP8 = "--format fp8-128x128 --target hf-fp8"
OTHER_OPTIONS = {
    "right": [
        ("Llama", "--format int4 --override down_proj=int8 --override layers.1.self_attn=mxfp4"),
        ("Llama", "--format int4 --override lm_head=fp8-row-pow2"),
        ("Llama", "--format bf16 --override mlp=mxfp4"),
        ("Qwen2.5-VL", "--format mxfp4 --override layers.0=int8 --override visual=fp8-row-pow2"),
        ("Gemma 3", "--format int4 --override vision_tower=int4"),
        ("Qwen3.5-MoE", "--format int8 --override experts=mxfp4"),
        ("Qwen3.5-MoE", "--format fp8-pow2"),
        ("Qwen3.5-MoE", "--format fp8-32x32 --target hf-fp8 --skip layers.0"),
        ("DeepSeek-V3", "--format int4 --override shared_experts=int8"),
        ("DeepSeek-V3", "--format fp8-row --skip down_proj"),
        ("Llama 4", "--format int4 --override experts=mxfp4"),
        ("Nomic BERT", "--format int4-g32"),
        ("Nomic BERT", HF_FP8),
        ("Qwen3-MoE", "--format int4 --override gate=int4 --for transformers"),
    ],
    "stops": [
        ("Gemma 3", "--format int4 --override vision_tower=int8"),
        ("Qwen3-MoE", "--format int8 --skip experts"),
        ("Qwen3-MoE", "--format int4-asym"),
        ("Qwen3-MoE", "--format mxfp8"),
        ("Mamba", "--format int4 --override x_proj=int8"),
        ("Kimi Linear", "--format int8-row"),
        ("Wide DeepSeek-V3", HF_FP8),
    ],
    "refused": [
        ("Llama 4", HF_FP8),
        ("DeepSeek-V3", HF_FP8),
        ("Qwen3-VL-MoE", "--format int4"),
        ("Gemma 4", "--format fp8-row"),
        ("GTE", "--format int4"),
        ("GPT-NeoX", "--format int4 --override embed_out=int8"),
        ("Qwen3-MoE", "--format int4 --override gate=int8"),
    ],
}


@pytest.mark.parametrize(
    ("wanted", "name", "options"),
    [(word, *case) for word, cases in OTHER_OPTIONS.items() for case in cases],
)
def test_other_options_are_right_or_get_advice_that_is(wanted, name, options, original, tmp_path):
    if "hf-fp8" in options:
        skip_beside_a_gpu("hf-fp8")
    word, message = outcome(name, original, tmp_path / "work", *options.split())
    assert word == wanted, message
    if message:
        follow_advice(name, original, tmp_path / "work", options, message)


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [
        ("Llama", True),
        ("DeepSeek-V4", True),
        ("Falcon", False),
        ("T5", False),
        ("Nomic BERT", False),
    ],
)
def test_hf_fp8_keeps_every_scale_on_a_gpu_with_fp8(name, is_packed, tmp_path, monkeypatch):
    """The loader is only kept from seeing that there is none, so the model cannot be run."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    _, class_name, _, settings = MODELS[name]
    source, out = write_small_model(tmp_path / "in", class_name, **settings), tmp_path / "out"
    report("convert", source, out, "--format", "fp8-32x32", "--target", "hf-fp8")
    model, strays = load(out, class_name)
    assert not strays
    assert any(weight.dtype.itemsize == 1 for weight in model.parameters()) == is_packed


def test_a_family_that_loads_only_dense_is_told_so(tmp_path):
    source, out = write_small_model(tmp_path / "in", "Dinov2Model"), tmp_path / "out"
    (warning,) = report("convert", source, out, "--format", "int8")["warnings"]
    assert "fail on any quantized checkpoint" in warning and "--format bf16" in warning
    with pytest.raises(ValueError, match="weights_in"):
        load(out, "Dinov2Model")
    report("convert", out, tmp_path / "dense", "--format", "bf16")
    got, unrounded = (logits(each, "Dinov2Model") for each in (tmp_path / "dense", source))
    assert 0 < distance(got, unrounded) < 0.1


def test_an_encoder_and_decoder_generate_with_no_call_before(original, tmp_path):
    source, class_name = original("BART")[0], ARCHITECTURES["BART"][1]
    report("convert", source, tmp_path / "out", "--format", "int4")
    report("convert", tmp_path / "out", tmp_path / "dense", "--format", "bf16")
    got, wanted = (
        load(tmp_path / each, class_name)[0].generate(TOKENS, max_new_tokens=4).tolist()
        for each in ("out", "dense")
    )
    assert got == wanted
