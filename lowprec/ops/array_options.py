"""Options that are whole arrays beside x: `scale`, `offset`, `importance` and stacked amaxes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec import interop
from lowprec.arrays.placement import negative_axis
from lowprec.core import dtypes
from lowprec.core.layout import Shape, View, make_plan, move_to_end
from lowprec.core.types import Array
from lowprec.formats import Format, as_format
from lowprec.interop import Framework, check_together


class Expected(NamedTuple):
    shape: Shape
    dtypes: Sequence[str]
    wording: str = ""  # For an error to give before the shape, in place of the dtypes.


def read(
    value: object, argument: str, expected: Expected, framework: Framework, device: int
) -> Array:
    """A contiguous array of this framework on this device."""
    return framework.contiguous(checked(value, argument, expected, framework, device)[0])


def checked(
    value: object,
    argument: str,
    expected: Expected,
    framework: Framework,
    device: int,
    beside: str = "x",
) -> tuple[Any, View]:
    """The same with any strides, and its view."""
    owner, array = interop.adopt(value, argument)
    dtype, shape, _, where = view = owner.describe(array)
    if tuple(shape) != expected.shape or dtype not in expected.dtypes:
        wording = expected.wording or f"it must be {' or '.join(expected.dtypes)}"
        raise ValueError(f"{argument} is {dtype} {tuple(shape)}; {wording} {expected.shape}")
    check_together(argument, owner, where, beside, framework, device)
    return array, view


def _stored_shape(argument: str, x: View, axes: tuple[int, ...]) -> Shape:
    if len(axes) > 1:
        raise ValueError(
            f"{argument} belongs to one axis, so it cannot serve both directions; call quantize "
            "for each"
        )
    return move_to_end(tuple(x.shape), negative_axis(axes[0], x.shape))


def read_importance(value: object, framework: Framework, x: View, axes: tuple[int, ...]) -> Array:
    expected = Expected(_stored_shape("importance", x, axes)[-1:], dtypes.FLOATS)
    return read(value, "importance", expected, framework, x.device)


def read_fields(
    fields: dict[str, Array | None],
    format: Format | str,
    framework: Framework,
    x: View,
    axes: tuple[int, ...],
    batch_dims: int,
) -> dict[str, Array]:
    """The operands for `scale=` and `offset=`."""
    format = as_format(format)
    scheme = format._scheme
    # For each, the dtype that it is stored in, and then any that it means.
    wanted = {"scale": tuple(dict.fromkeys((scheme.scale_storage, scheme.scale_dtype)))}
    wanted |= {"offset": ("float32",)} if scheme.has_offset else {}
    for name, value in fields.items():
        if (value is None) == (name in wanted):
            raise ValueError(
                f"{name} is {'missing' if value is None else 'given'}, but {format} takes "
                f"{'scale and offset together' if len(wanted) > 1 else 'only a scale'}"
            )
    if scheme.is_per_tensor:
        shape = tuple(x.shape)[: max(batch_dims, 0)]
    else:
        shape = make_plan(scheme, _stored_shape("scale", x, axes), -1, "compact").scale.shape
    operands = {}
    for name, own in wanted.items():
        array = read(fields[name], name, Expected(shape, own), framework, x.device)
        operands[f"given_{name}"] = framework.reinterpret(array, own[0]) if own[1:] else array
    return operands
