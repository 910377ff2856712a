"""Wherever a write into a folder is stopped, the folder is the whole old model or the new one."""

import errno
import itertools
import json
import os
import shutil
import signal
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from checkpoint_helpers import INDEX, Q, contents, matrix, refusal, report, run_after, write_llama

import lowprec as lp
from lowprec import checkpoints
from lowprec.files.swapping import swapping

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ONE, FEW, MANY = "5GB", "130KB", "80KB"
LAYOUTS = [(FEW, FEW), (MANY, FEW), (ONE, FEW), (FEW, ONE)]  # FEW is two shards, and MANY three.
CHANGES = ("rename", "replace", "link", "symlink", "unlink", "rmdir")
each_ending = pytest.mark.parametrize("is_killed", [False, True], ids=["exception", "kill"])


def write_source(folder, word, seed, *own):
    write_llama(folder, **{Q: matrix(128, 128, seed=seed)})
    vocabulary = {"type": "WordLevel", "vocab": {"?": 0, word: seed}, "unk_token": "?"}
    files = {
        "tokenizer.json": json.dumps({"version": "1.0", "added_tokens": [], "model": vocabulary}),
        "tokenizer_config.json": '{"tokenizer_class": "PreTrainedTokenizerFast"}',
        "chat_template.jinja": word,
        f"additional_chat_templates/{word}.jinja": word,
    }
    for name, text in [*files.items(), *own]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def a(tmp_path):
    return write_source(tmp_path / "a", "first", 1, ("generation_config.json", '{"max_length": 7}'))


