"""Rotations and unusual elements, which only the lowprec target holds."""

import numpy as np
import pytest
from checkpoint_helpers import (
    DOWN,
    K,
    Q,
    V,
    contents,
    llama_tensors,
    matrix,
    on_each_device,
    refusal,
    report,
    write_llama,
    write_model,
)
from checks import assert_same_fields

import lowprec as lp
from lowprec import checkpoints

UNUSUAL = [
    *("int3", "int6-asym", "int8-tensor", "int4-tensor", "nf4", "mxint8", "mxfp4-e3m0"),
    *("mxfp8-e3m4", "fp8-e3m4-128x128", "int4-had32", "mxfp4-had32", "fp8-128x128-had16"),
    "nvfp4-had16",
]
EXPERTS = {
    "layers.0.experts.gate_up_proj": matrix(2, 64, 256) * np.array([[[1]], [[8]]], "bfloat16"),
    "layers.0.experts.down_proj": matrix(2, 128, 64, seed=1),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama") / "in")


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("oss") / "in", EXPERTS, {"model_type": "gpt_oss"})


@pytest.mark.parametrize("format", UNUSUAL)
@on_each_device
def test_the_lowprec_target_holds_them(llama, gpt_oss, tmp_path, format, device):
    options = ["--format", format, "--target", "lowprec"]
    report("convert", llama, tmp_path / "dense", *options, device=device)
    wanted = lp.quantize(llama_tensors()[DOWN], format)
    assert_same_fields(checkpoints.load(tmp_path / "dense")[DOWN], wanted)
    report("convert", gpt_oss, tmp_path / "experts", *options, device=device)
    for name, q in checkpoints.load(tmp_path / "experts").items():
        assert_same_fields(q, lp.quantize(EXPERTS[name], format, axis=-2, batch_dims=1))


@pytest.mark.parametrize("format", UNUSUAL)
def test_other_targets_refuse_them(llama, gpt_oss, tmp_path, format):
    for source, *options in [
        (llama,),
        (llama, "--target", "hf-fp8"),
        (gpt_oss,),
        (gpt_oss, "--target", "gpt-oss"),
    ]:
        error = refusal("convert", source, tmp_path / "out", "--format", format, *options)
        assert format in error and "--target lowprec" in error


def test_joined_layers_share_the_amax_of_their_rotated_values(llama, tmp_path):
    report("convert", llama, tmp_path / "out", "--format", "nvfp4-had16", "--target", "lowprec")
    loaded, tensors = checkpoints.load(tmp_path / "out"), llama_tensors()
    whole = lp.quantize(np.concatenate([tensors[name] for name in (Q, K, V)]), "nvfp4-had16")
    for place, name in enumerate((Q, K, V)):
        assert_same_fields(loaded[name], whole[128 * place : 128 * (place + 1)])


def test_a_weight_that_overflows_when_rotated_is_named(tmp_path):
    x = 3e38 * np.sign(matrix(4, 64, dtype="float32"))
    lp.save(source := tmp_path / "in.safetensors", {"x": x})
    options = ["--format", "mxfp4-had32", "--target", "lowprec"]
    assert "x holds 3e+38, which is too large to rotate" in refusal(
        "convert", source, tmp_path / "out", *options
    )


def test_a_float16_weight_may_rotate_beyond_its_range(tmp_path):
    x = 3e4 * np.sign(matrix(4, 64, dtype="float16"))
    lp.save(source := tmp_path / "in.safetensors", {"x": x})
    report("convert", source, tmp_path / "out", "--format", "mxfp8-had32", "--target", "lowprec")
    np.testing.assert_allclose(checkpoints.load(tmp_path / "out")["x"].dequantize(), x, rtol=0.15)


def test_compare_counts_clipping_among_the_rotated_values(tmp_path):
    x = np.zeros((1, 32), np.float32)
    x[0, 0] = 28  # It becomes sixteen values of 7, and the largest code stands for 6.
    np.save(tmp_path / "x.npy", x)
    formats = ["mxfp4-floor-had16", "mxfp4-rceil-had16"]
    results = report("compare", tmp_path / "x.npy", "--formats", *formats)["formats"]
    assert [result["clipped"] for result in results] == [0.5, 0]


@pytest.mark.parametrize(("bits", "activations"), [(4, None), (8, None), (8, "dynamic")])
def test_int_of_a_width_is_that_width_by_name(llama, tmp_path, bits, activations):
    for folder, format in {"a": lp.Int(bits, "row"), "b": f"int{bits}-row"}.items():
        checkpoints.convert(llama, tmp_path / folder, format, activations=activations, device="cpu")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
