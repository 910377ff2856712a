"""Model ids, on a mock of huggingface_hub and on a cache that is built here."""

import sys
import types

import pytest
from checkpoint_helpers import contents, refusal, report, write_llama
from hub_cache import COMMIT, cache


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """The ids that reach a hub which has `gpt2` and `owner/llama`."""
    asked, llama = [], write_llama(tmp_path / "cache")

    def snapshot_download(model_id, **patterns):
        asked.append(model_id)
        if model_id not in ("gpt2", "owner/llama"):
            raise LookupError("no such\nmodel")
        return str(llama)

    hub = types.SimpleNamespace(snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    return asked


@pytest.mark.parametrize("model", ["gpt2", "owner/llama"])
def test_an_id_opens_unless_a_folder_has_its_name(asked, tmp_path, model):
    assert len(report("inspect", model)["tensors"]) == 11
    (tmp_path / model).mkdir()
    assert "holds no .safetensors" in refusal("inspect", model) and asked == [model]


@pytest.mark.parametrize(
    "model", ["./gpt2", "gpt2/", "a/b/c", "owner/w.safetensors", "w.pt", "old"]
)
def test_a_mistyped_path_is_not_asked_of_the_hub(asked, tmp_path, model):
    (tmp_path / "old").symlink_to("moved")
    assert "No such file" in refusal("inspect", model) and not asked


def test_an_unknown_name_is_said_to_be_neither(asked, monkeypatch):
    wanted = "lama is not a file or folder, and Hugging Face did not supply it: no such model"
    assert wanted in refusal("inspect", "lama")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in refusal("inspect", "owner/llama")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Of `owner/llama`, offline. The cache lists a README and a chat template, and lacks both."""
    hub = pytest.importorskip("huggingface_hub")
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    llama = write_llama(tmp_path / "in", shards=2)
    (llama / "tokenizer.json").write_text("{}")
    snapshot = cache(llama, tmp_path / "hub", "owner/llama")
    names = [*contents(llama), "README.md", "chat_template.jinja"]
    listed = dict.fromkeys(names, trees.TreeCacheEntry(size=1, blob_id="0"))
    trees.write_tree_cache(str(snapshot.parents[1]), COMMIT, listed)
    return snapshot


def test_offline_a_cache_opens_with_what_it_has(snapshot, tmp_path):
    assert not report("inspect", "owner/llama")["warnings"]
    (warning,) = report("convert", "owner/llama", tmp_path / "out", "--format", "bf16")["warnings"]
    assert warning.endswith("go online, and convert again: chat_template.jinja")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"
    next(snapshot.glob("*.safetensors")).unlink()
    assert "is missing" in refusal("inspect", "owner/llama")


def test_offline_from_pretrained_opens_it_too(snapshot, tmp_path):
    pytest.importorskip("transformers")
    lpt = pytest.importorskip("lowprec.torch")
    report("convert", "owner/llama", tmp_path / "out", "--format", "int8")
    lpt.save_pretrained(lpt.from_pretrained("owner/llama", "int8-bf16"), tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").exists()  # It is known for this model's.