@pytest.fixture
def b(tmp_path):
    return write_source(tmp_path / "b", "second", 2, ("1_Pooling/config.json", "{}"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def convert(model, out, size=ONE, format="int8"):
    checkpoints.convert(model, out, format, max_shard_size=size, force=True, device="cpu")


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def tree(folder):
    """Every name, hidden or not, and what each link holds."""
    paths = folder.rglob("*")
    return {str(p.relative_to(folder)): p.is_symlink() and os.readlink(p) for p in paths}


class Stop(KeyboardInterrupt):
    pass


@contextmanager
def stopping(step, is_killed):
    """At that change of a name. Once killed, a process changes nothing, but its lock is freed."""
    count, stops = itertools.count(), []

    def guarded(real):
        def change(path, *arguments, **options):
            if os.path.basename(path) != "lock" and (next(count) == step or (stops and is_killed)):
                stops.append(path)
                raise Stop
            return real(path, *arguments, **options)

        return change

    with pytest.MonkeyPatch.context() as patch, suppress(Stop):
        for name in CHANGES:
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield stops


def stop_everywhere(out, write, is_killed, opened=lambda folder: None):
    """`write(out)` is stopped at each step in turn, each time on the folder as it is now."""
    start = shutil.copytree(out, out.with_name("start"), symlinks=True)
    before, old_tree = (visible(out), opened(out)), tree(out)
    write(out)
    after, new_tree = (visible(out), opened(out)), tree(out)
    assert before[0] != after[0]
    sides = []
    for step in itertools.count():
        shutil.rmtree(out)
        shutil.copytree(start, out, symlinks=True)
        with stopping(step, is_killed) as stops:
            write(out)
        if not stops:
            break
        found = visible(out), opened(out)
        assert found in (before, after), (step, stops[0])
        sides.append(found == after)
        is_new = sides[-1]
        if is_killed and step % 5 == 0:
            write(out)
            is_new = True
        elif is_killed:
            with swapping(out):  # What the next write begins with, and quicker.
                pass
        assert visible(out) == (after if is_new else before)[0], (step, stops[0])
        assert tree(out) == (new_tree if is_new else old_tree), (step, stops[0])
    assert sides == sorted(sides) and set(sides) == {False, True}


def in_lowprec(folder):
    return checkpoints.load(folder)[Q].data.tobytes()


@each_ending
@pytest.mark.parametrize(("old_size", "new_size"), LAYOUTS)
def test_convert_stopped_at_every_step(a, b, out, old_size, new_size, is_killed):
    convert(a, out, old_size)
    (out / "notes.txt").write_text("mine")
    stop_everywhere(out, lambda out: convert(b, out, new_size), is_killed, in_lowprec)
    assert (out / "notes.txt").read_text() == "mine"


@each_ending
@pytest.mark.parametrize(("old_size", "new_size"), LAYOUTS)
def test_save_pretrained_stopped_at_every_step(
    a, b, out, old_size, new_size, is_killed, monkeypatch
):
    pytest.importorskip("transformers")
    lpt = pytest.importorskip("lowprec.torch")
    lpt.save_pretrained(lpt.from_pretrained(a, "int8-bf16"), out, max_shard_size=old_size)
    model = lpt.from_pretrained(b, "int8-bf16")
    monkeypatch.setattr("tempfile.tempdir", str(out.parent))  # Each kill leaves a folder there.

    def save(out):
        lpt.save_pretrained(model, out, max_shard_size=new_size)

    stop_everywhere(out, save, is_killed, in_lowprec)


@pytest.mark.parametrize(("old_size", "new_size"), [(ONE, "200KB"), ("200KB", ONE)])
def test_transformers_opens_one_whole_model_after_a_kill(a, b, out, old_size, new_size):
    transformers = pytest.importorskip("transformers")

    def opened(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        weights = [weight.float().sum().item() for weight in model.parameters()]
        return weights, model.generation_config.max_length, tokenizer.vocab, tokenizer.chat_template

    convert(a, out, old_size, "bf16")
    stop_everywhere(out, lambda out: convert(b, out, new_size, "bf16"), True, opened)


@each_ending
def test_an_old_checkpoint_that_is_made_of_links(a, b, out, tmp_path, is_killed):
    convert(a, tmp_path / "store", FEW)
    stored = contents(tmp_path / "store")
    for name in stored:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        relative = os.path.relpath(tmp_path / "store" / name, (out / name).parent)
        (out / name).symlink_to(tmp_path / "store" / name if name == INDEX else relative)
    stop_everywhere(out, lambda out: convert(b, out), is_killed, in_lowprec)
    assert contents(tmp_path / "store") == stored


@each_ending
def test_an_empty_folder_stays_empty_or_gets_the_whole_model(b, out, is_killed):
    out.mkdir()
    stop_everywhere(out, lambda out: convert(b, out, FEW), is_killed)


def kill_at_commit(has_committed):
    return f"""
import os, signal
real = os.replace
def replace(source, path):
    is_commit = path.name == "current" and os.readlink(source) == "new"
    if not is_commit or {has_committed}:
        real(source, path)
    if is_commit:
        signal.raise_signal(signal.SIGKILL)
os.replace = replace"""


@pytest.mark.parametrize("has_committed", [False, True])
def test_what_a_real_kill_leaves_is_a_model_like_any_other(a, b, out, tmp_path, has_committed):
    convert(a, out, FEW)
    options = ["--format", "int8", "--force"]
    done = run_after(kill_at_commit(has_committed), "convert", b, out, *options)
    assert done.returncode == -signal.SIGKILL
    moved = out.rename(tmp_path / "moved")
    assert not report("convert", moved, tmp_path / "again", "--format", "int8")["warnings"]
    convert(b if has_committed else a, tmp_path / "wanted")
    assert contents(tmp_path / "again") == contents(tmp_path / "wanted")
    assert not report("convert", b, moved, *options)["warnings"]  # No advice to delete anything.
    assert not any(tree(moved).values()) and not list(moved.glob(".*"))


def refuse(monkeypatch, *names):
    def fail(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    for name in names:
        monkeypatch.setattr(os, name, fail)


@each_ending
def test_files_that_cannot_be_hard_linked(a, b, out, monkeypatch, is_killed):
    convert(a, out)
    refuse(monkeypatch, "link")
    stop_everywhere(out, lambda out: convert(b, out), is_killed, in_lowprec)


def test_with_no_links_nothing_is_replaced(a, b, out, tmp_path, monkeypatch):
    refuse(monkeypatch, "link", "symlink")
    out.mkdir()
    for folder in (out, tmp_path / "new"):
        convert(a, folder)
    before = contents(out)
    assert before == contents(tmp_path / "new")
    monkeypatch.setattr(lp.ops, "quantize", None)  # No work is begun.
    assert "write to a new folder" in refusal("convert", b, out, "--format", "int8", "--force")
    assert contents(out) == before and not list(out.glob(".*"))


@pytest.mark.parametrize("size", [ONE, FEW])
def test_with_no_links_a_first_model_opens_only_when_whole(a, tmp_path, monkeypatch, size):
    convert(a, tmp_path / "wanted", size)
    refuse(monkeypatch, "link", "symlink")
    outcomes = set()
    for step in itertools.count():
        (out := tmp_path / str(step)).mkdir()
        with stopping(step, is_killed=True) as stops:
            convert(a, out, size)
        if not stops:
            break
        outcomes.add(is_whole := visible(out) == contents(tmp_path / "wanted"))
        if not is_whole:
            refusal("inspect", out)
    assert outcomes == {False, True}


def meanwhile(monkeypatch, action):
    """Run it once, in the middle of the next conversion."""
    real = lp.ops.quantize

    def quantize(*arguments, **options):
        monkeypatch.setattr(lp.ops, "quantize", real)
        action()
        return real(*arguments, **options)

    monkeypatch.setattr(lp.ops, "quantize", quantize)


def test_a_second_run_into_one_folder_is_refused(a, b, out, monkeypatch):
    convert(a, out)
    second, command = [], ["convert", a, out, "--format", "fp8-row", "--force"]
    meanwhile(monkeypatch, lambda: second.append(run_after("", *command)))
    convert(b, out)
    assert second[0].stderr == f"lowprec: error: {out}: Another run is writing here\n"
    wanted = lp.quantize(matrix(128, 128, seed=2), "int8-bf16")
    np.testing.assert_array_equal(checkpoints.load(out)[Q].data, wanted.data)


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_an_output_that_appears_meanwhile_is_not_replaced(a, b, tmp_path, monkeypatch, name):
    out, options = tmp_path / name, ["--format", "int8", "--target", "lowprec"]
    first = []
    meanwhile(
        monkeypatch, lambda: first.extend([report("convert", a, out, *options), in_lowprec(out)])
    )
    assert "exists" in refusal("convert", b, out, *options)
    assert in_lowprec(out) == first[1] and not list(tmp_path.glob(".*"))


def test_a_file_that_is_edited_meanwhile_is_not_replaced(a, b, out, monkeypatch):
    convert(a, out)
    meanwhile(monkeypatch, lambda: (out / "chat_template.jinja").write_text("mine"))
    assert "chat_template.jinja" in refusal("convert", b, out, "--format", "int8", "--force")
    assert (out / "chat_template.jinja").read_text() == "mine"


def test_the_current_directory_is_replaced_in_place(a, b, out, monkeypatch):
    convert(a, out)
    monkeypatch.chdir(out)
    convert(b, ".")
    assert os.path.samefile(".", out) and (out / "chat_template.jinja").read_text() == "second"
