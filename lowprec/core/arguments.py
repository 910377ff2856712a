"""Checks of plain arguments, whose errors name the argument and what would work."""

import numbers
from abc import ABC
from collections.abc import Collection, Sequence
from typing import Any


class Symbol(ABC):  # noqa: B024
    """An integer whose value a tracer leaves open. An adapter registers its framework's class."""


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} is {value!r}; it must be {' or '.join(map(repr, choices))}")


def check_flag(argument: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{argument} is {value!r}; it must be True or False")


def is_integer(value: object) -> bool:
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)


def is_size(value: object) -> bool:
    return is_integer(value) or isinstance(value, Symbol)


def as_size(value: Any) -> int:
    """A Python integer, but a symbol stays one, since `int` would fix its value."""
    return int(value) if is_integer(value) else value


def read_shape(shape: object) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(is_size(n) and n >= 0 for n in shape):
        raise ValueError(f"shape is {shape!r}; it must be a tuple of sizes")
    return tuple(map(as_size, shape))
