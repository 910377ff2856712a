"""The number types that one value is stored in. Their limits follow from a few fields."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class IntElement:
    """A two's complement integer."""

    bits: int

    @property
    def lowest(self) -> int:
        return -(1 << (self.bits - 1))

    @property
    def largest(self) -> int:
        return (1 << (self.bits - 1)) - 1


@dataclass(frozen=True)
class FloatElement:
    """A sign, an exponent and a mantissa, with subnormals.

    Codes beyond `largest` are NaN, except an infinity where an IEEE type would have one.
    """

    exponent_bits: int
    mantissa_bits: int
    largest: float
    packed_dtype: str | None = None  # What frameworks call one byte of these, if anything.

    @property
    def name(self) -> str:
        return f"e{self.exponent_bits}m{self.mantissa_bits}"

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def emax(self) -> int:
        return math.frexp(self.largest)[1] - 1


Element = IntElement | FloatElement

FLOAT_ELEMENTS = {
    element.name: element
    for element in (
        FloatElement(4, 3, 448.0, "float8_e4m3fn"),
        FloatElement(5, 2, 57344.0, "float8_e5m2"),
        FloatElement(2, 3, 7.5),
        FloatElement(3, 2, 28.0),
        FloatElement(2, 1, 6.0, "float4_e2m1fn_x2"),
    )
}
