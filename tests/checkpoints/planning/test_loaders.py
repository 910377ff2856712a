"""transformers opens what `convert` writes, and computes with the weights that lowprec means."""

import numpy as np
import pytest
from checkpoint_helpers import (
    GATE,
    LLAMA,
    PROJECTIONS,
    UP,
    K,
    Q,
    V,
    llama_tensors,
    matrix,
    read_model,
    report,
    write_llama,
    write_model,
)

import lowprec as lp

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore")


def logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    with torch.no_grad():
        return model(torch.arange(24)[None]).logits.float().numpy()


def rounded_by_hand(tensors, format):
    rounded = dict(tensors)
    for name in PROJECTIONS:
        fused = next((names for names in [(Q, K, V), (GATE, UP)] if name in names), [name])
        amax = max(float(np.abs(tensors[each]).max()) for each in fused)
        rounded[name] = lp.fake_quantize(
            tensors[name], format, amax=amax if format == "nvfp4" else None
        )
    return rounded


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("format", "target", "dtype"),
    [
        *(
            (format, "compressed-tensors", "bfloat16")
            for format in (
                *("int4", "int4-asym", "int4-g32-asym", "int4-row-asym", "int8", "int8-row"),
                *("fp8", "fp8-row", "fp8-128x128", "fp8-pow2", "fp8-row-pow2", "fp8-128x128-pow2"),
                *("mxfp8", "mxfp4", "nvfp4"),
            )
        ),
        ("int4-asym", "compressed-tensors", "float16"),
        ("int4", "compressed-tensors", "float32"),
        ("fp8-row", "compressed-tensors", "float32"),
        ("fp8-128x128", "hf-fp8", "bfloat16"),
        ("fp8-64x64", "hf-fp8", "bfloat16"),
        ("fp8-32x32", "hf-fp8", "bfloat16"),
    ],
)
def test_logits_equal_those_of_the_dequantized_weights(tmp_path, format, target, dtype):
    if target == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    elif torch.cuda.is_available():
        pytest.skip("beside a GPU, transformers runs hf-fp8 through kernels that it downloads")
    source, out = write_llama(tmp_path / "in", dtype), tmp_path / "out"
    options = ["--format", format, "--target", target, "--max-shard-size", "60KB"]
    written = report("convert", source, out, *options)
    by_hand = rounded_by_hand(llama_tensors(dtype), written["format"])
    got, wanted = logits(out), logits(write_llama(tmp_path / "dense", dtype, **by_hand))
    assert [text for text in written["warnings"] if text.startswith("transformers")] == []
    is_fp8_rounded = format in ("fp8", "fp8-row", "fp8-128x128") and target != "hf-fp8"
    if format == "nvfp4" or (is_fp8_rounded and dtype != "float32"):
        # The loader rounds in other places, so some weights differ by one bfloat16 step.
        assert distance(got, wanted) < 2**-6 < distance(logits(source), wanted) / 2
    else:
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("format", "activations", "dtype", "tolerance"),
    [
        *((format, "dynamic", "bfloat16", 0.15) for format in ("int8-row", "fp8", "fp8-row")),
        *((format, "dynamic", "bfloat16", 0.15) for format in ("fp8-128x128", "mxfp8")),
        ("mxfp4", "dynamic", "bfloat16", 0.6),
        ("mxfp8", "none", "float32", 0.15),
        ("nvfp4", "none", "float16", 0.4),
    ],
)
def test_other_settings_run_unedited(tmp_path, format, activations, dtype, tolerance):
    pytest.importorskip("compressed_tensors")
    source, out = write_llama(tmp_path / "in", dtype), tmp_path / "out"
    report("convert", source, out, "--format", format, "--activations", activations)
    assert 0 < distance(logits(out), logits(source)) < tolerance


def test_skipped_modules_and_an_untied_head_load_dense(tmp_path):
    pytest.importorskip("compressed_tensors")
    tensors = llama_tensors() | {"lm_head.weight": matrix(96, 128, seed=20)}
    config = LLAMA | {"tie_word_embeddings": False, "dtype": "bfloat16"}
    source, out = write_model(tmp_path / "in", tensors, config), tmp_path / "out"
    report("convert", source, out, "--format", "mxfp4", "--skip", "up_proj")
    by_hand = rounded_by_hand(tensors, "mxfp4") | {GATE: tensors[GATE], UP: tensors[UP]}
    np.testing.assert_array_equal(
        logits(out), logits(write_model(tmp_path / "dense", by_hand, config))
    )


def test_a_mixture_of_experts_loads(tmp_path):
    pytest.importorskip("compressed_tensors")
    config = transformers.Qwen3MoeConfig(
        **{key: LLAMA[key] for key in LLAMA if key not in ("model_type", "architectures")},
        num_experts=2,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
    )
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(tmp_path / "in")
    written = report("convert", tmp_path / "in", tmp_path / "out", "--format", "int4")
    report("convert", tmp_path / "out", tmp_path / "dense", "--format", "bf16")
    assert "model.layers.0.mlp.experts.1.up_proj.weight_packed" in read_model(tmp_path / "out")
    assert written["skipped"]["model.layers.0.mlp.gate.weight"] == "router"
    np.testing.assert_array_equal(logits(tmp_path / "out"), logits(tmp_path / "dense"))
