"""Checking a product's arguments, once for each signature."""

import math
from typing import Any, NamedTuple

from lowprec.arrays.placement import Placement
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core import dtypes
from lowprec.core.layout import Shape, View
from lowprec.dispatch.caching import prepared
from lowprec.dispatch.memory import refuse_shared_elements
from lowprec.interop import Framework, adopt, device_label
from lowprec.ops import outputs

_MOST_ROUTED = 1 << 31  # The kernels count the rows that `offsets` divides in 32 bits.


class Dense(NamedTuple):
    framework: Framework
    view: View

    @property
    def shape(self) -> Shape:
        return tuple(self.view.shape)

    @property
    def device(self) -> int:
        return self.view.device


Side = Dense | Placement


class Problem:
    """A product whose operands fit together. It compares by identity, which is quick."""

    def __init__(
        self,
        framework: Framework,
        a: Side,
        b: Side,
        bias: Dense | None,
        offsets: Dense | None,
        dtype: str | None,
        out: Dense | None,
    ) -> None:
        for name, side in (("b", b), ("bias", bias), ("offsets", offsets), ("out", out)):
            if side is not None:
                _check_together(name, side, a)
        self.framework, self.device = framework, a.device
        self.a, self.b, self.bias, self.offsets, self.out = a, b, bias, offsets, out
        self.shape = _shape_of(a.shape, b.shape, offsets)
        self.tokens = math.prod(a.shape[:-1])
        _check_bias(bias, b.shape)
        self.dtype = _dtype_of(a, b, dtype, out)
        if out is not None:
            outputs.check_mutable(framework)
            if out.shape != self.shape:
                raise ValueError(f"out is {out.shape}, but the product is {self.shape}")
            if not framework.is_traced:
                refuse_shared_elements(out.view)
        self.is_packed = False
        # Blocks that run across experts leave no expert whole, and rotating is done in float32.
        if isinstance(a, Dense) and isinstance(b, Placement) and len(b.shape) > 1:
            is_too_fine = a.view.dtype == "float64" and b.header.format.hadamard
            self.is_packed = b.header.axis > -3 and not is_too_fine


@prepared
def _problem_for(framework: Framework, dtype: Any, *sides: Any) -> Problem:
    """Dense sides come as plain pairs, which are quicker to make."""
    a, b, bias, offsets, out = [Dense(*side) if type(side) is tuple else side for side in sides]
    return Problem(framework, a, b, bias, offsets, dtype, out)


def read(
    a: Any, b: Any, bias: Any, offsets: Any, dtype: Any, out: Any = None
) -> tuple[Problem, Any, Any, Any, Any, Any]:
    """The problem, and its arrays as their framework's own."""
    left: Any
    right: Any
    if isinstance(a, QuantizedArray):
        framework = (left := a._placed()).framework
    else:
        framework, a = adopt(a, "a")
        left = framework, framework.describe(a)
    if isinstance(b, QuantizedArray):
        other = (right := b._placed()).framework
    else:
        other, b = adopt(b, "b")
        right = other, other.describe(b)
    added = routed = written = None
    if bias is not None:
        added, bias = _read_array(bias, "bias")
    if offsets is not None:
        routed, offsets = _read_array(offsets, "offsets")
    if out is not None:
        written, out = _read_array(out, "out")
    name = None if dtype is None else dtypes.float_name(dtype, "out_dtype")
    framework = other if other.is_traced else framework
    problem = _problem_for(framework, name, left, right, added, routed, written)
    return problem, a, b, bias, offsets, out


def _read_array(value: Any, argument: str) -> tuple[tuple[Framework, View], Any]:
    framework, array = adopt(value, argument)
    return (framework, framework.describe(array)), array


def _check_together(name: str, side: Side, a: Side) -> None:
    is_elsewhere = side.device != a.device and a.framework.mutable  # JAX checks its own.
    if is_elsewhere or side.framework.name != a.framework.name:
        raise ValueError(
            f"a is in {a.framework.name} on {device_label(a.device)}, but {name} is in "
            f"{side.framework.name} on {device_label(side.device)}; they must be together"
        )


def _shape_of(a: Shape, b: Shape, offsets: Dense | None) -> Shape:
    if offsets is None:
        if len(a) == 0 or len(b) not in (1, 2) or a[-1] != b[0]:
            is_turned = len(a) > 0 and len(b) == 2 and a[-1] == b[1]
            hint = ". For a weight [N, K], pass its .T" if is_turned else ""
            hint = ". For a stack of experts, pass offsets=" if len(b) == 3 else hint
            raise ValueError(f"a is {a} and b is {b}; a @ b needs [..., K] and [K, N]{hint}")
        return (*a[:-1], *b[1:])
    if len(a) != 2 or len(b) != 3 or a[1] != b[1]:
        is_turned = len(a) == 2 and len(b) == 3 and a[1] == b[2]
        hint = ". For weights [E, N, K], pass their .mT" if is_turned else ""
        raise ValueError(f"a is {a} and b is {b}; offsets needs [T, K] and [E, K, N]{hint}")
    if offsets.shape != b[:1] or not offsets.view.dtype.startswith(("int", "uint")):
        raise ValueError(
            f"offsets is {offsets.view.dtype} {offsets.shape} and b is {b}; it needs {b[0]} "
            "integers, the end of each expert's rows"
        )
    if not offsets.framework.is_traced and a[0] >= _MOST_ROUTED:
        raise ValueError(f"a has {a[0]} rows; with offsets it must have fewer than 2^31")
    return a[0], b[2]


def _check_bias(bias: Dense | None, b: Shape) -> None:
    if bias is None:
        return
    dtypes.float_name(bias.view.dtype, "the dtype of bias")
    if len(b) == 1:
        raise ValueError(f"bias is given, but b is a vector, {b}; add it to the result")
    if bias.shape != b[-1:] and not (len(b) == 3 and bias.shape == (b[0], b[2])):
        for_each = f" or {(b[0], b[2])}" if len(b) == 3 else ""
        raise ValueError(f"bias is {bias.shape} and b is {b}; it must be {b[-1:]}{for_each}")


def _dtype_of(a: Side, b: Side, wanted: str | None, out: Dense | None) -> str:
    natural = a.header.dtype if isinstance(a, Placement) else None
    for name, side in (("b", b), ("a", a)):
        if isinstance(side, Dense):
            natural = dtypes.float_name(side.view.dtype, f"the dtype of {name}")
    if out is None:
        return wanted or str(natural)
    own = dtypes.float_name(out.view.dtype, "the dtype of out")
    if wanted not in (None, own):
        raise ValueError(f"out_dtype is {wanted}, but out is {own}; out alone sets the dtype")
    return own
