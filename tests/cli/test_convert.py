"""`lowprec convert`: what it quantizes, what it says, and what it never destroys."""

import json
import re
import shutil
import signal
import tracemalloc

import numpy as np
import pytest
from checkpoint_helpers import (
    DOWN,
    GATE,
    INDEX,
    OUT,
    PROJECTIONS,
    UP,
    K,
    Q,
    V,
    contents,
    llama_tensors,
    matrix,
    on_each_device,
    read_config,
    read_model,
    refusal,
    report,
    run,
    run_after,
    write_llama,
    write_model,
)
from checks import assert_same_fields

import lowprec as lp


@pytest.fixture
def llama(tmp_path):
    return write_llama(tmp_path / "my model", shards=3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new model"


def test_the_output_has_shards_an_index_a_config_and_the_tokenizer(llama, out):
    for name in ("tokenizer.json", "tokenizer.model", "chat_template.jinja", "pytorch_model.bin"):
        (llama / name).write_text(name)
    written = report("convert", llama, out, "--format", "int8", "--max-shard-size", "50KB")
    index = json.loads((out / INDEX).read_text())
    shards = set(index["weight_map"].values())
    assert len(shards) > 2 and all(
        name.endswith(f"{len(shards):05}.safetensors") for name in shards
    )
    copied = {"tokenizer.json", "tokenizer.model", "chat_template.jinja"}
    assert contents(out).keys() == {INDEX, "config.json", *shards, *copied}
    tensors = read_model(out)
    assert index["weight_map"].keys() == tensors.keys()
    size = sum(array.nbytes for array in tensors.values())
    assert index["metadata"]["total_size"] == written["output_bytes"] == size
    assert read_config(out).items() > read_config(llama).items()


def test_only_linear_weights_are_quantized(tmp_path, out):
    square = matrix(32, 32)
    reasons = {
        "model.embed_tokens.weight": "embedding",
        "transformer.wpe.weight": "embedding",
        "lm_head.weight": "output head",
        "model.q_norm.weight": "norm",
        "model.mlp.gate.weight": "router",
        "model.mlp.router.weight": "router",
        "model.attn.c_attn.weight": "Conv1D weight",
        "model.mlp.fc.bias": "bias",
        "model.mixer.A_log": "not a Linear weight",
    }
    tensors = dict.fromkeys([*reasons, "model.mlp.gate_proj.weight"], square)
    for name, reason, array in [
        ("model.mlp.experts.down_proj", "fused experts", matrix(2, 32, 32)),
        ("model.conv.weight", "not a matrix", matrix(2, 32, 32)),
        ("model.position_ids", "not floating point", np.ones((2, 32), np.int64)),
    ]:
        tensors[name], reasons[name] = array, reason
    source = write_model(tmp_path / "in", tensors, {"model_type": "gpt2"})
    written = report("convert", source, out, "--format", "mxfp4")
    assert written["skipped"] == reasons and written["converted"] == ["model.mlp.gate_proj.weight"]
    stored, ignore = read_model(out), read_config(out)["quantization_config"]["ignore"]
    assert all(stored[name].tobytes() == tensors[name].tobytes() for name in reasons)
    assert {"lm_head", "model.mlp.gate", "model.attn.c_attn", "transformer.wpe"} <= set(ignore)


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [
        ("down_proj", {DOWN}),
        ("*.mlp.*", {GATE, UP, DOWN}),
        (OUT, {OUT}),
        ("re:.*(o|down)_proj$", {OUT, DOWN}),
        ("k_proj", {Q, K, V}),
        ("layers.00", set()),
    ],
)
def test_skip_patterns(llama, out, pattern, skipped):
    written = report("convert", llama, out, "--format", "int8", "--skip", pattern, "--dry-run")
    assert set(PROJECTIONS) - set(written["converted"]) == skipped
    assert any("matches no tensor" in text for text in written["warnings"]) == (not skipped)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "suffix", "scale_of"),
    [
        (["--format", "nvfp4"], "_global_scale", lambda amax: 2688 / amax),
        (["--format", "fp8", "--activations", "dynamic"], "_scale", lambda amax: amax / 448),
    ],
)
def test_fused_projections_in_different_shards_share_a_scale(llama, out, options, suffix, scale_of):
    report("convert", llama, out, *options, "--max-shard-size", "1KB")
    tensors, stored = llama_tensors(), read_model(out)
    for names in [(Q, K, V), (GATE, UP), (OUT,), (DOWN,)]:
        (scale,) = {stored[name + suffix].item() for name in names}
        amax = max(float(np.abs(tensors[name]).max()) for name in names)
        assert scale == pytest.approx(scale_of(amax), rel=2e-7)


