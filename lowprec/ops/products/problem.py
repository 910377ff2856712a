"""Checking a product's arguments, once for each signature."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec.arrays.placement import Placement
from lowprec.arrays.prefix import Prefix
from lowprec.arrays.quantized import QuantizedArray, wrap
from lowprec.core import dtypes
from lowprec.core.layout import Shape, View, broadcast_shape
from lowprec.core.operands import Given
from lowprec.core.operations import Multiply, interned, product_shape
from lowprec.core.types import Array, DTypeLike
from lowprec.dispatch import Call, prepared
from lowprec.dispatch.memory import refuse_shared_elements
from lowprec.interop import Framework, adopt, check_together
from lowprec.ops import outputs

_MOST_ROUTED = 1 << 31  # The kernels count what `offsets` divides in 32 bits.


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


class _Partial(NamedTuple):
    """A `Prefix`, whose inputs are the arrays of its whole."""

    placement: Placement
    whole: Placement


class Problem:
    """A product whose operands fit together."""

    def __init__(
        self,
        framework: Framework,
        a: Side,
        b: Side,
        bias: Dense | None,
        offsets: Dense | None,
        dtype: str | None,
        out: Dense | None,
        wholes: Sequence[Placement | None] = (None, None),
    ) -> None:
        """`wholes` are of what a and b are the first rows, if they are."""
        for name, side in (("b", b), ("bias", bias), ("offsets", offsets), ("out", out)):
            if side is not None:
                check_together(name, side.framework, side.device, "a", a.framework, a.device)
        self.framework, self.device = framework, a.device
        self.a, self.b, self.bias, self.offsets, self.out = a, b, bias, offsets, out
        self.wholes = wholes
        self.shape = _shape_of(a.shape, b.shape, offsets)
        self.tokens = math.prod(a.shape[:-1])
        self.is_broadcast = offsets is None and len(b.shape) > 2
        self.divides_length = offsets is not None and len(b.shape) == 2
        _check_bias(bias, b.shape, offsets)
        self.dtype = _dtype_of(a, b, dtype, out)
        if out is not None:
            outputs.check_mutable(framework)
            if out.shape != self.shape:
                raise ValueError(f"out is {out.shape}, but the product is {self.shape}")
            if not framework.is_traced:
                refuse_shared_elements(out.view)
        if isinstance(a, Dense) and isinstance(b, Dense):
            raise TypeError("neither a nor b is quantized; use their framework's own product")
        self.is_of_results = isinstance(a, Placement) and isinstance(b, Placement)
        self.is_packed = False  # Whether a dense a can meet the codes of b, as they are stored.
        # Blocks that run across experts leave no expert whole, and rotating is done in float32.
        if isinstance(a, Dense) and isinstance(b, Placement) and len(b.shape) > 1:
            is_too_fine = a.view.dtype == "float64" and b.header.format.hadamard
            is_restated = self.divides_length or (self.is_broadcast and len(a.shape) == 1)
            self.is_packed = b.header.axis > -3 and not (is_too_fine or is_restated)
        # Whether the bridge gives it. Otherwise it flows through the steps of the route.
        self.has_own_gradient = self.is_packed or (self.is_of_results and bias is not None)
        self.fills_out = out is not None and out.view.is_contiguous
        self.call: Call | None = None  # Its route's, from the first time that it is run.

    def operation(self, given: Given = (), is_bias_stacked: bool = False) -> Multiply:
        """That of a by a quantized b, with these further operands."""
        a, b = self.a, self.b
        assert isinstance(b, Placement)
        left = a.view.dtype if isinstance(a, Dense) else a.header.factor(a.stacked_dims)
        right = b.header.factor(b.stacked_dims)
        if whole := self.wholes[1]:
            right = dataclasses.replace(right, capacity=int(whole.shape[-3 - right.axis]))
        return interned(Multiply, left, right, self.dtype, len(b.shape), given, is_bias_stacked)

    @property
    def task_shape(self) -> Shape:
        """That of its `Multiply`."""
        leading = self.offsets.shape if self.offsets else self.b.shape[:-2]
        return (*leading, *self.a.shape, self.b.shape[-1])

    def operands(self, inputs: Sequence[Array]) -> list[Any]:
        """a, b, the bias and the offsets, out of the inputs that `read` gave."""
        operands: list[Any] = []
        for side in (self.a, self.b, self.bias, self.offsets):
            if isinstance(side, Placement):
                whole = self.wholes[len(operands)]
                (q,) = wrap([whole or side], inputs)
                operands.append(Prefix(q, side.shape[-3 - side.header.axis]) if whole else q)
                inputs = inputs[len(side.header.names) :]
            else:
                operands.append(None if side is None else inputs[0])
                inputs = inputs[side is not None :]
        return operands


@prepared
def _problem_for(framework: Framework, dtype: str | None, *sides: Any) -> Problem:
    """Dense sides come as plain pairs, which are quicker to make."""
    a, b, bias, offsets, out = [Dense(*side) if type(side) is tuple else side for side in sides]
    wholes = [side.whole if type(side) is _Partial else None for side in (a, b)]
    a, b = (side.placement if type(side) is _Partial else side for side in (a, b))
    return Problem(framework, a, b, bias, offsets, dtype, out, wholes)


def read(
    a: object,
    b: object,
    bias: Array | None,
    offsets: Array | None,
    dtype: DTypeLike,
    out: Array | None = None,
) -> tuple[Problem, list[Array], Any]:
    """The problem, its inputs in the order of a `Multiply`, and `out` as its framework's own."""
    left: Any
    right: Any
    if not isinstance(a, QuantizedArray):
        framework, x = adopt(a, "a")
        left, inputs = (framework, framework.describe(x)), [x]
    elif type(a) is Prefix and not isinstance(b, QuantizedArray):
        left, inputs = _Partial(a._placed(), a.whole._placed()), [*a.whole._arrays]
        framework = left.whole.framework
    else:
        framework, inputs = (left := a._placed()).framework, [*a._arrays]
    if type(b) is Prefix and offsets is None:
        other = (right := _Partial(b._placed(), b.whole._placed())).whole.framework
        inputs += b.whole._arrays
    elif isinstance(b, QuantizedArray):
        other = (right := b._placed()).framework
        inputs += b._arrays
    else:
        other, _ = right = _described(b, "b", inputs)
    added = None if bias is None else _described(bias, "bias", inputs)
    routed = None if offsets is None else _described(offsets, "offsets", inputs)
    written = None if out is None else _described(out, "out", inputs)
    name = None if dtype is None else dtypes.float_name(dtype, "out_dtype")
    framework = other if other.is_traced else framework
    problem = _problem_for[framework.is_traced](
        framework, name, left, right, added, routed, written
    )
    return problem, inputs, written and inputs.pop()


