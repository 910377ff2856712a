"""Checking a format, `amax`, `rounding`, `seed` and the like, and turning them into operands."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowprec import interop
from lowprec.arrays.state import DelayedScaling, Fresh, RandomState, check_seed, float32_bits
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice, check_flag, is_integer, is_size
from lowprec.core.layout import HOST, SCALE_LAYOUTS, Shape, View
from lowprec.core.operands import NUMBERS, TYPED, Given
from lowprec.core.types import Array
from lowprec.formats import Format, as_format
from lowprec.interop import Framework, device_label
from lowprec.ops import array_options

FormatLike = Format | str | DelayedScaling
Seed = int | RandomState | Array  # The array is a JAX key.

_INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_SCALAR_DTYPES = (*dtypes.FLOATS, "bool", *_INTEGERS)


@dataclass(slots=True)
class Options:
    """The keywords that the quantizing functions share, as the caller gave them."""

    scale_layout: str = "compact"
    amax: float | Array | None = None
    rounding: str = "nearest"
    seed: Seed | None = None
    noop: bool | Array | None = None
    batch_dims: int = 0
    search: bool = False
    importance: Array | None = None
    scale: Array | None = None
    offset: Array | None = None

    def changed(self, own: dict[str, Any]) -> "Options":
        """With one tensor's own amax, importance, scale and offset."""
        shared = self.rounding, self.seed, self.noop, self.batch_dims, self.search
        fields = own.get("importance"), own.get("scale"), own.get("offset")
        return Options(self.scale_layout, own.get("amax"), *shared, *fields)

    def check(self) -> bool:
        """Check the choices, and say whether any option needs an operand."""
        layout, rounding, seed = self.scale_layout, self.rounding, self.seed
        if type(layout) is not str or layout not in SCALE_LAYOUTS:
            check_choice("scale_layout", layout, SCALE_LAYOUTS)
        if type(rounding) is not str or rounding != ("nearest" if seed is None else "stochastic"):
            check_choice("rounding", rounding, ("nearest", "stochastic"))
            if rounding == "nearest" and seed is not None:
                raise ValueError(
                    "seed is given, but rounding is 'nearest'; add rounding='stochastic'"
                )
            if rounding == "stochastic" and seed is None:
                raise ValueError(
                    "rounding='stochastic' needs a seed: an int, a RandomState or a JAX key"
                )
        if type(self.batch_dims) is not int:
            if not is_integer(self.batch_dims):
                raise TypeError(f"batch_dims is {self.batch_dims!r}; it must be an integer")
            self.batch_dims = int(self.batch_dims)
        if type(self.search) is not bool:
            check_flag("search", self.search)
        has_fields = not (self.importance is None and self.scale is None and self.offset is None)
        return has_fields or not (self.amax is None and seed is None and self.noop is None)


class Operands(NamedTuple):
    """What the options add to one tensor's operation."""

    given: Given = ()
    arrays: Sequence[Array] = ()
    numbers: Sequence[int] = ()
    is_skipped: bool = False  # By a `noop` whose value the host knows.


NO_OPERANDS = Operands()


def one_axis(axis: int) -> int:
    if type(axis) is not int and not is_integer(axis):
        raise TypeError(f"axis is {axis!r}; it must be an integer")
    return int(axis)


def both_axes(axis: int | None) -> None:
    if axis is not None:
        raise TypeError(f"axis is {axis!r}, but both directions are always axes -1 and -2; drop it")


def plain_format(format: FormatLike) -> Format | str:
    """A format or a name, of which only a name is yet to be checked."""
    if isinstance(format, str):
        return format
    return format.format if isinstance(format, DelayedScaling) else as_format(format)