def test_fused_projections_that_were_quantized_apart_come_to_share_a_scale(tmp_path, out):
    tensors = {name: lp.quantize(llama_tensors()[name], "nvfp4") for name in (GATE, UP)}
    lp.save(tmp_path / "apart.safetensors", tensors)
    report("convert", tmp_path / "apart.safetensors", out, "--format", "nvfp4")
    stored = read_model(out)
    assert stored[f"{GATE}_global_scale"] == stored[f"{UP}_global_scale"]


@pytest.mark.parametrize(
    ("dtype", "asked", "given"),
    [("bfloat16", "int4", "int4-bf16"), ("float16", "int4-asym", "int4-asym-zp-fp16")],
)
def test_plain_integers_get_the_rule_and_scales_that_the_target_needs(
    tmp_path, out, dtype, asked, given
):
    outcome = run("convert", write_llama(tmp_path / "in", dtype), out, "--format", asked)
    assert f"writing {given} for {asked}" in outcome.out
    assert read_model(out)[f"{Q}_scale"].dtype == dtype


@pytest.mark.parametrize(
    ("shape", "options", "advice"),
    [
        ((8, 576), "--format int4", "--format int4-g64"),
        ((8, 45), "--format int4-asym", "--format int4-row-asym"),
        ((8, 48), "--format mxfp4", "--format nvfp4"),
        ((8, 40), "--format nvfp4", "--format fp8-row"),
        ((8, 4304), "--format int4", "--format int4-row"),
    ],
)
def test_a_shape_that_does_not_fit_names_a_format_that_does(tmp_path, out, shape, options, advice):
    source = write_model(tmp_path / "in", {"a.weight": matrix(*shape)}, {})
    error = refusal("convert", source, out, *options.split())
    assert "a.weight" in error and f"{advice} fits" in error and not out.exists()
    report("convert", source, out, *options.split(), *advice.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format mxfp6", "--target lowprec"),
        ("--format fp8-e5m2", "cannot hold fp8-e5m2"),
        ("--format int4-deepspeed", "use int4-bf16"),
        ("--format int4-fp16", "use int4-bf16"),
        ("--format int4 --activations dynamic", "goes with int8-row"),
        ("--format nvfp4 --activations dynamic", "add --calibrate TEXT_FILE"),
        ("--format bf16 --calibrate text.txt", "is dense; drop --calibrate"),
        ("--format fp8 --target hf-fp8", "use fp8-128x128"),
        ("--format fp8-64x64 --target hf-fp8 --activations none", "always has dynamic"),
        ("--format fp8 --target lowprec --activations dynamic", "give them to from_pretrained"),
        ("--format mxpf4", "Near names: mxfp4"),
        ("--format fp8 --skip re:(", "not a regular expression"),
        ("--format fp8 --override q_proj", "is not PATTERN=FORMAT"),
        ("--format fp8 --override q_proj=mxfp6", "cannot hold mxfp6"),
        ("--format fp8-64x64 --target hf-fp8 --override mlp=fp8-32x32", "one block size"),
        ("--format mxfp4 --target gpt-oss", "is for gpt_oss models, not llama"),
        ("--format int4 --target gpt-oss", "holds only mxfp4"),
        ("--format bf16 --activations dynamic", "is dense"),
        ("--format fp8 --max-shard-size big", "not a size"),
    ],
)
def test_options_that_do_not_go_together_are_refused(llama, out, options, message):
    assert message in refusal("convert", llama, out, *options.split())
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "options", "warning"),
    [
        ("m.experts.0.w2", "--format int4-asym", "transformers fails to load experts in"),
        ("m.experts.0.w2", "--format int8-row --activations dynamic", "transformers fails"),
        ("m.experts.0.w2", "--format fp8-128x128-pow2", "transformers fails"),
        ("m.experts.0.w2", "--format mxfp8 --activations dynamic", "transformers fails"),
        ("m.experts.0.w2", "--format mxfp4 --skip experts", "transformers fails.*left dense"),
        ("m.experts.0.w2", "--format int4", None),
        ("m.a", "--format nvfp4", None),
        ("m.a", "--format fp8", None),
        ("m.a", "--format int4-g16", "vLLM takes groups of"),
        ("m.a", "--format mxfp8", None),
        ("m.k_proj", "--format fp8-128x128-pow2", "vLLM cannot fuse m.k_proj"),
    ],
)
def test_what_a_loader_stops_on_gets_a_warning_naming_it(tmp_path, out, name, options, warning):
    tensors = dict.fromkeys([f"{name}.weight", "m.v_proj.weight"], matrix(64, 128))
    source = write_model(tmp_path / "in", tensors, {"model_type": "any"})
    warnings = report("convert", source, out, *options.split())["warnings"]
    assert [bool(re.match(warning, text)) for text in warnings] == [True] * bool(warning)


