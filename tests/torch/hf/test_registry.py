"""`LowprecConfig`, and a packed model in transformers' own loading, saving and offloading."""

import copy
import gc
import json
import pickle
import shutil
import weakref

import pytest
from checkpoint_helpers import Q, contents, llama_tensors, read_config, write_llama

import lowprec as lp
from lowprec import checkpoints

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from architectures import distance, logits_of, write_small_model, write_tokenizer
from processes import run_python
from torch_helpers import on_each_device

import lowprec.torch as lpt
from lowprec.torch.hf import LowprecConfig
from lowprec.torch.serving.kinds import packed_weights

Auto = transformers.AutoModelForCausalLM


def assert_same_model(one, other):
    assert repr(one) == repr(other)
    torch.testing.assert_close(
        one.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False
    )


@on_each_device
@pytest.mark.parametrize(
    ("name", "format"),
    [("llama", "nf4"), ("gpt2", "int4"), ("moe", "nvfp4"), ("oss", "mxfp4"), ("llama4", "fp8")],
)
def test_a_model_loads_packed_saves_and_loads_again(name, format, device, folders, tmp_path):
    settings = LowprecConfig(format, skip="layers.0.self_attn" if name == "llama" else ())
    model = Auto.from_pretrained(folders[name], quantization_config=settings, device_map=device)
    dense = Auto.from_pretrained(folders[name], device_map=device)
    assert type(model) is type(dense) and model.config.quantization_config == settings
    assert model.num_parameters() == dense.num_parameters() > model.num_parameters(True)
    assert_same_model(model, lpt.quantize_model(dense, format, skip=settings.skip))
    assert model.left_dense == dense.left_dense
    for source in (model, dense):
        source.save_pretrained(tmp_path, max_shard_size="100KB")
        assert read_config(tmp_path)["quantization_config"]["quant_method"] == "lowprec"
        again, found = Auto.from_pretrained(tmp_path, device_map=device, output_loading_info=True)
        assert not any(found.values())
        assert_same_model(again, model)
    again.save_pretrained(tmp_path / "again", max_shard_size="100KB")
    assert checkpoints.load(tmp_path / "again").keys() == checkpoints.load(tmp_path).keys()


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("MixtralForCausalLM", "fp8"),  # transformers renames and merges its experts.
        ("GraniteMoeForCausalLM", "nvfp4"),  # lowprec merges them.
        ("NomicBertForMaskedLM", "int4-asym"),  # transformers splits q, k and v.
    ],
)
def test_transformers_loads_what_convert_wrote(kind, format, tmp_path):
    source, apart, out = write_small_model(tmp_path / "in", kind), tmp_path / "a", tmp_path / "b"
    checkpoints.convert(source, apart, format, loader="lowprec", device="cpu")
    checkpoints.convert(apart, out, format, target="lowprec", device="cpu")
    model, found = getattr(transformers, kind).from_pretrained(out, output_loading_info=True)
    assert not any(found.values()) and packed_weights(model)
    assert_same_model(model, lpt.from_pretrained(out))
    assert_same_model(pickle.loads(pickle.dumps(model)), model)


def test_any_auto_class_and_a_pipeline_take_it(folders, tmp_path):
    settings, folder = LowprecConfig("int8"), write_tokenizer(folders["llama"])
    options = {"model_kwargs": {"quantization_config": settings}, "device": "cpu"}
    pipeline = transformers.pipeline("text-generation", folder, **options)
    pipeline.model.save_pretrained(tmp_path)
    again = transformers.pipeline("text-generation", write_tokenizer(tmp_path), device="cpu")
    assert len(packed_weights(again.model)) == 14
    assert again("w5", do_sample=False, max_new_tokens=4) == pipeline(
        "w5", do_sample=False, max_new_tokens=4
    )
    for auto in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        packed = auto.from_pretrained(folder, quantization_config=settings)
        for model in (packed, auto.from_pretrained(tmp_path)):
            assert_same_model(model.base_model, again.model.model)


def test_codes_that_transformers_does_not_know_are_not_taken_for_values(folders, tmp_path):
    checkpoints.convert(folders["llama"], tmp_path, "fp8-128x128", target="hf-fp8", device="cpu")
    config = transformers.AutoConfig.from_pretrained(folders["llama"])
    model = Auto.from_pretrained(tmp_path, config=config, quantization_config=LowprecConfig("int8"))
    assert_same_model(model, lpt.from_pretrained(tmp_path, "int8"))


