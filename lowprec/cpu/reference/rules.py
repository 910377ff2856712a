"""Scale rules: from a block's statistics to its scale. Each line is one float32 operation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from lowprec.core import dtypes
from lowprec.core.elements import E4M3, emax_of
from lowprec.core.scheme import Scheme
from lowprec.cpu.reference.elements import code_values, encode, look_up
from lowprec.cpu.reference.pieces import is_traced

MAX = np.float32(dtypes.FLOAT32_MAX)
SMALLEST_NORMAL = np.float32(2.0**-126)
NAN = np.float32("nan")
_ONE = np.float32(1)
NAN_BYTES = {"float8_e8m0fnu": np.uint8(0xFF), "float8_e4m3fn": np.uint8(0x7F)}

# The statistics of a block: (amax,), or (max, −min) where the format has an offset.
Statistics = tuple[np.ndarray, ...]


class Scale(NamedTuple):
    """A value's code is `round((x − center) · multiplier) + zero`."""

    multiplier: np.ndarray
    stored: np.ndarray
    offset: np.ndarray | None = None
    center: np.ndarray | None = None
    zero: np.ndarray | None = None
    broken: np.ndarray | None = None  # Blocks that hold a NaN or infinity, if there are any.


def _ratio(top: float, amax: np.ndarray) -> np.ndarray:
    return np.where(amax == 0, _ONE, np.minimum(np.float32(top) / amax, MAX))


def clear_mantissa(value: np.ndarray) -> np.ndarray:
    return (value.view(np.uint32) & np.uint32(0xFF800000)).view(np.float32)


def _half_and_mid(statistics: Statistics) -> tuple[np.ndarray, np.ndarray]:
    high, low = statistics[0] + 0, 0 - statistics[1]  # Neither is left as −0.
    return high * 0.5 - low * 0.5, high * 0.5 + low * 0.5


