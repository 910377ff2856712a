"""The result of quantizing."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec import dispatch, interop
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice, is_integer
from lowprec.core.elements import FloatElement
from lowprec.core.layout import FIELD_NAMES, SCALE_LAYOUTS, Plan, Shape, View, plan_for
from lowprec.core.operations import RearrangeScales
from lowprec.dispatch.caching import constant, name_of
from lowprec.formats import Format, as_format
from lowprec.interop import Framework, device_label


class Header(NamedTuple):
    """What is known of a result apart from its arrays. It holds for any leading dimensions."""

    format: Format
    dtype: str
    axis: int
    scale_layout: str
    length: int  # Of the blocked axis.
    names: tuple[str, ...]  # The fields that the format has.

    @classmethod
    def of(cls, format: Format, dtype: str, shape: Shape, axis: int, scale_layout: str) -> "Header":
        return cls(format, dtype, axis, scale_layout, shape[axis], field_names(format))

    def settings(self) -> tuple[str, str, int, str]:
        """All but the length, as plain values."""
        return name_of(self.format), self.dtype, self.axis, self.scale_layout

    def shape_for(self, data_shape: Shape) -> Shape:
        """The shape of the values, given that of the codes."""
        others = tuple(data_shape)[:-1]
        place = len(others) + 1 + self.axis
        if place < 0:
            raise ValueError(f"axis {self.axis} does not exist in data of shape {data_shape}")
        return (*others[:place], self.length, *others[place:])


@constant
def field_names(format: Format | str) -> tuple[str, ...]:
    return as_format(format)._scheme.field_names


class Placement(NamedTuple):
    """Where a result's arrays are, once they are known to fit their plan."""

    header: Header
    shape: Shape
    framework: Framework
    device: int
    stacked_dims: int = 0  # The rank of the tensor-wide scale, which stacking raises.

    @property
    def plan(self) -> Plan:
        header = self.header
        return plan_for(header.format._scheme, self.shape, header.axis, header.scale_layout)

    @property
    def tensors(self) -> int:
        """How many tensor-wide scales there are."""
        return math.prod(self.plan.data.shape[: self.stacked_dims]) if self.stacked_dims else 1

    def __str__(self) -> str:
        header = self.header
        stacked = f", stacked from {self.tensors} results" if self.stacked_dims else ""
        return (
            f"{header.format} of {header.dtype} {self.shape} along axis {header.axis} with "
            f"{header.scale_layout} scales, in {self.framework.name} on "
            f"{device_label(self.device)}{stacked}"
        )


def _stacked_dims(header: Header, scale: Any, last: Any) -> int:
    """From a result's scale and its last field, or from their views."""
    if "global_scale" in header.names:
        return len(last.shape)
    return len(scale.shape) if _is_per_tensor(header.format) else 0


@constant
def _is_per_tensor(format: Format | str) -> bool:
    return as_format(format)._scheme.is_per_tensor


@functools.lru_cache(maxsize=4096)
def placement_of(header: Header, shape: Shape, framework: Framework, *views: View) -> Placement:
    """Check a result's arrays against its plan."""
    device, dims = views[0].device, _stacked_dims(header, views[1], views[-1])
    placement = Placement(header, shape, framework, device, dims)
    plan = placement.plan
    most_dims = len(shape) - (2 if plan.scheme.is_square else 1)
    fields = plan.stacked_fields(dims if dims <= most_dims else 0)
    for (name, field), view in zip(fields.items(), views, strict=True):
        if view.device != device and framework.mutable:
            raise _apart(name, framework, view, framework, device)
        if (view.shape, view.dtype) != field:
            is_mapped = not framework.mutable and view.shape != field.shape
            field = plan.fields[name]
            raise ValueError(
                f"{name} is {view.dtype} {tuple(view.shape)}, but {header.format} of shape {shape} "
                f"along axis {header.axis} with {header.scale_layout} scales needs {field.dtype} "
                f"{field.shape}"
                + (". If it is a stack of vectors, use it inside vmap" if is_mapped else "")
            )
        if not view.is_contiguous:
            raise ValueError(f"{name} is not C-contiguous; pass a contiguous copy")
    return placement


def _apart(name: str, owner: Framework, view: View, framework: Framework, device: int) -> Exception:
    return ValueError(
        f"{name} is in {owner.name} on {device_label(view.device)}, but data is in "
        f"{framework.name} on {device_label(device)}; they must be together"
    )


