"""Packed embeddings, and the heads that are tied to them."""

import copy
import pickle

import pytest

import lowprec as lp
from lowprec import checkpoints

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from architectures import TOKENS, distance, logits_of
from torch import nn
from torch_helpers import assert_same, on_each_device

import lowprec.torch as lpt
from lowprec.torch.hf import LowprecConfig
from lowprec.torch.serving.kinds import packed_weights

TIED = {"gemma": "embed_tokens", "gpt2": "lm_head", "t5": "shared", "bert": "word_embeddings"}


def is_tied(model):
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    return table.weight_data is head.weight_data and table.weight_scale is head.weight_scale


def table(format, device="cpu", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(200, 160, device=device, **options), nn.Linear(160, 8))
    return lpt.quantize_model(model, "int8", overrides={"0": format})[0]


@on_each_device
@pytest.mark.parametrize("format", ["int4-asym", "nvfp4", "fp8", "mxfp4-had32", "fp8-128x128"])
def test_a_lookup_gives_the_rows_of_the_dequantized_table(format, device, fresh_compiler):
    layer, ids = table(format, device), torch.tensor([[0, 199, 7], [7, 3, 130]], device=device)
    values = layer.weight.quantized.dequantize()
    assert isinstance(layer, nn.Embedding) and not [*layer.parameters()]
    for each in (ids, ids.int(), ids.T, ids[0, 1], ids[:0]):
        assert_same(layer(each), values[each])
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(ids), values[ids])


def test_a_lookup_decodes_only_its_rows(dense, monkeypatch):
    model = lpt.quantize_model(dense("gemma"), "int4", overrides={"embed_tokens": "int8"})
    shapes, dequantize = [], lp.QuantizedArray.dequantize
    monkeypatch.setattr(
        lp.QuantizedArray, "dequantize", lambda q, *a: shapes.append(q.shape) or dequantize(q, *a)
    )
    model(TOKENS)
    assert shapes == [(TOKENS.numel(), 128)]


def test_what_an_embedding_refuses_is_refused():
    for id in (-1, 200):
        with pytest.raises(IndexError):
            table("int8")(torch.tensor([id]))
    with pytest.warns(UserWarning, match="override 0 matches nothing that can be quantized"):
        assert type(table("int8", max_norm=1.0)) is nn.Embedding


@on_each_device
@pytest.mark.parametrize("name", TIED)
def test_an_override_packs_a_table_and_its_heads_as_one(name, device, folders, dense, tmp_path):
    plain, overrides = dense(name), {TIED[name]: "int4-g32"}
    kind, count = type(plain), plain.num_parameters()
    assert not any(TIED[name] in n for n in packed_weights(lpt.quantize_model(dense(name), "int8")))
    model = lpt.quantize_model(plain, "int8", overrides=overrides).to(device)
    model.save_pretrained(tmp_path)
    assert sum(w.shape == (96, 128) for w in checkpoints.load(tmp_path).values()) == 1
    options = {"device_map": device, "dtype": torch.float32}
    settings, wanted = LowprecConfig("int8", overrides=overrides), logits_of(model)
    for each in (
        model,
        pickle.loads(pickle.dumps(model)),
        kind.from_pretrained(folders[name], quantization_config=settings, **options),
        kind.from_pretrained(tmp_path, **options),
        lpt.from_pretrained(tmp_path, **options),
    ):
        assert is_tied(each) and each.num_parameters() == count
        each.tie_weights()
        assert is_tied(each) and distance(logits_of(each), wanted) < 1e-3
        assert not any(TIED[name] in path for path in each.left_dense)
    assert is_tied(copy.deepcopy(model).to("meta")) and is_tied(lpt.quantize_model(each, "nf4"))
    with pytest.raises(ValueError, match='use target="lowprec"'):
        lpt.save_pretrained(model, tmp_path / "out")
    lpt.dequantize_model(model)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert distance(logits_of(model), wanted) < 1e-5


def test_a_skip_of_either_keeps_both_dense(dense):
    model = lpt.quantize_model(dense("gemma"), "int8", skip="lm_head", overrides={"embed*": "int8"})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.left_dense["model.embed_tokens.weight"] == "skip lm_head"


def test_a_stored_table_is_kept_rounded_again_or_made_dense(folders, tmp_path):
    options = {"target": "lowprec", "overrides": {"embed_tokens": "int8"}, "device": "cpu"}
    for name in ("llama", "gemma"):
        checkpoints.convert(folders[name], out := tmp_path / name, "int8", **options)
        stored = checkpoints.load(out)["model.embed_tokens.weight"].to("torch")
        model = lpt.from_pretrained(out)
        assert_same(model.model.embed_tokens.weight.quantized.data, stored.data)
        assert isinstance(model.lm_head, lpt.QuantizedLinear) == (name == "gemma")
    again = lpt.from_pretrained(out, "int8", overrides={"lm_head": "nf4"})
    assert is_tied(again) and again.lm_head.weight.quantized.format == lp.NF4()
    again = lpt.from_pretrained(out, "int8", overrides={"embed_tokens": "bf16"})
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert_same(again.lm_head.weight.detach(), stored.dequantize())


@pytest.mark.filterwarnings("ignore:only .* tokens")
def test_a_tied_head_takes_activations_but_no_calibration(dense, tmp_path):
    options = {"overrides": {"lm_head": "int8-row"}, "activations": "dynamic"}
    model = lpt.quantize_model(dense("gemma"), "int8-row", calibration=[TOKENS], **options)
    searched = lpt.quantize_model(dense("gemma"), "int8-row", search=True, **options)
    assert is_tied(model) and torch.equal(model.lm_head.weight, searched.lm_head.weight)
    model.save_pretrained(tmp_path)
    again = lpt.from_pretrained(tmp_path)
    assert "activations=" in repr(again.lm_head)
    assert "activations=" not in repr(again.model.embed_tokens)


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_a_table_is_offloaded(name, folders, tmp_path):
    overrides = {"embed_tokens": "int8", "lm_head": "int8"}
    whole = lpt.from_pretrained(folders[name], "int4", overrides=overrides)
    whole.save_pretrained(tmp_path / "saved")
    places = {"model.layers": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= {"model.embed_tokens": "disk", "lm_head": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path / "disk"}
    for model in (
        lpt.from_pretrained(folders[name], "int4", overrides=overrides, **options),
        type(whole).from_pretrained(tmp_path / "saved", **options),
    ):
        assert model.lm_head.weight.is_meta and model.model.embed_tokens.weight.is_meta
        with torch.no_grad():
            assert_same(model(TOKENS).logits, whole(TOKENS).logits)
    model.save_pretrained(tmp_path / "again")
    assert (
        checkpoints.load(tmp_path / "again").keys() == checkpoints.load(tmp_path / "saved").keys()
    )