def _described(value: object, argument: str, arrays: list[Array]) -> tuple[Framework, View]:
    """The array itself is added to `arrays`."""
    framework, array = adopt(value, argument)
    arrays.append(array)
    return framework, framework.describe(array)


def _shape_of(a: Shape, b: Shape, offsets: Dense | None) -> Shape:
    if not (a and b) or a[-1] != b[-min(len(b), 2)]:
        is_turned = len(a) > 0 and len(b) > 1 and a[-1] == b[-1]
        hint = (
            "a weight [N, K], pass its .T" if len(b) == 2 else "weights [E, N, K], pass their .mT"
        )
        raise ValueError(
            f"a is {a} and b is {b}; a @ b needs [..., K] and [..., K, N]"
            + (f". For {hint}" if is_turned else "")
        )
    if offsets is not None:
        _check_offsets(a, b, offsets)
    elif broadcast_shape(a[:-2], b[:-2]) is None:
        raise ValueError(f"a is {a} and b is {b}; their leading dimensions do not broadcast")
    return product_shape(a, b, () if offsets is None else offsets.shape)


def _check_offsets(a: Shape, b: Shape, offsets: Dense) -> None:
    if len(a) != 2 or len(b) not in (2, 3):
        raise ValueError(
            f"a is {a} and b is {b}; offsets needs [T, K] and [E, K, N], or [M, T] and [T, N]"
        )
    fits = offsets.shape == b[:1] if len(b) == 3 else len(offsets.shape) == 1
    if not fits or not offsets.view.dtype.startswith(("int", "uint")):
        raise ValueError(
            f"offsets is {offsets.view.dtype} {offsets.shape} and b is {b}; it needs "
            f"{b[0] if len(b) == 3 else 'a vector of'} integers, the end of each expert's tokens"
        )
    if not offsets.framework.is_traced and (tokens := a[3 - len(b)]) >= _MOST_ROUTED:
        raise ValueError(f"a has {tokens} tokens; with offsets it must have fewer than 2^31")


def _check_bias(bias: Dense | None, b: Shape, offsets: Dense | None) -> None:
    if bias is None:
        return
    dtypes.float_name(bias.view.dtype, "the dtype of bias")
    if len(b) == 1 or (offsets and len(b) == 2):
        why = f"b is a vector, {b}" if len(b) == 1 else "offsets divide K"
        raise ValueError(f"bias is given, but {why}; add it to the result")
    if bias.shape != b[-1:] and not (offsets and bias.shape == (b[0], b[2])):
        for_each = f" or {(b[0], b[2])}" if offsets else ""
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
