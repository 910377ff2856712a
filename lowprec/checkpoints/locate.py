"""From what a user typed to the files of a model."""

import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from lowprec.files.container import HEADER_LIMIT
from lowprec.files.documents import blaming, entry, read_object

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SINGLE_SHARD = "model.safetensors"

# The tokenizer, generation settings, chat template, custom code and licence.
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "*.py", "LICENSE*")
# These say how the weights are stored, so they are true of one checkpoint only.
_DESCRIPTIONS = (CONFIG, MODELOPT_CONFIG, "*.index.json", "quantiz*_config.json")


class Location(NamedTuple):
    shards: list[Path]
    folder: Path | None  # Where the config and tokenizer are, if the shards have any.
    shard_of: dict[str, Path]  # The shard of each tensor; empty without an index file.

    @property
    def companions(self) -> list[Path]:
        """The files that a converted model needs unchanged."""
        files = sorted(self.folder.iterdir()) if self.folder else []
        return [
            path
            for path in files
            if any(map(path.match, _COMPANIONS)) and not is_description(path) and path.is_file()
        ]


def is_description(path: Path) -> bool:
    return any(map(path.match, _DESCRIPTIONS))


def locate(model: str) -> Location:
    """`model` is a file, a folder or a Hugging Face model id."""
    path = Path(model)
    if not path.exists() and _is_model_id(model):
        path = _download(model)
    if path.is_dir():
        return _in_folder(path)
    path.stat()
    # A config beside a file of any other name need not be about that file.
    has_config = path.match("model*.safetensors") and (path.parent / CONFIG).exists()
    return Location([path], path.parent if has_config else None, {})


def _is_model_id(text: str) -> bool:
    is_path = text.endswith((".safetensors", ".npy")) or Path(text).parent.exists()
    return not is_path and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) is not None


def _download(model_id: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise ImportError(
            f"{model_id} is not a file or folder. To fetch it from Hugging Face, run: "
            "pip install huggingface_hub"
        ) from None
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model_id,
                allow_patterns=["*.safetensors", *_COMPANIONS],
                ignore_patterns=["*/*", "consolidated*"],  # Second copies of the weights.
            )
        )
    except Exception as error:  # Its errors share no base class, and change with its HTTP client.
        reason = " ".join(str(error).split())
        raise OSError(
            f"{model_id} is not a file or folder, and Hugging Face did not supply it: {reason}"
        ) from error


def _in_folder(folder: Path) -> Location:
    if (folder / INDEX).exists():
        index = _read_index(folder / INDEX)
        return Location(sorted(set(index.values())), folder, index)
    if (folder / SINGLE_SHARD).exists():
        return Location([folder / SINGLE_SHARD], folder, {})
    shards = sorted(folder.glob("[!.]*.safetensors"))
    if not shards:
        raise ValueError(f"{folder} holds no .safetensors file; pickled weights are not read")
    for shard in shards:
        numbered = re.search(r"-of-([0-9]+)$", shard.stem)
        if numbered and int(numbered[1]) > len(shards):
            raise ValueError(f"{folder} holds only {len(shards)} of {int(numbered[1])} shards")
    return Location(shards, folder, {})


def _read_index(path: Path) -> dict[str, Path]:
    document = read_object(path, HEADER_LIMIT)
    with blaming(path):
        weight_map = entry(document, "weight_map", dict)
        if not weight_map:
            raise ValueError("'weight_map' is empty")
        shards = {entry(weight_map, name, str) for name in weight_map}
        for shard in shards:
            # Only the name is judged: in the hub's cache, every file is a link out of its folder.
            name = PureWindowsPath(shard)
            if name.anchor or ".." in name.parts:
                raise ValueError(f"the shard name {shard!r} leads out of the folder")
            if not (path.parent / shard).is_file():
                raise ValueError(f"the shard {shard!r} is missing")
        paths = {shard: path.parent / shard for shard in shards}
        return {name: paths[shard] for name, shard in weight_map.items()}
