"""From what a user typed to the files that hold a model's weights."""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from lowprec.checkpoints.reading import hub
from lowprec.files import swapping
from lowprec.files.container import HEADER_LIMIT, IS_GGUF
from lowprec.files.documents import blaming, entry, read_json

CONFIG = "config.json"
_CONFIG_LIMIT = 16_000_000  # Bytes.
INDEX = "model.safetensors.index.json"
GPTQ_CONFIG = "quantize_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SINGLE_SHARD = "model.safetensors"
NUMBERED_SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)\.safetensors", re.IGNORECASE)

# Weights in the forms that lowprec does not read.
OTHER_WEIGHTS = (
    *("*.ckpt", "*.gguf", "*.h5", "*.mlmodel", "*.msgpack", "*.nemo", "*.onnx", "*.onnx?data"),
    *("*.ot", "*.pth", "*.tflite", "*model*.bin", "*model*.pt", "*weight*.bin", "optimizer*.pt"),
)
_SECOND_COPIES = [*OTHER_WEIGHTS, "consolidated*", "[!0-9]*/*.safetensors", "metal/*", "onnx/*"]


class Location(NamedTuple):
    shards: list[Path]
    folder: Path | None  # Where the config and tokenizer are, if the shards have any.
    shard_of: dict[str, Path]  # The shard of each tensor; empty without an index file.
    warnings: tuple[str, ...] = ()
    incomplete: str | None = None  # Why these are only some of a model's weights.
    uncached: tuple[Path, ...] = ()  # Files of a model id that are not to be had offline.

    def check_complete(self) -> None:
        if self.incomplete:
            raise ValueError(self.incomplete)


def read_config(folder: Path | None, name: str = CONFIG) -> dict[str, Any]:
    """A folder's config file, or an empty config if there is none."""
    return read_json(folder / name, _CONFIG_LIMIT) if folder and (folder / name).exists() else {}


def has_suffix(path: Path | str, *suffixes: str) -> bool:
    return str(path).lower().endswith(suffixes)


def locate(model: str) -> Location:
    """Find the shards of a file, a folder or a Hugging Face model id."""
    path, uncached = _fetch(model, {})
    if path.is_dir():
        return _in_folder(path)._replace(uncached=uncached)
    # A config beside a file of any other name need not be about that file.
    is_model = path.name.startswith("model") and has_suffix(path, ".safetensors")
    folder = path.parent if is_model and (path.parent / CONFIG).exists() else None
    location = Location([path], folder, {})
    if (numbered := NUMBERED_SHARD.fullmatch(path.name)) and int(numbered[3]) > 1:
        incomplete = f"{path} is only one of {int(numbered[3])} shards; give the folder of them all"
        return location._replace(incomplete=incomplete)
    return location


def fetch(model: str, **hub_options: Any) -> Path:
    """A model's path, downloaded if need be. It is absolute, so is never taken for an id."""
    return _fetch(model, hub_options)[0].absolute()


def _fetch(model: str, hub_options: dict[str, Any]) -> tuple[Path, tuple[Path, ...]]:
    """A model's path and uncached files. As in transformers, a path comes before an id."""
    if not os.path.lexists(model) and hub.is_model_id(model):
        return hub.download(model, {"ignore_patterns": _SECOND_COPIES, **hub_options})
    Path(model).stat()
    return Path(model), ()


def _in_folder(folder: Path) -> Location:
    """The shards that transformers would choose in a folder."""
    config = read_config(folder)
    with blaming(folder / CONFIG):
        if chosen := entry(config, "transformers_weights", str, None):
            _check_shard(folder, chosen)
    chosen = chosen or next((n for n in (SINGLE_SHARD, INDEX) if (folder / n).exists()), None)
    if chosen is None:
        return _without_index(folder)
    if chosen.endswith(".index.json"):
        index = read_index(folder / chosen)
        with blaming(folder / chosen):
            for shard in sorted(set(index.values())):
                _check_shard(folder, shard)
        paths = {shard: folder / shard for shard in set(index.values())}
        return Location(sorted(paths.values()), folder, {n: paths[s] for n, s in index.items()})
    location = Location([folder / chosen], folder, {})
    if (folder / INDEX).exists() and indexed_shards(folder) != {chosen}:
        warning = (
            f"{folder} has both {chosen} and an index of other files. lowprec reads {chosen}, as "
            "transformers does; move it away if it is the stale one"
        )
        return location._replace(warnings=(warning,))
    return location


def _without_index(folder: Path) -> Location:
    files = (path for path in swapping.entries(folder) if not path.name.startswith("."))
    shards = sorted(path for path in files if has_suffix(path, ".safetensors"))
    if not shards:
        if gguf := next(
            (path for path in swapping.entries(folder) if has_suffix(path, ".gguf")), None
        ):
            raise ValueError(f"{gguf}: {IS_GGUF}")
        raise ValueError(f"{folder} holds no .safetensors file; pickled weights are not read")
    if len(shards) == 1 and not NUMBERED_SHARD.fullmatch(shards[0].name):
        return Location(shards, folder, {})
    numbered = [match for shard in shards if (match := NUMBERED_SHARD.fullmatch(shard.name))]
    sets = {(match[1], int(match[3])) for match in numbered}
    for stem, count in sets:
        numbers = {int(m[2]) for m in numbered if (m[1], int(m[3])) == (stem, count)}
        if len(numbers) < count:
            raise ValueError(f"{folder} holds only {len(numbers)} of {count} shards")
    kinds = {shard.name.startswith("consolidated") for shard in shards}
    if len(sets) > 1 or 0 < len(numbered) < len(shards) or len(kinds) > 1:
        raise ValueError(
            f"{folder} has no index, and {shards[0].name} to {shards[-1].name} are not the shards "
            "of one model; move away those that are not wanted"
        )
    warning = f"{folder} has no index, so its {len(shards)} files are taken for one model"
    return Location(shards, folder, {}, () if numbered else (warning,))


def read_index(path: Path) -> dict[str, str]:
    document = read_json(path, HEADER_LIMIT)
    with blaming(path):
        weight_map = entry(document, "weight_map", dict)
        if not weight_map:
            raise ValueError("'weight_map' is empty")
        return {name: entry(weight_map, name, str) for name in weight_map}


def indexed_shards(folder: Path) -> set[str]:
    """The shards that a folder's index names, if it has one that can be read."""
    try:
        return set(read_index(folder / INDEX).values())
    except (OSError, ValueError):
        return set()


def _check_shard(folder: Path, shard: str) -> None:
    # Only the name is judged: in the hub's cache, every file is a link out of its folder.
    name = PureWindowsPath(shard)
    if name.anchor or ".." in name.parts:
        raise ValueError(f"the shard name {shard!r} leads out of the folder")
    if not (folder / shard).is_file():
        raise ValueError(f"the shard {shard!r} is missing")
