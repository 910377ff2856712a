"""Which files make way for a new checkpoint, and which are the user's own."""

import json
import os

import pytest
from checkpoint_helpers import (
    INDEX,
    LLAMA,
    Q,
    contents,
    llama_tensors,
    matrix,
    read_config,
    refusal,
    report,
    write_llama,
    write_model,
)

import lowprec as lp
from lowprec import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore")

LOADED = {
    **dict.fromkeys(["chat_template.jinja", "additional_chat_templates/tools.jinja"], "A's"),
    **dict.fromkeys(["generation_config.json", "adapter_config.json", "vocab.json"], "{}"),
    **dict.fromkeys(["tokenizer.json", "tokenizer.model", "merges.txt", "layers_a.py"], "A's"),
    **dict.fromkeys(["tokenization_a.py", "images_a.py", "2_Dense/model.safetensors"], "A's"),
    "2_Dense/config.json": "{}",
    "modeling_a.py": "from .layers_a import Layer",
    "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["tokenization_a.A", null]}}',
    "preprocessor_config.json": '{"auto_map": {"AutoImageProcessor": "images_a.A"}}',
    "modules.json": '[{"path": ""}, {"path": "2_Dense"}]',
}
UNLOADED = {"README.md": "A's", "figures/loss.png": "A's"}
MINE = dict.fromkeys(["train.py", "tokenizer_notes.txt", "2_Dense/notes.txt", ".env"], "mine")


def add(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def encoded(files):
    return {name: text.encode() for name, text in files.items()}


@pytest.fixture
def a(tmp_path):
    config = LLAMA | {"auto_map": {"AutoModel": "modeling_a.A"}}
    return add(write_model(tmp_path / "a", llama_tensors(), config), LOADED | UNLOADED)


@pytest.fixture
def b(tmp_path):
    return add(write_llama(tmp_path / "b", **{Q: matrix(128, 128)}), {"tokenizer.json": "B's"})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def force(model, out):
    return report("convert", model, out, "--format", "int8", "--force")


def refused(model, out, *options):
    """The message, once nothing is seen to have changed."""
    before = contents(out.parent)
    message = refusal("convert", model, out, "--format", "int8", "--force", *options)
    assert contents(out.parent) == before
    return message


def drop_record(out):
    """As lowprec 0.1 wrote it."""
    index = json.loads((out / INDEX).read_text())
    (out / INDEX).write_text(json.dumps({key: index[key] for key in ("metadata", "weight_map")}))


@pytest.mark.parametrize("has_record", [True, False])
def test_only_the_new_model_and_the_users_files_remain(a, b, out, tmp_path, has_record):
    force(a, out)
    assert contents(out).keys() > LOADED.keys()
    if not has_record:
        drop_record(out)
    force(b, add(out, MINE))
    force(b, tmp_path / "alone")
    kept = MINE if has_record else MINE | UNLOADED
    assert contents(out) == contents(tmp_path / "alone") | encoded(kept)
    assert not (out / "additional_chat_templates").exists()


def test_an_edited_model_card_stays(a, b, out):
    force(a, out)
    add(b, {"README.md": "B's"})
    assert not force(b, out)["warnings"] and (out / "README.md").read_text() == "B's"
    for model in (a, b):
        assert "README.md" in force(model, add(out, {"README.md": "mine"}))["warnings"][0]
        assert (out / "README.md").read_text() == "mine"


@pytest.mark.parametrize(
    "name",
    [
        *("chat_template.jinja", "tokenizer.json", "added_tokens.json", "modeling_a.py"),
        *("adapter_model.safetensors", "model-00001-of-00009.safetensors"),
    ],
)
def test_a_users_file_that_would_be_read_as_the_new_models_is_refused(a, b, out, name):
    force(a, out)
    assert f": {name}; move them away" in refused(b, add(out, {name: "mine"}))


def test_a_users_file_that_equals_the_models_is_still_the_users(a, b, out):
    force(a, add(out, UNLOADED))
    force(b, out)
    assert contents(out).items() > encoded(UNLOADED).items()


def test_an_adapter_is_the_users_even_with_no_record(a, b, out):
    force(a, out)
    drop_record(out)
    assert "adapter_config.json" in refused(b, add(out, {"adapter_model.safetensors": "mine"}))


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "figures/loss.png", "hf_quant_config.json", INDEX]
)
def test_force_overwrites_nothing_in_a_folder_that_is_no_checkpoint(a, out, name):
    assert f": {name}; move them away" in refused(a, add(out, {name: '{"model_type": "mine"}'}))
    (out / name).rename(out / "moved")
    force(a, out)


def test_another_programs_config_beside_weights_is_refused(a, out):
    assert "config.json" in refused(a, write_model(out, llama_tensors(), {"port": 80}))


