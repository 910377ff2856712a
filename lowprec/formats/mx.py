"""OCP microscaling: blocks of 32 small floats that share a power of two."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from lowprec.core.arguments import check_choice
from lowprec.core.elements import FLOAT_ELEMENTS, FloatElement
from lowprec.core.scheme import Scheme
from lowprec.formats.base import Format

_FULL_MANTISSA = 0x7FFFFF


def _mantissa_field(value: float) -> int:
    return int(math.frexp(value)[0] * (1 << 24)) & _FULL_MANTISSA


# A rule decides when an amax is given the next exponent up. Each is a number added to the amax's
# float32 bits, which then carry into the exponent or do not.
_CARRIES: dict[str, Callable[[FloatElement], int]] = {
    "floor": lambda element: 0,  # Never: the OCP specification.
    "ceil": lambda element: _FULL_MANTISSA,  # Unless it is a power of two.
    "even": lambda element: 1 << (22 - element.mantissa_bits),  # If it would round up to one.
    "rceil": lambda element: _FULL_MANTISSA - _mantissa_field(element.largest),  # If it would clip.
}


@dataclass(frozen=True)
class _MX(Format):
    element: str
    rule: str

    _bits: ClassVar[int]

    def __post_init__(self) -> None:
        check_choice("element", self.element, self._elements())
        check_choice("rule", self.rule, _CARRIES)

    @classmethod
    def _elements(cls) -> list[str]:
        return [name for name, element in FLOAT_ELEMENTS.items() if element.bits == cls._bits]

    @property
    def _scheme(self) -> Scheme:
        element = FLOAT_ELEMENTS[self.element]
        carry = _CARRIES[self.rule](element)
        return Scheme(element, (1, 32), "mx", "float8_e8m0fnu", exponent_carry=carry)

    def _modifiers(self) -> Iterator[str]:
        for argument in fields(self):
            if (value := getattr(self, argument.name)) != argument.default:
                yield value

    @classmethod
    def _read_modifier(cls, word: str) -> dict[str, Any] | None:
        if word in _CARRIES:
            return {"rule": word}
        if word in cls._elements():
            return {"element": word} if len(cls._elements()) > 1 else {}
        return None


@dataclass(frozen=True)
class MXFP8(_MX):
    """e4m3 or e5m2 in blocks of 32 that share a power of two.

    `rule` picks that power: "rceil" (TransformerEngine's; never clips), "floor" (the OCP
    specification's), "ceil" or "even" (vLLM's for MXFP4).
    """

    element: str = "e4m3"
    rule: str = "rceil"

    _family = "mxfp8"
    _bits = 8
    _examples = ("e5m2", "floor", "ceil", "even")


@dataclass(frozen=True)
class MXFP6(_MX):
    """e2m3 or e3m2, four to three bytes. The rules are those of MXFP8."""

    element: str = "e2m3"
    rule: str = "even"

    _family = "mxfp6"
    _bits = 6
    _examples = ("e3m2", "floor", "ceil", "rceil")


@dataclass(frozen=True)
class MXFP4(_MX):
    """e2m1, two to a byte. The rules are those of MXFP8."""

    element: str = field(default="e2m1", init=False, repr=False)
    rule: str = "even"

    _family = "mxfp4"
    _bits = 4
    _examples = ("floor", "ceil", "rceil")
