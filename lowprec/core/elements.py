"""The number types that one value is stored in. Their limits follow from a few fields."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class IntElement:
    """A two's complement integer, with a point before its last `mantissa_bits`."""

    bits: int
    mantissa_bits: int = 0

    has_nan = False

    @property
    def largest(self) -> float:
        return ((1 << (self.bits - 1)) - 1) / (1 << self.mantissa_bits)

    @property
    def values(self) -> tuple[float, ...]:
        """What each code is worth."""
        half = 1 << (self.bits - 1)
        return tuple(math.ldexp((n ^ half) - half, -self.mantissa_bits) for n in range(2 * half))


@dataclass(frozen=True)
class FloatElement:
    """A sign, an exponent and a mantissa, with subnormals.

    Codes beyond `largest` are NaN, except an infinity where an IEEE type would have one.
    """

    exponent_bits: int
    mantissa_bits: int
    largest: float
    packed_dtype: str | None = None  # What frameworks call one byte of these, if anything.

    @classmethod
    def finite(cls, exponent_bits: int, mantissa_bits: int) -> "FloatElement":
        """With a number for every code."""
        top_code = (1 << (exponent_bits + mantissa_bits)) - 1
        largest = cls(exponent_bits, mantissa_bits, 0).magnitude(top_code)
        return cls(exponent_bits, mantissa_bits, largest)

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return max((1 << self.exponent_bits) // 2 - 1, 0)

    def magnitude(self, code: int) -> float:
        """What a code without its sign would be worth if it were finite."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        significand = (exponent > 0) + mantissa / (1 << self.mantissa_bits)
        return math.ldexp(significand, max(exponent, 1) - self.bias)

    @property
    def values(self) -> tuple[float, ...]:
        """What each code is worth, or NaN if that is not finite."""
        every = map(self.magnitude, range(1 << (self.bits - 1)))
        magnitudes = [each if each <= self.largest else math.nan for each in every]
        return (*magnitudes, *[-each for each in magnitudes])

    @property
    def largest_code(self) -> int:
        return max(n for n in range(1 << (self.bits - 1)) if self.magnitude(n) <= self.largest)

    @property
    def has_nan(self) -> bool:
        """Whether the code whose exponent and mantissa are all ones is NaN."""
        return self.mantissa_bits > 0 and self.magnitude((1 << (self.bits - 1)) - 1) > self.largest


@dataclass(frozen=True)
class TableElement:
    """A code is an index into rising levels, whose count is a power of two."""

    levels: tuple[float, ...]

    has_nan = False

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def largest(self) -> float:
        return self.levels[-1]

    @property
    def values(self) -> tuple[float, ...]:
        return self.levels

    @property
    def midpoints(self) -> tuple[float, ...]:
        return tuple((a + b) / 2 for a, b in zip(self.levels, self.levels[1:], strict=False))

    @property
    def mantissa_bits(self) -> int:
        """Those of a float whose largest values are spaced about as these are."""
        return max(emax_of(self) - round(math.log2(self.largest - self.levels[-2])), 0)


Element = IntElement | FloatElement | TableElement


def emax_of(element: Element) -> int:
    return math.frexp(element.largest)[1] - 1


E4M3 = FloatElement(4, 3, 448.0, "float8_e4m3fn")
E5M2 = FloatElement(5, 2, 57344.0, "float8_e5m2")
E2M1 = FloatElement(2, 1, 6.0, "float4_e2m1fn_x2")

# The MX and FP8 formats of an element's width take it by its name here.
ELEMENTS: dict[str, Element] = {
    f"e{exponent}m{bits - 1 - exponent}": FloatElement.finite(exponent, bits - 1 - exponent)
    for bits in (4, 6, 8)
    for exponent in range(bits)
}
ELEMENTS |= {"e4m3": E4M3, "e5m2": E5M2, "e2m1": E2M1}


def names_of_width(bits: int) -> list[str]:
    return [name for name, element in ELEMENTS.items() if element.bits == bits]
