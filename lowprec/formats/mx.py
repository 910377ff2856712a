"""OCP microscaling: blocks of 32 small numbers that share a power of two."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from lowprec.core.arguments import check_choice
from lowprec.core.elements import ELEMENTS, Element, IntElement, names_of_width
from lowprec.core.scheme import Scheme
from lowprec.formats.base import Format

_FULL_MANTISSA = 0x7FFFFF


def _mantissa_field(value: float) -> int:
    return int(math.frexp(value)[0] * (1 << 24)) & _FULL_MANTISSA


# A rule decides when an amax is given the next exponent up. Each is a number added to the amax's
# float32 bits, which then carry into the exponent or do not.
_CARRIES: dict[str, Callable[[Element], int]] = {
    "floor": lambda element: 0,  # Never: the OCP specification.
    "ceil": lambda element: _FULL_MANTISSA,  # Unless it is a power of two.
    "even": lambda element: 1 << (22 - element.mantissa_bits),  # If it would round up to one.
    "rceil": lambda element: _FULL_MANTISSA - _mantissa_field(element.largest),  # If it would clip.
}


class _MX(Format):
    element: str
    rule: str

    _bits: ClassVar[int]

    def __post_init__(self) -> None:
        check_choice("element", self.element, self._elements())
        check_choice("rule", self.rule, _CARRIES)
        self._check_rotation((1, 32))

    @classmethod
    def _elements(cls) -> list[str]:
        return names_of_width(cls._bits)

    @property
    def _element(self) -> Element:
        return ELEMENTS[self.element]

    def _declare(self) -> Scheme:
        element = self._element
        carry, run = _CARRIES[self.rule](element), self.hadamard or 0
        return Scheme(element, (1, 32), "mx", "float8_e8m0fnu", exponent_carry=carry, hadamard=run)

    def _words(self) -> Iterator[str]:
        yield self._family
        for name in ("element", "rule"):
            if (value := getattr(self, name)) != getattr(type(self), name):
                yield value

    @classmethod
    def _read_modifier(cls, word: str) -> dict[str, Any] | None:
        if word in _CARRIES:
            return {"rule": word}
        return {"element": word} if word in cls._elements() and len(cls._elements()) > 1 else None


@dataclass(frozen=True, repr=False)
class MXFP8(_MX):
    """OCP microscaling: 8-bit floats in blocks of 32 that share a power-of-two scale.

    With `search`, a block of any MX format also tries its scale byte less 1, and plus 1.

    Args:
        element: "e4m3", "e5m2", or any other split of 8 bits.
        rule: "rceil" (TransformerEngine's, which never clips), "floor" (the OCP specification's),
            "ceil", or "even" (vLLM's for MXFP4).
        hadamard: See `Format`.
    """

    element: str = "e4m3"
    rule: str = "rceil"
    hadamard: int | None = field(default=None, repr=False)

    _family = "mxfp8"
    _bits = 8
    _examples = ("e5m2", "floor", "ceil", "even")


@dataclass(frozen=True, repr=False)
class MXFP6(_MX):
    """OCP microscaling with 6-bit floats, four to three bytes.

    `element` is "e2m3", "e3m2", or any other split of 6 bits. The rules are those of `MXFP8`.
    """

    element: str = "e2m3"
    rule: str = "even"
    hadamard: int | None = field(default=None, repr=False)

    _family = "mxfp6"
    _bits = 6
    _examples = ("e3m2", "floor", "ceil", "rceil")


@dataclass(frozen=True, repr=False)
class MXFP4(_MX):
    """OCP microscaling with 4-bit floats, two to a byte.

    `element` is "e2m1", "e3m0", "e1m2" or "e0m3". The rules are those of `MXFP8`.
    """

    rule: str = "even"
    element: str = field(default="e2m1", repr=False)
    hadamard: int | None = field(default=None, repr=False)

    _family = "mxfp4"
    _bits = 4
    _examples = ("e3m0", "floor", "ceil", "rceil", "had32")


@dataclass(frozen=True, repr=False)
class MXINT8(_MX):
    """OCP microscaling with 8-bit integers, which stand for multiples of 1/64 from −2 to 127/64.

    The rules are those of `MXFP8`.
    """

    rule: str = "floor"
    hadamard: int | None = field(default=None, repr=False)

    element = "int8"
    _family = "mxint8"
    _examples = ("ceil", "even", "rceil")

    @classmethod
    def _elements(cls) -> list[str]:
        return [cls.element]

    @property
    def _element(self) -> Element:
        return IntElement(8, mantissa_bits=6)
