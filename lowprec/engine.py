"""From a caller's arguments to operations, and from their outputs to results.

Everything is checked before anything runs, so that a refused call writes nothing.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec import interop, outs
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice
from lowprec.core.layout import SCALE_LAYOUTS, plan_for
from lowprec.core.operations import Amax, CountCall, Dequantize, Extras, Quantize, View
from lowprec.formats import Format, as_format
from lowprec.interop import Framework
from lowprec.interop.base import Description, Work
from lowprec.options import Operands, Options, plain_format, read_options
from lowprec.pair import QuantizedPair
from lowprec.quantized import Header, Placement, QuantizedArray, negative_axis, placement_of
from lowprec.state import RandomState

_NO_EXTRAS = Extras()
_cached = functools.lru_cache(maxsize=4096)


class _Cast(NamedTuple):
    operation: Quantize
    placements: tuple[Placement, ...]


def _view_of(description: Description) -> View:
    dtype, shape, strides, _ = description
    return View(dtypes.float_name(dtype, "the dtype of x"), tuple(shape), tuple(strides))


@_cached
def _cast_for(
    format: Format | str,
    framework: Framework,
    description: Description,
    axes: tuple[int, ...],
    scale_layout: str,
    extras: Extras = _NO_EXTRAS,
    restored: View | None = None,
) -> _Cast:
    format, x = as_format(format), _view_of(description)
    placements = []
    for axis in axes:
        plan = plan_for(format._scheme, x.shape, negative_axis(axis, x.shape, format), scale_layout)
        header = Header.of(format, x.dtype, plan, scale_layout)
        placements.append(placement_of(header, plan, framework, description[3], 1))
    operation = Quantize(x, tuple(placement.plan for placement in placements), extras, restored)
    return _Cast(operation, tuple(placements))


def quantize_plainly(x: Any, format: Any, axis: int, scale_layout: str, out: Any) -> QuantizedArray:
    """`Call` cut down for the default options: on small arrays, Python is the whole cost."""
    framework, x = interop.adopt(x)
    description = framework.describe(x)
    operation, (placement,) = _cast_for(format, framework, description, (axis,), scale_layout)
    if out is None:
        arrays = framework.run(operation, description[3], (x,))
        return QuantizedArray._wrap(placement.header, arrays, placement)
    if type(out) is not QuantizedArray or out._placement is not placement or not framework.mutable:
        outs.check_result(out, placement)
    framework.claim(out._arrays)
    framework.run(operation, description[3], (x,), out._arrays)
    return out


class Call:
    """One tensor's part in a quantizing verb, checked and ready to run.

    `axis` is None for both directions. A `fake` call gives dequantized values.
    """

    def __init__(
        self,
        x: Any,
        format: Any,
        axis: int | None,
        options: Options,
        out: Any,
        *,
        fake: bool = False,
        tensor_index: int = 0,
    ) -> None:
        self.framework, x = interop.adopt(x)
        description = self.framework.describe(x)
        dtype, shape, self.device = description[0], tuple(description[1]), description[3]
        self._out, self._is_pair, self._is_fake = out, axis is None, fake
        plain, layout = plain_format(format), options.scale_layout
        check_choice("scale_layout", layout, SCALE_LAYOUTS)
        dtypes.float_name(dtype, "the dtype of x")
        if len(shape) < (2 if axis is None else 1):
            needed = "both directions need two" if axis is None else "it needs one"
            raise ValueError(f"x has shape {shape}; {needed} or more dimensions")
        if options.noop is not None and out is None:
            outs.check_mutable(self.framework)
            raise ValueError("noop needs out=, the result to leave as it is")

        axes: tuple[int, ...] = (-1, -2) if axis is None else (negative_axis(axis, shape, plain),)
        outputs, restored = None, None
        if fake:
            layout, restored = "compact", View.contiguous(dtype, shape)
            if out is not None:
                array, restored = outs.plain_array(out, shape, self.framework, self.device)
                outs.check_overlap(self.framework, x, array)
                outputs = [array]
        elif out is not None:
            halves = outs.kept_halves(out) if axis is None else {axes[0]: out}
            axes, outputs = tuple(halves), []
            wanted = _cast_for(plain, self.framework, description, axes, layout).placements
            for half, placement in zip(halves.values(), wanted, strict=True):
                outs.check_result(half, placement)
                outputs += half._arrays

        self.operands: Operands = read_options(
            options, format, self.framework, self.device, tensor_index
        )
        operation, self._placements = _cast_for(
            plain, self.framework, description, axes, layout, self.operands.extras, restored
        )
        self.work = Work(operation, [x, *self.operands.arrays], outputs, self.operands.numbers)

    def result(self, arrays: Sequence[Any]) -> Any:
        if self._out is not None:
            return self._out
        if self._is_fake:
            return arrays[0]
        count = len(arrays) // len(self._placements)
        halves = [
            QuantizedArray._wrap(placement.header, arrays[at * count : (at + 1) * count], placement)
            for at, placement in enumerate(self._placements)
        ]
        return QuantizedPair._wrap(*halves) if self._is_pair else halves[0]


def run_calls(calls: Sequence[Call], seed: Any) -> list[Any]:
    """Run the calls that make up one public call, and move its random state on once."""
    groups: dict[tuple[Framework, int], list[Call]] = {}
    for call in calls:
        if call.operands.noop is not True:
            groups.setdefault((call.framework, call.device), []).append(call)
            if call.work.outputs is not None:
                call.framework.claim(call.work.outputs)
    arrays: dict[Call, Sequence[Any]] = {}
    for (framework, device), group in groups.items():
        results = framework.run_many([call.work for call in group], device)
        arrays.update(zip(group, results, strict=True))
        if isinstance(seed, RandomState):
            extras, _, _, noop = group[0].operands
            inputs = [*seed._arrays, noop] if extras.noop else seed._arrays
            framework.run(_count_call(extras.noop), device, inputs)
    return [call.result(arrays.get(call, ())) for call in calls]


_count_call = _cached(CountCall)


@_cached
def _dequantize_for(placement: Placement, dtype: str, restored: View | None) -> Dequantize:
    restored = restored or View.contiguous(dtype, placement.plan.shape)
    return Dequantize(placement.plan, restored, placement.tensors)


def dequantize(q: QuantizedArray, dtype: Any, out: Any) -> Any:
    placement = q._placed()
    _, plan, framework, device, _ = placement
    name = q.dtype if dtype is None else dtypes.float_name(dtype)
    if out is None:
        return framework.run(_dequantize_for(placement, name, None), device, q._arrays)[0]
    array, restored = outs.plain_array(out, plan.shape, framework, device)
    if dtype is not None and name != restored.dtype:
        raise ValueError(f"dtype is {name}, but out is {restored.dtype}; out alone sets the dtype")
    framework.claim([array])
    framework.run(_dequantize_for(placement, name, restored), device, q._arrays, [array])
    return out


@_cached
def _amax_for(description: Description) -> Amax:
    return Amax(_view_of(description))


def amax(x: Any) -> Any:
    framework, x = interop.adopt(x)
    if x.ndim == 0:
        x = x.reshape(1)
    description = framework.describe(x)
    return framework.run(_amax_for(description), description[3], [x])[0]