def _integer_step(step: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    """The step as it can be stored, rounded up so that nothing clips, and its reciprocal."""
    step = np.where(step > 0, np.maximum(step, SMALLEST_NORMAL), step)
    if scheme.scale_dtype != "float32":
        step = np.minimum(step, np.float32(dtypes.LARGEST[scheme.scale_dtype]))
        nearest = step.astype(scheme.scale_dtype)
        too_low = nearest.astype(np.float32) < step
        step = (nearest.view(np.uint16) + too_low).view(nearest.dtype).astype(np.float32)
    return step, np.minimum(1 / step, MAX)


def _standard(scheme: Scheme, statistics: Statistics, tensor_amax: Any) -> Scale:
    largest = scheme.element.largest
    if not scheme.has_offset:
        step, multiplier = _integer_step(statistics[0] / largest, scheme)
        return Scale(multiplier, step)
    half, mid = _half_and_mid(statistics)
    step, multiplier = _integer_step(half / (largest + 0.5), scheme)
    center = mid + step * 0.5
    return Scale(multiplier, step, center, center)


def _zero_point(scheme: Scheme, statistics: Statistics, tensor_amax: Any) -> Scale:
    largest = scheme.element.largest
    high, depth = (np.maximum(extreme, 0) for extreme in statistics)
    half, _ = _half_and_mid((high, depth))
    step, multiplier = _integer_step(half / (largest + 0.5), scheme)
    zero = np.clip(np.rint(depth * multiplier - (largest + 1)), -largest - 1, largest)
    return Scale(multiplier, step, 0 - zero * step, zero=zero)


def _deepspeed(scheme: Scheme, statistics: Statistics, tensor_amax: Any) -> Scale:
    reach, mid = _half_and_mid(statistics) if scheme.has_offset else (statistics[0], None)
    multiplier = _ratio(scheme.element.largest + 1, reach)
    return Scale(multiplier, 1 / multiplier, mid, mid)


def _integer(scheme: Scheme, statistics: Statistics, tensor_amax: Any) -> Scale:
    reach = np.maximum(np.rint(statistics[0] + 0.5), 1)
    return Scale(scheme.element.largest / reach, reach / scheme.element.largest)


def _fp8(scheme: Scheme, statistics: Statistics, tensor_amax: Any) -> Scale:
    amax = np.maximum(statistics[0], np.float32(scheme.epsilon))
    multiplier = _ratio(scheme.element.largest, amax)
    if scheme.power_of_two:
        multiplier = clear_mantissa(multiplier)
    return Scale(multiplier, 1 / multiplier)


def delayed_multiplier(
    amax: np.ndarray, headroom: float | np.float32, epsilon: float, power_of_two: bool
) -> np.ndarray:
    """Delayed scaling's rule, for a positive amax. `headroom` is the top element, less a margin."""
    multiplier = np.float32(headroom) / np.maximum(amax, np.float32(epsilon))
    multiplier = np.clip(multiplier, SMALLEST_NORMAL, MAX)
    return clear_mantissa(multiplier) if power_of_two else multiplier


def first_delayed_scale(scheme: Scheme, amax: np.ndarray, headroom: np.float32) -> Scale:
    """The scale of a cast with no history: what an update would make of its own amax."""
    multiplier = delayed_multiplier(amax, headroom, scheme.epsilon, scheme.power_of_two)
    multiplier = np.where(amax == 0, _ONE, multiplier)
    return _checked(scheme, Scale(multiplier, 1 / multiplier), amax)


def _mx(scheme: Scheme, statistics: Statistics, tensor_amax: Any) -> Scale:
    binade = (statistics[0].view(np.int32) + scheme.exponent_carry) >> 23
    exponent = np.minimum(np.maximum(binade - emax_of(scheme.element), 0), 254)
    multiplier = np.maximum((254 - exponent) << 23, 1 << 22)  # The least is subnormal.
    return Scale(multiplier.view(np.float32), exponent.astype(np.uint8))


def _global_multiplier(scheme: Scheme, tensor_amax: np.ndarray) -> np.ndarray:
    return _ratio(E4M3.largest * scheme.element.largest, tensor_amax)


def _nvfp4(scheme: Scheme, statistics: Statistics, tensor_amax: Any) -> Scale:
    factor = _global_multiplier(scheme, tensor_amax) * np.float32(1 / scheme.element.largest)
    stored = encode(statistics[0] * factor, E4M3)
    step = step_of(stored, scheme, global_scale_for(scheme, tensor_amax))
    return Scale(np.minimum(1 / step, MAX), stored)


_RULES: dict[str, Callable[[Scheme, Statistics, Any], Scale]] = {
    "standard": _standard,
    "zero_point": _zero_point,
    "deepspeed": _deepspeed,
    "integer": _integer,
    "fp8": _fp8,
    "mx": _mx,
    "nvfp4": _nvfp4,
}


def scale_for(scheme: Scheme, statistics: Statistics, tensor_amax: np.ndarray | None) -> Scale:
    scale = _RULES[scheme.rule](scheme, statistics, tensor_amax)
    return _checked(scheme, scale, *statistics, tensor_amax)


def from_stored(
    scheme: Scheme,
    stored: np.ndarray,
    offset: np.ndarray | None,
    global_scale: np.ndarray | None,
    statistics: Statistics = (),
) -> Scale:
    """The `Scale` of given stored values. The statistics only tell which blocks are broken."""
    if scheme.has_global_scale:  # The tensor cores ignore its sign.
        stored = stored & np.uint8(0x7F)
    step = step_of(stored, scheme, global_scale)
    scale = Scale(np.where(step == 0, MAX, np.clip(1 / step, -MAX, MAX)), stored, offset, offset)
    if scheme.has_zero_point and offset is not None:
        largest = scheme.element.largest
        zero = np.where(step == 0, -MAX, np.rint((0 - offset) * scale.multiplier))
        zero = np.clip(zero, -largest - 1, largest)
        scale = Scale(scale.multiplier, stored, 0 - zero * step, zero=zero)
    return _checked(scheme, scale, step, offset, *statistics)


def _checked(scheme: Scheme, scale: Scale, first: np.ndarray, *others: np.ndarray | None) -> Scale:
    """Mark as broken, with a NaN scale, each block for which any of these is not finite."""
    stored, offset = scale.stored.astype(scheme.scale_storage, copy=False), scale.offset
    finite = np.isfinite(first)
    for other in others:
        if other is not None:
            finite &= np.isfinite(other)
    if not is_traced(finite) and finite.all():
        return scale._replace(stored=stored)
    stored = np.where(finite, stored, NAN_BYTES.get(scheme.scale_dtype, NAN).astype(stored.dtype))
    if offset is not None:
        offset = np.where(finite, offset, NAN)
    return scale._replace(stored=stored, offset=offset, broken=~finite)


def global_scale_for(scheme: Scheme, tensor_amax: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(tensor_amax), 1 / _global_multiplier(scheme, tensor_amax), NAN)


def step_of(stored: np.ndarray, scheme: Scheme, global_scale: np.ndarray | None) -> np.ndarray:
    """A stored scale as float32: what an element of 1 dequantizes to."""
    if scheme.scale_dtype == "float8_e4m3fn":
        step = look_up(code_values(E4M3), stored)
    elif scheme.scale_dtype == "float8_e8m0fnu":
        step = stored.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    else:
        step = stored.astype(np.float32, copy=False)
    return step if global_scale is None else step * global_scale
