"""Experts that are fused into 3-D tensors, under each target."""

import numpy as np
import pytest
from checkpoint_helpers import (
    advice_in,
    dequantized,
    matrix,
    on_each_device,
    read_config,
    read_model,
    report,
    served_as,
    write_model,
)
from checks import assert_same_fields

import lowprec as lp
from lowprec import checkpoints

EXPERTS, ATTENTION = "model.layers.0.moe.experts", "model.layers.0.attn.o_proj.weight"
USUAL = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
GRANITE = "model.layers.0.moe.input_linear.weight", "model.layers.0.moe.output_linear.weight"
# The names of each family's two tensors, and whether they are [E, in, out].
FAMILIES = {
    "qwen3_5_moe": (USUAL, False),
    "qwen3_vl_moe": (USUAL, True),
    "llama4": (USUAL, True),
    "granitemoe": (GRANITE, False),
    "gpt_oss": (USUAL, True),
    "unheard_of": (USUAL, False),
}
SIZES = np.array([1, 8, 64], "bfloat16")[:, None, None]
GATE_UP, DOWN = matrix(3, 256, 384) * SIZES, matrix(3, 384, 128, seed=1) * SIZES


def write_mixture(folder, family):
    names, is_transposed = FAMILIES[family]
    stacks = [x.swapaxes(1, 2) if is_transposed else x for x in (GATE_UP, DOWN)]
    tensors = dict(zip(names, stacks, strict=True)) | {ATTENTION: matrix(8, 128)}
    return write_model(folder, tensors, {"model_type": family})


def expert_group(folder):
    return served_as(folder, *(f"{EXPERTS}.0.{name}_proj" for name in ("gate", "up", "down")))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe", "llama4", "granitemoe"])
@pytest.mark.parametrize("format", ["nvfp4", "fp8", "fp8-128x128", "int4"])
@on_each_device
def test_each_expert_is_written_apart_with_its_own_scale(tmp_path, out, family, format, device):
    source = write_mixture(tmp_path / "in", family)
    options = ["--format", format, "--for", "vllm"]
    format = report("convert", source, out, *options, device=device)["format"]
    values = checkpoints.load(out)
    assert len(values) == 10 and expert_group(out)
    for at in range(3):
        shared = float(np.abs(GATE_UP[at]).max()) if format in ("nvfp4", "fp8") else None
        for name, x, amax in [
            ("gate", GATE_UP[at, :128], shared),
            ("up", GATE_UP[at, 128:], shared),
            ("down", DOWN[at], None),
        ]:
            got, wanted = (
                values[f"{EXPERTS}.{at}.{name}_proj.weight"],
                lp.quantize(x, format, amax=amax),
            )
            np.testing.assert_allclose(
                got.dequantize("float32"), wanted.dequantize("float32"), 1e-6
            )


@pytest.mark.parametrize("family", ["llama4", "granitemoe"])
def test_dequantizing_fuses_the_experts_that_load_no_other_way(tmp_path, out, family):
    source = write_mixture(tmp_path / "in", family)
    report("convert", source, out, "--format", "mxfp4", "--for", "vllm")
    (names, is_transposed), before, after = FAMILIES[family], read_model(source), dequantized(out)
    assert after.keys() == before.keys()
    for name in names:
        wanted = lp.fake_quantize(before[name], "mxfp4", axis=-2 if is_transposed else -1)
        np.testing.assert_array_equal(after[name], wanted)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", ["nvfp4", "fp8", "int4-asym"])
def test_the_lowprec_target_keeps_them_fused_with_a_scale_each(tmp_path, out, family, format):
    source, (names, is_transposed) = write_mixture(tmp_path / "in", family), FAMILIES[family]
    report("convert", source, out, "--format", format, "--target", "lowprec")
    q = lp.load(out / "model.safetensors")[names[1]]
    got = q.dequantize().swapaxes(1, 2) if is_transposed else q.dequantize()
    np.testing.assert_array_equal(got, [lp.fake_quantize(x, format) for x in DOWN])
    report("convert", out, tmp_path / "again", "--format", format, "--target", "lowprec")
    assert_same_fields(checkpoints.load(tmp_path / "again")[names[1]], q)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4"])
