"""NVIDIA's 4-bit floats with two levels of scale."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lowprec.core.elements import FLOAT_ELEMENTS
from lowprec.core.scheme import Scheme
from lowprec.formats.base import Format, as_block, read_block


@dataclass(frozen=True)
class NVFP4(Format):
    """e2m1 with an e4m3 scale for each block, `(1, 16)` or `(16, 16)`, under one float32 scale."""

    block: tuple[int, int] = (1, 16)

    _family = "nvfp4"
    _examples = ("16x16",)

    def __post_init__(self) -> None:
        block = as_block(self.block)
        if block not in ((1, 16), (16, 16)):
            raise ValueError(f"block is {self.block!r}; it must be (1, 16) or (16, 16)")
        object.__setattr__(self, "block", block)

    @property
    def _scheme(self) -> Scheme:
        element = FLOAT_ELEMENTS["e2m1"]
        return Scheme(element, self.block, "nvfp4", "float8_e4m3fn", has_global_scale=True)

    def _modifiers(self) -> Iterator[str]:
        if self.block != (1, 16):
            yield "16x16"

    @classmethod
    def _read_modifier(cls, word: str) -> dict[str, Any] | None:
        return {} if word == "e2m1" else read_block(word)
