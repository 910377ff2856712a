"""What the dispatcher gives back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from lowprec.core.types import Array


class Call(ABC):
    """Independent tasks on one device, prepared to run any number of times.

    Its inputs, its outputs and its numbers are each those of every task in turn.
    """

    @abstractmethod
    def run(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array] | None = None,
        numbers: Sequence[int] = (),
    ) -> Sequence[Any]:
        """Fill the outputs, which are allocated if none are given, and return them."""

    def check(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> None:  # noqa: B027
        """Raise now whatever `run` would refuse."""
