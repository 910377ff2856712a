"""Show versions, and which backends run on the CPU and the GPU, or why they do not."""

import argparse
import platform
from importlib import metadata

from lowprec import cpu, kernels
from lowprec.checkpoints.devices import choose_device
from lowprec.cli.terminal import Report, show_table
from lowprec.core.version import __version__
from lowprec.cpu.simd import compiler, libraries
from lowprec.kernels.runtime.availability import dotted, driver_version, load_nvrtc

_PACKAGES = (
    "numpy",
    "ml_dtypes",
    "safetensors",
    "ziglang",
    "cupy",
    "torch",
    "jax",
    "huggingface_hub",
    "matplotlib",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> Report:
    versions = {"lowprec": __version__, "python": platform.python_version()}
    device, driver = choose_device(arguments.device), driver_version()
    return {
        "versions": versions | {package: _version(package) for package in _PACKAGES},
        "nvrtc": _nvrtc_version(),
        "cuda_driver": dotted(driver) if driver else None,
        "cpu_backend": cpu.backend_name(),
        "why_not_compiled": cpu.why_not_compiled(),
        "jax_calls": _version("jax") and _jax_calls(),
        "device": device.label,
        "why_no_gpu": None if device.is_gpu else kernels.why_unavailable(0) or "--device is cpu",
    }


def _version(package: str) -> str | None:
    """A package's version, without importing it. CuPy's distributions name their CUDA."""
    for name in (package, f"{package}-cuda13x", f"{package}-cuda12x"):
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return None


def _jax_calls() -> str:
    try:
        libraries.runner()
    except (compiler.Unavailable, OSError):
        return "plain jax.numpy, on a GPU too, since native ones need a C++ compiler"
    return "native on a GPU, and plain jax.numpy on the CPU" if cpu.why_not_compiled() else "native"


def _nvrtc_version() -> str | None:
    try:
        return dotted(load_nvrtc().version)
    except ImportError:
        return None


def show(report: Report) -> None:
    rows = [[name, version or "not installed"] for name, version in report["versions"].items()]
    rows.append(["NVRTC", report["nvrtc"] or "none usable"])
    rows += [["CUDA driver", report["cuda_driver"] or "none"], ["device", report["device"]]]
    if report["why_no_gpu"]:
        rows.append(["GPU not used", report["why_no_gpu"]])
    rows.append(["CPU backend", report["cpu_backend"]])
    if report["why_not_compiled"]:
        rows.append(["Not compiled", report["why_not_compiled"]])
    if report["jax_calls"]:
        rows.append(["JAX's calls", report["jax_calls"]])
    show_table(rows, "<<")
