"""Outputs that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".lowprec-partial"


def hidden_name(folder: Path, suffix: str) -> Path:
    return folder / f".{secrets.token_hex(6)}{suffix}"


@contextmanager
def staging(folder: Path, destination: Path) -> Iterator[Path]:
    """An unused name in `folder`. Whatever is still there afterwards is removed."""
    staged = hidden_name(folder, PARTIAL_SUFFIX)
    try:
        with reported_as(destination, staged):
            yield staged
    finally:
        if staged.is_dir():
            shutil.rmtree(staged, ignore_errors=True)
        elif staged.exists():
            staged.unlink()


@contextmanager
def reported_as(destination: Path, staged: Path) -> Iterator[None]:
    """Name `destination` in a failed write, which has no name or one that the user never chose."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or staged.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(destination)) from None
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write a file at. It takes the place of `path` only if the block succeeds."""
    real = Path(os.path.realpath(path))  # A link stays, and what it leads to is replaced.
    if os.path.lexists(real) and not (real.is_file() or real.is_dir()):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    with staging(real.parent, path) as staged:
        yield staged
        flush_to_disk(staged)
        if real.is_file():
            shutil.copymode(real, staged)
        os.replace(staged, real)


def flush_to_disk(path: Path) -> None:
    """Sync a file, or a full disk may show late and a power cut leave a name without bytes."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
