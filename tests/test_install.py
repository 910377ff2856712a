"""Installed outside the checkout the command runs, and each extra fits beside each framework."""

import configparser
import os
import shutil
import subprocess
import sys

import pytest
from processes import ROOT

pytestmark = pytest.mark.slow

ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name != "PYTHONPATH" and not name.startswith("GIT_")
}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def uv(*arguments, cwd):
    return run(sys.executable, "-m", "uv", *arguments, "--quiet", cwd=cwd)


@pytest.fixture(scope="module", autouse=True)
def index():
    if not os.environ.get("CI"):
        pytest.importorskip("uv")
        command = [sys.executable, "-m", "uv", "pip", "compile", "--no-cache", "-"]
        if subprocess.run(command, input=b"tqdm", capture_output=True).returncode:
            pytest.skip("no package index can be reached")


@pytest.fixture
def source(tmp_path):
    """A copy of the project, so that building leaves nothing in the checkout."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "lowprec", folder / "lowprec", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, folder)
    return folder


def built_wheel(source):
    uv("build", "--python", sys.executable, cwd=source)  # It builds the wheel from the sdist.
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    settings = ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false")
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the project"]):
        run(*git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement_for", [built_wheel, git_url])
def test_compare_runs(source, tmp_path, requirement_for):
    """With only the required dependencies: at their newest from Git, and otherwise their oldest."""
    commands, requirement = tmp_path / "venv" / "bin", requirement_for(source)
    run(sys.executable, "-m", "venv", "--without-pip", commands.parent, cwd=tmp_path)
    has_old_wheels = sys.version_info < (3, 13) and requirement_for is built_wheel
    floors = [each.replace(">=", "==") for each in declared("options", "install_requires")]
    wanted = [requirement, *floors * has_old_wheels]
    uv("pip", "install", "--python", commands / "python", *wanted, cwd=tmp_path)
    assert list(commands.parent.glob("lib/*/site-packages/lowprec/py.typed"))
    formats = ["int4", "fp8", "mxfp4", "nvfp4"]
    report = run(commands / "lowprec", "compare", "--formats", *formats, cwd=tmp_path)
    assert all(name in report for name in formats)


def declared(section, key):
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    return settings[section][key].split()


# What the builds on PyTorch's own index require of CUDA.
pinned = "cuda-toolkit[nvrtc,cudart]=={} cuda-bindings>=12.9.4,<13".format
BESIDE = [("cuda12", "torch>=2.11")]
if os.environ.get("LOWPREC_EVERY_INSTALL"):  # Each waits seconds for the index.
    BESIDE += [("cuda12", pinned(version)) for version in ("12.6.3", "12.8.1", "12.9.1")]
    BESIDE += [("cuda13", "torch==2.11.0"), ("cuda13", "torch>=2.11")]
    BESIDE += [(extra, f"jax[{extra}]>=0.10") for extra in ("cuda12", "cuda13")]


@pytest.mark.parametrize(("extra", "others"), BESIDE)
def test_an_extra_resolves_beside_a_framework(extra, others, tmp_path):
    ours = declared("options", "install_requires") + declared("options.extras_require", extra)
    (tmp_path / "wanted.txt").write_text("\n".join([*others.split(), *ours]))
    machine = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_28"]
    assert f"cupy-{extra}x==" in uv("pip", "compile", "wanted.txt", *machine, cwd=tmp_path)
