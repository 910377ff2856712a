"""`from_pretrained` on what GPTQModel, AutoAWQ and bitsandbytes wrote."""

import copy
import pickle

import pytest

from lowprec import checkpoints

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5.17")

from architectures import load
from torch_helpers import assert_same, on_each_device, randn, relative_error
from vectors import vector

import lowprec.torch as lpt

TOKENS = torch.arange(1, 20)[None]
REORDERED = "gptq-int4-asym-actorder"


def packed(name, *arguments, **options):
    return lpt.from_pretrained(
        vector(f"checkpoints/{name}"), *arguments, dtype=torch.float32, **options
    )


@on_each_device
@pytest.mark.parametrize(
    "name", ["gptq-int4-sym", REORDERED, "awq-int4", "bnb-nf4-double", "bnb-int8"]
)
def test_they_run_packed(name, device, tmp_path):
    checkpoints.convert(vector(f"checkpoints/{name}"), tmp_path / "dense", "fp32")
    dense, model = load(tmp_path / "dense", "LlamaForCausalLM")[0], packed(name, device_map=device)
    assert sum(isinstance(each, lpt.QuantizedLinear) for each in model.modules()) == 7
    logits = model(TOKENS.to(device)).logits
    assert relative_error(logits.cpu(), dense(TOKENS).logits) < 1e-5
    if name != REORDERED:
        lpt.save_pretrained(model, tmp_path / "saved", target="lowprec")
        again = lpt.from_pretrained(tmp_path / "saved", device_map=device)
        assert_same(again(TOKENS.to(device)).logits, logits)


def test_reordered_columns_stay_in_their_places(tmp_path, fresh_compiler):
    model, name = packed(REORDERED), "model.layers.0.mlp.down_proj"
    layer, x = model.get_submodule(name), randn(3, 128).requires_grad_()
    weight = torch.from_numpy(
        checkpoints.load(vector(f"checkpoints/{REORDERED}"))[f"{name}.weight"]
    )
    for each in (layer.weight, layer.weight.T.T, layer.weight.detach().cpu(), layer.weight[:]):
        assert_same(each + 0, weight)
    other = copy.deepcopy(layer)
    other.weight_order.zero_(), other.load_state_dict(layer.state_dict())
    copies = other, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).half().float()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for each in (layer, *copies, compiled, lambda x: x @ layer.weight.T):
        assert relative_error(y := each(x), x @ weight.T) < 1e-5
        assert relative_error(*torch.autograd.grad(y, x, x), x @ weight) < 1e-5
    with pytest.raises(ValueError, match="a is"):
        layer(randn(3, 129))
    with pytest.raises(ValueError, match="reordered columns"):
        lpt.save_pretrained(model, tmp_path, target="lowprec")
    for each in (packed(REORDERED, "int8"), lpt.quantize_model(model, "int8")):
        assert relative_error(each.get_submodule(name)(x), x @ weight.T) < 0.01
        lpt.save_pretrained(each, tmp_path)
