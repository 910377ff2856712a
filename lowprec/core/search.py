"""The scales that `search=True` tries. A format's own comes first, and wins a tie."""

from lowprec.core.elements import IntElement, TableElement
from lowprec.core.scheme import Scheme

# Squared errors are added in pairs of neighbours up to this many, and then in order.
SUMMED_IN_PAIRS = 16384


def candidates(scheme: Scheme) -> tuple[tuple[float, ...], ...]:
    """Each has a number for each of a block's statistics.

    For a one-byte scale it is added to that byte. With an offset, the two are the parts of half the
    range to cut from its top and its bottom. Otherwise it multiplies the amax, and gives its sign
    to the scale.
    """
    element = scheme.element
    if scheme.has_offset:
        half_steps = [n / ((1 << element.bits) - 1) for n in range(4)]
        return tuple((top, bottom) for top in half_steps for bottom in half_steps)
    numbers: list[float]
    if scheme.scale_storage == "uint8":
        numbers = [0, -1, -2, 1, 2, 3, 4, 5, 6] if scheme.has_global_scale else [0, -1, 1]
    elif isinstance(element, IntElement):  # A negative scale gives the spare code to the top.
        top = element.largest
        numbers = [1, *[sign * top / (top + n / 3) for n in range(1, 10) for sign in (1, -1)]]
    elif isinstance(element, TableElement):
        numbers = [1 - n / 32 for n in (0, 1, 2, 3, 4, 5, 6, -1)]
    else:  # Floats lose nothing to a larger scale, which moves their grid under the values.
        numbers = [*[1 + n / 8 for n in range(8)], 31 / 32]
    return tuple((float(number),) for number in numbers)