def test_the_lowprec_target_writes_what_load_reads(tmp_path):
    x, out = matrix(3, 5, 45, dtype="float32"), tmp_path / "out.safetensors"
    for stored in (x, np.asfortranarray(x), x.astype(">f4")):
        np.save(tmp_path / "head.npy", stored)
        options = ["--format", "mxfp6", "--target", "lowprec", "--force"]
        report("convert", tmp_path / "head.npy", out, *options)
        assert_same_fields(lp.load(out)["head"], lp.quantize(x, "mxfp6"))
    assert "--target lowprec" in refusal("convert", out, tmp_path / "ct", "--format", "fp8")


def test_bf16_casts_a_float32_model_and_says_so_in_its_config(tmp_path, out):
    report("convert", write_llama(tmp_path / "in", "float32"), out, "--format", "bf16")
    assert read_config(out)["dtype"] == "bfloat16"
    assert {array.dtype.name for array in read_model(out).values()} == {"bfloat16"}


def test_a_cast_that_would_overflow_is_refused(tmp_path, out):
    source = write_llama(tmp_path / "in", **{V: np.full((128, 128), 2.0**17, "bfloat16")})
    assert "131072, which is too large" in refusal("convert", source, out, "--format", "fp16")


@on_each_device
@pytest.mark.parametrize("name", [V, DOWN, "model.embed_tokens.weight"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_weight_that_is_not_finite_is_named(tmp_path, out, device, name, value, word):
    weight = llama_tensors()[name]
    weight[-1, -1] = value
    source = write_llama(tmp_path / "in", **{name: weight})
    error = refusal("convert", source, out, "--format", "nvfp4", device=device)
    assert f"{name} holds {word}" in error and list(tmp_path.iterdir()) == [source]


def test_the_input_is_never_overwritten(llama, tmp_path):
    before, shard = contents(llama), next(llama.glob("*.safetensors"))
    (tmp_path / "alias").symlink_to(llama)
    (tmp_path / "links").mkdir()
    for path in llama.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    for source, out in [
        (llama, llama),
        (llama, tmp_path / "alias"),
        (llama, tmp_path / "absent" / ".." / llama.name),
        (llama, shard),
        (shard, llama),
        (tmp_path / "links", llama),
    ]:
        assert "never overwritten" in refusal("convert", source, out, "--format", "bf16", "--force")
    assert contents(llama) == before


def test_force_replaces_the_checkpoint_and_nothing_else(llama, out, tmp_path):
    report("convert", llama, out, "--format", "int8", "--max-shard-size", "50KB")
    (out / "notes.md").write_text("mine")
    before = contents(out)
    assert "--force" in refusal("convert", llama, out, "--format", "mxfp4")
    broken = write_llama(tmp_path / "broken", **{V: np.full((128, 128), np.nan, "bfloat16")})
    refusal("convert", broken, out, "--format", "mxfp4", "--force")
    assert contents(out) == before
    report("convert", llama, out, "--format", "mxfp4", "--force")
    assert contents(out).keys() == {"notes.md", "model.safetensors", "config.json", INDEX}


def test_a_disk_that_fills_leaves_nothing(llama, out):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))"
    done = run_after(limit, "convert", llama, out, "--format", "int8")
    assert done.returncode == 1 and done.stderr == f"lowprec: error: {out}: File too large\n"
    assert list(out.parent.iterdir()) == [llama]


