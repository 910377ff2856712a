"""Which NVRTC is loaded, and what is said when it, CuPy and the driver do not fit, on mocks."""

import ctypes
import sys
from types import SimpleNamespace

import pytest
from checkpoint_helpers import refusal, report, run

from lowprec import kernels
from lowprec.cli import info
from lowprec.kernels.runtime import availability, nvrtc

WHEELS = {12: "cuda_nvrtc", 13: "cu13"}
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the mocks have Linux's names")


def library_of(version):
    def get_version(major, minor):
        major._obj.value, minor._obj.value = version // 1000, version % 1000 // 10

    return SimpleNamespace(nvrtcVersion=get_version, nvrtcGetErrorString=SimpleNamespace())


def cupy_of(major, driver):
    def get_device():
        if major > driver // 1000:
            error = RuntimeError("cudaErrorInsufficientDriver")
            error.status = 35
            raise error
        return 0

    runtime = SimpleNamespace(getDevice=get_device, getDeviceCount=lambda: get_device() + 1)
    runtime.getDeviceProperties = lambda device: {"name": b"Mock", "major": 9, "minor": 0}
    return SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))


@pytest.fixture
def machine(kernel_patch, tmp_path):
    """Call it with the versions of the driver, CuPy's CUDA, NVRTC's wheels and the system's."""

    def set_up(driver, cupy, wheels, system=()):
        libraries = {f"libnvrtc.so.{version // 1000}": version for version in system}
        for version in wheels:
            major = version // 1000
            path = tmp_path / "nvidia" / WHEELS[major] / "lib" / f"libnvrtc.so.{major}"
            path.parent.mkdir(parents=True)
            path.touch()
            libraries[str(path)] = version

        def load(name):
            if name not in libraries:
                raise OSError(f"{name}: cannot open shared object file")
            return library_of(libraries[name])

        kernel_patch.setattr(nvrtc, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))
        kernel_patch.syspath_prepend(tmp_path)
        kernel_patch.setitem(sys.modules, "cupy", cupy and cupy_of(cupy, driver))
        kernel_patch.delenv("LOWPREC_ARCH", raising=False)
        for module in (availability, info):
            kernel_patch.setattr(module, "driver_version", lambda: driver)
        return libraries

    return set_up


@pytest.mark.parametrize(
    ("driver", "cupy", "wheels", "system", "loaded"),
    [
        (13000, 13, [13000], [], "13.0"),
        (13000, 13, [12090, 13050], [], "13.5"),
        (13000, 12, [12060], [13000], "12.6"),
        (12080, 12, [12090, 13000], [], "12.9"),
        (12020, 12, [13000], [12060, 13000], "12.6"),
        (14000, 13, [13000], [], "13.0"),
    ],
)
def test_an_nvrtc_that_the_driver_can_run_is_loaded(machine, driver, cupy, wheels, system, loaded):
    machine(driver, cupy, wheels, system)
    found = report("info", device="auto")
    assert (found["nvrtc"], found["device"], found["why_no_gpu"]) == (loaded, "cuda:0 (Mock)", None)


@pytest.mark.parametrize(
    ("driver", "cupy", "wheels", "problem", "remedy"),
    [
        (12080, 12, [13000], "NVRTC 13.0 is too new for a CUDA 12.8", 'pip install ".[cuda12]"'),
        (13000, 13, [], "needs NVRTC", 'run: pip install ".[cuda13]"'),
        (13000, None, [13000], "needs CuPy", 'run: pip install ".[cuda13]"'),
        (12080, 13, [12090], "than the driver's 12.8", 'cuda13x && pip install ".[cuda12]"'),
        (11080, 12, [12090], "for CUDA 11.8", "update it to one for CUDA 12 or 13"),
    ],
)
def test_a_misfit_is_named_with_its_remedy(machine, driver, cupy, wheels, problem, remedy):
    machine(driver, cupy, wheels)
    reason = kernels.why_unavailable()
    assert problem in reason and reason.endswith(remedy)
    assert report("info", device="auto")["device"] == "cpu"
    assert reason in run("info").out and reason in refusal("info", device="cuda")


@pytest.mark.parametrize(
    ("driver", "version", "remedy"),
    [
        (13000, 13000, None),
        (13000, 12090, None),
        (13000, 13050, '"nvidia-cuda-nvrtc==13.0.*"'),
        (12080, 12090, '"nvidia-cuda-nvrtc-cu12==12.8.*"'),
    ],
)
def test_only_ptx_needs_a_driver_as_new_as_nvrtc(machine, kernel_patch, driver, version, remedy):
    machine(driver, 12, [version])
    assert kernels.why_unavailable() is None
    kernel_patch.setenv("LOWPREC_ARCH", "compute_75")
    for reason in (availability.why_no_ptx(), kernels.why_unavailable()):
        assert reason.endswith(remedy) if remedy else reason is None


@pytest.mark.parametrize("variable", ["CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"])
def test_a_toolkit_is_found_by_its_variable(machine, kernel_patch, tmp_path, variable):
    path = tmp_path / "toolkit" / "lib" / "libnvrtc.so.12"
    path.parent.mkdir(parents=True)
    path.touch()
    machine(12080, 12, [])[str(path)] = 12080
    kernel_patch.setenv(variable, str(tmp_path / "toolkit"))
    assert availability.load_nvrtc().version == 12080