def test_the_config_is_checked_at_once_and_survives_json():
    for arguments, error, text in [
        ({"format": "int9"}, ValueError, "int9"),
        ({"format": None}, TypeError, "format"),
        ({"overrides": ["mlp"]}, TypeError, "overrides is"),
        ({"format": "fp8", "search": True}, ValueError, "has none"),
        ({"activations": "dynamic"}, ValueError, "goes with"),
    ]:
        with pytest.raises(error, match=text):
            LowprecConfig(**{"format": "int4"} | arguments)
    overrides = {"o_proj": "bf16", "mlp": lp.MXFP8()}
    config = LowprecConfig(lp.NF4(), skip=iter(["a"]), overrides=overrides, activations=lp.FP8())
    again = LowprecConfig.from_dict(json.loads(config.to_json_string()))
    assert again == config != LowprecConfig("nf4") and again.request == config.request


def test_a_bad_checkpoint_is_refused_by_name(folders, tmp_path):
    settings, weight = LowprecConfig("int4"), llama_tensors()[Q]
    for bad, text in [(weight[:64], r"is \(64, 128\) in"), (weight * float("nan"), "holds NaN")]:
        folder = write_llama(tmp_path / text[:2], **{Q: bad.astype(weight.dtype)})
        with pytest.raises(ValueError, match=f"q_proj.weight {text}"):
            Auto.from_pretrained(folder, quantization_config=settings)


def test_saving_refuses_what_it_cannot_do_and_writes_nothing(folders, tmp_path):
    own = shutil.copytree(folders["llama"], tmp_path / "own")
    model, before = lpt.from_pretrained(own, "int4"), contents(own)
    with pytest.raises(ValueError, match="holds a dense checkpoint"):
        model.save_pretrained(own)
    other = model.state_dict() | {"model.norm.weight": model.model.norm.weight + 1}
    refused = {"variant": "x", "push_to_hub": True, "state_dict": other, "target": "hf-fp8"}
    for option, value in refused.items():
        with pytest.raises(ValueError, match=option):
            model.save_pretrained(tmp_path / "out", **{option: value})
    model.save_pretrained(tmp_path / "out", is_main_process=False)
    assert contents(own) == before and not (tmp_path / "out").exists()
    model.save_pretrained(own, state_dict=model.state_dict(), force=True)
    assert_same_model(Auto.from_pretrained(own), model)


def test_a_head_that_was_untied_is_saved_though_it_equals_the_table(dense, tmp_path):
    model = dense("gemma")
    model.lm_head.weight = copy.deepcopy(model.lm_head.weight)
    model.config.tie_word_embeddings = False
    lpt.quantize_model(model, "int8").save_pretrained(tmp_path)
    assert_same_model(Auto.from_pretrained(tmp_path), model)


