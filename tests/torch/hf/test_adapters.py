"""The QLoRA job, with PEFT and `Trainer`."""

import copy
import pickle
import shutil
import zipfile

import pytest
from checkpoint_helpers import contents, read_config

from lowprec import checkpoints

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")
peft = pytest.importorskip("peft", minversion="0.22")

from architectures import TOKENS, distance, logits_of, write_tokenizer
from processes import ROOT, run_python
from torch import nn
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec.torch as lpt
from lowprec.torch.hf import LowprecConfig
from lowprec.torch.serving.kinds import packed_weights

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore::FutureWarning")

Auto = transformers.AutoModelForCausalLM
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": []}
ALL = {"target_modules": "all-linear"}


def adapted(model, kind=peft.LoraConfig, **settings):
    """With adapters that change its output, and that depend only on their names."""
    model = peft.get_peft_model(model, kind(**settings))
    with torch.no_grad():
        for name, parameter in trainable(model).items():
            if "modules_to_save" not in name:
                noise = randn(*parameter.shape, seed=len(name), device=parameter.device) / 100
                parameter.copy_(noise + (parameter.ndim == 1 or "ia3" in name))
    return model.eval()


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def loss_of(model):
    tokens = TOKENS.to(model.device)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@on_each_device
@pytest.mark.parametrize(("name", "format"), [("llama", "nf4"), ("moe", "int4")])
def test_the_whole_job(name, format, device, folders, tmp_path):
    def trainer(folder):
        settings = {"quantization_config": LowprecConfig(format), "device_map": device}
        base = peft.prepare_model_for_kbit_training(Auto.from_pretrained(folders[name], **settings))
        assert base.is_gradient_checkpointing and base.dtype == torch.float32
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **ALL))
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            **{"max_steps": 6, "save_steps": 3, "learning_rate": 5e-3, "report_to": "none"},
            **{"use_cpu": device == "cpu", "disable_tqdm": True, "gradient_checkpointing": True},
        )
        data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2
        return transformers.Trainer(model, arguments, train_dataset=data)

    first, resumed = trainer("first"), trainer("resumed")
    before, codes = loss_of(first.model).item(), copy.deepcopy([*first.model.buffers()])
    first.train()
    trained = loss_of(model := first.model.eval()).item()
    assert trained < 0.8 * before
    assert_same(model.buffers(), codes)
    resumed.train(str(tmp_path / "first/checkpoint-3"))
    assert loss_of(resumed.model.eval()).item() == pytest.approx(trained, rel=1e-3)
    with pytest.raises(ValueError, match="has an adapter"):
        lpt.save_pretrained(model, tmp_path / "out")

    merged = model.merge_and_unload()
    assert not packed_weights(merged) and not hasattr(merged, "hf_quantizer")
    assert loss_of(merged).item() == pytest.approx(trained, rel=1e-4)
    merged.save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in read_config(tmp_path / "merged")
    lpt.quantize_model(merged.bfloat16(), "int8").save_pretrained(tmp_path / "out")
    served = Auto.from_pretrained(tmp_path / "out", device_map=device)
    assert packed_weights(served) and loss_of(served).item() == pytest.approx(trained, rel=0.1)


