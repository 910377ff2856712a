"""Settings and fixtures for every test. Importing this imports no framework."""

import functools
import gc
import os
import sys
from importlib import metadata

import pytest
from backends import CUPY, NUMPY, OTHERS
from caches import forget_what_was_prepared
from stand_in import StandIn

from lowprec import kernels
from lowprec.kernels.planning.gpu import capability_of
from lowprec.kernels.runtime import availability

# JAX reads these once, as it starts. By default it would take most of the GPU in every worker.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
_xla_flags = ["--xla_force_host_platform_device_count=4"]
# These halve the time to compile. XLA aborts on a flag that it does not know, hence the version.
_jaxlibs = [each.version for each in metadata.distributions(name="jaxlib")]
if _jaxlibs and _jaxlibs[0].startswith("0.10.") and not availability.driver_version():
    _xla_flags += ["--xla_backend_optimization_level=0", "--xla_cpu_use_fusion_emitters=false"]
for _flag in _xla_flags:
    if _flag.partition("=")[0] not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_flag}".strip()

# On a CPU, Inductor's probing for vectors and its pool of processes take most of a cold compile.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
if not availability.driver_version():
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# On a GPU, transformers 5.27 downloads kernels for each model that it loads.
if availability.driver_version():
    os.environ.setdefault("USE_HUB_KERNELS", "0")

try:
    import hypothesis
except ImportError:  # The kernel safety tests run with only pytest and CuPy.
    pass
else:
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=50,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")

_why_no_gpu = functools.cache(kernels.why_unavailable)


def pytest_configure(config):
    gc.set_threshold(20_000)  # For the reason in sitecustomize.py.
    # Workers inherit this. With a thread for every core in each, they would fight for them.
    if workers := config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // workers)))
    # Without a pool each array is an allocation of its own, so a sanitizer sees every overrun.
    if sanitizer := os.environ.get("LOWPREC_SANITIZER"):
        if reason := _why_no_gpu():
            raise pytest.UsageError(f"LOWPREC_SANITIZER is for runs on a GPU, but {reason}")
        kernels.import_cupy().cuda.set_allocator(None)
        kernels.planning.products.persistent.EVERY_LANE_ARRIVES = sanitizer == "racecheck"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    gc.freeze()  # What is imported by now stays to the end, so no collection need walk it.


def _parameters(backends):
    return [pytest.param(b, id=str(b), marks=[pytest.mark.gpu] * b.on_gpu) for b in backends]


@pytest.fixture(params=_parameters([NUMPY, CUPY]))
def backend(request):
    """NumPy, then CuPy: one suite serves both backends."""
    return request.param


@pytest.fixture(params=_parameters([NUMPY, CUPY, *OTHERS]))
def any_backend(request):
    """Every framework, on the host and on the GPU."""
    backend = request.param
    module = pytest.importorskip(backend.framework)
    if backend.on_gpu and backend.framework == "torch" and not module.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    if backend.on_gpu and backend.framework == "jax" and module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    return backend


@pytest.fixture
def hopper():
    if not kernels.gpu_of(0).has_warpgroups:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def kernel_patch(monkeypatch):
    """A monkeypatch for settings that calls and kernels are prepared from."""
    forget_what_was_prepared()
    yield monkeypatch
    forget_what_was_prepared()


@pytest.fixture
def fresh_compiler():
    sys.modules["torch"].compiler.reset()


@pytest.fixture
def stand_in(kernel_patch):
    """A CuPy that records launches, in place of any real one."""
    yield StandIn.install(kernel_patch)
    sys.modules.pop("lowprec.interop.cupy", None)


@pytest.fixture
def large_walks(kernel_patch):
    """Divide small arrays among threads as large ones are."""
    kernel_patch.setattr(kernels.planning.geometry, "SMALL_ARRAY", 0)


@pytest.fixture
def wide_indices(kernel_patch):
    """Index small arrays in 64 bits, as only huge ones otherwise are."""
    kernel_patch.setattr(kernels.planning.geometry, "NARROW_LIMIT", 0)


@pytest.fixture
def as_ptx(kernel_patch):
    """Call it with "compute_80", say, to run the paths of that older GPU on this one."""

    def choose(architecture):
        if capability_of(architecture) > availability.compute_capability(0):
            pytest.skip(f"this GPU is older than {architecture}")
        if reason := availability.why_no_ptx():
            pytest.skip(reason)
        kernel_patch.setenv("LOWPREC_ARCH", architecture)

    return choose


@pytest.fixture
def software_conversion(as_ptx):
    """Compile for the oldest supported GPU, which converts every element type in software."""
    as_ptx("compute_75")
