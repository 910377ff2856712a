"""Checks of plain arguments, whose errors name the argument and what would work."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} is {value!r}; it must be {' or '.join(map(repr, choices))}")


def check_flag(argument: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{argument} is {value!r}; it must be True or False")


def is_integer(value: object) -> bool:
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)


def is_size(value: object) -> bool:
    """An integer, or the symbol that `torch.export` puts in place of one."""
    return is_integer(value) or type(value).__name__ == "SymInt"


def read_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(is_size(n) and n >= 0 for n in shape):
        raise ValueError(f"shape is {shape!r}; it must be a tuple of sizes")
    return tuple([int(n) if is_integer(n) else n for n in shape])
