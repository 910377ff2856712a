"""The ```python blocks and `lowprec` commands of each page run on the CPU, in order, offline.

A block that is another system's code, or needs a GPU, is fenced as ```py instead.
"""

import importlib
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
from checkpoint_helpers import run
from processes import ROOT, SUPPORT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "reference.md"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def each_page(having=bool):
    return pytest.mark.parametrize("page", [*filter(having, PAGES)], ids=lambda page: page.name)


def python_of(page):
    """The page with all but its Python blanked, so that a traceback has the page's line numbers."""
    lines, inside = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        is_fence = line.startswith("```")
        lines.append(line if inside and not is_fence else "")
        inside = line == "```python" if is_fence else inside
    return "\n".join(lines).rstrip()


def commands_of(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    lines = re.findall(r"^lowprec (.*)", "".join(blocks), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def write_stand_in(folder):
    """A small model under the Hub's name, since a folder of that name comes first."""
    pytest.importorskip("transformers")
    from architectures import write_small_model, write_tokenizer

    write_tokenizer(write_small_model(folder / HUB_MODEL, "LlamaForCausalLM"))


@each_page(python_of)
@pytest.mark.slow
def test_code_runs(page, tmp_path):
    code = python_of(page)
    if HUB_MODEL in code:
        write_stand_in(tmp_path)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(SUPPORT)]),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_type_checkers_accept_the_code(checker, tmp_path):
    """As a user's own files, with the checker's defaults and the frameworks' real types."""
    pytest.importorskip(checker)
    for page in filter(python_of, PAGES):
        (tmp_path / f"page_{page.stem}.py").write_text(python_of(page), encoding="utf-8")
    options = {"mypy": ["--follow-imports=silent"], "pyright": ["--pythonpath", sys.executable]}
    command = [sys.executable, "-m", checker, *options[checker], "."]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MYPYPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@each_page(commands_of)
@pytest.mark.filterwarnings("ignore")
def test_commands_run(page, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("matplotlib")
    write_stand_in(tmp_path)
    (tmp_path / "notes.txt").write_text(" ".join(f"w{n % 90}" for n in range(500)))
    monkeypatch.chdir(tmp_path)
    for command in commands_of(page):
        outcome = run(*command)
        assert outcome.status == 0, (command, outcome.err)


@each_page()
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_page_and_example_is_linked():
    readme, *others = (page.read_text("utf-8") for page in PAGES)
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []
    linked = re.findall(r"\]\(\.\./examples/(.*?)\)", "".join(others))
    assert set(linked) == {script.name for script in (ROOT / "examples").glob("*.py")}


def test_the_reference_is_that_of_the_docstrings():
    pytest.importorskip("griffe2md")
    rendered = runpy.run_path(str(REFERENCE.with_suffix(".py")))["render"]()
    assert REFERENCE.read_text(encoding="utf-8") == rendered, "run make reference"


def test_the_reference_has_no_private_name():
    text = REFERENCE.read_text(encoding="utf-8")
    assert re.findall(r"[ .(=]_[a-zA-Z]\w*", text) == []


@pytest.mark.parametrize("part", ["", ".checkpoints", ".compat", ".fused", ".jax", ".torch"])
def test_the_reference_has_every_public_name(part):
    """One with no docstring would be left out."""
    if part in (".jax", ".torch"):
        pytest.importorskip(part[1:])
    text = REFERENCE.read_text(encoding="utf-8")
    names = set(importlib.import_module(f"lowprec{part}").__all__) - {"__version__"}
    assert set(re.findall(rf"^### `lowprec{part}\.(\w+)`", text, re.MULTILINE)) == names
