"""Options that are whole arrays beside x: `scale`, `offset`, `importance` and stacked amaxes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lowprec import interop
from lowprec.arrays.fields import Blocks
from lowprec.arrays.placement import negative_axis
from lowprec.core import dtypes
from lowprec.core.layout import Shape, View, move_to_end
from lowprec.dispatch.caching import constant, format_of, name_of
from lowprec.formats import Format, as_format
from lowprec.interop import Framework, device_label


class Expected(NamedTuple):
    shape: Shape
    dtypes: Sequence[str]
    wording: str = ""  # For an error to give before the shape, in place of the dtypes.


def read(value: Any, argument: str, expected: Expected, framework: Framework, device: int) -> Any:
    """A contiguous array of this framework on this device."""
    return framework.contiguous(checked(value, argument, expected, framework, device)[0])


def checked(
    value: Any,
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
    if owner.name != framework.name or (where != device and framework.mutable):
        raise ValueError(
            f"{argument} is in {owner.name} on {device_label(where)}; it must be in "
            f"{framework.name} on {device_label(device)} with {beside}"
        )
    return array, view


def _stored_shape(argument: str, x: View, axes: tuple[int, ...]) -> Shape:
    if len(axes) > 1:
        raise ValueError(
            f"{argument} belongs to one axis, so it cannot serve both directions; call quantize "
            "for each"
        )
    return move_to_end(tuple(x.shape), negative_axis(axes[0], x.shape))


def read_importance(value: Any, framework: Framework, x: View, axes: tuple[int, ...]) -> Any:
    expected = Expected(_stored_shape("importance", x, axes)[-1:], dtypes.FLOATS)
    return read(value, "importance", expected, framework, x.device)


@constant
def _field_dtypes(format: Format | str) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """For `scale` and any `offset`: the dtype that it is stored in, then any that it means."""
    scheme = as_format(format)._scheme
    scale = "scale", tuple(dict.fromkeys((scheme.scale_storage, scheme.scale_dtype)))
    return (scale, ("offset", ("float32",)))[: 1 + scheme.has_offset]


def read_fields(
    fields: dict[str, Any],
    format: Format | str,
    framework: Framework,
    x: View,
    axes: tuple[int, ...],
    batch_dims: int,
) -> dict[str, Any]:
    """The operands for `scale=` and `offset=`."""
    format = format_of(format)
    blocks, wanted = Blocks.of(format), dict(_field_dtypes(format))
    for name, value in fields.items():
        if (value is None) == (name in wanted):
            raise ValueError(
                f"{name} is {'missing' if value is None else 'given'}, but {name_of(format)} takes "
                f"{'scale and offset together' if len(wanted) > 1 else 'only a scale'}"
            )
    if blocks.tensor_wide_field == "scale":
        shape = tuple(x.shape)[: max(batch_dims, 0)]
    else:
        shape = blocks.scale_shape(_stored_shape("scale", x, axes))
    operands = {}
    for name, own in wanted.items():
        array = read(fields[name], name, Expected(shape, own), framework, x.device)
        operands[f"given_{name}"] = framework.reinterpret(array, own[0]) if own[1:] else array
    return operands