def negative_axis(axis: Any, shape: Shape) -> int:
    if not is_integer(axis):
        raise TypeError(f"axis is {axis!r}; it must be an integer")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis}, which is out of range for shape {tuple(shape)}")
    return int(axis) % len(shape) - len(shape)


def check_axis(axis: int, format: Format) -> None:
    if axis < -2 and format._scheme.is_square:
        raise ValueError(f"axis is {axis}, but the square blocks of {format} take only -1 or -2")


@constant
def _changing_layout(format: Format | str, axis: int, *layouts: str) -> RearrangeScales | None:
    scheme, (old, new) = as_format(format)._scheme, layouts
    is_needed = scheme.has_gemm_layout and old != new
    return RearrangeScales(scheme, (axis, axis), (old, new)) if is_needed else None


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
        check_axis(axis := negative_axis(axis, shape), format)
        header = Header.of(format, dtypes.float_name(dtype), shape, axis, scale_layout)
        given = dict(zip(FIELD_NAMES, (data, scale, offset, global_scale), strict=True))
        for name, array in given.items():
            if (array is None) == (name in header.names):
                raise ValueError(f"{format} {'needs' if array is None else 'has no'} {name}")
        self._header, self._placement = header, None
        self._arrays = [interop.adopt(given[name], name)[1] for name in header.names]
        if self._placed(shape).shape != shape:
            raise ValueError(f"data has shape {tuple(data.shape)}, which does not fit {shape}")

    @staticmethod
    def _wrap(
        header: Header, arrays: Sequence[Any], placement: Placement | None = None
    ) -> "QuantizedArray":
        """Without a placement, the arrays are checked when they are first used."""
        self = object.__new__(QuantizedArray)
        self._header, self._arrays, self._placement = header, arrays, placement
        return self

    def _placed(self, shape: Shape | None = None) -> Placement:
        header, arrays = self._header, self._arrays
        framework, data = interop.adopt(arrays[0], "data")
        if framework.is_traced:  # The operator checks the arrays, when it sees the real ones.
            device, dims = (
                framework.describe(data).device,
                _stacked_dims(header, arrays[1], arrays[-1]),
            )
            return Placement(header, self.shape, framework, device, dims)
        if self._placement is None:
            views: list[View] = []
            for name, array in zip(header.names, arrays, strict=True):
                owner, array = interop.adopt(array, name)
                views.append(owner.describe(array))
                if owner is not framework:
                    raise _apart(name, owner, views[-1], framework, views[0].device)
                if not getattr(array.dtype, "isnative", True):
                    raise ValueError(f"{name} is not in native byte order; pass a contiguous copy")
            self._placement = placement_of(header, shape or self.shape, framework, *views)
        return self._placement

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
        return self._header.shape_for(self.data.shape)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self._arrays)

    def dequantize(self, dtype: Any = None, *, out: Any = None) -> Any:
        """The values, in the input's framework, device and shape, and by default its dtype."""
        import lowprec

        return lowprec.dequantize(self, dtype, out=out)

    def with_scale_layout(self, layout: str) -> "QuantizedArray":
        """The same result with "compact" or "gemm" scales. It shares `data` with this one."""
        check_choice("layout", layout, SCALE_LAYOUTS)
        _, shape, framework, device, _ = self._placed()
        data, scale, *rest = self._arrays
        operation = _changing_layout(self.format, self.axis, self.scale_layout, layout)
        if operation is not None:
            (scale,) = dispatch.run(framework, device, operation, shape, scale)
        header = Header.of(self.format, self.dtype, shape, self.axis, layout)
        return QuantizedArray._wrap(header, [data, scale, *rest])

    def to(self, framework: str, device: Any = None) -> "QuantizedArray":
        """This result in "numpy", "cupy", "torch" or "jax", sharing memory where it can.

        `device` is "cpu", "cuda", "cuda:N", a GPU's index or a framework's device object.
        """
        arrays = [interop.convert(array, framework, device) for array in self._arrays]
        return self._wrap(self._header, arrays)

    def typed(self) -> tuple[Any, Any]:
        """`(data, scale)` viewed as the framework's own float8 or packed float4 dtypes."""
        framework, scheme = self._placed().framework, self.format._scheme
        element, scale_dtype = scheme.element, scheme.scale_dtype
        data_dtype = "int8" if element.bits == 8 else None
        if isinstance(element, FloatElement):
            data_dtype = element.packed_dtype
        if data_dtype is None:
            raise TypeError(f"no framework has a dtype for packed {self.format}; use .data")
        try:
            data, scale = framework.reinterpret(self.data, data_dtype), self.scale
            if scale_dtype != scheme.scale_storage:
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
