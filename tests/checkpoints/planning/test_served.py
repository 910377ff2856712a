"""What vLLM would make of an output, by models of the rules in its source. It is never run."""

import re

import numpy as np
import pytest
from checkpoint_helpers import (
    DOWN,
    advice_in,
    matrix,
    read_config,
    refusal,
    report,
    served_as,
    write_llama,
    write_model,
)

import lowprec as lp
from lowprec import checkpoints

HF_FP8 = ("--format", "fp8-128x128", "--target", "hf-fp8")
MLP, QKV = ("gate_proj", "up_proj", "down_proj"), ("q_proj", "k_proj", "v_proj")
TEXT, SIGLIP = "model.layers.0", "vision_tower.vision_model.encoder.layers.0"
WHISPER = [f"model.{side}.layers.0" for side in ("encoder", "decoder")]


def under(parent, *leaves):
    return [f"{parent}.{leaf}" for leaf in leaves]


def write_modules(folder, modules, model_type="any"):
    tensors = {f"{module}.weight": matrix(128, 128) for module in modules}
    return write_model(folder, tensors, {"model_type": model_type})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("stored", "skip", "dense", "quantized"),
    [
        pytest.param(
            [*under("model.visual.blocks.0.mlp", *MLP), f"{TEXT}.mlp.gate_up_proj"],
            [],
            ["model.visual.blocks.0.mlp.gate_up_proj"],
            [f"{TEXT}.mlp.gate_up_proj"],
            id="GLM-4V",
        ),
        pytest.param(
            [*under(f"{SIGLIP}.self_attn", *QKV), *under(f"{TEXT}.self_attn", *QKV)],
            [],
            [f"{SIGLIP}.self_attn.qkv_proj"],
            [f"{TEXT}.self_attn.qkv_proj"],
            id="LLaVA-OneVision",
        ),
        pytest.param(
            [*(f"{layer}.fc1" for layer in WHISPER), *under(f"{WHISPER[1]}.encoder_attn", *QKV)],
            ["--skip", "decoder"],
            under(WHISPER[1], "mlp.fc1", "encoder_attn.q_proj", "encoder_attn.kv_proj"),
            [f"{WHISPER[0]}.mlp.fc1"],
            id="Whisper",
        ),
        pytest.param(
            [*under(f"{TEXT}.self_attn", *QKV), *under(f"{TEXT}.mlp", *MLP)],
            ["--skip", "k_proj"],
            [f"{TEXT}.self_attn.qkv_proj"],
            [f"{TEXT}.mlp.gate_up_proj"],
            id="a skipped set",
        ),
    ],
)
def test_dense_modules_are_listed_as_vllm_names_them(tmp_path, out, stored, skip, dense, quantized):
    """A model that does not say what it joins looks up only the joined module's own name."""
    source = write_modules(tmp_path / "in", stored)
    report("convert", source, out, *HF_FP8, *skip)
    listed = set(read_config(out)["quantization_config"]["ignored_layers"])
    assert listed.issuperset(dense) and listed.isdisjoint(quantized)
    report("convert", source, out, "--format", "fp8-row", "--force", *skip)
    assert not any(served_as(out, name) for name in dense if not name.endswith(".kv_proj"))
    assert all(served_as(out, name) for name in quantized)


@pytest.mark.parametrize("skip", MLP)
@pytest.mark.parametrize("format", ["int4", "fp8-row"])
def test_a_skip_leaves_an_experts_projections_in_agreement(tmp_path, out, skip, format):
    expert, shared = (f"model.layers.1.mlp.{name}" for name in ("experts.0", "shared_experts"))
    modules = [name for mlp in (f"{TEXT}.mlp", expert, shared) for name in under(mlp, *MLP)]
    source = write_modules(tmp_path / "in", modules, "deepseek_v3")
    written = report("convert", source, out, "--format", format, "--skip", skip, "--for", "vllm")
    assert served_as(out, *under(expert, *MLP)) is None
    for module in modules:
        assert bool(served_as(out, module)) == (f"{module}.weight" in written["converted"])


@pytest.mark.parametrize("side", [64, 32])
def test_small_blocks_are_not_for_vllm(tmp_path, out, side):
    command = ["convert", write_llama(tmp_path / "in"), out, *HF_FP8, "--dry-run"]
    command += ["--format", f"fp8-{side}x{side}"]
    (warning,) = report(*command)["warnings"]
    assert warning.startswith("vLLM fails") and advice_in(warning) == ["--format", "fp8-128x128"]
    assert advice_in(refusal(*command, "--for", "vllm")) == advice_in(warning)
    assert report(*command, "--for", "transformers")["warnings"] == []


@pytest.mark.parametrize("rows", [192, 576])
def test_small_blocks_are_advised_only_for_transformers(tmp_path, out, rows):
    tensors = {f"{name}.weight": matrix(rows, 128) for name in under(f"{TEXT}.mlp", *MLP)}
    command = ["convert", write_model(tmp_path / "in", tensors, {"a": 1}), out, *HF_FP8]
    assert not re.search("64x64|32x32", refusal(*command, "--for", "vllm"))
    messages = [refusal(*command)] if rows == 192 else report(*command, "--dry-run")["warnings"]
    for message in messages:
        assert report(*command, "--dry-run", *advice_in(message))["warnings"] == []


@pytest.mark.parametrize(
    ("format", "is_kept"), [("fp8-128x128", False), ("fp8-128x128-pow2", True)]
)
def test_powers_of_two_survive_being_rounded_again_for_deepgemm(tmp_path, out, format, is_kept):
    report("convert", write_llama(tmp_path / "in"), out, "--format", format, "--target", "hf-fp8")
    block = checkpoints.load(out)[DOWN].dequantize("float32")[:, :128]
    scale = np.exp2(np.ceil(np.log2(np.abs(block).max() / 448)))
    again = (block / scale).astype("float8_e4m3fn").astype(np.float32) * scale
    assert np.array_equal(again, block) == is_kept


def test_a_joined_set_that_was_packed_by_hand_is_checked_as_it_is_saved(tmp_path, out):
    pytest.importorskip("transformers", minversion="5.17")
    import lowprec.torch as lpt

    source = write_llama(tmp_path / "in")
    tensors = checkpoints.load(source)
    packed = {name: lp.quantize(x, "nvfp4") for name, x in tensors.items() if "_proj" in name}
    lp.save(source / "model.safetensors", tensors | packed)
    model = lpt.from_pretrained(source)
    with pytest.raises(ValueError, match=r'one of their global scales; use loader="transformers"'):
        lpt.save_pretrained(model, out)
    assert not out.exists()
    lpt.save_pretrained(model, out, loader="transformers")
    np.testing.assert_array_equal(checkpoints.load(out)[DOWN].data, packed[DOWN].data)
