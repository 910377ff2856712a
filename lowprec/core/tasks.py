"""Operations joined with sizes, and the order in which their operands are handed over."""

import functools
import math
from itertools import starmap, zip_longest
from typing import NamedTuple, TypeVar

from lowprec.core.dtypes import itemsize
from lowprec.core.layout import Field, Plan, Shape, contiguous_strides, reach_of
from lowprec.core.operations import Operation

T = TypeVar("T")


class Request(NamedTuple):
    """The arguments of a `Task`."""

    operation: Operation
    shape: Shape
    strides: tuple[Shape, ...] = ()


class Task:
    """An operation on values of one shape.

    `strides` are those of its strided operands, in order. Those empty or left out are contiguous.
    """

    __slots__ = ("fields", "operation", "plans", "shape", "strides")

    def __init__(self, operation: Operation, shape: Shape, strides: tuple[Shape, ...] = ()) -> None:
        self.operation, self.shape = operation, tuple(shape)
        self.plans: tuple[Plan, ...] = operation.plans(self.shape)
        self.fields: dict[str, Field] = operation.fields(self.shape, self.plans)
        self.strides: dict[str, Shape] = {}
        for name, given in zip_longest(operation.strided, strides):
            self.strides[name] = given or contiguous_strides(self.fields[name].shape)

    @property
    def outputs(self) -> list[Field]:
        return [self.fields[name] for name in self.operation.outputs]

    def reach(self, name: str) -> int:
        """How many bytes an operand covers from its address on."""
        shape, dtype = self.fields[name]
        count = reach_of(shape, self.strides[name]) if name in self.strides else math.prod(shape)
        return count * itemsize(dtype)


@functools.lru_cache(maxsize=4)  # As many as a layer prepares before it runs them.
def tasks_for(requests: tuple[Request, ...]) -> tuple[Task, ...]:
    """A prepared call keeps only its requests: thousands of tasks would slow each new shape."""
    return tuple(starmap(Task, requests))


class Slots:
    """The operands of several tasks in one row: all inputs, then all outputs, then all numbers."""

    def __init__(self, operations: tuple[Operation, ...]) -> None:
        inputs, outputs, numbers = (
            [(index, name) for index, each in enumerate(operations) for name in getattr(each, part)]
            for part in ("inputs", "outputs", "numbers")
        )
        self.operations = operations
        self.inputs, self.outputs = inputs, outputs  # Each is a task's index and a name.
        self.all = [*inputs, *outputs, *numbers]
        self.places: list[dict[str, int]] = [{} for _ in operations]  # Where a task's are.
        for place, (index, name) in enumerate(self.all):
            self.places[index][name] = place

    def named(self, row: list[T]) -> list[dict[str, T]]:
        """Each task's operands, out of a whole row."""
        return [{name: row[place] for name, place in own.items()} for own in self.places]


slots_for = functools.lru_cache(maxsize=4096)(Slots)
