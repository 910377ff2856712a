"""Installed outside the checkout, with only its required dependencies, the command runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name != "PYTHONPATH" and not name.startswith("GIT_")
}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def can_reach_an_index(folder):
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=0", "--timeout=5"]
    return subprocess.run([*pip, "ml_dtypes"], cwd=folder, capture_output=True).returncode == 0


@pytest.fixture
def source(tmp_path):
    """A copy of the project, so that building leaves nothing in the checkout."""
    if not os.environ.get("CI") and not can_reach_an_index(tmp_path):
        pytest.skip("pip cannot reach a package index")
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "lowprec", folder / "lowprec", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, folder)
    return folder


def built_wheel(source):
    run(sys.executable, "-m", "build", cwd=source)  # It builds the wheel from the sdist.
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    settings = ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false")
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the project"]):
        run(*git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement_for", [built_wheel, git_url])
def test_compare_runs(source, tmp_path, requirement_for):
    commands = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", commands.parent, cwd=tmp_path)
    run(commands / "pip", "install", "--no-compile", requirement_for(source), cwd=tmp_path)
    assert list(commands.parent.glob("lib/*/site-packages/lowprec/py.typed"))
    report = run(commands / "lowprec", "compare", cwd=tmp_path)
    assert all(name in report for name in ("int4", "fp8", "mxfp4", "nvfp4"))
