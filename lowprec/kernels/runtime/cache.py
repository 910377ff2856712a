"""Compiled code on disk, for the GPU and the CPU."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("LOWPREC_CACHE_DIR") or caches / "lowprec")


def file_for(folder: Path, identity: object, suffix: str, build: Callable[[], bytes]) -> Path:
    """A file that holds what `build` gives, written now unless the folder has it."""
    path = folder / (hashlib.sha256(repr(identity).encode()).hexdigest()[:32] + suffix)
    if os.access(path, os.R_OK) and path.stat().st_size:
        return path
    return _write_whole(path, build())


def _write_whole(path: Path, content: bytes) -> Path:
    """Write a file atomically, however many processes write it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    return path
