"""8-bit floats with float32 scales."""

import numbers
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lowprec.core.arguments import check_choice, check_flag
from lowprec.core.dtypes import FLOAT32_MAX
from lowprec.core.elements import ELEMENTS, names_of_width
from lowprec.core.scheme import Block, Scheme
from lowprec.formats.base import Format, as_block, is_group_size, read_block

SQUARES = ((32, 32), (64, 64), (128, 128))
_WORDS: dict[str, dict[str, Any]] = {
    "tensor": {"block": "tensor"},
    "row": {"block": "row"},
    "pow2": {"power_of_two": True},
}


@dataclass(frozen=True, repr=False)
class FP8(Format):
    """8-bit floats with float32 scales, chosen by TransformerEngine's rule.

    With `search`, a block of amax a also tries the scales for an amax of `a · (1 + j/8)`, j from 1
    to 7, and of `a · 31/32`.

    Args:
        element: "e4m3", "e5m2", or any other split of 8 bits.
        block: "tensor"; "row"; `(1, n)` with n a multiple of 8 ("1x128"); or `(n, n)` with n 32, 64
            or 128 ("128x128").
        power_of_two: Whether to round scales up to powers of two ("pow2").
        epsilon: A floor under each amax ("eps1e-12").
        hadamard: See `Format`.
    """

    element: str = "e4m3"
    block: Block = "tensor"
    power_of_two: bool = False
    epsilon: float = 0.0
    hadamard: int | None = field(default=None, repr=False)

    _family = "fp8"
    _examples = ("e5m2", "row", "1x128", "128x128", "1x128-pow2", "128x128-pow2", "eps1e-12")

    def __post_init__(self) -> None:
        check_choice("element", self.element, names_of_width(8))
        check_flag("power_of_two", self.power_of_two)
        block = as_block(self.block)
        if block and (block in SQUARES or (block[0] == 1 and is_group_size(block[1]))):
            object.__setattr__(self, "block", block)
        elif not isinstance(self.block, str) or self.block not in ("tensor", "row"):
            raise ValueError(
                f"block is {self.block!r}; it must be 'tensor', 'row', (1, n) with n a multiple "
                "of 8, or (n, n) with n 32, 64 or 128"
            )
        if not isinstance(self.epsilon, numbers.Real) or not 0 <= self.epsilon <= FLOAT32_MAX:
            raise ValueError(f"epsilon is {self.epsilon!r}; it must be a finite float32, 0 or more")
        object.__setattr__(self, "epsilon", abs(float(self.epsilon)))
        self._check_rotation(self.block)

    def _declare(self) -> Scheme:
        return Scheme(
            ELEMENTS[self.element],
            self.block,
            "fp8",
            power_of_two=self.power_of_two,
            epsilon=self.epsilon,
            hadamard=self.hadamard or 0,
        )

    def _words(self) -> Iterator[str]:
        yield self._family
        if self.element != "e4m3":
            yield self.element
        if self.block != "tensor":
            yield "row" if self.block == "row" else f"{self.block[0]}x{self.block[1]}"
        if self.power_of_two:
            yield "pow2"
        if self.epsilon:
            yield f"eps{self.epsilon!r}"

    @classmethod
    def _read_modifier(cls, word: str) -> dict[str, Any] | None:
        if re.fullmatch(r"eps([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", word):
            return {"epsilon": float(word[3:])}
        if word in names_of_width(8):
            return {"element": word}
        return _WORDS.get(word) or read_block(word)