def test_a_disk_that_is_too_small_is_refused_at_once(llama, out, monkeypatch):
    usage = shutil.disk_usage(llama)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "1,000 are free" in refusal("convert", llama, out, "--format", "int8", "--dry-run")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_complete(llama, out, how):
    stop = f"lambda *_, **__: signal.raise_signal({how:d})"
    setup = f"import lowprec, signal; lowprec.ops.quantize = {stop}"
    setup += "; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # nohup would have it ignored.
    done = run_after(setup, "convert", llama, out, "--format", "int8")
    assert done.returncode == (-how if how == signal.SIGKILL else 130) and not out.exists()
    leftovers = list(out.parent.glob(".*/*"))
    assert len(leftovers) == (how == signal.SIGKILL)
    assert all("damaged" in refusal("inspect", path) for path in leftovers)
    warnings = report("convert", llama, out, "--format", "int8")["warnings"]
    assert len(warnings) == len(leftovers)
    assert all(path.parent.name in warnings[0] for path in leftovers)


def test_a_hangup_that_is_ignored_stays_so(llama, out):
    setup = """
import signal, lowprec.ops as ops
signal.signal(signal.SIGHUP, signal.SIG_IGN)
real = ops.quantize
ops.quantize = lambda *a, **k: signal.raise_signal(signal.SIGHUP) or real(*a, **k)"""
    assert run_after(setup, "convert", llama, out, "--format", "int8").returncode == 0


def test_it_runs_without_torch(llama, out, tmp_path):
    absent = [
        "torch",
        "jax",
        "cupy",
        "transformers",
        "compressed_tensors",
        "huggingface_hub",
        "matplotlib",
    ]
    setup = f"sys.modules.update(dict.fromkeys({absent}))"
    done = run_after(setup, "convert", llama, out, "--format", "nvfp4")
    assert done.returncode == 0, done.stderr
    report("convert", llama, tmp_path / "here", "--format", "nvfp4")
    assert contents(out) == contents(tmp_path / "here")


def test_peak_memory_does_not_grow_with_the_model(tmp_path):
    def peak(layers):
        tensors = dict.fromkeys([f"{at}.weight" for at in range(layers)], matrix(256, 1024))
        source = write_model(tmp_path / f"in{layers}", tensors, {})
        tracemalloc.start()
        try:
            report("convert", source, tmp_path / f"out{layers}", "--format", "fp8-row")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(60) < 1.5 * peak(6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_hub_cache_folder_with_windows_json(llama, out, tmp_path, encoding):
    report("convert", llama, tmp_path / "wanted", "--format", "int4")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, path in enumerate(list(llama.iterdir())):
        if path.suffix == ".json":
            text = json.dumps(json.loads(path.read_text()), indent=2)
            path.write_text(text, encoding=encoding, newline="\r\n")
        (snapshot / path.name).symlink_to(path.rename(llama / f"blob{number}"))
    report("convert", snapshot, out, "--format", "int4")
    assert contents(out) == contents(tmp_path / "wanted")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../other.safetensors", "leads out of the folder"),
        ("..\\other.safetensors", "leads out of the folder"),
        ("{tmp}/other.safetensors", "leads out of the folder"),
        ("absent.safetensors", "is missing"),
        ("model-00001-of-00003.safetensors", "does not hold other.weight"),
    ],
)
def test_a_wrong_index_is_refused(llama, tmp_path, shard, message):
    lp.save(tmp_path / "other.safetensors", {"other.weight": np.ones(1)})
    index = json.loads((llama / INDEX).read_text())
    index["weight_map"]["other.weight"] = shard.format(tmp=tmp_path)
    (llama / INDEX).write_text(json.dumps(index))
    assert message in refusal("inspect", llama)


def test_shards_without_an_index_must_all_be_there(llama):
    (llama / INDEX).unlink()
    assert len(report("inspect", llama)["tensors"]) == len(llama_tensors())
    next(llama.glob("*.safetensors")).unlink()
    assert "only 2 of 3 shards" in refusal("inspect", llama)


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        ("{", None, "not valid JSON"),
        ("[]", None, "must be an object"),
        ("[" * 100_000, None, "nested too deeply"),
        ("{}", 16_000_001, "the limit is 16,000,000"),
    ],
    ids=["cut", "list", "deep", "large"],
)
def test_a_bad_config_is_named(llama, text, size, message):
    with (llama / "config.json").open("w") as file:
        file.write(text)
        file.truncate(size)
    assert re.search(f"config.json: .*{message}", refusal("inspect", llama))
