"""Grouped integers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from lowprec.core.arguments import check_choice, check_flag
from lowprec.core.elements import IntElement
from lowprec.core.scheme import Scheme
from lowprec.formats.base import Format, is_group_size

_RULES = ("standard", "zero_point", "deepspeed", "integer")
_SCALE_WORDS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_WORDS: dict[str, dict[str, Any]] = {
    "row": {"group_size": "row"},
    "sym": {"symmetric": True},
    "asym": {"symmetric": False},
    "zp": {"rule": "zero_point", "symmetric": False},
    **{rule: {"rule": rule} for rule in _RULES if rule != "zero_point"},
    **{word: {"scale_dtype": dtype} for dtype, word in _SCALE_WORDS.items()},
}


@dataclass(frozen=True)
class _Integer(Format):
    group_size: int | Literal["row"] = 128
    symmetric: bool = True
    rule: str = "standard"
    scale_dtype: str = "float32"

    _bits: ClassVar[int]
    _examples = ("g32", "g64", "row", "asym", "asym-zp", "deepspeed", "integer", "fp16", "bf16")

    def __post_init__(self) -> None:
        if is_group_size(self.group_size):
            object.__setattr__(self, "group_size", int(self.group_size))
        elif not isinstance(self.group_size, str) or self.group_size != "row":
            raise ValueError(
                f"group_size is {self.group_size!r}; it must be a positive multiple of 8, or 'row'"
            )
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

    @property
    def _scheme(self) -> Scheme:
        return Scheme(
            IntElement(self._bits),
            "row" if self.group_size == "row" else (1, self.group_size),
            self.rule,
            self.scale_dtype,
            has_offset=not self.symmetric,
        )

    def _modifiers(self) -> Iterator[str]:
        if self.group_size != 128:
            yield "row" if self.group_size == "row" else f"g{self.group_size}"
        if not self.symmetric:
            yield "asym"
        if self.rule != "standard":
            yield "zp" if self.rule == "zero_point" else self.rule
        if self.scale_dtype != "float32":
            yield _SCALE_WORDS[self.scale_dtype]

    @classmethod
    def _read_modifier(cls, word: str) -> dict[str, Any] | None:
        return {"group_size": int(word[1:])} if re.fullmatch("g[0-9]+", word) else _WORDS.get(word)


@dataclass(frozen=True)
class Int8(_Integer):
    """8-bit integers with a scale, and an offset unless `symmetric`, for each group.

    `group_size` is a multiple of 8 or "row". The rules are "standard" (within half a step of every
    value), "zero_point" (asymmetric with an exact zero, as in GPTQ checkpoints), "deepspeed" (its
    Symmetric and Asymmetric) and "integer" (its IntegerSymmetric). The first two also take a
    `scale_dtype` of "float16" or "bfloat16".
    """

    _family = "int8"
    _bits = 8


@dataclass(frozen=True)
class Int4(_Integer):
    """4-bit integers, two to a byte with the first in the low bits. Arguments are as for Int8."""

    _family = "int4"
    _bits = 4
