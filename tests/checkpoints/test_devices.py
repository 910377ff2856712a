"""`--device cuda:1` makes a context on no other GPU, by the stand-in's account."""

import numpy as np
import pytest
from checkpoint_helpers import refusal, report, write_llama
from stand_in import H100, Launched

import lowprec as lp
from lowprec.checkpoints import comparison
from lowprec.kernels.runtime import availability


@pytest.fixture
def gpus(stand_in, kernel_patch):
    """GPU 0 is too old to use. No kernel runs, so every amax is read as 1."""
    kernel_patch.setattr(availability, "driver_version", lambda: 13000)
    kernel_patch.setattr(availability, "load_nvrtc", lambda: None)
    kernel_patch.setattr(type(stand_in).ndarray, "__float__", lambda self: 1.0, raising=False)
    stand_in.cuda.runtime.getDeviceProperties = lambda n: H100 if n else H100 | {"major": 6}
    return stand_in


def launched_on(gpus):
    return {event.device for event in gpus.events if isinstance(event, Launched)}


@pytest.mark.parametrize("format", ["int8-row", "nvfp4"])
def test_convert_touches_only_its_gpu(gpus, tmp_path, format):
    dense, packed = write_llama(tmp_path / "in"), tmp_path / "packed"
    report("convert", dense, packed, "--format", format)
    options = ["--format", format, "--target", "lowprec"]
    report("convert", dense, tmp_path / "a", *options, device="cuda:1")
    report("convert", packed, tmp_path / "b", "--format", "fp32", device="cuda:1")
    assert gpus.contexts == launched_on(gpus) == {1}
    assert gpus.cuda.runtime.getDevice() == 0


def test_compare_touches_only_its_gpu(gpus, tmp_path, monkeypatch):
    def measure(x, host, method, amax, device):  # The stand-in has no arithmetic for the errors.
        lp.quantize(x, method.format)
        device.synchronize()
        return comparison.Tally(x.host.size, quantize_seconds=1, dequantize_seconds=1)

    monkeypatch.setattr(comparison, "_measure", measure)
    np.save(tmp_path / "x.npy", np.ones((4, 32), "f4"))
    report("compare", tmp_path / "x.npy", "--formats", "int8", device="cuda:1")
    assert gpus.contexts == launched_on(gpus) == {1}


def test_each_gpu_is_judged_by_itself_and_with_no_context(gpus):
    assert report("info", device="cuda:1")["device"] == "cuda:1 (H100)"
    assert "is sm_60" in refusal("info", device="cuda:0")
    assert "there is no cuda:2" in refusal("info", device="cuda:2")
    assert not gpus.contexts
