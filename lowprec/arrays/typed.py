"""Between fields as they are stored and as the frameworks' own low-precision dtypes hold them."""

from typing import Any

from lowprec import interop
from lowprec.arrays.fields import Blocks
from lowprec.arrays.placement import Header, Placement
from lowprec.core.elements import FloatElement, IntElement
from lowprec.core.layout import Shape, most_stacked_dims, move_to_end
from lowprec.dispatch.caching import constant
from lowprec.formats import Format, as_format


@constant
def _typed_dtype(format: Format | str, name: str) -> str | None:
    """What a field's bytes mean, if that is not the dtype that it is stored in."""
    scheme = as_format(format)._scheme
    if name == "data" and isinstance(scheme.element, FloatElement):
        return scheme.element.packed_dtype
    is_disguised = name == "scale" and scheme.scale_dtype != scheme.scale_storage
    return scheme.scale_dtype if is_disguised else None


@constant
def _is_int8(format: Format | str) -> bool:
    return as_format(format)._scheme.element == IntElement(8)


def as_typed(q: Placement, data: Any, scale: Any) -> tuple[Any, Any]:
    format = q.header.format
    data_dtype, scale_dtype = _typed_dtype(format, "data"), _typed_dtype(format, "scale")
    if data_dtype is None and not _is_int8(format):
        raise TypeError(f"no framework has a dtype for the codes of {format}; use .data")
    try:
        data = q.framework.reinterpret(data, data_dtype or "int8")
        return data, q.framework.reinterpret(scale, scale_dtype) if scale_dtype else scale
    except TypeError as error:
        raise TypeError(f"{error}; use .data and .scale, or .to('torch').typed()") from None


def as_stored(name: str, array: Any, header: Header, shape: Shape) -> Any:
    """A field that may be typed, or a tensor-wide scale of shape `(1,)`, as a result holds it."""
    framework, array = interop.adopt(array, name)
    if framework.describe(array).dtype == _typed_dtype(header.format, name):
        return framework.reinterpret(array, "uint8")
    blocks = Blocks.of(header.format)
    if name == blocks.tensor_wide_field and tuple(array.shape) == (1,):
        may_be_stacked = most_stacked_dims(len(shape), blocks.rows > 1) > 0
        if not (may_be_stacked and move_to_end(shape, header.axis)[0] == 1):  # A stack of one.
            return array.reshape(())
    return array
