"""What is known of a result, and the check that its arrays agree."""

import functools
import math
from typing import NamedTuple

import numpy as np

from lowprec.core.arguments import is_integer
from lowprec.core.layout import HOST, Plan, Shape, View, make_plan, move_to_end, plan_for
from lowprec.core.operations import Factor
from lowprec.core.scheme import Scheme
from lowprec.core.types import Array
from lowprec.formats import Format
from lowprec.interop import Framework, adopt, check_together, device_label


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
        return cls(format, str(dtype), axis, scale_layout, shape[axis], format._scheme.field_names)

    @classmethod
    def of_factor(cls, factor: Factor, length: int) -> "Header":
        settings = factor.dtype, factor.axis, factor.scale_layout
        return cls(Format.parse(factor.format), *settings, length, factor.scheme.field_names)

    @property
    def scheme(self) -> Scheme:
        return self.format._scheme

    def factor(self, stacked_dims: int = 0) -> Factor:
        """As an operand of a product."""
        return _factor(self.format, self.dtype, self.axis, self.scale_layout, stacked_dims)

    def along(self, axis: int, length: int) -> "Header":
        return Header(self.format, self.dtype, axis, self.scale_layout, length, self.names)

    def transposed(self) -> "Header":
        """The blocked axis is stored last, so swapping the last two changes no array."""
        return self.along(-3 - self.axis, self.length)

    def shape_for(self, data_shape: Shape) -> Shape:
        """The shape of the values, given that of the codes."""
        others = tuple(data_shape)[:-1]
        place = len(others) + 1 + self.axis
        if place < 0:
            raise ValueError(f"axis {self.axis} does not exist in data of shape {data_shape}")
        return (*others[:place], self.length, *others[place:])


@functools.lru_cache(maxsize=512)
def _factor(format: Format, dtype: str, axis: int, scale_layout: str, stacked_dims: int) -> Factor:
    return Factor(str(format), format._scheme, dtype, axis, scale_layout, stacked_dims)


class Placement(NamedTuple):
    """Where a result's arrays are, once they are known to fit their plan."""

    header: Header
    shape: Shape
    framework: Framework
    device: int
    stacked_dims: int = 0  # The rank of the tensor-wide scale, which stacking raises.

    @property
    def plan(self) -> Plan:
        header, planner = self.header, make_plan if self.framework.is_traced else plan_for
        return planner(header.scheme, self.shape, header.axis, header.scale_layout)

    @property
    def tensors(self) -> int:
        """How many tensor-wide scales there are."""
        return math.prod(move_to_end(self.shape, self.header.axis)[: self.stacked_dims])

    def transposed(self) -> "Placement":
        header, (*batch, rows, columns), framework, device, dims = self
        return Placement(header.transposed(), (*batch, columns, rows), framework, device, dims)

    def __str__(self) -> str:
        header = self.header
        stacked = f", stacked from {self.tensors} arrays" if self.stacked_dims else ""
        return (
            f"{header.format} of {header.dtype} {self.shape} along axis {header.axis} with "
            f"{header.scale_layout} scales, in {self.framework.name} on "
            f"{device_label(self.device)}{stacked}"
        )


def stacked_dims_of(header: Header, scale: Array | View, last: Array | View) -> int:
    """From a result's scale and its last field, or from their views."""
    if "global_scale" in header.names:
        return len(last.shape)
    return len(scale.shape) if header.scheme.is_per_tensor else 0


@functools.lru_cache(maxsize=4096)
def placement_of(header: Header, shape: Shape, framework: Framework, *views: View) -> Placement:
    """Check a result's arrays against its plan."""
    device, dims = views[0].device, stacked_dims_of(header, views[1], views[-1])
    placement = Placement(header, shape, framework, device, dims)
    plan = placement.plan
    fields = plan.stacked_fields(dims if dims <= plan.most_stacked_dims else 0)
    for (name, field), view in zip(fields.items(), views, strict=True):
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


def adopt_beside(value: object, argument: str, q: Placement, like: Array) -> Array:
    """An array in a result's framework and on its device, to which one from the host is copied."""
    owner, array = adopt(value, argument)
    if (device := owner.describe(array).device) != HOST:
        check_together(argument, owner, device, "q", q.framework, q.device)
    elif owner.name != q.framework.name:
        values = owner.to_numpy(array)
        array = np.array(values, values.dtype.name, order="C")
    return q.framework.beside(array, like)


def negative_axis(axis: int, shape: Shape) -> int:
    if not is_integer(axis):
        raise TypeError(f"axis is {axis!r}; it must be an integer")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis}, which is out of range for shape {tuple(shape)}")
    return int(axis) % len(shape) - len(shape)


def check_axis(axis: int, format: Format) -> None:
    if axis < -2 and format._scheme.is_square:
        raise ValueError(f"axis is {axis}, but the square blocks of {format} take only -1 or -2")
