"""JSON that others wrote: every fault in it is a ValueError that says where it is."""

import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Parsed, a key or value takes up to 150 bytes, however short its text. A tensor has a dozen.
ITEM_LIMIT = 6_000_000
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


def parse_object(text: str | bytes) -> dict[str, Any]:
    return _as_object(_parse(text))


def read_object(path: Path, limit: int) -> dict[str, Any]:
    document = read_json(path, limit)
    with blaming(path):
        return _as_object(document)


def read_json(path: Path, limit: int) -> Any:
    with blaming(path):
        if (size := regular_size(path)) > limit:
            raise ValueError(f"it has {size:,} bytes; the limit is {limit:,}")
        check_items(text := path.read_bytes())
        return _parse(text)


def _parse(text: str | bytes) -> Any:
    """Bytes may be UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"not valid JSON ({error})") from None


def _as_object(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ValueError(f"the JSON is {reprlib.repr(document)}; it must be an object")
    return document


def regular_size(path: Path) -> int:
    """A file's size. Pipes and devices are refused, since reading one may never end."""
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("it is not a regular file")
    return size


def entry(document: Any, key: str, kind: type, default: Any = _REQUIRED) -> Any:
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