def test_a_config_of_any_kind_that_lowprec_wrote_is_replaced(tmp_path, out):
    model = write_model(tmp_path / "in", llama_tensors(), {"width": 128})
    report("convert", model, out, "--format", "fp16")
    force(model, out)
    assert "quantization_config" in read_config(out)


@pytest.mark.parametrize("lost", [INDEX, "config.json", "model-00001-of-00003.safetensors"])
def test_a_damaged_checkpoint_is_replaced(b, out, tmp_path, lost):
    (write_llama(out, shards=3) / lost).unlink()
    force(b, out), force(b, tmp_path / "alone")
    assert contents(out) == contents(tmp_path / "alone")


def test_nothing_is_written_or_deleted_through_a_link_to_a_folder(a, b, out, tmp_path):
    force(a, out)
    (out / "2_Dense").rename(tmp_path / "elsewhere")
    (out / "2_Dense").symlink_to(tmp_path / "elsewhere")
    assert "is in its way" in refused(a, out)
    force(b, out)
    assert contents(tmp_path / "elsewhere") == contents(a / "2_Dense")


def test_a_file_that_the_input_links_to_is_not_deleted(a, b, out):
    force(a, out)
    (b / "config.json").unlink()
    (b / "config.json").symlink_to(out / "config.json")
    assert "is part of the input" in refused(b, out)


@pytest.mark.parametrize(
    ("shards", "name"),
    [(1, "model.safetensors"), (2, "model.safetensors"), (2, "model-00001-of-00002.safetensors")],
)
def test_a_single_file_does_not_mix_into_a_checkpoint(b, out, shards, name):
    write_llama(out, shards=shards)
    assert "give that folder" in refused(b, out / name, "--target", "lowprec")
    report("convert", b, out / "other.safetensors", "--format", "int8", "--target", "lowprec")


@pytest.fixture
def lpt():
    pytest.importorskip("transformers")
    return pytest.importorskip("lowprec.torch")


def unsaved(lpt, model, folder, message, **options):
    before = contents(folder.parent)
    with pytest.raises(ValueError, match=message):
        lpt.save_pretrained(model, folder, **options)
    assert contents(folder.parent) == before


@pytest.mark.parametrize("shards", [1, 2])
def test_saving_over_a_dense_checkpoint_needs_force(lpt, out, shards):
    model = lpt.from_pretrained(add(write_llama(out, shards=shards), MINE), "int8-bf16")
    unsaved(lpt, model, out, "force=True")
    lpt.save_pretrained(model, out, force=True)
    lpt.save_pretrained(model, out)
    assert checkpoints.load(out)[Q].format and contents(out).items() > encoded(MINE).items()


@pytest.mark.parametrize("name", ["out/model.safetensors", "out.safetensors"])
def test_saving_over_dense_arrays_with_no_config_needs_force(lpt, out, tmp_path, name):
    torch = pytest.importorskip("torch")
    out.mkdir()
    lp.save(tmp_path / name, {Q: matrix(4, 4)})
    model = lpt.quantize_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), "int8")
    path = tmp_path / name.partition("/")[0]
    unsaved(lpt, model, path, "force=True", target="lowprec")
    lpt.save_pretrained(model, path, target="lowprec", force=True)
    lpt.save_pretrained(model, path, target="lowprec")
    assert checkpoints.load(path)["0.weight"].format


@pytest.mark.parametrize("is_forced", [False, True])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_saving_never_overwrites_another_programs_config(lpt, b, out, name, is_forced):
    model = lpt.from_pretrained(b, "int8-bf16")
    unsaved(lpt, model, add(out, {name: '{"port": 80}'}), name, force=is_forced)


@pytest.mark.parametrize("has_record", [True, False])
def test_saving_keeps_the_tokenizer_but_no_stale_generation_config(lpt, b, out, has_record):
    model = lpt.from_pretrained(b, "int8-bf16")
    lpt.save_pretrained(model, out)
    if not has_record:
        drop_record(out)
    add(out, {"tokenizer.json": "mine", "generation_config.json": '{"max_length": 7}'})
    model.can_generate = lambda: False
    lpt.save_pretrained(model, out)
    assert contents(out).keys() == {"tokenizer.json", "config.json", "model.safetensors", INDEX}


def test_saving_keeps_the_copies_of_the_same_model_but_not_of_another(lpt, b, out, tmp_path):
    copies = {"tokenizer.json": "B's", "chat_template.jinja": "B's", "README.md": "B's"}
    force(add(b, copies), out)
    for origin in (out, b):
        lpt.save_pretrained(lpt.from_pretrained(origin, "int8-bf16"), out)
        assert contents(out).items() > encoded(copies).items()
    later = (out / INDEX).stat().st_mtime + 1
    os.utime(out / "tokenizer.json", (later, later))  # The user saves the same bytes again.
    lpt.save_pretrained(lpt.from_pretrained(write_llama(tmp_path / "c"), "int8-bf16"), out)
    assert contents(out).keys() & copies.keys() == {"tokenizer.json"}
