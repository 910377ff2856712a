"""The result of quantizing."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec import interop
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice, is_integer
from lowprec.core.elements import FloatElement
from lowprec.core.layout import FIELD_NAMES, SCALE_LAYOUTS, Plan, Shape, plan_for
from lowprec.core.operations import RearrangeScales
from lowprec.formats import Format, as_format
from lowprec.interop import Framework, device_label
from lowprec.late import verbs


class Header(NamedTuple):
    """What is known of a result apart from its arrays. It holds for any leading dimensions."""

    format: Format
    dtype: str
    axis: int
    scale_layout: str
    length: int  # Of the blocked axis.
    names: tuple[str, ...]  # The fields that the format has.

    @classmethod
    def of(cls, format: Format, dtype: str, plan: Plan, scale_layout: str) -> "Header":
        return cls(
            format, dtype, plan.axis, scale_layout, plan.shape[plan.axis], tuple(plan.fields)
        )


class Placement(NamedTuple):
    """A result's arrays, once they are known to fit their plan."""

    header: Header
    plan: Plan
    framework: Framework
    device: int
    tensors: int = 1  # The size of the tensor-wide scale, which stacking makes more than one.

    def __str__(self) -> str:
        header = self.header
        stacked = f", stacked from {self.tensors} results" if self.tensors != 1 else ""
        return (
            f"{header.format} of {header.dtype} {self.plan.shape} along axis {header.axis} with "
            f"{header.scale_layout} scales, in {self.framework.name} on "
            f"{device_label(self.device)}{stacked}"
        )


# Equal placements are then nearly always the same object, which is quick to check.
placement_of = functools.lru_cache(maxsize=4096)(Placement)


def negative_axis(axis: Any, shape: Shape, format: Format) -> int:
    if not is_integer(axis):
        raise TypeError(f"axis is {axis!r}; it must be an integer")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis}, which is out of range for shape {tuple(shape)}")
    axis = int(axis) % len(shape) - len(shape)
    if axis < -2 and format._scheme.is_square:
        raise ValueError(f"axis is {axis}, but the square blocks of {format} take only -1 or -2")
    return axis


