"""Checkpoints that others quantized, built here from their definitions."""

import json
import random

import numpy as np
import pytest
from checkpoint_helpers import (
    INDEX,
    PROJECTIONS,
    contents,
    dequantized,
    llama_tensors,
    matrix,
    mutated,
    read_config,
    read_model,
    refusal,
    report,
    run,
    write_llama,
    write_model,
)

import lowprec as lp

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
HF_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4_WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def integers(low, high, *shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def fp4_values(data):
    return E2M1[np.stack([data & 15, data >> 4], axis=-1)].reshape(*data.shape[:-1], -1)


def compressed(format, weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"a": group}}


def write_quantized(folder, tensors, settings, shards=1):
    return write_model(
        folder, tensors, {"model_type": "any", "quantization_config": settings}, shards
    )


def write_nvfp4(folder, way, stored_global):
    data, scale = integers(0, 256, 8, 32), integers(40, 127, 8, 4).view("float8_e4m3fn")
    tensors = {"a.weight_scale": scale, "a.input_scale": np.float32(2)}
    if way == "compressed-tensors":
        tensors |= {"a.weight_packed": data, "a.weight_global_scale": np.float32([stored_global])}
        write_quantized(folder, tensors, compressed("nvfp4-pack-quantized", NVFP4_WEIGHTS))
    else:
        tensors |= {"a.weight": data, "a.weight_scale_2": np.float32(stored_global)}
        settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        write_quantized(folder, tensors, settings if way == "modelopt" else None)
        if way == "modelopt-file":
            side = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
            (folder / "hf_quant_config.json").write_text(json.dumps(side))
    return fp4_values(data) * scale.astype(np.float32).repeat(16, axis=1)


@pytest.mark.parametrize(
    ("way", "stored"),
    [("compressed-tensors", 4096), ("modelopt", 2**-12), ("modelopt-file", 2**-12)],
)
def test_nvfp4_has_the_same_values_whoever_wrote_it(tmp_path, way, stored):
    unscaled = write_nvfp4(tmp_path / "in", way, stored)
    values = dequantized(tmp_path / "in")
    assert list(values) == ["a.weight"]
    np.testing.assert_array_equal(values["a.weight"], unscaled / 4096)
    assert "quantization_config" not in read_config(tmp_path / "in-fp32")
    assert not (tmp_path / "in-fp32" / "hf_quant_config.json").exists()


def test_codes_already_in_the_format_are_kept(tmp_path):
    write_nvfp4(tmp_path / "in", "modelopt", 2**-12)
    report("convert", tmp_path / "in", tmp_path / "out", "--format", "nvfp4")
    before, after = read_model(tmp_path / "in"), read_model(tmp_path / "out")
    assert after["a.weight_packed"].tobytes() == before["a.weight"].tobytes()
    assert after["a.weight_scale"].tobytes() == before["a.weight_scale"].tobytes()
    assert after["a.weight_global_scale"].tolist() == [4096]


