"""Which weights get which format, by default and by `--override`, and how the config says so."""

import re
import shlex

import numpy as np
import pytest
from checkpoint_helpers import (
    DOWN,
    PROJECTIONS,
    K,
    Q,
    V,
    advice_in,
    llama_tensors,
    matrix,
    read_config,
    read_model,
    refusal,
    report,
    run,
    served_as,
    ways_in,
    write_llama,
    write_model,
)

import lowprec as lp
from lowprec import checkpoints

TEXT = [f"language_model.model.layers.{at}.mlp.fc2" for at in (0, 1, 10)]
VISION = [f"vision_tower.vision_model.encoder.layers.0.mlp.fc{at}" for at in (1, 2)]
AUDIO, ROUTER = "audio_tower.layers.0.fc2", "language_model.model.layers.0.mlp.gate"
HEAD, PROJECTOR = "language_model.lm_head", "multi_modal_projector.linear_1"
EMBEDDING = "language_model.model.embed_tokens"


def write_modules(folder, modules, shapes=None, **config):
    tensors = {
        f"{module}.weight": matrix(*(shapes or {}).get(module, (8, 128)), seed=at, size=1 + at)
        for at, module in enumerate(modules)
    }
    return write_model(folder, tensors, {"model_type": "any"} | config)


@pytest.fixture
def multimodal(tmp_path):
    modules = [*TEXT, *VISION, AUDIO, ROUTER, HEAD, PROJECTOR, EMBEDDING]
    return write_modules(tmp_path / "in", modules, {VISION[1]: (8, 4304)})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def formats_in(folder):
    tensors = report("inspect", folder)["tensors"]
    return {t["name"][:-7]: t["format"] for t in tensors if "float" not in t["format"]}


def test_towers_routers_and_heads_stay_dense(multimodal, out):
    written = report("convert", multimodal, out, "--format", "int4")
    assert {name[:-7]: reason for name, reason in written["skipped"].items()} == {
        **dict.fromkeys([*VISION, AUDIO], "vision or audio tower"),
        ROUTER: "router",
        HEAD: "output head",
        PROJECTOR: "outside the layers",
        EMBEDDING: "embedding",
    }
    assert written["warnings"] == []


def test_what_vllm_holds_dense_stays_so(tmp_path, out):
    dense = ["layers.61.eh_proj", "layers.0.attn.indexer.wk", "layers.0.attn.indexer.weights_proj"]
    source = write_modules(tmp_path / "in", [*dense, "layers.0.attn.indexer.wq_b"])
    report("convert", source, out, "--format", "mxfp4")
    assert formats_in(out).keys() == {"layers.0.attn.indexer.wq_b"}
    assert not any(served_as(out, module) for module in dense)


def test_a_part_of_a_model_keeps_its_own_exceptions(tmp_path, out):
    modules = ["decoder.transformer.h.0.attn.c_attn", "encoder.layer.0.output.dense"]
    source = write_modules(tmp_path / "in", modules, decoder={"model_type": "gpt2"})
    written = report("convert", source, out, "--format", "mxfp4")
    assert written["skipped"] == {f"{modules[0]}.weight": "Conv1D weight"}


def test_a_model_that_is_all_tower_is_quantized(tmp_path, out):
    report("convert", write_modules(tmp_path / "in", VISION), out, "--format", "mxfp4")
    assert formats_in(out).keys() == set(VISION)


@pytest.mark.parametrize(
    ("overrides", "changed"),
    [
        (["fc2=fp8"], dict.fromkeys(TEXT, "fp8")),
        (["*=fp8"], dict.fromkeys(TEXT, "fp8")),
        (["layers.1=fp8"], {TEXT[1]: "fp8"}),
        (["fc1=fp8"], {VISION[0]: "fp8"}),
        (["re:audio|.*10=fp8"], {AUDIO: "fp8", TEXT[2]: "fp8"}),
        (
            ["vision_tower=mxfp8", "fc2=fp8"],
            dict.fromkeys([*TEXT, VISION[1]], "fp8") | {VISION[0]: "mxfp8"},
        ),
        (["lm_head=fp8", "gate=mxfp8"], {HEAD: "fp8", ROUTER: "mxfp8"}),
        (["fc2=fp8", "layers.0=bf16"], {TEXT[0]: None, TEXT[1]: "fp8", TEXT[2]: "fp8"}),
    ],
)
def test_overrides_reach_what_they_name(multimodal, out, overrides, changed):
    options = [word for override in overrides for word in ("--override", override)]
    written = report("convert", multimodal, out, "--format", "mxfp4", "--for", "lowprec", *options)
    wanted = {m: format for m, format in (dict.fromkeys(TEXT, "mxfp4") | changed).items() if format}
    assert formats_in(out) == wanted
    assert {f"{module}.weight" for module in changed} <= written["overridden"].keys()
    storage = {"fp8": "float", "mxfp8": "mxfp8", "mxfp4": "mxfp4-pack"}
    for module in (*TEXT, *VISION, AUDIO, ROUTER, HEAD, PROJECTOR):
        # On disk, and as transformers has them.
        moved = re.sub(r"language_model\.model|^(?=vision|audio|multi)", r"model.\g<0>", module)
        for name in (module, moved.replace(".model.", ".").replace("vision_model.", "")):
            group = served_as(out, name)
            found = group and group["format"].removesuffix("-quantized")
            assert found == storage.get(wanted.get(module)), name


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("absent=fp8", "--override absent matches no tensor"),
        ("embed_tokens=fp8", "matches nothing that can be quantized"),
    ],
)
def test_an_override_that_will_not_do_what_it_says_is_warned_of(multimodal, out, override, warning):
    written = report("convert", multimodal, out, "--format", "mxfp4", "--override", override)
    assert any(warning in text for text in written["warnings"])


