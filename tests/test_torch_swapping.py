"""Which layers `swap_linear` takes."""

import pytest

import lowprec as lp

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch_helpers import assert_same  # noqa: E402

import lowprec.torch as lpt  # noqa: E402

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


def test_a_lazy_layer_is_left():
    model = lpt.swap_linear(nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(8)), skip=[])
    assert [type(layer) for layer in model] == [lpt.Linear, nn.LazyLinear]


def test_a_layer_under_a_hook_of_accelerate_is_rounded_or_warned_of():
    hooks, x = pytest.importorskip("accelerate.hooks"), torch.eye(32)
    layer = hooks.add_hook_to_module(nn.Linear(32, 32, False), hooks.ModelHook())
    with pytest.warns(UserWarning, match="accelerate's hook"):
        lpt.swap_linear(layer, "fp8")
    assert_same(
        lpt.swap_linear(layer, recipe=WEIGHT_ONLY)(x).T, lp.fake_quantize(layer.weight, "nvfp4")
    )