def read_operands(
    options: Options,
    format: FormatLike,
    framework: Framework,
    x: View,
    axes: tuple[int, ...],
    index: int,
    fresh: Fresh,
) -> Operands:
    """State that this gives its first home is noted in `fresh`, so that a refusal can undo it."""
    named: dict[str, Any] = {}
    device, is_skipped = x.device, False
    if options.amax is not None:
        stack = tuple(x.shape)[: max(options.batch_dims, 0)]
        named.update(_read_amax(options.amax, format, framework, device, stack))
    if options.importance is not None:
        if not options.search:
            raise ValueError("importance is given, but search is False; add search=True")
        named["importance"] = array_options.read_importance(options.importance, framework, x, axes)
    if options.scale is not None or options.offset is not None:
        if options.search or isinstance(format, DelayedScaling):
            other = "search=True" if options.search else "a DelayedScaling"
            raise ValueError(f"scale is given with {other}, which chooses its own; drop one")
        fields = {"scale": options.scale, "offset": options.offset}
        named |= array_options.read_fields(fields, format, framework, x, axes, options.batch_dims)
    if isinstance(format, DelayedScaling):
        if options.batch_dims:
            raise ValueError("batch_dims is given with a DelayedScaling, which has only one scale")
        named |= format._operands(framework, device, fresh)
    if options.noop is not None:
        noop = _read_scalar(options.noop, "noop", framework, device)
        if isinstance(noop, float):
            is_skipped = noop != 0
        else:
            named["noop"] = noop
    if options.seed is not None:
        named.update(_read_seed(options.seed, framework, device, index, fresh), tensor_index=index)

    given = []
    arrays: list[Array] = []
    integers: list[int] = []
    for name, value in named.items():
        given.append((name, str(value.dtype).rpartition(".")[2] if name in TYPED else None))
        (integers if name in NUMBERS else arrays).append(value)
    return Operands(tuple(given), arrays, integers, is_skipped)


def _read_amax(
    amax: Any, format: FormatLike, framework: Framework, device: int, stack: Shape
) -> dict[str, Any]:
    """`stack` holds the sizes of the batch dimensions. A number serves all of their indices."""
    if isinstance(format, DelayedScaling):
        raise ValueError("amax is given with a DelayedScaling, which has its own scale; drop one")
    if isinstance(amax, bool) or (isinstance(amax, numbers.Real) and amax < 0):
        raise ValueError(f"amax is {amax}; it must be a magnitude, 0 or more")
    if stack and not isinstance(amax, numbers.Real):
        wanted = "with batch_dims it must be a number, or real numbers of shape"
        expected = array_options.Expected(stack, _SCALAR_DTYPES, wanted)
        return {"amax": array_options.read(amax, "amax", expected, framework, device)}
    amax = _read_scalar(amax, "amax", framework, device)
    if not isinstance(amax, float):
        return {"amax": amax}
    if framework.mutable:
        return {"amax_bits": float32_bits(amax)}
    # JAX compiles numbers in, so it is given data, and a new value compiles nothing.
    return {"amax": np.full(stack, float32_bits(amax), np.uint32).view(np.float32)}


def as_float(number: Any) -> float:
    return math.inf if isinstance(number, int) and abs(number) >> 1000 else float(number)


def _read_scalar(value: object, argument: str, framework: Framework, device: int) -> float | Array:
    """A float, or a one-element array of this framework on this device."""
    if isinstance(value, numbers.Real):
        return as_float(value)
    try:
        owner, array = interop.adopt(value, argument)
    except TypeError:
        raise TypeError(f"{argument} is {value!r}; it must be a number or a scalar array") from None
    dtype, shape, _, where = owner.describe(array)
    if math.prod(shape) != 1 or dtype not in _SCALAR_DTYPES:
        raise ValueError(f"{argument} is {dtype} {tuple(shape)}; it must be one real number")
    if owner.name == framework.name and (where == device or not framework.mutable):
        return array
    if owner.is_traced and framework.is_traced and HOST in (where, device):
        return framework.move(array, device)  # Its value is not known yet.
    if HOST in (where, device):
        return float(owner.to_numpy(array).reshape(()))
    if where != device:
        raise ValueError(
            f"{argument} is on {device_label(where)}; it must be on {device_label(device)} with x"
        )
    return interop.convert(array, framework.name)


def _read_seed(
    seed: Any, framework: Framework, device: int, index: int, fresh: Fresh
) -> dict[str, Any]:
    if isinstance(seed, RandomState):
        (state,) = seed._bind(framework, device, fresh)
        return {} if index else {"random_state": state}
    if is_size(seed):
        seed = check_seed(seed)
        if framework.mutable:
            return {"seed": seed}
        return {"draw": np.array([seed, 0], np.uint64).view(np.uint32)}
    if not type(seed).__module__.startswith("jax"):
        raise TypeError(f"seed is {seed!r}; it must be an int, a RandomState or a JAX key")
    jax: Any = interop.framework_named("jax")
    draw = jax.draw_from(seed)
    if framework is jax:
        return {"draw": draw}
    return {"seed": int(jax.to_numpy(draw).view(np.uint64)[0])}