def test_a_router_is_quantized_only_for_a_loader_that_reads_it(multimodal, out):
    command = ["convert", multimodal, out, "--format", "mxfp4", "--override", "gate=mxfp4"]
    error = refusal(*command)
    assert f"vLLM holds {ROUTER}.weight dense" in error
    assert ways_in(error) == [[], ["--for", "transformers"]] and "without --override" in error
    assert f"{ROUTER}.weight" in report(*command, "--for", "transformers")["converted"]


def test_a_tied_head_stays_dense_though_it_is_asked_for(tmp_path, out):
    source = write_llama(tmp_path / "in", **{"lm_head.weight": matrix(96, 128)})
    written = report("convert", source, out, "--format", "int8", "--override", "lm_head=int8")
    assert written["skipped"]["lm_head.weight"] == "tied to the embedding"
    assert "matches nothing that can be quantized" in written["warnings"][0]


def test_an_override_covers_a_fused_set_and_a_skip_beats_it(tmp_path, out):
    options = ["--override", "k_proj=int8", "--override", "down_proj=int8", "--skip", "down_proj"]
    outcome = run("convert", write_llama(tmp_path / "in"), out, "--format", "mxfp4", *options)
    assert "also covers" in outcome.out and "3 tensors in int8-bf16" in outcome.out
    values, tensors = checkpoints.load(out), llama_tensors()
    for name in set(PROJECTIONS) - {DOWN}:
        wanted = lp.fake_quantize(tensors[name], "int8-bf16" if name in (Q, K, V) else "mxfp4")
        np.testing.assert_array_equal(values[name].dequantize(), wanted)
    np.testing.assert_array_equal(values[DOWN], tensors[DOWN])
    assert served_as(out, *(name[:-7] for name in (Q, K, V)))["weights"]["num_bits"] == 8


def test_a_joined_module_is_found_under_its_own_name_too(tmp_path, out):
    modules = [f"layers.{at}.attn.{x}_proj" for at in range(2) for x in "qkv"]
    source = write_modules(tmp_path / "in", [*modules, "layers.2.attn.qkv_proj", "layers.3.mlp.fc"])
    options = ["--override", "layers.0.attn.k_proj=int8", "--skip", "qkv_proj"]
    report("convert", source, out, "--format", "mxfp4", *options)
    groups = [served_as(out, f"layers.{at}.attn.qkv_proj") for at in range(3)]
    assert [group and group["weights"]["num_bits"] for group in groups] == [8, 4, None]


def test_activations_go_to_the_formats_that_take_them(tmp_path, out):
    options = ["--format", "fp8-row", "--activations", "dynamic", "--override", "mlp=int4"]
    written = report("convert", write_llama(tmp_path / "in"), out, *options)
    assert "the layers in int4 quantize no activations" in written["notes"]
    assert "input_activations" in served_as(out, Q[:-7])
    assert "input_activations" not in served_as(out, DOWN[:-7])


@pytest.mark.parametrize("options", ["--format int4", "--format mxfp4", "--format int4-asym"])
@pytest.mark.parametrize("misfit", [TEXT[1], VISION[1]])
def test_each_piece_of_advice_on_a_misfit_works(tmp_path, out, options, misfit):
    source = write_modules(tmp_path / "in", [*TEXT, *VISION], {misfit: (8, 4304)})
    options = [*options.split(), "--override", f"vision_tower={options.split()[1]}", "--force"]
    error = refusal("convert", source, out, *options)
    pieces = re.findall(r"(--.*?) (?:fits every weight|changes only)", error)
    assert pieces and "g16" not in error
    for advice in pieces:
        written = report("convert", source, out, *options, *shlex.split(advice))
        assert written["warnings"] == []


