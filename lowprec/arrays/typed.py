"""Between fields as they are stored and as the frameworks' own low-precision dtypes hold them."""

from lowprec import interop
from lowprec.arrays.placement import Header, Placement
from lowprec.core.elements import FloatElement, IntElement
from lowprec.core.layout import Shape, most_stacked_dims, move_to_end
from lowprec.core.scheme import Scheme
from lowprec.core.types import ArrayT


def _typed_dtype(scheme: Scheme, name: str) -> str | None:
    """What a field's bytes mean, if that is not the dtype that it is stored in."""
    if name == "data" and isinstance(scheme.element, FloatElement):
        return scheme.element.packed_dtype
    is_disguised = name == "scale" and scheme.scale_dtype != scheme.scale_storage
    return scheme.scale_dtype if is_disguised else None


def as_typed(q: Placement, data: ArrayT, scale: ArrayT) -> tuple[ArrayT, ArrayT]:
    scheme = q.header.scheme
    data_dtype, scale_dtype = _typed_dtype(scheme, "data"), _typed_dtype(scheme, "scale")
    if data_dtype is None and scheme.element != IntElement(8):
        raise TypeError(f"no framework has a dtype for the codes of {q.header.format}; use .data")
    try:
        data = q.framework.reinterpret(data, data_dtype or "int8")
        return data, q.framework.reinterpret(scale, scale_dtype) if scale_dtype else scale
    except TypeError as error:
        raise TypeError(f"{error}; use .data and .scale, or .to('torch').typed()") from None


def as_stored(name: str, array: ArrayT, header: Header, shape: Shape) -> ArrayT:
    """A field that may be typed, or a tensor-wide scale of shape `(1,)`, as a result holds it."""
    (framework, array), scheme = interop.adopt(array, name), header.scheme
    if framework.describe(array).dtype == _typed_dtype(scheme, name):
        return framework.reinterpret(array, "uint8")
    if name == scheme.tensor_wide_field and tuple(array.shape) == (1,):
        may_be_stacked = most_stacked_dims(len(shape), scheme.is_square) > 0
        if not (may_be_stacked and move_to_end(shape, header.axis)[0] == 1):  # A stack of one.
            return array.reshape(())
    return array
