"""The one text form of an operation or its settings, in which they cross into a compiled program.

It is JSON. A dataclass is an object that has its class's name under "is", and a tuple is a list.
"""

import dataclasses
import functools
import json
from typing import Any, TypeVar

T = TypeVar("T")
_CLASSES: dict[str, type] = {}


def has_text(cls: type[T]) -> type[T]:
    """Register a frozen dataclass of plain values, tuples and other registered classes."""
    assert cls.__name__ not in _CLASSES, f"two classes are named {cls.__name__}"
    _CLASSES[cls.__name__] = cls
    return cls


def to_text(value: object) -> str:
    return json.dumps(value, default=_members, separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def from_text(text: str) -> Any:
    return _frozen(json.loads(text, object_hook=_instance))


def _members(value: Any) -> dict[str, object]:
    """Fields that have their defaults are left out, for brevity."""
    members = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    changed = {field.name: member for field, member in members if member != field.default}
    return {"is": type(value).__name__, **changed}


def _instance(members: dict[str, Any]) -> object:
    return _CLASSES[members.pop("is")](**{key: _frozen(value) for key, value in members.items()})


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
