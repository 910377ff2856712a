"""Which files of a folder are read, copied and replaced."""

import json
import os

import numpy as np
import pytest
from checkpoint_helpers import (
    INDEX,
    Q,
    contents,
    llama_tensors,
    matrix,
    read_config,
    read_model,
    refusal,
    report,
    write_llama,
)
from hub_cache import cache

import lowprec as lp
from lowprec import checkpoints

FIRST, SECOND = (f"model-0000{at}-of-00002.safetensors" for at in (1, 2))
CHECKPOINT = {"config.json", "model.safetensors", INDEX}
OTHER = llama_tensors() | {Q: matrix(128, 128, seed=77)}


@pytest.fixture
def llama(tmp_path):
    return write_llama(tmp_path / "in", shards=2)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def warned(*arguments):
    return " ".join(report("convert", *arguments, "--format", "bf16")["warnings"])


@pytest.mark.parametrize("lost", [[], [FIRST], [FIRST, SECOND]])
def test_one_file_beats_an_index_as_in_transformers(llama, out, lost):
    lp.save(llama / "model.safetensors", OTHER)
    for name in lost:
        (llama / name).unlink()
    assert "has both model.safetensors and an index" in warned(llama, out)
    np.testing.assert_array_equal(read_model(out)[Q], OTHER[Q])
    assert not warned(out, out.with_name("again"))


def test_the_config_may_name_the_weights(llama, out):
    lp.save(llama / "mine.safetensors", OTHER)
    config = read_config(llama) | {"transformers_weights": "mine.safetensors"}
    (llama / "config.json").write_text(json.dumps(config))
    assert FIRST in warned(llama, out) and "transformers_weights" not in read_config(out)
    np.testing.assert_array_equal(read_model(out)[Q], OTHER[Q])


def test_of_a_tensor_in_two_shards_the_later_counts(llama, out):
    lp.save(llama / SECOND, lp.load(llama / SECOND) | {Q: OTHER[Q]})
    assert f"{Q} is in both" in warned(llama, out)
    np.testing.assert_array_equal(read_model(out)[Q], OTHER[Q])


def test_one_shard_is_inspected_but_is_no_model(llama, out):
    assert "only one of 2 shards" in refusal("convert", llama / FIRST, out, "--format", "int8")
    assert "only one of 2 shards" in report("inspect", llama / FIRST)["warnings"][0]
    with pytest.raises(ValueError, match="only one of 2 shards"):
        checkpoints.load(llama / FIRST)


@pytest.mark.parametrize(
    ("lost", "added", "message"),
    [
        ([SECOND], "consolidated.safetensors", "only 1 of 2 shards"),
        ([SECOND], "other-00002-of-00002.safetensors", "only 1 of 2 shards"),
        ([], "consolidated.safetensors", "not the shards of one model"),
    ],
)
def test_files_that_are_not_one_model_are_refused(llama, out, lost, added, message):
    for name in (INDEX, *lost):
        (llama / name).unlink()
    lp.save(llama / added, {"tok_embeddings.weight": matrix(4, 4)})
    assert message in refusal("convert", llama, out, "--format", "int8")


def test_all_but_the_weights_is_copied_and_the_rest_is_named(llama, out):
    copied = [
        *("additional_chat_templates/tools.jinja", "1_Pooling/config.json", "bpe.codes"),
        *("tokenizer.model.v3", "README.md", "search.index.json", ".gitattributes"),
        *("2_Dense/config.json", "2_Dense/model.safetensors", "original/params.json"),
    ]
    named = ["mtp.safetensors", "pytorch_model.bin", "original/consolidated.00.pth"]
    named += ["pytorch_model.bin.index.json", "quantize_config.json"]
    add(llama, *copied, *named, ".git/HEAD", "step-5/config.json", "step-5/model.safetensors")
    (llama / "loop").symlink_to(llama)
    (llama / "dangling").symlink_to("absent")
    os.mkfifo(llama / "pipe")
    written = report("convert", llama, out, "--format", "int8")
    assert contents(out).keys() == {*copied, "config.json", "model.safetensors", INDEX}
    assert all((out / name).read_text() == name for name in copied)
    said = " ".join(written["warnings"] + written["notes"])
    assert all(name in said for name in (*named, "step-5", "dangling", "pipe"))
    assert "mtp.safetensors" in written["warnings"][0]


def test_an_output_inside_the_model_is_not_copied_into_itself(llama):
    for _ in range(2):
        assert not warned(llama, llama / "converted", "--force")
    assert contents(llama / "converted").keys() == {"config.json", "model.safetensors", INDEX}