def test_saving_keeps_activations(folders, tmp_path):
    settings = LowprecConfig("fp8-row", activations="dynamic")
    Auto.from_pretrained(folders["llama"], quantization_config=settings).save_pretrained(tmp_path)
    lpt.save_pretrained(Auto.from_pretrained(tmp_path), tmp_path / "out")
    (group,) = read_config(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"]


@pytest.mark.parametrize("name", ["llama", "gpt2", "moe"])
def test_a_model_that_training_rounds_is_not_saved_unrounded(name, dense, tmp_path):
    model = lpt.swap_linear(dense(name), recipe=lpt.Recipe(None, "int4", None))
    with pytest.raises(ValueError, match=r"training rounds .* call quantize_model"):
        lpt.save_pretrained(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["llama", "gpt2", "moe", "oss", "llama4"])
def test_a_dequantized_model_is_a_dense_one_in_every_way(name, folders, dense, tmp_path):
    model, plain = lpt.from_pretrained(folders[name], "int4", dtype=torch.float32), dense(name)
    wanted, other = logits_of(model), copy.deepcopy(model)
    assert model.dequantize() is model and distance(logits_of(model), wanted) < 1e-5
    assert [*map(type, model.modules())] == [*map(type, plain.modules())]
    assert not hasattr(model, "hf_quantizer") and not getattr(model, "is_quantized", False)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in read_config(tmp_path)
    assert_same_model(Auto.from_pretrained(tmp_path), model)
    assert_same_model(other.dequantize(torch.float16), model.half())


def test_trainer_refuses_a_model_with_no_adapter(folders, dense, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    for model in (lpt.from_pretrained(folders["llama"], "nf4"), lpt.quantize_model(dense(), "nf4")):
        with pytest.raises(ValueError, match="purely quantized"):
            transformers.Trainer(model, arguments)
        transformers.Trainer(lpt.dequantize_model(model), arguments)


def test_a_deleted_model_is_freed_at_once(folders, tmp_path):
    lpt.from_pretrained(folders["llama"], "int4").save_pretrained(tmp_path)
    gc.disable()
    try:
        layer = weakref.ref(Auto.from_pretrained(tmp_path).model.layers[0].mlp.up_proj)
        assert layer() is None
    finally:
        gc.enable()


def places_for(device, elsewhere, also=()):
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    return dict.fromkeys(parts, device) | dict.fromkeys(["model.layers.1", *also], elsewhere)


@pytest.mark.filterwarnings("ignore:Attempting to save")
@pytest.mark.parametrize(("name", "format"), [("llama", "nvfp4"), ("oss", "int4-asym")])
@pytest.mark.parametrize(
    ("device", "elsewhere"),
    [("cpu", "disk"), *(pytest.param(0, own, marks=pytest.mark.gpu) for own in ("cpu", "disk"))],
)
def test_packed_weights_are_offloaded(name, format, device, elsewhere, folders, tmp_path):
    whole = lpt.from_pretrained(folders[name], format, device_map=device)
    whole.save_pretrained(saved := tmp_path / "saved")
    options = {"device_map": places_for(device, elsewhere), "offload_folder": tmp_path / "disk"}
    for load in (
        lambda: lpt.from_pretrained(folders[name], format, **options),
        lambda: Auto.from_pretrained(saved, **options),
        lambda: Auto.from_pretrained(saved, offload_buffers=True, **options),
        lambda: Auto.from_pretrained(
            folders[name], quantization_config=LowprecConfig(format), **options
        ),
    ):
        shutil.rmtree(tmp_path / "disk", ignore_errors=True)
        (model := load()).load_state_dict({}, strict=False)
        for _ in range(2):
            assert distance(logits_of(model), logits_of(whole)) == 0
        weights = packed_weights(model)
        assert [w.is_meta for w in weights.values()] == ["layers.1" in path for path in weights]
        assert model.num_parameters() == whole.num_parameters()
    model.save_pretrained(tmp_path / "again")
    assert_same_model(Auto.from_pretrained(tmp_path / "again"), whole)
    with pytest.raises(ValueError, match=r"layers\.1\..* is offloaded"):
        model.dequantize()
    assert len(packed_weights(model)) == len(weights)


def test_a_device_map_is_made_from_the_packed_sizes(folders, tmp_path):
    def on_disk(format):
        options = {"max_memory": {"cpu": "330KB"}, "offload_folder": tmp_path / format}
        model = lpt.from_pretrained(folders["llama"], format, device_map="auto", **options)
        assert (
            distance(logits_of(model), logits_of(lpt.from_pretrained(folders["llama"], format)))
            == 0
        )
        return any(weight.is_meta for weight in model.state_dict().values())

    assert on_disk("mxfp8") and not on_disk("int4")


def test_a_dense_model_that_is_offloaded_is_not_packed(folders, tmp_path):
    options = {"device_map": places_for("cpu", "disk"), "offload_folder": tmp_path}
    model = Auto.from_pretrained(folders["llama"], **options)
    with pytest.raises(ValueError, match="is offloaded"):
        lpt.quantize_model(model, "int8")
    assert not packed_weights(model)


@pytest.mark.slow
def test_only_importing_it_lets_transformers_load(folders, tmp_path):
    lpt.from_pretrained(folders["llama"], "nf4").save_pretrained(tmp_path)
    code = f"""
import sys, lowprec.torch
assert "transformers" not in sys.modules
from transformers import AutoModelForCausalLM as Auto
try: Auto.from_pretrained({str(tmp_path)!r})
except ValueError: print("raises")
import lowprec.torch.hf
print(type(Auto.from_pretrained({str(tmp_path)!r}).model.layers[0].mlp.up_proj).__name__)"""
    assert run_python("-c", code).split() == ["raises", "QuantizedLinear"]
