"""Each architecture gives the logits of its dequantized weights while packed, by every route."""

import functools

import numpy as np
import pytest
from checkpoint_helpers import on_each_device, read_model

import lowprec as lp
from lowprec import checkpoints

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5.17")

from architectures import ARCHITECTURES, distance, load, logits_of, write_small_model

import lowprec.torch as lpt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

FORMATS = ("nvfp4", "int4", "fp8-row", "mxfp4")
MODELS = ARCHITECTURES | {"GPT-2": ("dense", "GPT2LMHeadModel", "h.0", {})}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def build(name):
        _, class_name, _, settings = MODELS[name]
        return write_small_model(tmp_path_factory.mktemp("model"), class_name, **settings)

    return build


def packed_weights(model):
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        for name, weight in getattr(module, "packed_weights", dict)().items()
    }


def assert_runs_as_dequantized(model, folder, class_name, device):
    """In float32, where the order of a sum is all that differs."""
    stored = checkpoints.load(folder).values()
    size = sum(
        w.data.size * 8 // w.format._scheme.element.bits for w in stored if hasattr(w, "format")
    )
    assert sum(weight.numel() for weight in packed_weights(model).values()) == size > 0
    checkpoints.convert(folder, folder.with_name("dense"), "fp32", force=True, device="cpu")
    dense, strays = load(folder.with_name("dense"), class_name)
    assert not strays
    assert distance(logits_of(model.float().to(device)), logits_of(dense.to(device))) < 1e-4


def assert_same_files(one, other):
    one, other = read_model(one), read_model(other)
    # Dense experts may be fused in one and apart in the other.
    assert all(".experts." in n and "_scale" not in n for n in one.keys() ^ other.keys())
    one = {name: one[name] for name in one.keys() & other.keys()}
    # Values, since transformers widens a few dense weights to float32 as it loads them.
    assert [
        n for n in one if not np.array_equal(one[n].astype(float), other[n].astype(float))
    ] == []


@on_each_device
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_converted_model_loads_packed_and_saves_the_same(name, device, original, tmp_path):
    source, (_, class_name, skip, _) = original(name), MODELS[name]
    place = list(MODELS).index(name)
    for format, skips in (("nvfp4", []), (FORMATS[1 + place % 3], [skip])):
        written = checkpoints.convert(
            source, tmp_path / "out", format, loader="lowprec", skip=skips, force=True, device="cpu"
        )
        model, found = lpt.from_pretrained(
            tmp_path / "out", device_map=device, output_loading_info=True
        )
        assert not any(found.values())
        lpt.save_pretrained(model, tmp_path / "again", target=written["target"], loader="lowprec")
        assert_same_files(tmp_path / "out", tmp_path / "again")
        if format.startswith("fp8"):  # Such experts ask for activations.
            model = lpt.from_pretrained(tmp_path / "out", device_map=device, activations="none")
        assert_runs_as_dequantized(model, tmp_path / "out", class_name, device)


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_quantized_as_convert_does_it(name, device, original, tmp_path):
    source, class_name = original(name), MODELS[name][1]
    format = FORMATS[list(MODELS).index(name) % 2]
    model = lpt.quantize_model(load(source, class_name)[0].to(device), format)
    on_the_way = lpt.from_pretrained(source, format, device_map=device)
    assert model.left_dense == on_the_way.left_dense
    torch.testing.assert_close(model.state_dict(), on_the_way.state_dict(), rtol=0, atol=0)
    target = "lowprec" if name in ("gpt-oss", "GPT-2") else "compressed-tensors"
    lpt.save_pretrained(model, tmp_path / "saved", target=target, loader="lowprec")
    if target != "lowprec":
        checkpoints.convert(source, tmp_path / "out", format, loader="lowprec", device="cpu")
        assert_same_files(tmp_path / "out", tmp_path / "saved")
    assert_runs_as_dequantized(model, tmp_path / "saved", class_name, device)


@pytest.mark.parametrize(
    ("name", "format", "target"),
    [
        ("Llama", "int4-asym", "compressed-tensors"),
        ("Llama", "int3-had16", "lowprec"),
        ("Nomic BERT", "fp8-64x64", "hf-fp8"),
        ("Qwen3-MoE", "fp8", "compressed-tensors"),
        ("Qwen3-MoE", "fp8", "lowprec"),  # Gate and up have scales of their own.
        ("Qwen3.5-MoE", "nvfp4", "lowprec"),
        ("Qwen3.5-MoE", "fp8-128x128", "hf-fp8"),
        ("Granite MoE", "nf4", "lowprec"),
        ("Llama 4", "mxfp6", "lowprec"),
        ("gpt-oss", "int8", "lowprec"),
        ("gpt-oss", "mxfp4", "gpt-oss"),
    ],
)
def test_every_target_loads_packed(name, format, target, original, tmp_path):
    options = {"target": target, "loader": "lowprec"}
    checkpoints.convert(original(name), tmp_path / "out", format, device="cpu", **options)
    model = lpt.from_pretrained(tmp_path / "out")
    lpt.save_pretrained(model, tmp_path / "again", **options)
    assert_same_files(tmp_path / "out", tmp_path / "again")
    assert_runs_as_dequantized(model, tmp_path / "out", MODELS[name][1], "cpu")


def test_a_square_block_never_spans_gate_and_up(tmp_path):
    source = write_small_model(tmp_path / "in", "GraniteMoeForCausalLM", intermediate_size=192)
    model = lpt.from_pretrained(source, "fp8-128x128")
    gate, up = model.model.layers[0].block_sparse_moe.experts.gate_up_proj.quantized
    assert isinstance(gate, lp.QuantizedArray) and gate.shape == up.shape == (2, 192, 128)
    lpt.save_pretrained(model, tmp_path / "saved", loader="lowprec")
    checkpoints.convert(source, tmp_path / "out", "fp8-128x128", loader="lowprec", device="cpu")
    assert_same_files(tmp_path / "out", tmp_path / "saved")
    assert_runs_as_dequantized(model, tmp_path / "out", "GraniteMoeForCausalLM", "cpu")
