"""Checking `amax`, `rounding`, `seed` and `noop`, and turning them into operands."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from lowprec import interop
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice, is_integer
from lowprec.core.operations import HOST, Extras
from lowprec.formats import Format, as_format
from lowprec.interop import Framework, device_label
from lowprec.state import DelayedScaling, RandomState, check_seed

_INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_SCALAR_DTYPES = (*dtypes.FLOATS, "bool", *_INTEGERS)


class Options(NamedTuple):
    """The keywords that the quantizing verbs share, as the caller gave them."""

    scale_layout: str = "compact"
    amax: Any = None
    rounding: str = "nearest"
    seed: Any = None
    noop: Any = None


class Operands(NamedTuple):
    """What the options add to a `Quantize`, in its order."""

    extras: Extras
    arrays: list[Any]
    numbers: list[int]
    noop: Any  # A bool, or the array that the kernel reads.


def plain_format(format: Any) -> Format:
    return format.format if isinstance(format, DelayedScaling) else as_format(format)


def check_rounding(options: Options) -> None:
    check_choice("rounding", options.rounding, ("nearest", "stochastic"))
    if options.rounding == "nearest" and options.seed is not None:
        raise ValueError("seed is given, but rounding is 'nearest'; add rounding='stochastic'")
    if options.rounding == "stochastic" and options.seed is None:
        raise ValueError("rounding='stochastic' needs a seed: an int, a RandomState or a JAX key")


def read_options(
    options: Options, format: Any, framework: Framework, device: int, tensor_index: int
) -> Operands:
    check_rounding(options)
    amax = None if options.amax is None else _read_amax(options.amax, format, framework, device)
    noop: Any = False
    if options.noop is not None:
        noop = _read_scalar(options.noop, "noop", framework, device)
        noop = bool(noop) if isinstance(noop, float) else noop
    seed = None if options.seed is None else _read_seed(options.seed, framework, device)
    delayed = isinstance(format, DelayedScaling)

    def kind(value: Any) -> str | None:
        if value is None or isinstance(value, int):
            return None if value is None or isinstance(value, bool) else "number"
        return framework.describe(value)[0]

    given = [amax, *(format._bind(framework, device) if delayed else ()), noop, seed]
    arrays = [value for value in given if value is not None and not isinstance(value, int)]
    words = [value for value in (amax, seed) if isinstance(value, int)]
    if seed is None:
        return Operands(Extras(kind(amax), delayed, kind(noop)), arrays, words, noop)
    extras = Extras(kind(amax), delayed, kind(noop), "number" if isinstance(seed, int) else "array")
    return Operands(extras, arrays, [*words, tensor_index], noop)


def _read_amax(amax: Any, format: Any, framework: Framework, device: int) -> Any:
    """An array beside the input, or the bits of a float32."""
    if isinstance(format, DelayedScaling):
        raise ValueError("amax is given with a DelayedScaling, which has its own scale; drop one")
    if not as_format(format)._scheme.needs_tensor_amax:
        raise ValueError(f"amax is given for {format}; only per-tensor FP8 and NVFP4 take one")
    if isinstance(amax, bool) or (isinstance(amax, numbers.Real) and amax < 0):
        raise ValueError(f"amax is {amax}; it must be a magnitude, 0 or more")
    amax = _read_scalar(amax, "amax", framework, device)
    if not isinstance(amax, float):
        return amax
    with np.errstate(over="ignore"):
        return int(np.float32(abs(amax)).view(np.uint32))


def _read_scalar(value: Any, argument: str, framework: Framework, device: int) -> Any:
    """A float, or a one-element array of this framework on this device."""
    if isinstance(value, numbers.Real):
        return math.inf if isinstance(value, int) and value.bit_length() > 1000 else float(value)
    try:
        owner, array = interop.adopt(value, argument)
    except TypeError:
        raise TypeError(f"{argument} is {value!r}; it must be a number or a scalar array") from None
    dtype, shape, _, where = owner.describe(array)
    if math.prod(shape) != 1 or dtype not in _SCALAR_DTYPES:
        raise ValueError(f"{argument} is {dtype} {tuple(shape)}; it must be one real number")
    if owner is framework and (where == device or not framework.mutable):
        return array
    if HOST in (where, device):
        return float(owner.to_numpy(array).reshape(()))
    if where != device:
        raise ValueError(
            f"{argument} is on {device_label(where)}; it must be on {device_label(device)} with x"
        )
    return interop.convert(array, framework.name)


def _read_seed(seed: Any, framework: Framework, device: int) -> Any:
    """An int, or 16 bytes on the device."""
    if isinstance(seed, RandomState):
        return seed._bind(framework, device)[0]
    if is_integer(seed):
        return check_seed(seed)
    if not type(seed).__module__.startswith("jax"):
        raise TypeError(f"seed is {seed!r}; it must be an int, a RandomState or a JAX key")
    jax: Any = interop.framework_named("jax")
    words = jax.random_state(seed)
    return words if framework is jax else int(jax.to_numpy(words).view(np.uint64)[0])
