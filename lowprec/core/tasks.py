"""Operations joined with sizes, and the order in which their operands are handed over."""

import functools
from typing import Any

from lowprec.core.layout import Field, Plan, Shape, contiguous_strides
from lowprec.core.operations import Operation


class Task:
    """An operation on values of one shape.

    `strides` are those of its strided operands, in order. Those empty or left out are contiguous.
    """

    __slots__ = ("fields", "operation", "plans", "shape", "strides")

    def __init__(self, operation: Operation, shape: Shape, strides: tuple[Shape, ...] = ()) -> None:
        self.operation, self.shape = operation, tuple(shape)
        strides += ((),) * (len(operation.strided) - len(strides))
        self.strides = [given or contiguous_strides(self.shape) for given in strides]
        self.plans: tuple[Plan, ...] = operation.plans(self.shape)
        self.fields: dict[str, Field] = operation.fields(self.shape, self.plans)

    @property
    def outputs(self) -> list[Field]:
        return [self.fields[name] for name in self.operation.outputs]


class Slots:
    """The operands of several tasks in one row: all inputs, then all outputs, then all numbers."""

    def __init__(self, operations: tuple[Operation, ...]) -> None:
        inputs, outputs, numbers = (
            [(index, name) for index, each in enumerate(operations) for name in getattr(each, part)]
            for part in ("inputs", "outputs", "numbers")
        )
        self.inputs, self.outputs = inputs, outputs  # Each is a task's index and a name.
        self.all = [*inputs, *outputs, *numbers]
        self.places: list[dict[str, int]] = [{} for _ in operations]  # Where a task's are.
        for place, (index, name) in enumerate(self.all):
            self.places[index][name] = place

    def named(self, index: int, row: list[Any]) -> dict[str, Any]:
        """One task's operands, out of a whole row."""
        return {name: row[place] for name, place in self.places[index].items()}


slots_for = functools.lru_cache(maxsize=4096)(Slots)
