"""The files of a model's folder that are not its weights, and so go with it unchanged."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from lowprec.checkpoints.reading import hub
from lowprec.checkpoints.reading.filenames import (
    ADAPTER,
    ADAPTER_CONFIG,
    DESCRIPTIONS,
    PROSE,
    is_hidden,
    is_named,
    is_private,
    is_read_by_loaders,
    listing,
)
from lowprec.checkpoints.reading.locate import CONFIG, INDEX, OTHER_WEIGHTS, Location, has_suffix
from lowprec.files import swapping
from lowprec.files.documents import is_lfs_pointer

_INDEXES = (
    "*.safetensors.index*.json",
    "*.bin.index*.json",
    "*.h5.index.json",
    "*.msgpack.index.json",
)
_TOOLS = (".git", ".cache", "__pycache__")  # Folders that hold nothing of a user's own.


class Companions(NamedTuple):
    files: dict[Path, Path]  # Each one's place in the folder, and where it is.
    notes: list[str]
    warnings: list[str]


class _Excluded(Enum):
    """Why a file or folder is left out."""

    UNREAD = "these hold weights that are not read, and are left out"
    UNREADABLE = "these cannot be read, and are left out"
    OUTSIDE = "these link to what is not the model's, and are left out"
    OTHER_FORM = "the files of weights in other forms are left out"
    HIDDEN = "hidden files and folders are left out"
    PRIVATE = "training state, logs, data and credentials are left out"
    UNRELATED = f"with no {CONFIG}, these are not taken for the model's, and are left out"


_WARNED_OF = (_Excluded.UNREAD, _Excluded.UNREADABLE, _Excluded.OUTSIDE)


def find(location: Location, out: Path) -> Companions:
    """The files to copy with a model, never including `out`, which may be in its folder."""
    if (top := location.folder) is None:
        return Companions({}, [], [])
    files, left = {}, defaultdict(list)
    for place, reason in _Walk(top, location.shards, out).through(top, {top.resolve()}):
        if reason:
            left[reason].append(place)
        else:
            files[place] = top / place
    pointers = [place for place, path in files.items() if is_lfs_pointer(path)]
    uncached = [place for place in location.uncached if _is_loaded(place)]
    remarks = [
        *((reason.value, left.pop(reason, [])) for reason in _WARNED_OF),
        ("these are Git LFS pointers; run git lfs pull, and convert again", pointers),
        ("these were never downloaded; go online, and convert again", uncached),
    ]
    warnings = [f"in {top}, {text}: {listing(paths)}" for text, paths in remarks if paths]
    notes = [f"{reason.value}: {listing(places)}" for reason, places in left.items()]
    return Companions(files, notes, warnings)


class _Walk:
    def __init__(self, top: Path, shards: list[Path], out: Path) -> None:
        self._top, self._shards, self._out = top, set(shards), out
        self._has_config = (top / CONFIG).exists()
        # A folder of links belongs with the cache or the copy that its config and weights are in.
        self._homes = {top.resolve()}
        config = (top / CONFIG).resolve()
        if repository := hub.repository_of(top / CONFIG):
            self._homes.add(repository)
        elif any(shard.resolve().parent == config.parent for shard in shards):
            self._homes.add(config.parent)

    def through(self, folder: Path, above: set[Path]) -> Iterator[tuple[Path, _Excluded | None]]:
        """Each place, and why it is left out if it is."""
        for path in swapping.entries(folder):
            place = path.relative_to(self._top)
            is_out = path.exists() and self._out.exists() and path.samefile(self._out)
            is_read = path in self._shards or place in (Path(CONFIG), Path(INDEX))
            if is_out or is_read or path.name in _TOOLS:
                continue
            if (reason := self._why_left(place)) or not path.is_dir():
                yield place, reason
            elif path.resolve() not in above:
                yield from self.through(path, above | {path.resolve()})

    def _why_left(self, place: Path) -> _Excluded | None:
        path = self._top / place
        if is_hidden(place):
            return _Excluded.HIDDEN
        if is_private(place):
            return _Excluded.PRIVATE
        if not (path.is_dir() or path.is_file()) or not os.access(path, os.R_OK):
            return _Excluded.UNREADABLE
        # Loaders apply an adapter that lies beside the weights, so it is part of the model.
        is_adapter = str(place) in ADAPTER and (self._top / ADAPTER_CONFIG).exists()
        if not (is_adapter or _is_in_module(place, path.is_dir())):
            if _holds_another_model(path) if path.is_dir() else has_suffix(path, ".safetensors"):
                return _Excluded.UNREAD
            is_description = place.parent == Path() and is_named(path, (*DESCRIPTIONS, *_INDEXES))
            if is_description or (path.is_file() and is_named(path, OTHER_WEIGHTS)):
                return _Excluded.OTHER_FORM
        if path.is_symlink() and not self._may_follow(place):
            return _Excluded.OUTSIDE
        # Such a folder may be anything, down to a user's home.
        is_known = is_read_by_loaders(place) or is_named(place, (*PROSE, "licen?e*", "params.json"))
        return None if self._has_config or is_known else _Excluded.UNRELATED

    def _may_follow(self, place: Path) -> bool:
        path = self._top / place
        target, repository = path.resolve(), hub.repository_of(path)
        if repository in self._homes or any(_is_public(target, home) for home in self._homes):
            return True
        # A fine-tuned model may borrow the tokenizer or the code of its base.
        is_borrowed = repository is not None or target.name == place.name
        return is_borrowed and path.is_file() and _is_loaded(place)


def _is_loaded(place: Path) -> bool:
    """Whether a loader may need it: a file of a known name, or remote code."""
    code = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")
    return is_read_by_loaders(place) or is_named(place, code)


def _is_in_module(place: Path, is_folder: bool) -> bool:
    """Whether it is in a numbered sentence-transformers module, which has weights too."""
    return bool(re.match(r"[0-9]+_", place.parts[0])) and (is_folder or len(place.parts) > 1)


def _is_public(path: Path, home: Path) -> bool:
    """Whether it is in that folder, under names that would be copied."""
    if not path.is_relative_to(home):
        return False
    parts = [Path(part) for part in path.relative_to(home).parts]
    return not any((is_hidden(p) and p.suffix != swapping.SUFFIX) or is_private(p) for p in parts)


def _holds_another_model(folder: Path) -> bool:
    return (folder / CONFIG).exists() and any(folder.glob("*.safetensors"))
