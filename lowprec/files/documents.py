"""Reading files and JSON that others wrote. Every fault is a ValueError that says where it is."""

import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Parsed, a key or value takes up to 150 bytes, however short its text. A tensor has a dozen.
ITEM_LIMIT = 6_000_000
_LARGEST_LFS_POINTER = 1024  # Bytes, by its specification.
_REQUIRED = object()
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a boolean"}


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Put a file's or a tensor's name in front of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def check_items(text: bytes) -> None:
    """Refuse JSON that would take too much memory to parse. Marks inside strings count too."""
    if (count := sum(map(text.count, b"{[:,"))) > ITEM_LIMIT:
        raise ValueError(f"its JSON has {count:,} keys and values; the limit is {ITEM_LIMIT:,}")


def read_json(path: Path, limit: int, kind: type = dict) -> Any:
    """The JSON of this kind in a file, which may have `limit` bytes."""
    with blaming(path):
        if (size := checked_size(path)) > limit:
            raise ValueError(f"it has {size:,} bytes; the limit is {limit:,}")
        check_items(text := path.read_bytes())
        return parse_json(text, kind)


def parse_json(text: str | bytes, kind: type = dict) -> Any:
    """JSON of this kind. Bytes may be UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        document = json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"not valid JSON ({error})") from None
    if type(document) is not kind:
        raise ValueError(f"the JSON is {reprlib.repr(document)}; it must be {_KINDS[kind]}")
    return document


def checked_size(path: Path) -> int:
    """The size of a file that is about to be read, unless it only stands in for one."""
    size = path.stat().st_size
    if not path.is_file():  # Reading a pipe or a device may never end.
        raise ValueError("it is not a regular file")
    if is_lfs_pointer(path):
        raise ValueError("it is a Git LFS pointer, not the file itself; run git lfs pull")
    return size


def is_lfs_pointer(path: Path) -> bool:
    """Whether it is what Git leaves in place of a large file that was not downloaded."""
    is_small = path.stat().st_size < _LARGEST_LFS_POINTER
    return is_small and path.read_bytes().startswith(b"version https://git-lfs")


def entry(document: object, key: str, kind: type, default: object = _REQUIRED) -> Any:
    """`document[key]`, which must be of this kind. Null counts as absent."""
    if not isinstance(document, dict):
        raise ValueError(f"{reprlib.repr(document)} must be an object that holds {key!r}")
    value = document.get(key)
    if value is None:
        if default is _REQUIRED:
            raise ValueError(f"{key!r} is missing")
        return default
    if type(value) is not kind:
        raise ValueError(f"{key!r} is {reprlib.repr(value)}; it must be {_KINDS[kind]}")
    return value
