"""Which files of an existing folder belong to the checkpoint in it, and so make way for another.

All others are the user's own. A checkpoint's index records a digest of each file that was written
with it. Where there is no such record, a file's name decides.
"""

import filecmp
import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lowprec.checkpoints.reading.filenames import (
    ADAPTER,
    ADAPTER_CONFIG,
    CHAT_TEMPLATES,
    DESCRIPTIONS,
    GENERATION_CONFIG,
    PROSE,
    is_named,
    is_read_by_loaders,
    listing,
)
from lowprec.checkpoints.reading.locate import (
    CONFIG,
    INDEX,
    NUMBERED_SHARD,
    SINGLE_SHARD,
    has_suffix,
    indexed_shards,
)
from lowprec.files import swapping
from lowprec.files.container import HEADER_LIMIT
from lowprec.files.documents import read_json

RECORD = "lowprec_files"  # A key of the index.
_MODEL_KEYS = {"model_type", "architectures", "architecture", "_class_name", "quantization_config"}
_CODE_IS_NAMED_IN = (CONFIG, "tokenizer_config.json", "*processor_config.json")


class Replacement(NamedTuple):
    """What happens to the files of an existing folder, by their paths relative to it."""

    old: set[Path]  # The files that go.
    present: list[Path]  # The user's own files that equal the model's, and so need no copy.
    declined: list[Path]  # The user's own prose, which the model's does not replace.
    inherited: list[Path]  # Copies that stay, and so stay on record.


def record_of(folder: Path, places: Iterable[Path]) -> dict[str, str]:
    return {place.as_posix(): _digest(folder / place) for place in sorted(places)}


def plan(
    out: Path, copies: Mapping[Path, Path], keeps_tokenizer: bool, origin: Path | None
) -> Replacement:
    """Decide which files make way for a checkpoint with these copies, or refuse to write it."""
    old, inherited = checkpoint_in(out), set[Path]()
    in_the_way = set(filter(_is_read_as_checkpoint, _files(out)))
    # It would change the new model, and twice over one that it was merged into.
    adapter = set(map(Path, ADAPTER)).intersection(_files(out))
    in_the_way |= adapter if adapter > {Path(ADAPTER_CONFIG)} else set()
    if old:
        loaded, recorded = _loaded_files(out), _recorded(out)
        copied = _presumed_copies(loaded) if recorded is None else recorded
        if _is_models(out / CONFIG) or Path(CONFIG) in copied or not (out / CONFIG).exists():
            old |= {place for place in in_the_way if is_named(place, DESCRIPTIONS)}
        if keeps_tokenizer:
            old |= (copied & copies.keys()) | (loaded & {Path(GENERATION_CONFIG)})
            # The index is written last, so a newer file is one that the user saved again.
            inherited = {p for p in recorded or () if not _is_newer(out / p, out / INDEX)} - old
            if not (origin and all(_is_same(origin / p, out / p) for p in inherited & loaded)):
                old |= inherited
        else:
            old |= copied
            in_the_way |= loaded

    present, declined = [], []
    for place, source in copies.items():
        _check_room(out, place)
        path = out / place
        if place in old or not swapping.is_present(path):
            continue
        if _is_same(source, path):
            present.append(place)
        elif is_named(place, PROSE):
            declined.append(place)
        else:
            in_the_way.add(place)
    if foreign := sorted(in_the_way.difference(old, present)):
        raise ValueError(
            f"these in {out} were edited, or are no part of a checkpoint there, and would be "
            f"overwritten or read as the new model's: {listing(foreign)}; move them away, or write "
            "to another folder"
        )
    return Replacement(old, present, declined, sorted(inherited - old))


def checkpoint_in(folder: Path) -> set[Path]:
    """The index and shards, by the names that transformers looks for."""
    names = {place.name for place in _files(folder)}
    chosen = _json(folder / CONFIG).get("transformers_weights")
    indexed = indexed_shards(folder)
    named = names & {SINGLE_SHARD, str(chosen), *indexed}
    found = {name for name in named if has_suffix(name, ".safetensors")}
    if not (found or indexed) and _is_models(folder / CONFIG):
        found = set(filter(_is_numbered_shard, names))
    return set(map(Path, found | (names & {INDEX}))) if found or indexed else set()


