"""The files of a model's folder that are not its weights, and so go with it unchanged."""

import fnmatch
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from lowprec.checkpoints.locate import (
    CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    OTHER_WEIGHTS,
    Location,
    has_suffix,
)

# These say how the weights are stored, so they are true of one checkpoint only.
DESCRIPTIONS = (CONFIG, MODELOPT_CONFIG, "quantize_config.json", "quantization_config.json")
_INDEXES = (
    "*.safetensors.index*.json",
    "*.bin.index*.json",
    "*.h5.index.json",
    "*.msgpack.index.json",
)
_TOOLS = (".git", ".cache", "__pycache__")  # Folders that hold nothing of a user's own.
_LFS_POINTER = b"version https://git-lfs"
_NAMES_SHOWN = 8


class Companions(NamedTuple):
    files: dict[Path, Path]  # Each one's place in the folder, and where it is.
    notes: list[str]
    warnings: list[str]


def is_named(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def listing(paths: Sequence[Path]) -> str:
    rest = len(paths) - _NAMES_SHOWN
    return ", ".join(map(str, paths[:_NAMES_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


def find(location: Location, out: Path) -> Companions:
    """`out` is passed over, since it may be inside the model's folder."""
    if location.folder is None:
        return Companions({}, [], [])
    top, shards = location.folder, set(location.shards)
    files, unread, other_forms, unreadable, hidden = {}, [], [], [], []

    def walk(folder: Path, above: set[Path]) -> None:
        for path in sorted(folder.iterdir()):
            place = path.relative_to(top)
            # sentence-transformers numbers the further modules of a model, which have weights too.
            is_module = re.match(r"[0-9]+_", place.parts[0]) and (top / place.parts[0]).is_dir()
            if path in shards or (path.exists() and out.exists() and path.samefile(out)):
                continue
            if path.is_dir():
                if path.name in _TOOLS:
                    continue
                if _holds_another_model(path) and not is_module:
                    unread.append(place)
                elif path.name.startswith("."):
                    hidden.append(place)
                elif path.resolve() not in above:
                    walk(path, above | {path.resolve()})
            elif not path.is_file() or not os.access(path, os.R_OK):
                unreadable.append(place)
            elif has_suffix(path, ".safetensors") and not is_module:
                unread.append(place)
            elif is_named(path, OTHER_WEIGHTS) and not is_module:
                other_forms.append(place)
            elif folder != top or not is_named(path, (*DESCRIPTIONS, *_INDEXES)):
                files[place] = path
            elif path.name not in (CONFIG, INDEX):
                other_forms.append(place)

    walk(top, {top.resolve()})
    pointers = [place for place, path in files.items() if _is_pointer(path)]
    remarks = [
        ("these hold weights that are not read, and are left out", unread),
        ("these cannot be read, and are left out", unreadable),
        ("these are Git LFS pointers; run git lfs pull, and convert again", pointers),
    ]
    warnings = [f"in {top}, {text}: {listing(paths)}" for text, paths in remarks if paths]
    left = [("the files of weights in other forms", other_forms), ("hidden folders", hidden)]
    notes = [f"{what} are left out: {listing(paths)}" for what, paths in left if paths]
    return Companions(files, notes, warnings)


def _holds_another_model(folder: Path) -> bool:
    return (folder / CONFIG).exists() and any(folder.glob("*.safetensors"))


def _is_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER
