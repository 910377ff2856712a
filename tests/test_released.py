"""Programs, files and pickles of earlier releases keep working. Those releases wrote tests/data."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from checks import assert_same_fields

import lowprec as lp
from lowprec import checkpoints
from lowprec.formats.recipes import NAMED, Recipe

DATA = Path(__file__).parent / "data"
X = np.linspace(-3, 5, 4 * 40, dtype=np.float32).reshape(4, 40)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def unpickled(name):
    return pickle.loads((DATA / name).read_bytes())


@pytest.mark.parametrize("path", sorted(DATA.glob("*-interface.json")), ids=lambda path: path.stem)
def test_names_signatures_and_flags_remain(path):
    pytest.importorskip("torch")
    from released import interface

    now, released = interface(), json.loads(path.read_text())
    assert released.keys() <= now.keys()
    for name, old in released.items():
        new = now[name]
        assert all(item in new for item in old or ()), name
        if old and ":" in name:
            in_order = [parameter for parameter in old if parameter[1] in POSITIONAL]
            assert new[: len(in_order)] == in_order, name
            added = [parameter for parameter in new if parameter not in old]
            assert all(default or "VAR" in kind for _, kind, default in added), name


def test_saved_results_open():
    saved = lp.load(DATA / "release-1-arrays.safetensors")
    assert len(saved) == 17
    for name, q in saved.items():
        format, axis, dtype = name.split()
        wanted = lp.quantize(X.astype(dtype), format, axis=int(axis))
        assert repr(q) == repr(wanted)
        assert_same_fields(q, wanted)


def test_converted_checkpoints_hold_what_that_release_read_from_them(tmp_path):
    """Each folder is named for a target and a format, and has that release's dequantized copy."""
    with zipfile.ZipFile(DATA / "release-1-checkpoints.zip") as archive:
        archive.extractall(tmp_path)
    folders = sorted(tmp_path.iterdir())
    assert len(folders) == 12
    for folder in folders:
        name, wanted = "model.layers.0.mlp.down_proj.weight", lp.load(folder / "dense.safetensors")
        loaded = checkpoints.load(folder / "model")
        assert loaded.keys() == wanted.keys()
        assert np.array_equal(loaded[name].dequantize("float32"), wanted[name]), folder.name
        checkpoints.convert(folder / "model", folder / "again.safetensors", "fp32", device="cpu")
        assert np.array_equal(lp.load(folder / "again.safetensors")[name], wanted[name])


def test_pickled_formats_and_results_open():
    old = unpickled("release-1-objects.pickle")
    assert len(old["formats"]) == 7
    for name, format in old["formats"].items():
        assert format == lp.Format.parse(name)
        assert hash(format) == hash(lp.Format.parse(name))
        q, wanted = old["results"][name], lp.quantize(X, format, axis=-2, scale_layout="gemm")
        assert repr(q) == repr(wanted)
        assert_same_fields(q, wanted)
        assert np.array_equal(q.dequantize(), wanted.dequantize())
        assert lp.quantize(-X, name, axis=-2, scale_layout="gemm", out=q) is q
    for half, wanted in zip(old["pair"], lp.quantize_both(X, "nvfp4"), strict=True):
        assert_same_fields(half, wanted)


def test_pickled_state_carries_on():
    def step(scaling, random):
        q = lp.quantize(X, scaling, rounding="stochastic", seed=random)
        scaling.update()
        return q

    old = unpickled("release-1-objects.pickle")["states"]
    new = lp.DelayedScaling("fp8-e5m2", 3, 1, "most_recent"), lp.RandomState(7)
    step(*new)
    assert_same_fields(step(*old), step(*new))
    assert [state.state_dict() for state in old] == [state.state_dict() for state in new]


def test_results_and_recipes_of_the_second_release_open():
    old = unpickled("release-2-objects.pickle")
    assert_same_fields(old["result"], lp.quantize(X, "nf4"))
    for half, wanted in zip(old["pair"], lp.quantize_both(X, "nvfp4"), strict=True):
        assert_same_fields(half, wanted)
    assert old["recipes"] == [*NAMED.values(), Recipe(None, "int4", None)]
    assert type(old["random"]) is lp.RandomState
    assert old["random"].state_dict() == {"seed": 7, "calls": 1}


def test_results_of_tensors_open_with_weights_only():
    torch = pytest.importorskip("torch")
    q, pair = torch.load(DATA / "release-2-results.pt", weights_only=True)
    assert_same_fields(q, lp.quantize(X, "mxfp4"))
    assert_same_fields(pair.columnwise, lp.quantize(X, "fp8-1x128", axis=-2))


def test_the_state_dict_of_a_packed_layer_loads():
    torch = pytest.importorskip("torch")
    from lowprec.torch import QuantizedLinear

    layer = QuantizedLinear(40, 4, bias=False, format="int4-g8-asym")
    layer.load_state_dict(torch.load(DATA / "release-2-packed.pt", weights_only=True))
    assert_same_fields(layer.weight.quantized, lp.quantize(X, "int4-g8-asym"))


@pytest.mark.parametrize("steps", [0, 1])
def test_delayed_scales_carry_on_and_those_never_set_are_measured(steps):
    """Each object had cast X once, and was then updated or not."""
    torch = pytest.importorskip("torch")
    from lowprec.torch import Linear

    stored = torch.load(DATA / "release-2-delayed.pt", weights_only=False)
    scaling, scaling_state, recipe, layer_state = stored[steps]
    loaded, layer = lp.DelayedScaling(history=3), Linear(40, 2, recipe=recipe)
    loaded.load_state_dict(scaling_state)
    layer.load_state_dict(layer_state)
    x = X * np.float32(1e-4)
    wanted = lp.quantize(x, "fp8", amax=lp.amax(X if steps else x))
    assert type(scaling) is lp.DelayedScaling
    for each in (scaling, loaded):
        assert_same_fields(lp.quantize(x, each), wanted)
    y, weight = layer(torch.from_numpy(x)) - layer.bias, lp.fake_quantize(layer.weight, "fp8")
    torch.testing.assert_close(y, wanted.to("torch").dequantize() @ weight.T, atol=5e-8, rtol=0)