def _is_numbered_shard(name: str) -> bool:
    return bool((numbered := NUMBERED_SHARD.fullmatch(name)) and numbered[1] == "model")


def _is_read_as_checkpoint(place: Path) -> bool:
    return is_named(place, (*DESCRIPTIONS, INDEX, SINGLE_SHARD)) or _is_numbered_shard(place.name)


def _is_models(config: Path) -> bool:
    """Whether a config.json is a model's, since other programs have one too."""
    return bool(_MODEL_KEYS & _json(config).keys())


def _loaded_files(out: Path) -> set[Path]:
    """The files that a loader reads, besides the weights and their descriptions."""
    places = filter(is_read_by_loaders, [*_files(out), *_files(out, CHAT_TEMPLATES)])
    return {*places, *_remote_code(out), *_module_files(out)}


def _remote_code(out: Path) -> set[Path]:
    """The modules that an `auto_map` names, and those that they import."""
    files = _files(out)
    maps = [_json(out / p).get("auto_map") for p in files if is_named(p, _CODE_IS_NAMED_IN)]
    wanted, found = re.findall(r"'(\w+)\.\w+'", repr(maps)), set()
    while wanted:
        if (place := Path(f"{wanted.pop()}.py")) not in found and (out / place).is_file():
            found.add(place)
            code = (out / place).read_text(encoding="utf-8-sig", errors="replace")
            wanted += re.findall(r"^[ \t]*from[ \t]+\.(\w+)", code, re.MULTILINE)
    return found


def _module_files(out: Path) -> set[Path]:
    """The files of the further modules of a sentence-transformers model."""
    modules = _json(out / "modules.json", list)
    listed = [module.get("path") for module in modules if isinstance(module, dict)]
    places = [p for path in _entries(out) if path.name in listed for p in _files(out, path.name)]
    own = (CONFIG, SINGLE_SHARD, "pytorch_model.bin")
    return {place for place in places if place.name in own or is_read_by_loaders(place)}


def _presumed_copies(loaded: set[Path]) -> set[Path]:
    """The files taken as copied where there is no record. A whole adapter is the user's."""
    adapter = set(map(Path, ADAPTER)) & loaded
    return loaded if adapter == {Path(ADAPTER_CONFIG)} else loaded - adapter


def _recorded(out: Path) -> set[Path] | None:
    """The files that are as the record has them. It may come from anyone, so none leads out."""
    if not isinstance(record := _json(out / INDEX).get(RECORD), dict):
        return None
    places = [p for p in map(Path, record) if not p.anchor and ".." not in p.parts]
    places = [p for p in places if (out / p).is_file() and not _is_behind_link(out, p)]
    return {place for place in places if _digest(out / place) == record.get(place.as_posix())}


def _check_room(out: Path, place: Path) -> None:
    is_blocked = any((out / above).is_file() for above in place.parents)
    if is_blocked or (out / place).is_dir() or _is_behind_link(out, place):
        raise ValueError(f"{out / place} cannot be written: a file, folder or link is in its way")


def _is_behind_link(out: Path, place: Path) -> bool:
    return any((out / above).is_symlink() for above in place.parents[:-1])


def _entries(folder: Path) -> list[Path]:
    return swapping.entries(folder) if folder.is_dir() else []


def _files(out: Path, inner: str = "") -> list[Path]:
    """The places of the files and links in `out`, or in a real folder inside it."""
    paths = [] if inner and (out / inner).is_symlink() else _entries(out / inner)
    return [path.relative_to(out) for path in paths if path.is_symlink() or not path.is_dir()]


def _is_same(path: Path, other: Path) -> bool:
    return path.is_file() and other.is_file() and filecmp.cmp(path, other, shallow=False)


def _is_newer(path: Path, other: Path) -> bool:
    return path.stat().st_mtime_ns > other.stat().st_mtime_ns


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json(path: Path, kind: type = dict) -> Any:
    """A file's JSON, or an empty one of that kind: what is replaced may well be damaged."""
    try:
        return read_json(path, HEADER_LIMIT, kind)
    except (OSError, ValueError):
        return kind()
