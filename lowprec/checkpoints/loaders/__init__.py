"""Checkpoints that are valid, but that a well-known loader refuses or misreads."""

from typing import NamedTuple


class Finding(NamedTuple):
    """One thing that a loader does with a checkpoint that its user would not expect."""

    text: str  # It starts with the loader's name.
    is_fatal: bool = True  # Whether the loader then fails, or computes with other weights.
    skip: str | None = None  # A pattern for the weights at fault, if leaving them dense may help.
    activations: str | None = None  # The setting that would help.

    @property
    def loader(self) -> str:
        return self.text.partition(" ")[0]