class QuantizedArray:
    """Codes and scales: `x ≈ decode(data) · (decode(scale) · global_scale) + offset`.

    Storage has the blocked axis last. It is immutable and compares by identity. The constructor
    wraps existing C-contiguous arrays without copying them; `shape` and `dtype` are those of x.
    """

    __slots__ = ("__weakref__", "_arrays", "_header", "_placement")
    _arrays: Sequence[Any]
    _header: Header
    _placement: Placement | None

    def __init__(
        self,
        *,
        data: Any,
        scale: Any,
        format: Format | str,
        shape: Sequence[int],
        dtype: Any,
        offset: Any = None,
        global_scale: Any = None,
        axis: int = -1,
        scale_layout: str = "compact",
    ) -> None:
        format = as_format(format)
        check_choice("scale_layout", scale_layout, SCALE_LAYOUTS)
        if not isinstance(shape, Sequence) or not all(is_integer(n) and n >= 0 for n in shape):
            raise ValueError(f"shape is {shape!r}; it must be a tuple of sizes")
        shape = tuple(map(int, shape))
        plan = plan_for(format._scheme, shape, negative_axis(axis, shape, format), scale_layout)
        given = dict(zip(FIELD_NAMES, (data, scale, offset, global_scale), strict=True))
        for name, array in given.items():
            if (array is None) == (name in plan.fields):
                raise ValueError(f"{format} {'needs' if array is None else 'has no'} {name}")
        self._header = Header.of(format, dtypes.float_name(dtype), plan, scale_layout)
        self._arrays = [interop.adopt(given[name], name)[1] for name in plan.fields]
        self._placement = self._check(plan)

    @staticmethod
    def _wrap(
        header: Header, arrays: Sequence[Any], placement: Placement | None = None
    ) -> "QuantizedArray":
        """Without a placement, the arrays are checked when they are first used."""
        self = object.__new__(QuantizedArray)
        self._header, self._arrays, self._placement = header, arrays, placement
        return self

    def _placed(self) -> Placement:
        if self._placement is None:
            plan = plan_for(self.format._scheme, self.shape, self.axis, self.scale_layout)
            self._placement = self._check(plan)
        return self._placement

    def _check(self, plan: Plan) -> Placement:
        framework, data = interop.adopt(self.data, "data")
        device, tensors = framework.describe(data)[3], 1
        for (name, field), array in zip(plan.fields.items(), self._arrays, strict=True):
            owner, array = interop.adopt(array, name)
            dtype, shape, _, where = owner.describe(array)
            shape = tuple(shape)
            if owner is not framework or (where != device and framework.mutable):
                raise ValueError(
                    f"{name} is in {owner.name} on {device_label(where)}, but data is in "
                    f"{framework.name} on {device_label(device)}; they must be together"
                )
            stackable = plan.data.shape[: -2 if plan.scheme.is_square else -1]
            if name == plan.tensor_wide_field and shape == stackable[: len(shape)]:
                tensors, field = math.prod(shape), field._replace(shape=shape)
            if (shape, dtype) != field:
                is_mapped = not framework.mutable and shape != field.shape
                raise ValueError(
                    f"{name} is {dtype} {shape}, but {self.format} of shape {plan.shape} along "
                    f"axis {plan.axis} with {self.scale_layout} scales needs {field.dtype} "
                    f"{field.shape}"
                    + (". If it is a stack of vectors, use it inside vmap" if is_mapped else "")
                )
            if not framework.is_contiguous(array):
                raise ValueError(f"{name} is not C-contiguous; pass a contiguous copy")
        return placement_of(self._header, plan, framework, device, tensors)

    def _field(self, name: str) -> Any:
        names = self._header.names
        return self._arrays[names.index(name)] if name in names else None

    @property
    def data(self) -> Any:
        return self._arrays[0]

    @property
    def scale(self) -> Any:
        return self._arrays[1]

    @property
    def offset(self) -> Any:
        return self._field("offset")

    @property
    def global_scale(self) -> Any:
        return self._field("global_scale")

    @property
    def format(self) -> Format:
        return self._header.format

    @property
    def dtype(self) -> str:
        return self._header.dtype

    @property
    def axis(self) -> int:
        return self._header.axis

    @property
    def scale_layout(self) -> str:
        return self._header.scale_layout

    @property
    def shape(self) -> Shape:
        others = tuple(self.data.shape)[:-1]
        place = len(others) + 1 + self.axis
        if place < 0:
            raise ValueError(f"axis {self.axis} does not exist in data of shape {self.data.shape}")
        return (*others[:place], self._header.length, *others[place:])

    @property
    def nbytes(self) -> int:
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self._arrays)

    def dequantize(self, dtype: Any = None, *, out: Any = None) -> Any:
        """The values, in the input's framework, device and shape, and by default its dtype."""
        return verbs.dequantize(self, dtype, out=out)

    def with_scale_layout(self, layout: str) -> "QuantizedArray":
        """The same result with "compact" or "gemm" scales. It shares `data` with this one."""
        check_choice("layout", layout, SCALE_LAYOUTS)
        _, old, framework, device, _ = self._placed()
        new = plan_for(old.scheme, old.shape, old.axis, layout)
        data, scale, *rest = self._arrays
        if new.is_compact != old.is_compact:
            (scale,) = framework.run(
                RearrangeScales(old.grid, new.grid, new.scale), device, [scale]
            )
        return self._wrap(self._header._replace(scale_layout=layout), [data, scale, *rest])

    def to(self, framework: str, device: Any = None) -> "QuantizedArray":
        """This result in "numpy", "cupy", "torch" or "jax", sharing memory where it can.

        `device` is "cpu", "cuda", "cuda:N", a GPU's index or a framework's device object.
        """
        arrays = [interop.convert(array, framework, device) for array in self._arrays]
        return self._wrap(self._header, arrays)

    def typed(self) -> tuple[Any, Any]:
        """`(data, scale)` viewed as the framework's own float8 or packed float4 dtypes."""
        _, plan, framework, _, _ = self._placed()
        element, scale_dtype = plan.scheme.element, plan.scheme.scale_dtype
        data_dtype = "int8" if element.bits == 8 else None
        if isinstance(element, FloatElement):
            data_dtype = element.packed_dtype
        if data_dtype is None:
            raise TypeError(f"no framework has a dtype for packed {self.format}; use .data")
        try:
            data, scale = framework.reinterpret(self.data, data_dtype), self.scale
            if scale_dtype != plan.scale.dtype:
                scale = framework.reinterpret(scale, scale_dtype)
        except TypeError as error:
            raise TypeError(f"{error}; use .data and .scale, or .to('torch').typed()") from None
        return data, scale

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedArray._wrap, (self._header, list(self._arrays))

    def __repr__(self) -> str:
        shape = self.shape if hasattr(self.data, "shape") else "?"
        return (
            f"QuantizedArray(format='{self.format}', shape={shape}, dtype='{self.dtype}', "
            f"axis={self.axis}, scale_layout='{self.scale_layout}')"
        )


def check_quantized(q: object, argument: str = "q") -> None:
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"{argument} is of type {type(q).__name__}; it must be a QuantizedArray")
