"""Which layers `swap_linear` takes."""

import pytest

import lowprec as lp

torch = pytest.importorskip("torch")

from torch import nn
from torch_helpers import assert_same, relative_error

import lowprec.torch as lpt

WEIGHT_ONLY = lpt.Recipe(None, "nvfp4", None)


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("down_proj", ["a.down_proj", "b.a.down_proj"]),
        ("b", ["b.a.down_proj", "b.up"]),
        (r"re:.*\.up$", ["a.up", "b.up"]),
        ("up", ["up"]),  # A whole name means only that layer.
        ("a.*", ["a.down_proj", "a.up"]),
        ("a.down_proj", ["a.down_proj"]),
    ],
)
def test_skip_takes_parts_of_names_and_whole_ones(skip, left):
    def layers(*names, **inner):
        return nn.ModuleDict({name: nn.Linear(8, 8) for name in names} | inner)

    model = layers("up", a=layers("down_proj", "up"), b=layers("up", a=layers("down_proj")))
    lpt.swap_linear(model, skip=[skip])
    assert sorted(name for name, each in model.named_modules() if type(each) is nn.Linear) == left


@pytest.mark.parametrize("recipe", [None, WEIGHT_ONLY], ids=str)
def test_a_skip_that_matches_nothing_raises_with_any_recipe(recipe):
    model = nn.ModuleDict({"up_proj": nn.Linear(32, 32), "down_proj": nn.Linear(32, 32)})
    with pytest.raises(ValueError, match=r"'proj', which matches no layer.*up_proj"):
        lpt.swap_linear(model, recipe=recipe, skip=["down_proj", "proj"])
    assert type(model.up_proj) is nn.Linear


@pytest.mark.parametrize("skip", ["second", "re:.*cond"])
def test_a_shared_layer_is_skipped_under_either_name(skip):
    shared = nn.Linear(8, 8)
    model = nn.ModuleDict({"first": shared, "second": shared, "other": nn.Linear(8, 8)})
    lpt.swap_linear(model, skip=skip)
    assert (type(shared), type(model.other)) == (nn.Linear, lpt.Linear)


def test_a_lazy_layer_is_left():
    model = lpt.swap_linear(nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(8)), skip=[])
    assert [type(layer) for layer in model] == [lpt.Linear, nn.LazyLinear]


def test_a_layer_under_a_hook_of_accelerate_is_rounded():
    hooks, x = pytest.importorskip("accelerate.hooks"), torch.eye(32)
    layer = hooks.add_hook_to_module(nn.Linear(32, 32, False), hooks.ModelHook())
    rounded = lp.fake_quantize(layer.weight, "int4")
    assert_same(lpt.swap_linear(layer, "fp8-pow2", weight_format="int4")(x).T, rounded)
    assert_same(
        lpt.swap_linear(layer, recipe=WEIGHT_ONLY)(x).T, lp.fake_quantize(layer.weight, "nvfp4")
    )


@pytest.mark.parametrize("how", ["mxfp8", WEIGHT_ONLY, "by hand"], ids=str)
def test_a_transformer_encoder_is_quantized_with_no_gradients_too(how):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 1024, batch_first=True)
    if how == "by hand":
        layer.linear1 = lpt.Linear(32, 1024, format="mxfp4")
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=how != "by hand").eval()
    if how != "by hand":
        lpt.swap_linear(encoder, recipe=how, skip="self_attn")
    x, padding = torch.randn(2, 8, 32), torch.arange(8) >= torch.tensor([[8], [5]])
    for model, mask in ((encoder.layers[0], None), (encoder, None), (encoder, padding)):
        wanted = model(x, src_key_padding_mask=mask)
        with torch.no_grad():
            assert relative_error(model(x, src_key_padding_mask=mask), wanted) < 1e-3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_was_not_told_cannot_pass_nested_tensors():
    layer = nn.TransformerEncoderLayer(32, 2, 1024, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval()
    lpt.swap_linear(encoder.layers, skip="self_attn")
    with torch.no_grad(), pytest.raises(TypeError, match="whole encoder"):
        encoder(torch.randn(2, 8, 32), src_key_padding_mask=torch.zeros(2, 8, dtype=torch.bool))


def test_a_recipe_that_is_given_as_a_format_is_told_apart():
    with pytest.raises(ValueError, match="pass it as recipe="):
        lpt.swap_linear(nn.Sequential(nn.Linear(8, 8)), "fp8-blockwise")
    with pytest.raises(ValueError, match="fp8-blokwise") as refusal:
        lpt.swap_linear(nn.Sequential(nn.Linear(8, 8)), "fp8-blokwise")
    assert "recipe=" not in str(refusal.value)
