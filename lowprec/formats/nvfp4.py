"""NVIDIA's 4-bit floats with two levels of scale."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lowprec.core.elements import E2M1
from lowprec.core.scheme import Scheme
from lowprec.formats.base import Format, as_block, read_block


@dataclass(frozen=True, repr=False)
class NVFP4(Format):
    """NVIDIA's 4-bit floats: e2m1, with an e4m3 scale for each block and a float32 global scale.

    The scale rule is TransformerEngine's. With `search`, a block also tries its scale byte less 1
    and 2, and plus 1 to 6. The global scale stays.

    Args:
        block: `(1, 16)`, or `(16, 16)` ("16x16").
        hadamard: See `Format`.
    """

    block: tuple[int, int] = (1, 16)
    hadamard: int | None = field(default=None, repr=False)

    _family = "nvfp4"
    _examples = ("16x16",)

    def __post_init__(self) -> None:
        block = as_block(self.block)
        if block not in ((1, 16), (16, 16)):
            raise ValueError(f"block is {self.block!r}; it must be (1, 16) or (16, 16)")
        object.__setattr__(self, "block", block)
        self._check_rotation(self.block)

    def _declare(self) -> Scheme:
        return Scheme(
            E2M1,
            self.block,
            "nvfp4",
            "float8_e4m3fn",
            has_global_scale=True,
            hadamard=self.hadamard or 0,
        )

    def _words(self) -> Iterator[str]:
        yield self._family
        if self.block != (1, 16):
            yield "16x16"

    @classmethod
    def _read_modifier(cls, word: str) -> dict[str, Any] | None:
        return {} if word == "e2m1" else read_block(word)