@pytest.mark.parametrize("format", ["nvfp4", "fp8-128x128"])
def test_fused_codes_are_kept_when_they_are_split(tmp_path, out, family, format):
    source, fused = write_mixture(tmp_path / "in", family), tmp_path / "fused"
    report("convert", source, fused, "--format", format, "--target", "lowprec")
    report("convert", fused, out, "--format", format, "--for", "vllm")
    up, whole = checkpoints.load(out)[f"{EXPERTS}.2.up_proj.weight"], checkpoints.load(fused)
    np.testing.assert_array_equal(up.data, whole[USUAL[0]].data[2, 128:])
    np.testing.assert_array_equal(up.scale, np.split(whole[USUAL[0]].scale[2], 2)[1])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4", "granitemoe"])
@pytest.mark.parametrize("pattern", ["experts", "up_proj", "experts.2"])
def test_a_layers_experts_are_skipped_together(tmp_path, out, family, pattern):
    source = write_mixture(tmp_path / "in", family)
    written = report("convert", source, out, "--format", "int4", "--skip", pattern)
    assert written["converted"] == [ATTENTION] and written["warnings"] == []
    assert expert_group(out) is None
    after = dequantized(out, "bf16")
    for name in FAMILIES[family][0]:
        np.testing.assert_array_equal(after[name], read_model(source)[name])


@pytest.mark.parametrize(("format", "strategy"), [("fp8-row", "token"), ("fp8", "tensor")])
def test_fp8_experts_get_the_activations_that_vllm_needs(tmp_path, out, format, strategy):
    source = write_mixture(tmp_path / "in", "qwen3_5_moe")
    written = report("convert", source, out, "--format", format)
    assert "the experts get dynamic activations" in written["notes"][0]
    assert expert_group(out)["input_activations"]["strategy"] == strategy
    assert "input_activations" not in served_as(out, ATTENTION[:-7])
    options = ["--format", format, "--activations", "none", "--force"]
    warning = report("convert", source, out, *options)["warnings"][-1]
    assert warning.startswith("vLLM refuses FP8 experts")
    assert advice_in(warning) == ["--activations", "dynamic"]


@pytest.mark.parametrize("family", ["gpt_oss", "unheard_of"])
def test_experts_that_no_loader_reads_quantized_stay_dense_with_advice(tmp_path, out, family):
    source = write_mixture(tmp_path / "in", family)
    written = report("convert", source, out, "--format", "int4")
    assert expert_group(out) is None and written["converted"] == [ATTENTION]
    (warning,) = written["warnings"]
    advice = warning.rpartition("; ")[2].removesuffix(" quantizes them").split()
    written = report("convert", source, out, "--format", "int4", "--force", *advice)
    assert set(USUAL) <= set(written["converted"])


@on_each_device
def test_gpt_oss_gets_its_own_layout_and_keeps_its_codes(tmp_path, out, device):
    source = write_mixture(tmp_path / "in", "gpt_oss")
    assert report("convert", source, out, "--format", "mxfp4", device=device)["target"] == "gpt-oss"
    stored, wanted = read_model(out), lp.quantize(GATE_UP, "mxfp4")
    np.testing.assert_array_equal(stored[f"{USUAL[0]}_blocks"], wanted.data.reshape(3, 256, 12, 16))
    np.testing.assert_array_equal(stored[f"{USUAL[0]}_scales"], wanted.scale)
    assert read_config(out)["quantization_config"]["quant_method"] == "mxfp4"
    # Rounding again would give these blocks larger codes and a smaller scale.
    stored[f"{USUAL[0]}_blocks"] = stored[f"{USUAL[0]}_blocks"] & 0x11
    source = write_model(tmp_path / "published", stored, read_config(out))
    report("convert", source, tmp_path / "again", "--format", "mxfp4", device=device)
    again = read_model(tmp_path / "again")
    assert {n: x.tobytes() for n, x in again.items()} == {n: x.tobytes() for n, x in stored.items()}


def test_compare_takes_each_expert_as_convert_would(tmp_path):
    found = report("compare", write_mixture(tmp_path / "in", "llama4"), "--formats", "nvfp4")
    (worst,) = [each for each in found["formats"][0]["worst"] if each["name"] == USUAL[1]]
    x = DOWN.astype(np.float64)
    error = x - [lp.quantize(each, "nvfp4").dequantize("float32") for each in DOWN]
    assert worst["snr_db"] == pytest.approx(10 * np.log10((x**2).sum() / (error**2).sum()))


def test_asking_for_no_activations_keeps_a_familys_own_target(tmp_path, out):
    source = write_mixture(tmp_path / "in", "gpt_oss")
    written = report("convert", source, out, "--format", "mxfp4", "--activations", "none")
    assert written["target"] == "gpt-oss"