@pytest.mark.parametrize("way", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("stored", [0, 1e-42])
@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_a_degenerate_global_scale_gives_finite_values_and_a_warning(tmp_path, way, stored, format):
    write_nvfp4(tmp_path / "in", way, stored)
    outcome = run("convert", tmp_path / "in", tmp_path / "out", "--format", format)
    assert outcome.status == 0 and "warning: a.weight: its global scale" in outcome.err
    assert all(np.isfinite(array).all() for array in read_model(tmp_path / "out").values())


@pytest.mark.parametrize(
    ("shape", "block"), [((576, 7168), [128, 128]), ((192, 200), [128, 128]), ((70, 64), [48, 16])]
)
def test_fp8_blocks_come_from_the_config_and_scales_from_any_shard(tmp_path, shape, block):
    data = matrix(*shape, size=50, dtype="float8_e4m3fn")
    grid = [-(-size // side) for size, side in zip(shape, block, strict=True)]
    scale = np.abs(matrix(*grid, dtype="float32"))
    tensors = {"a.weight": data, "a.weight_scale_inv": scale}
    write_quantized(tmp_path / "in", tensors, HF_FP8 | {"weight_block_size": block}, shards=2)
    spread = np.kron(scale, np.ones(block, np.float32))[: shape[0], : shape[1]]
    wanted = data.astype(np.float32) * spread
    np.testing.assert_array_equal(dequantized(tmp_path / "in")["a.weight"], wanted)


def test_fp8_on_a_skip_list_is_dequantized_with_its_scale(tmp_path):
    data = matrix(128, 128, size=50, dtype="float8_e4m3fn")
    tensors = {"b.weight": matrix(8, 128)}
    for name, scale in {"lm_head": np.float32([[0.25]]), "a": np.uint8([[125]])}.items():
        tensors |= {f"{name}.weight": data, f"{name}.weight_scale_inv": scale}
    write_quantized(tmp_path / "in", tensors, HF_FP8 | {"modules_to_not_convert": ["lm_head"]})
    report("convert", tmp_path / "in", tmp_path / "out", "--format", "int8", "--skip", "a")
    written = read_model(tmp_path / "out")
    for name in ("lm_head", "a"):
        assert f"{name}.weight_scale_inv" not in written
        assert written[f"{name}.weight"].dtype == "bfloat16"
        np.testing.assert_array_equal(written[f"{name}.weight"], data.astype(np.float32) / 4)


@pytest.mark.parametrize(
    ("extra", "settings", "message"),
    [
        ({}, HF_FP8, "a.weight_scale_inv is missing"),
        ({}, None, "a.weight is quantized (float8_e4m3fn), but has no scale"),
        ({"a.weight_scale_inv": np.ones((2, 1), "f4")}, HF_FP8, "the config calls for [1, 1]"),
        ({}, {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ({}, {"quant_method": "modelopt", "quant_algo": "W4A8"}, "quant_algo is 'W4A8'"),
        ({}, compressed("marlin-24", {"num_bits": 4}), "format is 'marlin-24'"),
        ({}, compressed("pack-quantized", {"num_bits": 3}), "3-bit weights"),
        ({"a.weight_g_idx": np.ones(8, "i4")}, compressed("int-quantized", {"a": 1}), "reordered"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, extra, settings, message):
    tensors = {"a.weight": matrix(8, 8, dtype="float8_e4m3fn"), **extra}
    write_quantized(tmp_path / "in", tensors, settings)
    assert message in refusal("convert", tmp_path / "in", tmp_path / "out", "--format", "bf16")


def words(codes, bits):
    """Rows of signed codes as compressed-tensors packs them."""
    each = 32 // bits
    raised = np.pad(codes.astype(np.int64) + 2 ** (bits - 1), [(0, 0), (0, -codes.shape[1] % each)])
    shifted = raised.reshape(len(codes), -1, each) << bits * np.arange(each)
    return shifted.sum(axis=-1).astype(np.uint32).view(np.int32)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("columns", "group"), [(64, 32), (45, None)])
def test_packed_integers_with_ragged_zero_points(tmp_path, bits, columns, group):
    top, groups = 2 ** (bits - 1), columns // group if group else 1
    codes, zero = (integers(-top, top, 11, n, dtype="int32") for n in (columns, groups))
    scale = np.abs(matrix(11, groups))
    tensors = {
        "a.weight_packed": words(codes, bits),
        "a.weight_shape": np.array([11, columns]),
        "a.weight_scale": scale,
        "a.weight_zero_point": words(zero.T, bits).T,
    }
    weights = {"num_bits": bits, "type": "int", "symmetric": False, "group_size": group}
    weights["strategy"] = "group" if group else "channel"
    source = write_quantized(tmp_path / "in", tensors, compressed("pack-quantized", weights))
    zero, scale = (a.astype(np.float32).repeat(columns // groups, axis=1) for a in (zero, scale))
    np.testing.assert_array_equal(dequantized(source)["a.weight"], (codes - zero) * scale)
    if bits == 4:
        format = f"int4-asym-{'g32' if group else 'row'}"
        report("convert", source, tmp_path / "again", "--format", format)
        for name, array in read_model(tmp_path / "again").items():
            np.testing.assert_array_equal(array, tensors[name])


def test_each_module_follows_its_own_group(tmp_path):
    codes, fp4 = integers(-128, 128, 4, 32, dtype="int8"), integers(0, 256, 4, 16)
    tensors = {"a.weight": codes, "a.weight_scale": np.float32([0.5])}
    tensors |= {"x.b.weight_packed": fp4, "x.b.weight_scale": np.full((4, 1), 128, np.uint8)}
    settings = compressed("mixed-precision", {"num_bits": 8, "type": "int", "strategy": "tensor"})
    settings["config_groups"]["b"] = {
        "targets": ["re:.*b$"],
        "format": "mxfp4-pack-quantized",
        "weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
    }
    values = dequantized(write_quantized(tmp_path / "in", tensors, settings))
    np.testing.assert_array_equal(values["a.weight"], codes / 2)
    np.testing.assert_array_equal(values["x.b.weight"], fp4_values(fp4) * 2)


@pytest.mark.parametrize("order", [1, -1])
def test_targets_are_tried_in_the_order_of_compressed_tensors(tmp_path, order):
    codes, zero = integers(-8, 8, 8, 32, dtype="int8"), integers(1, 8, 8, 1, dtype="int8")
    tensors = {"m.down_proj.weight_zero_point": zero}
    for module in ("m.down_proj", "m.up_proj"):
        tensors |= {f"{module}.weight": codes, f"{module}.weight_scale": np.ones((8, 1), "f4")}
    row = {"num_bits": 8, "type": "int", "strategy": "channel"}
    groups = [
        ("a", {"targets": ["re:.*proj$"], "weights": row}),
        ("b", {"targets": ["re:.*down_proj$"], "weights": row | {"symmetric": False}}),
    ]
    settings = compressed("int-quantized", row) | {"config_groups": dict(groups[::order])}
    values = dequantized(write_quantized(tmp_path / "in", tensors, settings))
    np.testing.assert_array_equal(values["m.down_proj.weight"], codes - zero)
    np.testing.assert_array_equal(values["m.up_proj.weight"], codes)


@pytest.mark.parametrize(
    ("name", "value", "status", "is_refused"),
    [
        ("a.weight_zero_point", np.int8([3]), "compressed", True),
        ("a.weight_zero_point", np.int8([0]), "compressed", False),
        ("a.weight_global_scale", np.float32([2]), "frozen", True),
        ("b.weight_scale", np.float32([2]), "compressed", True),
        ("b.weight_scale_inv", np.float32([2]), "compressed", True),
        ("b.weight_scale", np.float32([2]), "frozen", False),
    ],
)
def test_a_scale_or_zero_point_that_is_left_over(tmp_path, name, value, status, is_refused):
    tensors = {"a.weight": np.ones((2, 8), "int8"), "a.weight_scale": np.float32([0.5])}
    tensors |= {"b.weight": matrix(2, 8), name: value}
    settings = compressed("int-quantized", {"num_bits": 8}) | {"quantization_status": status}
    source = write_quantized(tmp_path / "in", tensors, settings)
    if is_refused:
        assert f"{name} is left over" in refusal("inspect", source)
    else:
        assert dequantized(source).keys() == {"a.weight", "b.weight"}


@pytest.mark.parametrize(
    ("algorithm", "scale", "spread"),
    [
        ("FP8", np.float32(0.25), 0.25),
        ("FP8_PER_CHANNEL_PER_TOKEN", np.arange(256, dtype="f4"), np.arange(256)[:, None]),
        ("fp8_pb_wo", np.float32([1, 2]).reshape(2, 1, 1, 1), np.repeat([[1], [2]], 128, axis=0)),
        ("MXFP8", np.tile(np.uint8([126, 129]), (256, 1)), np.repeat([0.5, 4], 32)),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_modelopt_fp8_at_the_top_or_under_text_config(
    tmp_path, algorithm, scale, spread, is_nested
):
    data = matrix(256, 64, size=50, dtype="float8_e4m3fn")
    config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm}}
    config = {"text_config": config | {"dtype": "bfloat16"}} if is_nested else config
    tensors = {"a.weight": data, "a.weight_scale": scale, "a.input_scale": np.float32(1)}
    source = write_model(tmp_path / "in", tensors, config | {"model_type": "any"})
    np.testing.assert_array_equal(dequantized(source)["a.weight"], data.astype("f4") * spread)
    written = json.dumps(read_config(tmp_path / "in-fp32"))
    assert "quantization_config" not in written and "bfloat16" not in written


def write_gpt_oss(folder):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    blocks, scales = integers(0, 256, 2, 6, 3, 16), integers(120, 130, 2, 6, 3)
    tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales, "a.weight": matrix(8, 32)}
    write_quantized(folder, tensors, {"quant_method": "mxfp4"}, shards=2)
    values = fp4_values(blocks) * 2.0 ** (scales[..., None] - 127.0)
    return name, values.reshape(2, 6, 96).transpose(0, 2, 1)


def test_gpt_oss_experts_are_decoded_and_transposed(tmp_path):
    name, wanted = write_gpt_oss(tmp_path / "in")
    np.testing.assert_array_equal(dequantized(tmp_path / "in", "bf16")[name], wanted)
    written = report("convert", tmp_path / "in", tmp_path / "out", "--format", "fp8-row")
    assert written["skipped"] == {name: "fused experts"}
    np.testing.assert_array_equal(read_model(tmp_path / "out")[name], wanted)


WRITTEN = [
    *(["--format", name] for name in ("int4", "int4-g32-asym", "int8", "fp8", "fp8-row")),
    *(["--format", name] for name in ("fp8-128x128", "mxfp8", "mxfp4")),
    ["--format", "int8-row", "--activations", "dynamic"],
    ["--format", "fp8-64x64", "--target", "hf-fp8"],
    ["--format", "mxfp6", "--target", "lowprec"],
]


@pytest.mark.parametrize("options", WRITTEN, ids=" ".join)
def test_what_convert_writes_it_reads(tmp_path, options):
    source, out = write_llama(tmp_path / "in"), tmp_path / "out"
    format = report("convert", source, out, *options, "--max-shard-size", "40KB")["format"]
    values = dequantized(out, "bf16")
    assert values.keys() == llama_tensors().keys()
    for name, x in llama_tensors().items():
        wanted = lp.fake_quantize(x, format) if name in PROJECTIONS else x
        np.testing.assert_array_equal(values[name], wanted)
    assert read_config(tmp_path / "out-bf16") == read_config(source)


def test_converting_between_formats_rounds_the_exact_values(tmp_path):
    report("convert", write_llama(tmp_path / "in"), tmp_path / "fp8", "--format", "fp8-row")
    report("convert", tmp_path / "fp8", tmp_path / "mx", "--format", "mxfp4")
    values = dequantized(tmp_path / "mx")
    for name in PROJECTIONS:
        between = lp.quantize(llama_tensors()[name], "fp8-row").dequantize("float32")
        np.testing.assert_array_equal(values[name], lp.fake_quantize(between, "mxfp4"))


@pytest.mark.parametrize("format", ["int4-g32-asym", "fp8-128x128", "mxfp4", "nvfp4", "fp8-32x32"])
@pytest.mark.slow
def test_fuzzed_configs_and_indexes_work_or_are_refused_clearly(tmp_path, format):
    source, folder = write_model(tmp_path / "in", {"a.weight": matrix(32, 32)}, {}), tmp_path / "q"
    target = "hf-fp8" if format == "fp8-32x32" else "compressed-tensors"
    report("convert", source, folder, "--format", format, "--target", target)
    originals = {name: json.loads((folder / name).read_text()) for name in ("config.json", INDEX)}
    originals["config.json"] |= {"dtype": "bfloat16", "model_type": "llama"}
    draws, statuses = random.Random(format), set()
    for _ in range(150):
        chosen = draws.choice([INDEX, *["config.json"] * 4])
        for name, document in originals.items():
            document = mutated(document, draws) if name == chosen else document
            (folder / name).write_text(json.dumps(document))
        outcome = run("convert", folder, tmp_path / "out", "--format", "int8-row", "--force")
        statuses.add(outcome.status)
        assert outcome.status == 0 or outcome.err.startswith(f"lowprec: error: {folder}")
    assert statuses == {0, 1}


@pytest.mark.gpu
@pytest.mark.parametrize("options", [*WRITTEN, ["--format", "nvfp4"]], ids=" ".join)
def test_the_gpu_writes_and_reads_the_same_files_as_the_cpu(tmp_path, options):
    source = write_llama(tmp_path / "in", shards=3)
    for device in ("cpu", "cuda"):
        out = tmp_path / device
        written = report("convert", source, out / "q", *options, device=device)
        assert written["device"].startswith(device)
        report("convert", out / "q", out / "dense", "--format", "bf16", device=device)
        report("convert", out / "q", out / "nvfp4", "--format", "nvfp4", device=device)
    assert contents(tmp_path / "cuda") == contents(tmp_path / "cpu")


@pytest.mark.gpu
def test_the_gpu_decodes_gpt_oss(tmp_path):
    name, wanted = write_gpt_oss(tmp_path / "in")
    report("convert", tmp_path / "in", tmp_path / "out", "--format", "bf16", device="cuda")
    np.testing.assert_array_equal(read_model(tmp_path / "out")[name], wanted)
