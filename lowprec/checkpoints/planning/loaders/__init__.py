"""Checkpoints that are valid, but that a well-known loader stops on or misreads."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from lowprec.checkpoints.dialects.target import LOADERS


class Effect(Enum):
    MISREADS = auto()  # It may run with other weights than were stored, or without some.
    STOPS = auto()  # It may raise an error of its own, and is right if it does not.
    REMARK = auto()  # Its weights are right.


class Finding(NamedTuple):
    """One thing that a loader does with a checkpoint that its user would not expect."""

    loader: str
    effect: Effect
    what: str  # The rest of a sentence that starts with the loader's name.
    skip: str | None = None  # A pattern for the weights at fault, if leaving them dense may help.
    activations: str | None = None  # The setting that would help.
    is_of_expert_format: bool = False  # Whether another format for the experts alone may help.

    @property
    def text(self) -> str:
        return f"{LOADERS[self.loader]} {self.what}"


def failures(findings: Iterable[Finding], loader: str | None) -> list[Finding]:
    """The findings after which a loader, or with None any, does not run the stored weights."""
    return [f for f in findings if f.effect is not Effect.REMARK and loader in (None, f.loader)]


def grounds_for_refusal(findings: Iterable[Finding], loader: str | None) -> list[Finding]:
    """The findings that forbid an output: any failure of a named loader, else a misreading."""
    return [f for f in failures(findings, loader) if loader or f.effect is Effect.MISREADS]
