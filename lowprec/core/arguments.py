"""Checks of plain arguments, whose errors name the argument and what would work."""

import numbers
from collections.abc import Collection


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} is {value!r}; it must be {' or '.join(map(repr, choices))}")


def check_flag(argument: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{argument} is {value!r}; it must be True or False")


def is_integer(value: object) -> bool:
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)
