"""`convert --search` and `compare --search`."""

import numpy as np
import pytest
from checkpoint_helpers import (
    DOWN,
    PROJECTIONS,
    K,
    Q,
    V,
    dequantized,
    llama_tensors,
    matrix,
    on_each_device,
    read_model,
    refusal,
    report,
    run,
    write_llama,
)
from checks import assert_same_fields

import lowprec as lp
from lowprec import checkpoints

TENSORS = llama_tensors()


@pytest.fixture
def llama(tmp_path):
    return write_llama(tmp_path / "in")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    "options",
    [
        *("int4-g64", "int4-asym", "int8-row --activations dynamic", "fp8-row", "mxfp4", "mxfp8"),
        *("fp8-64x64 --target hf-fp8", "int3-g32-had32 --target lowprec", "nf4 --target lowprec"),
    ],
)
@on_each_device
def test_every_target_holds_the_searched_values(llama, out, options, device):
    written = report("convert", llama, out, "--search", "--format", *options.split(), device=device)
    assert written["rounding"] == "searched"
    restored = dequantized(out)
    for name in PROJECTIONS:
        wanted = lp.quantize(TENSORS[name], written["format"], search=True).dequantize("float32")
        np.testing.assert_array_equal(restored[name], wanted)


def test_joined_layers_still_share_their_global_scale(llama, out):
    checkpoints.convert(llama, out, "nvfp4", target="lowprec", search=True, device="cpu")
    loaded, amax = checkpoints.load(out), max(float(lp.amax(TENSORS[x])) for x in (Q, K, V))
    for name in (Q, K, V):
        assert_same_fields(
            loaded[name], lp.quantize(TENSORS[name], "nvfp4", amax=amax, search=True)
        )


def test_negative_scales_are_read_and_requantized(llama, out, tmp_path):
    assert report("convert", llama, out, "--format", "int4", "--search")["warnings"] == []
    assert (read_model(out)[f"{DOWN}_scale"] < 0).any()
    again = tmp_path / "again"
    report("convert", out, again, "--format", "nvfp4", "--target", "lowprec")
    assert_same_fields(checkpoints.load(again)[DOWN], lp.quantize(dequantized(out)[DOWN], "nvfp4"))


def test_what_search_cannot_improve_is_refused_or_warned_of(llama, out, tmp_path):
    for format in ("fp8", "bf16"):
        assert f"{format} has none" in refusal(
            "convert", llama, out, "--format", format, "--search"
        )
    options = ["--format", "mxfp4", "--override", "down_proj=fp8-pow2", "--search"]
    (warning,) = report("convert", llama, out, *options)["warnings"]
    assert "fp8-pow2 has one scale for a whole tensor" in warning
    assert_same_fields(checkpoints.load(out)[DOWN], lp.quantize(TENSORS[DOWN], "fp8-pow2"))
    (warning,) = report("convert", out, tmp_path / "again", *options[:2], "--search")["warnings"]
    assert warning.startswith("6 weights") and "in their format already" in warning


@on_each_device
def test_compare_shows_the_gain(tmp_path, device):
    x = matrix(64, 256, dtype="float32")
    np.save(path := tmp_path / "x.npy", x)
    command = ["compare", path, "--formats", "int4", "fp8", "--search"]
    int4, fp8 = report(*command, device=device)["formats"]
    q = lp.quantize(x, "int4", search=True)
    assert int4["searched"]["snr_db"] == pytest.approx(
        10 * np.log10((x**2).sum() / ((x - q.dequantize()) ** 2).sum())
    )
    steps = x / np.repeat(q.scale, 128, axis=1)
    assert int4["searched"]["clipped"] == np.mean((steps > 7 + 1e-5) | (steps < -8 - 1e-5))
    assert fp8["searched"] is None
    gain = int4["searched"]["snr_db"] - int4["snr_db"]
    assert gain > 0.5 and f"searched, +{gain:.1f} dB" in run(*command, "--device", device).out
    assert "fp8 has none" in refusal("compare", path, "--formats", "fp8", "--search")
