"""`compare`, `inspect` and `info`, and what all commands share."""

import contextlib
import io
import itertools
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint_helpers import PROJECTIONS, Q, matrix, refusal, report, run, write_llama

import lowprec as lp
from lowprec import cpu, kernels
from lowprec.cli import main
from lowprec.cpu.simd import compiler, libraries


def saved(tmp_path, **arrays):
    lp.save(tmp_path / "w.safetensors", arrays)
    return tmp_path / "w.safetensors"


def test_compare_reports_the_errors_of_each_format(tmp_path):
    arrays = {"calm": matrix(300, 256), "wild": matrix(8, 256, seed=1, size=1) ** 3}
    found = report("compare", saved(tmp_path, **arrays), "--formats", "mxfp4,int4-asym", "fp8-row")
    assert found["device"] == "cpu" and found["tensors"] == 2
    assert [result["bits_per_value"] for result in found["formats"]] == [4.25, 4.5, 8.125]
    x = np.concatenate(list(arrays.values())).astype(np.float32)
    for result in found["formats"]:
        y = lp.fake_quantize(x, result["format"]).astype(np.float64)
        assert result["snr_db"] == pytest.approx(10 * np.log10((x**2).sum() / ((x - y) ** 2).sum()))
        assert result["largest_error"] == np.abs(x - y).max()
        assert result["flushed"] == np.mean((y == 0) & (x != 0))
        assert result["quantize_gb_per_s"] > 0 < result["dequantize_gb_per_s"]
    assert [tensor["name"] for tensor in found["formats"][1]["worst"]] == ["wild", "calm"]


def test_compare_does_not_time_the_compiler(tmp_path, monkeypatch):
    ticks, loads = itertools.count(), libraries._loaded
    loads.cache_clear(), libraries._address.cache_clear()
    clock = SimpleNamespace(perf_counter=lambda: next(ticks) + 1000 * loads.cache_info().misses)
    monkeypatch.setattr("lowprec.checkpoints.comparison.time", clock)
    x = matrix(43, 224)
    (found,) = report("compare", saved(tmp_path, x=x), "--formats", "mxfp4")["formats"]
    least = x.nbytes / 1e9  # In the one second between two readings.
    assert found["quantize_gb_per_s"] > least < found["dequantize_gb_per_s"]


def test_compare_counts_values_beyond_their_blocks_range(tmp_path):
    x = np.zeros((1, 32), np.float32)
    x[0, :5] = 7.5, -6.5, 6, 0.2, 1
    formats = ["mxfp4-floor", "mxfp4-rceil", "int4-deepspeed", "int4", "int4-asym", "fp8-e5m2"]
    results = report("compare", saved(tmp_path, x=x), "--formats", *formats)["formats"]
    assert [32 * result["clipped"] for result in results] == [2, 0, 1, 0, 0, 0]
    assert 32 * results[0]["flushed"] == 1


def test_compare_needs_no_model_and_says_which_device_it_used():
    outcome = run("compare", "--formats", "int8-row")
    device = "cpu" if kernels.why_unavailable() else kernels.device_name(0)
    assert outcome.status == 0 and device in outcome.out.splitlines()[1]
    assert "generated weights" in outcome.out and "int8-row" in outcome.out


def test_compare_takes_the_weights_that_convert_would(tmp_path):
    found = report("compare", write_llama(tmp_path / "in", shards=2))
    assert found["tensors"] == len(PROJECTIONS) and len(found["formats"]) > 5


def test_compare_calls_a_lossless_result_exact(tmp_path):
    path = saved(tmp_path, x=np.zeros(32, np.float32))
    assert report("compare", path, "--formats", "mxfp4")["formats"][0]["snr_db"] is None
    assert "exact" in run("compare", path, "--formats", "mxfp4").out


@pytest.mark.gpu
def test_compare_finds_the_same_errors_on_the_gpu(tmp_path):
    source = write_llama(tmp_path / "in")
    on_gpu = report("compare", source, device="cuda")
    assert kernels.device_name(0) in on_gpu["device"]
    for got, wanted in zip(on_gpu["formats"], report("compare", source)["formats"], strict=True):
        for key in ("bits_per_value", "snr_db", "largest_error", "clipped", "flushed"):
            assert got[key] == pytest.approx(wanted[key]), (got["format"], key)


