"""Checking `out=`: the caller's own arrays, which must fit before anything is written."""

from collections.abc import Sequence
from typing import Any

from lowprec import interop
from lowprec.core import dtypes
from lowprec.core.layout import Shape
from lowprec.core.operations import View
from lowprec.interop import Framework, device_label
from lowprec.interop.base import Work
from lowprec.interop.overlap import overlap_out_of_step
from lowprec.pair import QuantizedPair
from lowprec.quantized import Placement, QuantizedArray


def check_result(out: Any, wanted: Placement) -> None:
    check_mutable(wanted.framework)
    if not isinstance(out, QuantizedArray):
        raise TypeError(f"out is of type {type(out).__name__}; it must be a QuantizedArray")
    if out._placed() != wanted:
        raise ValueError(f"out is {out._placed()}; it must be {wanted}")


def check_mutable(framework: Framework) -> None:
    if not framework.mutable:
        raise TypeError(
            "JAX arrays cannot be changed, so out= and noop= cannot be used with them. Use the "
            "result; to reuse a scale, pass amax="
        )


def plain_array(out: Any, shape: Shape, framework: Framework, device: int) -> tuple[Any, View]:
    check_mutable(framework)
    owner, array = interop.adopt(out, "out")
    dtype, given, strides, where = owner.describe(array)
    if (owner, where, tuple(given)) != (framework, device, shape):
        raise ValueError(
            f"out is {tuple(given)} in {owner.name} on {device_label(where)}; it must be {shape} "
            f"in {framework.name} on {device_label(device)}"
        )
    if 0 not in shape and any(n > 1 and step == 0 for n, step in zip(shape, strides, strict=True)):
        raise ValueError("out is a broadcast view, whose elements share memory; pass a real array")
    return array, View(dtypes.float_name(dtype, "the dtype of out"), shape, tuple(strides))


def kept_halves(out: Any) -> dict[int, QuantizedArray]:
    if not isinstance(out, QuantizedPair):
        raise TypeError(f"out is of type {type(out).__name__}; it must be a QuantizedPair")
    return {half.axis: half for half in out if half is not None}


def check_overlap(framework: Framework, x: Any, out: Any) -> None:
    if overlap_out_of_step(framework, x, out):
        raise ValueError(
            "out overlaps x but is another view of it, so values would be overwritten before they "
            "are read; pass x itself or a separate array"
        )


def check_distinct(works: Sequence[Work]) -> None:
    first_use: dict[int, int] = {}
    for index, work in enumerate(works):
        if work.outputs and (earlier := first_use.setdefault(id(work.outputs[0]), index)) != index:
            raise ValueError(
                f"out[{index}] has the same data as out[{earlier}]; each of xs needs its own"
            )
