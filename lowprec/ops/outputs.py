"""Checking `out=`: the caller's own arrays, which must fit before anything is written."""

from collections.abc import Sequence
from typing import Any

from lowprec import interop
from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.placement import Placement
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.layout import Shape, View
from lowprec.core.types import Array
from lowprec.interop import Framework, device_label

WHY_NOT_WRITABLE = (
    "is read-only. It lies over a file's pages or JAX's memory, or it was taken from another "
    "array and holds a copy of a field or shares a scale with other values, so writing it would "
    "leave that array wrong"
)


def check_mutable(framework: Framework) -> None:
    if not framework.mutable:
        raise TypeError(
            "JAX arrays cannot be changed, so out= and noop= cannot be used with them. Use the "
            "result; to reuse a scale, pass amax="
        )


def kept_halves(out: object) -> list[QuantizedArray]:
    if not isinstance(out, QuantizedPair):
        raise TypeError(f"out is of type {type(out).__name__}; it must be a QuantizedPair")
    return [half for half in out if half is not None]


def result_arrays(out: Any, wanted: Placement) -> Sequence[Array]:
    framework = wanted.framework
    if framework.mutable and getattr(out, "_placement", 0) == wanted and out._is_writable:
        return out._arrays
    check_mutable(framework)
    if not isinstance(out, QuantizedArray):
        raise TypeError(f"out is of type {type(out).__name__}; it must be a QuantizedArray")
    if not out._is_writable:
        raise ValueError(
            f"out {WHY_NOT_WRITABLE}. Write whole rows, whole matrices of the GEMM layout or whole "
            "tensors of a stack, or use q[index] = x"
        )
    if out._placed() != wanted:
        raise ValueError(f"out is {out._placed()}; it must be {wanted}")
    return out._arrays


def plain_array(out: object, shape: Shape, framework: Framework, device: int) -> tuple[Any, View]:
    check_mutable(framework)
    owner, array = interop.adopt(out, "out")
    view = owner.describe(array)
    if (owner.name, view.device, view.shape) != (framework.name, device, shape):
        raise ValueError(
            f"out is {tuple(view.shape)} in {owner.name} on {device_label(view.device)}; it must "
            f"be {tuple(shape)} in {framework.name} on {device_label(device)}"
        )
    return array, view