@on_each_device
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("moe", ALL),
        ("moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("moe", {"target_modules": r".*\.(q|down)_proj"}),
        ("oss", EXPERTS),
        ("llama4", EXPERTS),
        ("gpt2", ALL),
        ("llama", {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["down_proj", "lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["mlp"]}),
        ("moe", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
        ("llama", {"target_modules": [], "target_parameters": ["o_proj.weight"]}),
        ("llama", {"kind": peft.IA3Config}),
        ("llama", {"kind": peft.AdaLoraConfig, "total_step": 9, "target_modules": ["q_proj"]}),
    ],
)
def test_adapters_train_save_and_merge_as_on_the_dense_model(
    name, settings, device, dense, tmp_path
):
    base = lpt.quantize_model(dense(name).to(device), "nvfp4")
    plain, again = lpt.dequantize_model(copy.deepcopy(base)), copy.deepcopy(base)
    count = len(packed_weights(base))
    model, plain = adapted(base, **settings), adapted(plain, **settings)
    assert trainable(model).keys() == trainable(plain).keys()
    assert len(packed_weights(model)) == count or "o_proj.weight" in str(settings)
    for each in (model, plain):
        loss_of(each).backward()
    for key, parameter in trainable(model).items():
        assert relative_error(parameter.grad, trainable(plain)[key].grad) < 1e-3, key
        parameter.data -= 0.01 * parameter.grad
    wanted = logits_of(model)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(again, tmp_path, torch_device=device)
    for each in (loaded, pickle.loads(pickle.dumps(model)), model.merge_and_unload()):
        assert distance(logits_of(each), wanted) < 1e-4
    each.save_pretrained(tmp_path / "merged")
    assert distance(logits_of(Auto.from_pretrained(tmp_path / "merged")), wanted) < 1e-4


@pytest.mark.parametrize("name", ["moe", "oss"])
def test_experts_adapters_have_the_dense_models_keys(name, folders, dense):
    def shapes(model):
        return [(key, each.shape) for key, each in trainable(adapted(model, **EXPERTS)).items()]

    model, plain = lpt.from_pretrained(folders[name], "int4"), dense(name)
    unpacked = copy.deepcopy(model).dequantize()
    assert [*unpacked.state_dict()] == [*plain.state_dict()]
    assert shapes(model) == shapes(plain)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize("name", ["gpt2", "moe"])
def test_what_the_second_release_stored_opens(name, tmp_path):
    """Its adapters hold `modules_to_save` packed, and it gave packed experts none.

    The stored copies' scales were doubled, so that they differ from the model's own.
    """
    with zipfile.ZipFile(ROOT / "tests/data/release-2-adapters.zip") as archive:
        archive.extractall(tmp_path)
    folder, adapter = tmp_path / name / "model", str(tmp_path / name / "adapter")
    stored = torch.load(tmp_path / name / "stored.pt")
    for model in (lpt.from_pretrained(folder), Auto.from_pretrained(folder)):
        assert distance(logits_of(model), stored["logits"].numpy()) < 1e-5
    whole = peft.get_peft_model(copy.deepcopy(model), peft.PeftConfig.from_pretrained(adapter))
    whole.load_state_dict(stored["state"])
    tuned = peft.PeftModel.from_pretrained(copy.deepcopy(model), adapter)
    with pytest.raises(RuntimeError, match="is int8, but was saved as int4"):
        peft.PeftModel.from_pretrained(lpt.from_pretrained(folder, "int8"), adapter)
    model.load_adapter(adapter)
    for each in (whole.eval(), tuned, model):
        assert distance(logits_of(each), stored["adapted"].numpy()) < 1e-5


@on_each_device
def test_experts_adapters_leave_out_idle_slots_and_can_be_turned_off(device, dense):
    base = lpt.quantize_model(dense("moe").to(device), "int4")
    before, model = logits_of(base), adapted(base, **EXPERTS)
    experts, x = base.model.layers[0].mlp.experts, randn(3, 128, device=device) / 8
    index = torch.tensor([[1, -1], [-1, -1], [6, 0]], device=device)
    is_real, results = (index >= 0) & (index < 6), []
    for slots in (index, index * is_real):
        y = experts(x, slots, is_real.float())
        results.append([y, *torch.autograd.grad(y.square().sum(), trainable(experts).values())])
    assert max(map(relative_error, *results)) < 1e-5
    assert distance(logits_of(model), before) > 1e-3
    with model.disable_adapter():
        assert distance(logits_of(model), before) == 0
    assert distance(logits_of(model.unload()), before) == 0 and base.is_quantized


@pytest.mark.filterwarnings("ignore:Model with `tie", "ignore:Input and output", "ignore:Model has")
@pytest.mark.parametrize(
    ("target", "tokens"),
    [("q_proj", None), ("embed_tokens", None), ("lm_head", None), ("q_proj", [10, 11])],
)
def test_a_packed_table_takes_adapters(target, tokens, dense, tmp_path):
    base = lpt.quantize_model(dense("gemma"), "int4", overrides={"lm_head": "int8"})
    model = adapted(base, target_modules=[target], trainable_token_indices=tokens)
    wanted = logits_of(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert base.config.tie_word_embeddings == (target == "q_proj" and not tokens)
    assert distance(logits_of(Auto.from_pretrained(tmp_path)), wanted) < 1e-4


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_is_packed_under_its_adapters(name, dense):
    head = {"llama": "down_proj", "gpt2": "c_fc"}[name]
    model = adapted(dense(name), modules_to_save=[head])
    before = trainable(model)
    wanted = logits_of(lpt.quantize_model(model, "int8"))
    assert trainable(model) == before and len(packed_weights(model)) in (8, 14)
    assert distance(logits_of(model.merge_and_unload()), wanted) < 1e-5


def test_a_packed_module_to_save_trains_beside_a_prompt(dense):
    settings = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "modules_to_save": ["up_proj"]}
    model = adapted(lpt.quantize_model(dense(), "int4"), peft.PromptTuningConfig, **settings)
    loss_of(model).backward()
    assert sum("up_proj" in name and p.grad.any() for name, p in trainable(model).items()) == 2


def test_an_offloaded_model_takes_no_adapter(folders, tmp_path):
    options = {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_folder": tmp_path}
    model = lpt.from_pretrained(folders["llama"], "int4", **options)
    with pytest.raises(ValueError, match="is offloaded, so the model cannot take an adapter"):
        adapted(model, **ALL)
    assert not any("lora" in name for name in model.state_dict())


def test_a_layer_of_any_model_merges():
    model = adapted(nn.Sequential(lpt.QuantizedLinear(64, 32)), target_modules=["0"])
    wanted = model(x := randn(3, 64))
    merged = model.merge_and_unload()
    assert type(merged[0]) is nn.Linear and relative_error(merged(x), wanted) < 1e-5


@on_each_device
def test_an_adapter_beside_a_model_or_by_itself_is_applied(device, folders, tmp_path):
    dense, packed, alone = (
        shutil.copytree(folders["llama"], tmp_path / "a"),
        *(tmp_path / name for name in "bc"),
    )
    options = {"device_map": device, "dtype": torch.float32}
    base = lpt.from_pretrained(dense, "nf4", **options)
    base.save_pretrained(packed)
    model = adapted(base, target_modules=["q_proj", "v_proj"], modules_to_save=["down_proj"])
    for parameter in trainable(model).values():
        parameter.data *= 2
    model.save_pretrained(alone)
    model.peft_config["default"].base_model_name_or_path = None
    for folder in (dense, packed):
        model.save_pretrained(folder)
    checkpoints.convert(packed, tmp_path / "d", "nf4", target="lowprec", device="cpu")
    for each in (
        lpt.from_pretrained(dense, "nf4", **options),
        Auto.from_pretrained(dense, quantization_config=LowprecConfig("nf4"), **options),
        lpt.from_pretrained(packed, **options),
        Auto.from_pretrained(packed, **options),
        lpt.from_pretrained(tmp_path / "d", **options),
        lpt.from_pretrained(alone, "nf4", **options),
    ):
        assert packed_weights(each) and distance(logits_of(each), logits_of(model)) < 1e-5
    each.save_pretrained(tmp_path / "e")
    assert [path.name for path in tmp_path.glob("e/*.safetensors")] == ["adapter_model.safetensors"]
    plain = Auto.from_pretrained(folders["llama"], **options)
    wanted = peft.PeftModel.from_pretrained(plain, alone)
    assert distance(logits_of(lpt.from_pretrained(alone, **options)), logits_of(wanted)) < 1e-5
    merged = model.merge_and_unload()
    for folder in (packed, alone):  # The adapter would be applied a second time.
        before = contents(folder)
        with pytest.raises(ValueError, match="adapter_model"):
            merged.save_pretrained(folder)
        assert contents(folder) == before
    (packed / "adapter_model.safetensors").unlink()
    with pytest.warns(UserWarning, match="no adapter's weights"):
        lpt.from_pretrained(packed)


@pytest.mark.slow
def test_the_example_merges_what_it_trained(folders, tmp_path):
    (text := tmp_path / "notes.txt").write_text(" ".join(f"w{n % 9}" for n in range(600)))
    options = ["--model", write_tokenizer(folders["llama"]), "--text", text, "--steps", 4]
    output = run_python(ROOT / "examples/qlora.py", tmp_path / "out", *options)
    losses = {line.split()[0]: float(line.split()[-1]) for line in output.splitlines()[-4:]}
    assert losses["merged"] == pytest.approx(losses["trained"], abs=2e-4)
    assert losses["trained"] < losses["loaded"]
