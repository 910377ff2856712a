"""Grouped integers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from lowprec.core.arguments import check_choice, check_flag, is_integer
from lowprec.core.elements import IntElement
from lowprec.core.scheme import Scheme
from lowprec.formats.base import Format, block_of_groups, group_word, read_group, read_group_size

_RULES = ("standard", "zero_point", "deepspeed", "integer")
_SCALE_WORDS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_WORDS: dict[str, dict[str, Any]] = {
    "sym": {"symmetric": True},
    "asym": {"symmetric": False},
    "zp": {"rule": "zero_point", "symmetric": False},
    **{rule: {"rule": rule} for rule in _RULES if rule != "zero_point"},
    **{word: {"scale_dtype": dtype} for dtype, word in _SCALE_WORDS.items()},
}


@dataclass(frozen=True, repr=False, eq=False)
class Int(Format):
    """Integers of 2 to 8 bits, with a scale for each group and an offset if asymmetric.

    With `search`, a symmetric group of amax a and top code hi also tries the scales for an amax of
    `a · hi / (hi + j/3)`, j from 1 to 9, and their negatives. A negative scale gives the spare
    lowest code to a positive extreme. An asymmetric group tries its range less 0 to 3 half steps at
    each end.

    Args:
        bits: 2 to 8 ("int3"). `Int(4) == Int4()`.
        group_size: A multiple of 8 ("g32"), "row", or if symmetric with a float32 scale, "tensor".
        symmetric: True ("sym") or False ("asym").
        rule: "standard" errs by at most half a step, plus float32 rounding, unless a float16 scale
            saturates. "zero_point" ("zp", which implies "asym") needs `symmetric=False`, and keeps
            0 exact, as GPTQ and compressed-tensors checkpoints need. "deepspeed" is DeepSpeed's
            Symmetric and Asymmetric, which clip a group's top value by one step. "integer" is its
            IntegerSymmetric.
        scale_dtype: "float32", or under the first two rules "float16" ("fp16") or "bfloat16"
            ("bf16").
        hadamard: See `Format`.
    """

    bits: int
    group_size: int | Literal["row", "tensor"] = 128
    symmetric: bool = True
    rule: str = "standard"
    scale_dtype: str = "float32"
    hadamard: int | None = field(default=None, repr=False)

    _family = "int"
    _heads: ClassVar = {f"int{bits}": {"bits": bits} for bits in (2, 3, 5, 6, 7)}
    _examples = ("g32", "g64", "row", "asym", "asym-zp", "deepspeed", "integer", "fp16", "bf16")

    def __post_init__(self) -> None:
        if not (is_integer(self.bits) and 2 <= self.bits <= 8):
            raise ValueError(f"bits is {self.bits!r}; it must be an integer from 2 to 8")
        object.__setattr__(self, "bits", int(self.bits))
        object.__setattr__(self, "group_size", read_group_size(self.group_size, ("row", "tensor")))
        check_flag("symmetric", self.symmetric)
        check_choice("rule", self.rule, _RULES)
        check_choice("scale_dtype", self.scale_dtype, _SCALE_WORDS)
        if self.rule == ("zero_point" if self.symmetric else "integer"):
            raise ValueError(f"rule {self.rule!r} needs symmetric={not self.symmetric}")
        if self.scale_dtype != "float32" and self.rule not in ("standard", "zero_point"):
            raise ValueError(
                f"scale_dtype {self.scale_dtype!r} needs rule 'standard' or 'zero_point'; "
                f"rule {self.rule!r} keeps float32 scales"
            )
        if self.group_size == "tensor" and not (self.symmetric and self.scale_dtype == "float32"):
            raise ValueError(
                "group_size 'tensor' keeps one float32 scale and no offset; use 'row' or groups"
            )
        self._check_rotation(block_of_groups(self.group_size))

    def _arguments(self) -> tuple[Any, ...]:
        return self.group_size, self.symmetric, self.rule, self.scale_dtype, self.hadamard

    def _usual(self) -> "Int":
        if type(self) is Int and self.bits in (4, 8):
            return (Int4 if self.bits == 4 else Int8)(*self._arguments())
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Int) or type(self._usual()) is not type(other._usual()):
            return NotImplemented
        return (self.bits, self._arguments()) == (other.bits, other._arguments())

    def __hash__(self) -> int:
        return hash((self.bits, self.group_size, self.rule, self.scale_dtype))

    def _declare(self) -> Scheme:
        return Scheme(
            IntElement(self.bits),
            block_of_groups(self.group_size),
            self.rule,
            self.scale_dtype,
            has_offset=not self.symmetric,
            hadamard=self.hadamard or 0,
        )

    def _words(self) -> Iterator[str]:
        yield f"int{self.bits}"
        if self.group_size != 128:
            yield group_word(self.group_size)
        if not self.symmetric:
            yield "asym"
        if self.rule != "standard":
            yield "zp" if self.rule == "zero_point" else self.rule
        if self.scale_dtype != "float32":
            yield _SCALE_WORDS[self.scale_dtype]

    @classmethod
    def _read_modifier(cls, word: str) -> dict[str, Any] | None:
        return _WORDS.get(word) or read_group(word)


@dataclass(frozen=True, repr=False, eq=False)
class Int8(Int):
    """8-bit integers: `Int(8, ...)`."""

    if TYPE_CHECKING:  # Checkers do not see that a ClassVar takes the field away.
        bits: int = field(default=8, init=False)
    else:
        bits: ClassVar[int] = 8

    _family = "int8"


@dataclass(frozen=True, repr=False, eq=False)
class Int4(Int):
    """4-bit integers: `Int(4, ...)`, two to a byte, with the first in the low bits."""

    if TYPE_CHECKING:
        bits: int = field(default=4, init=False)
    else:
        bits: ClassVar[int] = 4

    _family = "int4"