def test_a_git_lfs_pointer_is_warned_of(llama, out):
    (llama / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    assert "run git lfs pull, and convert again: tokenizer.json" in warned(llama, out)


def test_force_removes_only_the_old_checkpoint(llama, tmp_path):
    out = write_llama(tmp_path / "out", shards=3)
    mine = ["model_other.safetensors", "search.index.json", "README.md", "1_Pooling/notes.txt"]
    add(out, *mine, "hf_quant_config.json", "tokenizer.json")
    add(llama, "1_Pooling/config.json")
    for name in ("README.md", "tokenizer.json"):
        (llama / name).write_text("the model's")
    warnings = warned(llama, out, "--force")
    new = {"config.json", "model.safetensors", INDEX, "tokenizer.json", "1_Pooling/config.json"}
    assert contents(out).keys() == {*mine, *new}
    assert all((out / name).read_text() == name for name in mine)
    assert (out / "tokenizer.json").read_text() == "the model's"
    assert warnings.endswith("stay in place of the model's: README.md")


def test_a_copy_that_cannot_land_is_refused_before_anything_goes(llama, tmp_path):
    out = write_llama(tmp_path / "out")
    add(out, "1_Pooling")
    add(llama, "1_Pooling/config.json")
    before = contents(out)
    assert "is in its way" in refusal("convert", llama, out, "--format", "int8", "--force")
    assert contents(out) == before


def test_suffixes_may_be_in_capitals(tmp_path):
    x, out = matrix(4, 32, dtype="float32"), tmp_path / "folder" / "OUT.SAFETENSORS"
    with (tmp_path / "X.NPY").open("wb") as file:
        np.save(file, x)
    report("convert", tmp_path / "X.NPY", out, "--format", "mxfp4", "--target", "lowprec")
    for model in (out, out.parent):
        values = checkpoints.load(model)["X"].dequantize()
        np.testing.assert_array_equal(values, lp.fake_quantize(x, "mxfp4"))


@pytest.mark.parametrize(
    "name",
    [
        *(".env", ".netrc", ".eval_results/mmlu.json", "tools/.env", "prod.env", "id_rsa"),
        *("training_args.bin", "trainer_state.json", "scheduler.pt", "rng_state_0.pth"),
        *("runs/May/events.out.tfevents.1", "wandb/config.yaml", "train.jsonl", "slurm-7.out"),
        *("checkpoint-500/adapter_config.json", "2024_run/optimizer.pt"),
    ],
)
def test_what_is_private_is_left_out_and_named(llama, out, name):
    add(llama, name)
    notes = report("convert", llama, out, "--format", "bf16")["notes"]
    assert contents(out).keys() == CHECKPOINT
    assert [name.startswith(note.partition("left out: ")[2]) for note in notes] == [True]


def test_links_to_what_is_not_the_models_are_left_out_and_named(llama, out, tmp_path):
    add(tmp_path, "home/diary.txt", "home/notes.txt", "base/tokenizer.json")
    add(llama, ".env", "README.md", "wandb/settings")
    left = {"data": "../home", "notes.txt": "../home/notes.txt", "vocab.txt": "../home/diary.txt"}
    left |= {"up": "..", "environment": ".env", "settings": "wandb/settings"}
    followed = {"card.md": "README.md", "tokenizer.json": "../base/tokenizer.json"}
    for name, target in (left | followed).items():
        (llama / name).symlink_to(target)
    assert warned(llama, out).endswith(f"are left out: {', '.join(sorted(left))}")
    assert contents(out).keys() == {*CHECKPOINT, "README.md", *followed}


@pytest.mark.parametrize("kind", ["snapshot", "links to a snapshot", "links to a copy"])
def test_a_model_that_is_made_of_links_keeps_its_files(llama, out, tmp_path, kind):
    add(llama, "tokenizer.json", "helpers.py", "1_Pooling/config.json")
    report("convert", llama, tmp_path / "wanted", "--format", "bf16")
    model = llama if kind == "links to a copy" else cache(llama, tmp_path / "hub", "owner/llama")
    if kind != "snapshot":
        (tmp_path / "links").mkdir()
        for path in model.iterdir():
            (tmp_path / "links" / path.name).symlink_to(path)
        model = tmp_path / "links"
    add(tmp_path, "other/notes.txt")
    other = cache(tmp_path / "other", tmp_path / "hub", "owner/private")
    (model / "notes.txt").symlink_to(other / "notes.txt")
    assert warned(model, out).endswith("are left out: notes.txt")
    assert contents(out) == contents(tmp_path / "wanted")


def test_a_folder_with_no_config_gives_only_what_is_known_for_a_models(llama, out):
    (llama / "config.json").unlink()
    add(llama, "tokenizer.json", "taxes.pdf", "Pictures/me.png")
    notes = report("convert", llama, out, "--format", "bf16")["notes"]
    assert contents(out).keys() == {"model.safetensors", INDEX, "tokenizer.json"}
    assert notes[-1].endswith("left out: Pictures, taxes.pdf")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_git_lfs_pointer_in_place_of_json_is_named(llama, name):
    (llama / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    assert f"{name}: it is a Git LFS pointer" in refusal("inspect", llama)
