"""GPTQ, AWQ, bitsandbytes and two vendors' FP8: real files, and others built from definitions."""

import json
import random
import shutil

import numpy as np
import pytest
import safetensors.numpy
from checkpoint_helpers import (
    DOWN,
    Q,
    matrix,
    mutated,
    read_config,
    read_model,
    refusal,
    report,
    run,
    write_model,
)
from vectors import vector

import lowprec as lp
from lowprec import checkpoints

REAL = {
    "gptq-int4-sym": "int4-g32-fp16",
    "gptq-int4-asym-actorder": "int4-g32-asym-zp-fp16, reordered",
    "awq-int4": "int4-g32-asym-zp-fp16",
    "bnb-nf4-double": "nf4",
    "bnb-int8": "int8-row",
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
FP4 = np.float32([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
LEVELS = {"fp4": np.concatenate([FP4, -FP4]), "nf4": np.float32(lp.NF4()._scheme.element.values)}


def values_in(folder):
    loaded = checkpoints.load(folder).items()
    return {n: w if isinstance(w, np.ndarray) else w.dequantize("float32") for n, w in loaded}


def expected_of(name):
    tensors = checkpoints.load(vector(f"checkpoints/{name}") / "expected.safetensors")
    assert {Q, DOWN} == tensors.keys()
    return tensors


def write(folder, tensors, settings, **config):
    return write_model(
        folder, tensors, {"model_type": "any", "quantization_config": settings} | config
    )


@pytest.mark.parametrize("name", REAL)
def test_real_files_have_their_libraries_values(name, tmp_path):
    folder = vector(f"checkpoints/{name}")
    listed = json.loads(run("inspect", folder, "--json").out)["tensors"]
    assert {each["format"] for each in listed if "_proj" in each["name"]} == {REAL[name]}
    report("convert", folder, tmp_path / "dense", "--format", "fp32")
    assert "quantization_config" not in read_config(tmp_path / "dense")
    assert not (tmp_path / "dense" / "quantize_config.json").exists()
    for found in (values_in(folder), read_model(tmp_path / "dense")):
        for key, wanted in expected_of(name).items():
            np.testing.assert_allclose(found[key], wanted, rtol=2e-7 * (name == "bnb-int8"))
    assert report("compare", folder, "--formats", "int8")
    report("convert", folder, tmp_path / "fp8", "--format", "fp8-row")


@pytest.mark.parametrize(
    ("name", "format"), [("awq-int4", "int4-g32-asym"), ("gptq-int4-sym", "int4-g32")]
)
def test_compressed_tensors_keeps_the_codes(name, format, tmp_path):
    report("convert", vector(f"checkpoints/{name}"), tmp_path / "out", "--format", format)
    for key, wanted in expected_of(name).items():
        np.testing.assert_array_equal(values_in(tmp_path / "out")[key], wanted)


def words(fields, bits):
    """Each row as one long number, cut into int32."""
    numbers = [sum(int(field) << bits * n for n, field in enumerate(row)) for row in fields]
    size = 4 * -(-fields.shape[1] * bits // 32)
    return np.stack([np.frombuffer(number.to_bytes(size, "little"), "<i4") for number in numbers])


def gptq_layer(
    module, bits, size, version="gptq", is_symmetric=False, is_shuffled=False, length=160
):
    rng, groups = np.random.default_rng(bits), np.arange(length) // size * (size > 0)
    groups = rng.permutation(groups) if is_shuffled else groups
    codes, zeros = (rng.integers(0, 2**bits, (n, 32)) for n in (length, groups.max() + 1))
    zeros[0, :2] = 0
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if is_symmetric else zeros
    scales, stored = matrix(*zeros.shape, dtype="float16"), words(zeros, bits)
    if version == "gptq":
        ones = words(np.ones_like(zeros), bits)
        stored = words((zeros - 1) % 8, bits) if bits == 3 else stored - ones
    tensors = {"qweight": words(codes.T, bits).T, "qzeros": stored, "scales": scales}
    tensors |= {"g_idx": groups.astype("i4")}
    values = ((codes - zeros[groups]) * scales[groups].astype("f4")).T.astype("f4")
    return {f"{module}.{leaf}": array for leaf, array in tensors.items()}, values


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("size", "version", "is_symmetric", "is_shuffled"),
    [(32, "gptq", False, False), (64, "gptq_v2", False, True), (-1, "gptq", True, False)],
)
def test_every_kind_of_gptq(tmp_path, bits, size, version, is_symmetric, is_shuffled):
    tensors, values = gptq_layer("a", bits, size, version, is_symmetric, is_shuffled)
    # As some say of zero points that are not.
    settings = {"bits": bits, "group_size": size, "sym": True, "checkpoint_format": version}
    folder = write(tmp_path / "in", tensors, {"quant_method": "gptq", **settings})
    np.testing.assert_array_equal(values_in(folder)["a.weight"], values)
    if not is_shuffled:
        assert checkpoints.load(folder)["a.weight"].format.symmetric == is_symmetric


def test_gptq_overrides_and_a_config_of_its_own(tmp_path):
    layers = {"a.x": (8, 64), "a.y": (2, 32), "b.a": (4, 32)}
    built = {module: gptq_layer(module, *own) for module, own in layers.items()}
    tensors = {k: v for own, _ in built.values() for k, v in own.items() if "b.a.g_idx" not in k}
    folder = write_model(
        tmp_path / "in", tensors | {"a.z.weight": matrix(4, 8)}, {"dtype": "float16"}
    )
    dynamic = {r"+:a\.x": {"bits": 8, "group_size": 64}, "a": {"bits": 2}, r"-:a\.z": {}}
    settings = {"bits": 4, "group_size": 32, "dynamic": dynamic}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    for module, (_, values) in built.items():
        np.testing.assert_array_equal(values_in(folder)[f"{module}.weight"], values)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_gpt2_gets_its_own_layout_back(tmp_path, is_shuffled):
    tensors, values = gptq_layer("h.0.attn.c_proj", 4, 32, is_shuffled=is_shuffled)
    folder = write(tmp_path / "in", tensors, GPTQ, model_type="gpt2")
    report("convert", folder, tmp_path / "out", "--format", "fp32")
    np.testing.assert_array_equal(read_model(tmp_path / "out")["h.0.attn.c_proj.weight"], values.T)


def bitsandbytes_layer(kind, shape, size, is_nested=False, storage="uint8"):
    rng, count = np.random.default_rng(0), int(np.prod(shape))
    codes, amax = (
        rng.integers(0, 16, count + count % 2, np.uint8),
        rng.random(-(-count // size), "f4"),
    )
    state = {"quant_type": kind, "blocksize": size, "dtype": "float16", "shape": shape}
    tensors = {"": (codes[::2] << 4 | codes[1::2]).view(storage)[:, None], ".absmax": amax}
    if is_nested:
        levels, outer = rng.random(256, "f4"), rng.random(-(-len(amax) // 4), "f4")
        inner = rng.integers(0, 256, len(amax), np.uint8)
        amax = levels[inner] * outer[np.arange(len(amax)) // 4] + np.float32(0.3)
        tensors |= {".absmax": inner, ".nested_quant_map": levels, ".nested_absmax": outer}
        state |= {"nested_blocksize": 4, "nested_offset": 0.3, "nested_dtype": "float32"}
    tensors[".quant_map"] = LEVELS[kind]
    tensors[f".quant_state.bitsandbytes__{kind}"] = np.frombuffer(json.dumps(state).encode(), "u1")
    values = (LEVELS[kind][codes[:count]] * amax[np.arange(count) // size]).reshape(shape)
    return {f"a.weight{leaf}": array for leaf, array in tensors.items()}, values


@pytest.mark.parametrize(
    ("arguments", "format"),
    [
        (("nf4", (6, 128), 64), "nf4"),
        (("nf4", (6, 80), 64, True, "bfloat16"), "nf4-g16"),
        (("fp4", (6, 256), 128, True), "fp8-1x128"),
        (("nf4", (7, 21), 64), None),
    ],
)
def test_every_kind_of_bitsandbytes(tmp_path, arguments, format):
    tensors, values = bitsandbytes_layer(*arguments)
    folder = write(tmp_path / "in", tensors, {"load_in_8bit": False, "load_in_4bit": True})
    assert str(getattr(checkpoints.load(folder)["a.weight"], "format", None)) == str(format)
    tolerance = 3e-7 * (arguments[0] == "fp4")
    np.testing.assert_allclose(values_in(folder)["a.weight"], values, rtol=tolerance)


def test_deepseek_v4(tmp_path):
    rng, (attention, expert) = (
        np.random.default_rng(0),
        ("layers.0.attn.wq_a", "layers.0.ffn.experts.0.w1"),
    )
    codes, q = matrix(256, 128, size=9, dtype="float8_e4m3fn"), lp.quantize(matrix(8, 64), "mxfp4")
    powers = rng.integers(120, 130, (2, 1), np.uint8)
    tensors = {f"{attention}.weight": codes, f"{attention}.scale": powers.view("float8_e8m0fnu")}
    tensors |= {
        f"{expert}.weight": q.data.view("i1"),
        f"{expert}.scale": q.scale.view("float8_e8m0fnu"),
    }
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    folder = write(
        tmp_path / "in", {"layers.0.hc_attn_scale": matrix(3)}, settings, expert_dtype="fp4"
    )
    lp.save(folder / "model.safetensors", read_model(folder) | tensors)
    report("convert", folder, tmp_path / "out", "--format", "fp32")
    found = read_model(tmp_path / "out")
    assert len(found) == 3 and "expert_dtype" not in read_config(tmp_path / "out")
    wanted = codes.astype("f4") * 2.0 ** (powers.astype("f4") - 127).repeat(128, 0)
    np.testing.assert_array_equal(found[f"{attention}.weight"], wanted)
    np.testing.assert_array_equal(found[f"{expert}.weight"], q.dequantize("float32"))


def test_mistral_small_4(tmp_path):
    fused, linear = "model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.self_attn.o_proj"
    codes, scales = matrix(3, 16, 32, size=9, dtype="float8_e4m3fn"), abs(matrix(3, 1, 1))
    tensors = {
        fused: codes,
        f"{fused}_scale_inv": scales,
        f"{fused}_activation_scale": scales.ravel(),
    }
    tensors |= {f"{linear}.weight": codes[0], f"{linear}.weight_scale_inv": scales[0, 0, 0]}
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    config = {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}
    folder = write(
        tmp_path / "in",
        tensors | {f"{linear}.activation_scale": scales[1, 0, 0]},
        settings,
        **config,
    )
    wanted = codes.astype("f4") * scales.astype("f4")
    report("convert", folder, tmp_path / "same", "--format", "fp8", "--target", "lowprec")
    for found in map(values_in, (folder, tmp_path / "same")):
        assert found.keys() == {fused, f"{linear}.weight"}
        np.testing.assert_array_equal(found[fused], wanted)
        np.testing.assert_array_equal(found[f"{linear}.weight"], wanted[0])


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"checkpoint_format": "marlin"}, {}, "checkpoint_format is 'marlin'"),
        ({"format": "gptq_p"}, {}, "is 'gptq_p'"),
        ({"pack_dtype": "int16"}, {}, "pack_dtype is 'int16'"),
        ({"bits": 5}, {}, "bits is 5"),
        ({"bits": 8}, {}, "the config calls for"),
        ({"group_size": 64}, {}, "the config calls for"),
        ({}, {"a.g_idx": np.zeros(160, "i4")}, "g_idx does not give each group"),
        ({}, {"a.g_idx": np.arange(160, dtype="i4") - 9}, "g_idx does not give each group"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "version is 'gemv'"),
        ({"quant_method": "awq"}, {}, "the config calls for"),
        ({"quant_method": "bitsandbytes"}, {}, "a.qweight is quantized"),
    ],
)
def test_unknown_variants_are_refused_by_name(tmp_path, settings, changes, message):
    write(tmp_path / "in", gptq_layer("a", 4, 32)[0] | changes, GPTQ | settings)
    assert message in refusal("convert", tmp_path / "in", tmp_path / "out", "--format", "bf16")


def test_a_gguf_file_is_called_one(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(64))
    for path in (tmp_path, tmp_path / "model.gguf"):
        assert "llama.cpp's GGUF" in refusal("compare", path)


@pytest.mark.parametrize("name", REAL)
def test_a_damaged_checkpoint_is_read_or_refused(name, tmp_path):
    source, chance = vector(f"checkpoints/{name}"), random.Random(0)
    config, stored = read_config(source), safetensors.numpy.load_file(source / "model.safetensors")
    tensors = {key: own for key, own in stored.items() if ".q_proj" in key}
    config["quantization_config"].pop("meta", None)
    refusals = 0
    for _ in range(120):
        own, key = dict(tensors), chance.choice(sorted(tensors))
        settings = config["quantization_config"]
        if "quant_state" in key:
            text = json.dumps(mutated(json.loads(own[key].tobytes()), chance))
            own[key] = np.frombuffer(text.encode(), "u1")
        elif chance.random() < 0.5:
            settings = mutated(settings, chance)
        elif change := chance.choice(
            [
                None,
                np.ravel,
                np.transpose,
                np.float32,
                lambda a: a[None, ...],
                lambda a: a.ravel()[:0],
            ]
        ):
            own[key] = change(own[key])
        else:
            del own[key]
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        try:
            values_in(write(tmp_path / "in", own, settings))
        except ValueError:
            refusals += 1
    assert 10 < refusals < 120
