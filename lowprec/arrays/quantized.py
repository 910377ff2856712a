"""The result of quantizing."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import lowprec  # For the methods that stand for its functions, once it has them.
from lowprec import interop
from lowprec.arrays import indexing, reshaping, typed
from lowprec.arrays.derived import Derived, relaid
from lowprec.arrays.placement import (
    Header,
    Placement,
    apart,
    check_axis,
    field_names,
    negative_axis,
    placement_of,
    stacked_dims_of,
)
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice, is_integer, read_shape
from lowprec.core.layout import FIELD_NAMES, HOST, SCALE_LAYOUTS, Shape, View
from lowprec.dispatch.caching import format_of
from lowprec.formats import Format
from lowprec.interop import is_compiling


class QuantizedArray:
    """Codes and scales: `x ≈ decode(data) · (decode(scale) · global_scale) + offset`.

    Storage has the blocked axis last. It is immutable and compares by identity. The constructor
    wraps existing C-contiguous arrays without copying them; `shape` and `dtype` are those of x.
    """

    __slots__ = ("__weakref__", "_arrays", "_header", "_is_writable", "_placement", "_transpose")
    __array_priority__ = 1000  # So that NumPy's and CuPy's `@` give way to `__rmatmul__`.
    __contains__ = None  # Or `in` would compare a value with each row.
    _arrays: Sequence[Any]
    _header: Header
    _is_writable: bool  # False where `out=` would miss the result that it came from, or spoil it.
    _placement: Placement | None
    _transpose: "QuantizedArray | None"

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
        format = format_of(format)
        check_choice("scale_layout", scale_layout, SCALE_LAYOUTS)
        shape = read_shape(shape)
        check_axis(axis := negative_axis(axis, shape), format)
        header = Header.of(format, dtypes.float_name(dtype), shape, axis, scale_layout)
        given = dict(zip(FIELD_NAMES, (data, scale, offset, global_scale), strict=True))
        for name, array in given.items():
            if (array is None) == (name in header.names):
                raise ValueError(f"{format} {'needs' if array is None else 'has no'} {name}")
        self._header, self._placement, self._transpose, self._is_writable = header, None, None, True
        self._arrays = [typed.as_stored(name, given[name], header, shape) for name in header.names]
        if self._placed(shape).shape != shape:
            raise ValueError(f"data has shape {tuple(data.shape)}, which does not fit {shape}")

    @staticmethod
    def _wrap(
        header: Header, arrays: Sequence[Any], placement: Placement | None = None
    ) -> "QuantizedArray":
        """Without a placement, the arrays are checked when they are first used."""
        self = object.__new__(QuantizedArray)
        self._header, self._arrays, self._placement = header, arrays, placement
        self._transpose, self._is_writable = None, True
        return self

    def _derive(self, derived: Derived, placement: Placement | None = None) -> "QuantizedArray":
        result = QuantizedArray._wrap(derived.header, derived.arrays, placement)
        result._is_writable = self._is_writable and derived.is_view
        return result

    def _placed(self, shape: Shape | None = None) -> Placement:
        known = None if is_compiling() else self._placement
        if known is not None and known.framework.current() is known.framework:
            return known
        header, arrays = self._header, self._arrays
        framework, data = interop.adopt(arrays[0], "data")
        if framework.is_traced:  # The operator checks the arrays, when it sees the real ones.
            device, dims = (
                framework.describe(data).device,
                stacked_dims_of(header, arrays[1], arrays[-1]),
            )
            return Placement(header, self.shape, framework, device, dims)
        if self._placement is None:
            views: list[View] = []
            for name, array in zip(header.names, arrays, strict=True):
                owner, array = interop.adopt(array, name)
                views.append(owner.describe(array))
                if owner is not framework:
                    raise apart(name, owner, views[-1], framework, views[0].device)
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
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def device(self) -> Any:
        """That of its arrays, as their framework gives it."""
        return "cpu" if isinstance(self.data, np.ndarray) else self.data.device

    @property
    def nbytes(self) -> int:
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self._arrays)

    @property
    def T(self) -> "QuantizedArray":
        """The transpose of a matrix, over the same arrays."""
        if self._arrays[0].ndim != 2:
            raise ValueError(f"T is for matrices, but the shape is {self.shape}; see mT")
        return self.mT

    @property
    def mT(self) -> "QuantizedArray":
        """The last two axes swapped, over the same arrays. It is kept, for `x @ q.T` in a loop."""
        if not is_compiling() and self._transpose is not None:
            return self._transpose
        if self.ndim < 2 or self.axis < -2:
            raise ValueError(
                f"the shape is {self.shape} and the axis {self.axis}; a transpose copies nothing, "
                "so it needs two axes, with blocks along one of the last two"
            )
        placement = self._placed().transposed()
        derived = Derived(placement.header, self._arrays, True)
        if placement.framework.is_traced:
            return self._derive(derived)
        self._transpose = self._derive(derived, placement)
        return self._transpose

    def reshape(self, *shape: Any) -> "QuantizedArray":
        """The same values in another shape, which must cut no block. One size may be -1."""
        return self._derive(reshaping.reshaped(self._placed(), self._arrays, shape))

    def __getitem__(self, key: Any) -> "QuantizedArray":
        """A part, by integers, unit-step slices and `...`, which must cut no block or byte."""
        return self._derive(indexing.part(self._placed(), self._arrays, key))

    def __matmul__(self, other: Any) -> Any:
        return lowprec.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return lowprec.matmul(other, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """A tensor's `@` would take 12 µs to give way to `__rmatmul__`, and break a graph."""
        name = getattr(function, "__name__", None)
        if name not in ("matmul", "__matmul__", "__rmatmul__") or len(args) != 2:
            raise TypeError(
                f"PyTorch's {name} takes no QuantizedArray. To multiply, write x @ q.T or call "
                "lowprec.matmul; for anything else, use q.dequantize()"
            )
        if is_compiling():
            import lowprec.torch.bridge.dynamo as dynamo

            dynamo.mend_reflected_matmul()
        a, b = args[::-1] if name == "__rmatmul__" else args
        return lowprec.matmul(a, b, **kwargs) if kwargs else lowprec.matmul(a, b)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["QuantizedArray"]:
        return (self[index] for index in range(self.shape[0]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("copy is False, but the values of a result must be computed")
        if self._placed().device != HOST:
            raise TypeError("the result is on a GPU; copy it with q.to('numpy') first")
        name = None if dtype is None else np.dtype(dtype).name
        values = self.to("numpy").dequantize(name if name in dtypes.FLOATS else None)
        return np.asarray(values, dtype)

    def dequantize(self, dtype: Any = None, *, out: Any = None) -> Any:
        """The values, in the input's framework, device and shape, and by default its dtype."""
        return lowprec.dequantize(self, dtype, out=out)

    def with_scale_layout(self, layout: str) -> "QuantizedArray":
        """The same result with "compact" or "gemm" scales. It shares `data` with this one."""
        check_choice("layout", layout, SCALE_LAYOUTS)
        placement = self._placed()
        header = Header.of(self.format, self.dtype, placement.shape, self.axis, layout)
        arrays = relaid(placement, self._arrays, self.scale_layout, layout)
        return self._derive(Derived(header, arrays, True))

    def to(self, framework: Any, device: Any = None) -> "QuantizedArray":
        """This result in "numpy", "cupy", "torch" or "jax", sharing memory where it can.

        `device` is "cpu", "cuda", "cuda:N", a GPU's index or a framework's device object. Given
        alone, as in `q.to("cuda")`, it moves the result within its framework.
        """
        if device is None and interop.is_device(framework):
            framework, device = interop.adopt(self.data)[0].name, framework
        arrays = [interop.convert(array, framework, device) for array in self._arrays]
        return self._derive(Derived(self._header, arrays, True))

    def typed(self) -> tuple[Any, Any]:
        """`(data, scale)` viewed as the framework's own float8 or packed float4 dtypes."""
        return typed.as_typed(self._placed(), self.data, self.scale)

    def __copy__(self) -> "QuantizedArray":
        return self._derive(Derived(self._header, self._arrays, True))

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (*self._header.settings(), self._header.length, list(self._arrays))

    def __repr__(self) -> str:
        shape = self.shape if hasattr(self.data, "shape") else "?"
        return (
            f"QuantizedArray(format='{self.format}', shape={shape}, dtype='{self.dtype}', "
            f"axis={self.axis}, scale_layout='{self.scale_layout}')"
        )


def unpickle(
    name: str, dtype: str, axis: int, scale_layout: str, length: int, arrays: list[Any]
) -> QuantizedArray:
    """Pickles name this. It takes plain values, so it is all that `weights_only` has to trust."""
    format, names = Format.parse(name), field_names(name)
    check_choice("scale_layout", scale_layout, SCALE_LAYOUTS)
    if not (is_integer(axis) and is_integer(length) and axis < 0 <= length):
        raise ValueError(f"a pickled result has axis {axis!r} of length {length!r}")
    check_axis(axis, format)
    header = Header(format, dtypes.float_name(dtype), axis, scale_layout, length, names)
    return QuantizedArray._wrap(header, arrays)


def check_quantized(q: object, argument: str = "q") -> None:
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"{argument} is of type {type(q).__name__}; it must be a QuantizedArray")
