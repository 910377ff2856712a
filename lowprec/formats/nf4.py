"""QLoRA's NormalFloat: 16 levels, spaced as the quantiles of a normal distribution are."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from lowprec.core.elements import TableElement
from lowprec.core.scheme import Scheme
from lowprec.formats.base import Format, block_of_groups, group_word, read_group, read_group_size

# As float32, from appendix E of the QLoRA paper (Dettmers et al., 2023).
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclass(frozen=True, repr=False)
class NF4(Format):
    """QLoRA's 4-bit NormalFloat, with a float32 amax for each group.

    Its 16 levels are those of bitsandbytes, from −1 to 1, with 0 at code 7. A tie goes to the
    lower. The first code of a byte is in the low bits, where bitsandbytes puts it in the high.

    With `search`, a group of amax a also tries `a · (1 − j/32)`, j from 1 to 6, and `a · 33/32`.

    Args:
        group_size: A multiple of 8 ("g32"), or "row".
        hadamard: See `Format`.
    """

    group_size: int | Literal["row"] = 64
    hadamard: int | None = field(default=None, repr=False)

    _family = "nf4"
    _examples = ("g32", "g128", "row")

    def __post_init__(self) -> None:
        object.__setattr__(self, "group_size", read_group_size(self.group_size, ("row",)))
        self._check_rotation(block_of_groups(self.group_size))

    def _declare(self) -> Scheme:
        block = block_of_groups(self.group_size)
        return Scheme(TableElement(_LEVELS), block, "standard", hadamard=self.hadamard or 0)

    def _words(self) -> Iterator[str]:
        yield self._family
        if self.group_size != 64:
            yield group_word(self.group_size)

    @classmethod
    def _read_modifier(cls, word: str) -> dict[str, Any] | None:
        return read_group(word)