@pytest.mark.parametrize(("rows", "verb"), [(576, "refuses"), (192, "misreads"), (200, "misreads")])
def test_hf_fp8_holds_partial_blocks_unless_they_would_be_misread(tmp_path, out, rows, verb):
    source = write_modules(tmp_path / "in", TEXT, {TEXT[0]: (rows, 256)})
    command = ["convert", source, out, "--format", "fp8-128x128", "--target", "hf-fp8", "--force"]
    text = report(*command)["warnings"][0] if verb == "refuses" else refusal(*command)
    assert f"without FP8, {verb} the partial blocks of {TEXT[0]}" in text
    assert report(*command, *advice_in(text))["warnings"] == []
    assert report(*command, "--for", "vllm")["warnings"] == []
    name = f"{TEXT[0]}.weight"
    wanted = lp.fake_quantize(read_model(source)[name], "fp8-128x128")
    np.testing.assert_array_equal(checkpoints.load(out)[name].dequantize(), wanted)


def test_hf_fp8_lists_what_has_no_tensor(multimodal, out):
    report("convert", multimodal, out, "--format", "fp8-128x128", "--target", "hf-fp8")
    listed = read_config(out)["quantization_config"]["modules_to_not_convert"]
    for name in ("proj_out", "model.vision_tower.encoder.layers.0.mlp.fc1", TEXT[0]):
        assert any(re.fullmatch(each, name) for each in listed) == (name != TEXT[0])


@pytest.mark.parametrize(
    "leaves",
    [("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"), ("to_q", "to_k", "to_v"), "qkv"],
    ids=" ".join,
)
def test_what_servers_fuse_shares_a_scale_and_a_skip(tmp_path, out, leaves):
    modules = [f"layers.0.attn.{leaf}" for leaf in leaves]
    source = write_modules(tmp_path / "in", [*modules, "layers.0.attn.o"])
    report("convert", source, out, "--format", "nvfp4")
    scales = {n: x.item() for n, x in read_model(out).items() if n.endswith("global_scale")}
    assert len({scales[f"{module}.weight_global_scale"] for module in modules}) == 1
    assert len(set(scales.values())) == 2
    report("convert", source, out, "--format", "nvfp4", "--skip", leaves[-1], "--force")
    assert formats_in(out).keys() == {"layers.0.attn.o"} and served_as(out, *modules) is None


def test_a_skip_covers_its_set_where_only_an_override_quantizes(tmp_path):
    options = ["--format", "bf16", "--override", "*_proj=int8", "--skip", "k_proj"]
    converted = report("convert", write_llama(tmp_path / "in"), tmp_path / "out", *options)
    assert DOWN in converted["converted"] and {Q, K, V}.isdisjoint(converted["converted"])


def test_names_that_the_fp8_loader_mistakes_stay_dense_or_are_refused(tmp_path, out):
    name = "model.layers.0.mix.inject_weight.weight"
    tensors = {name: matrix(4, 128), DOWN: matrix(128, 128)}
    options = ["--target", "hf-fp8", "--format", "fp8-128x128", "--dry-run"]
    written = report("convert", write_model(tmp_path / "a", tensors, {"a": 1}), out, *options)
    assert written["skipped"] == {name: "transformers would lose its scales"}
    source = write_model(tmp_path / "b", tensors | {"model.gate.scale": matrix(8)}, {"a": 1})
    error = refusal("convert", source, out, *options)
    assert "model.gate.scale for a block scale" in error
    assert report("convert", source, out, *options, *advice_in(error))["warnings"] == []


@pytest.mark.parametrize(
    ("model_type", "tower", "text"),
    [
        ("granite_speech", "encoder.layers.0.ff1.up_proj", TEXT[0]),
        ("granite_speech", "model.projector.qformer.encoder.layer.0.output.dense", TEXT[0]),
        ("canary", "model.encoder.layers.0.self_attn.o_proj", "model.decoder.layers.0.mlp.fc1"),
        ("vision-encoder-decoder", "encoder.encoder.layer.0.fc", "decoder.bert.encoder.layer.0.fc"),
        ("minicpmv4_6", "model.merger.mlp.0.linear_1", TEXT[0]),
        ("minicpmv", "vpm.encoder.layers.0.mlp.fc2", "llm.model.layers.0.mlp.fc2"),
        ("blip-2", "qformer.encoder.layer.0.output.fc2", TEXT[0]),
        ("cosmos3_omni", "blocks.0.mlp.fc2", "layers.0.mlp.fc2"),
    ],
)
def test_a_tower_that_is_not_named_like_one_stays_dense(tmp_path, out, model_type, tower, text):
    source = write_modules(tmp_path / "in", [tower, text], model_type=model_type)
    written = report("convert", source, out, "--format", "int4")
    assert written["skipped"] == {f"{tower}.weight": "vision or audio tower"}
    assert served_as(out, text) and not served_as(out, tower)
    asked = ["--override", f"re:{tower.partition('.0.')[0]}=int4", "--force"]
    assert report("convert", source, out, "--format", "int4", *asked)["skipped"] == {}