def test_names_stay_plain_text_in_the_terminal_and_in_plots(tmp_path):
    pytest.importorskip("matplotlib")
    name = "\x1b[2J\n$\\oops{$"
    path = tmp_path / f"{name}.safetensors"
    lp.save(path, {name: matrix(4, 32), "other": matrix(4, 32) ** 3})
    for command in (["inspect"], ["compare", "--plot", tmp_path / "plot.png"]):
        outcome = run(*command, path, "--device", "cpu")
        assert outcome.status == 0 and "\x1b" not in outcome.out
        assert r"\x1b[2J\n$\oops{$" in outcome.out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    lp.save(path, {name: np.full(4, np.nan)})
    assert r"\x1b[2J\n$\oops{$ holds NaN" in refusal("compare", path)


def test_a_plot_that_cannot_be_made_is_refused(tmp_path, monkeypatch):
    assert "must end in .png" in refusal("compare", "--plot", tmp_path / "plot.txt")
    assert "no folder" in refusal("compare", "--plot", tmp_path / "absent" / "plot.png")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal("compare", "--plot", tmp_path / "plot.png")


def test_inspect_lists_a_quantized_weight_once(tmp_path):
    report("convert", write_llama(tmp_path / "in"), tmp_path / "out", "--format", "nvfp4")
    tensors = {each.pop("name"): each for each in report("inspect", tmp_path / "out")["tensors"]}
    assert tensors[Q] == {"format": "nvfp4", "shape": [128, 128], "bytes": 8192 + 1024 + 4}
    assert tensors["model.norm.weight"] == {"format": "bfloat16", "shape": [128], "bytes": 256}
    assert "11 tensors" in run("inspect", tmp_path / "out").out


def test_info_says_why_the_gpu_is_not_used(monkeypatch):
    monkeypatch.setattr(kernels, "why_unavailable", lambda device: "the reason")
    assert report("info", device="auto")["versions"]["numpy"] == np.__version__
    assert "GPU not used     the reason" in run("info").out
    assert "cuda cannot be used: the reason" in refusal("compare", device="cuda")


def test_info_says_which_backend_the_cpu_runs_and_why(monkeypatch):
    assert report("info")["cpu_backend"].startswith("compiled for") != bool(cpu.why_not_compiled())
    monkeypatch.setattr(cpu, "why_not_compiled", lambda: "the reason")
    assert re.search(r"CPU backend +NumPy\nNot compiled +the reason", run("info").out)


def test_info_says_when_jax_has_no_native_calls(monkeypatch):
    def no_compiler():
        raise compiler.Unavailable

    pytest.importorskip("jax")
    assert report("info")["jax_calls"].startswith("native")
    monkeypatch.setattr(libraries, "runner", no_compiler)
    assert re.search(r"JAX's calls +plain jax.numpy.*C\+\+ compiler", run("info").out)


@pytest.mark.gpu
def test_info_names_the_gpu():
    found = report("info", device="auto")
    assert kernels.device_name(0) in found["device"] and found["why_no_gpu"] is None
    assert "there is no cuda:99" in refusal("info", device="cuda:99")


def test_bad_input_gets_one_line(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "integers.npy", np.arange(4))
    np.save(tmp_path / "whole.npy", np.ones(100))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "whole.npy").read_bytes()[:-8])
    (tmp_path / "empty.npy").touch()
    for name in ("objects.npy", "cut.npy", "empty.npy"):
        assert f"{name}: it is truncated, or not a .npy" in refusal("compare", tmp_path / name)
    assert "no floating-point array" in refusal("compare", tmp_path / "integers.npy")
    assert "no .safetensors file" in refusal("compare", tmp_path)
    assert "No such file" in refusal("compare", tmp_path / "absent")
    assert "unknown format" in refusal("compare", "--formats", "int9")
    assert "auto, cpu, cuda" in refusal("compare", device="tpu")
    assert "required: OUT, --format" in refusal("convert", "model")


@pytest.mark.parametrize("command", ["compare", "convert", "verify", "inspect", "info"])
def test_every_command_has_help(command):
    outcome = run(command, "--help")
    assert outcome.status == 0 and "--device" in outcome.out and "--json" in outcome.out


def test_progress_shows_only_on_a_terminal(tmp_path):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    command = ["convert", str(write_llama(tmp_path / "in")), str(tmp_path / "out")]
    command += ["--format", "int8", "--force", "--device", "cpu"]
    assert run(*command).err == ""
    with contextlib.redirect_stderr(Terminal()) as terminal:
        main(command)
    assert "converting" in terminal.getvalue()
