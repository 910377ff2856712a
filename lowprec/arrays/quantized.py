"""The result of quantizing."""

import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, Generic, Self, TypeAlias, cast

import numpy as np

import lowprec  # For the methods that stand for its functions, once it has them.
from lowprec import interop
from lowprec.arrays import indexing, keys, reshaping, typed
from lowprec.arrays.derived import Derived, converted, rebuilt, relaid
from lowprec.arrays.parts import Part, named_part
from lowprec.arrays.placement import (
    Header,
    Placement,
    check_axis,
    negative_axis,
    placement_of,
    stacked_dims_of,
)
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice, is_integer, read_shape
from lowprec.core.layout import FIELD_NAMES, HOST, SCALE_LAYOUTS, Shape, View
from lowprec.core.types import Array, ArrayT, DTypeLike
from lowprec.formats import Format, as_format
from lowprec.interop import check_together, in_graph, outside_graph

_Index = int | slice | EllipsisType | None | Array | Sequence[Any]
Values: TypeAlias = "Array | QuantizedArray | float | Sequence[Any]"


class _OnClass:
    """A method that only its class shows. NumPy looks there for `__array_ufunc__`, whereas CuPy's
    `@` looks on the instance, and would then take a slow way through NumPy to `__rmatmul__`.
    """

    def __init__(self, function: Any) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None:
            raise AttributeError(self._function.__name__)
        return self._function


class At(Generic[ArrayT]):
    """`q.at`, and `q.at[index]`."""

    def __init__(self, q: "QuantizedArray[ArrayT]", key: object = ...) -> None:
        self._q, self._key = q, key

    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> "At[ArrayT]":
        return At(self._q, key)

    def set(self, x: Values) -> "QuantizedArray[ArrayT]":
        """A new result, with x quantized or copied into that part."""
        return lowprec.ops.writing.updated(self._q, self._key, x)


class QuantizedArray(Generic[ArrayT]):
    """A quantized array: `x ≈ decode(data) · (decode(scale) · global_scale) + offset`.

    Those four *fields* are C-contiguous arrays, with the blocked axis stored last. The attributes
    cannot be replaced, but the values can be written. It compares by identity, is always truthy,
    and has `len`, iteration, and `@` as `lowprec.matmul`. It is a JAX pytree, and can be pickled.
    One that holds PyTorch tensors opens with `torch.load` under `weights_only`, once `lowprec` is
    imported.

    Indexing, transposing and reshaping never round again. What a format cannot hold is a
    `ValueError` that gives the reason.

    The constructor wraps your own buffers. It checks each field's shape and dtype, and copies
    nothing. It also takes what `typed` returns, and a tensor-wide scale of shape `(1,)`. `shape`
    and `dtype` are those of x.

    NumPy's and CuPy's functions return plain values:

    - `np.matmul`, `np.dot` and `cupy.dot(q, x)` dequantize no more than `lowprec.matmul` does.
      Dtypes promote as in NumPy, except that `np.matmul(x, q)` is `x @ q`, and so has the dtype of
      a float x.
    - `np.take` and `cupy.take` dequantize the rows or blocks that hold the values. Along an axis
      that blocks run along, CuPy's waits for the indices.
    - `np.shape`, `np.ndim` and `np.size` dequantize nothing. These and the functions above also
      take CuPy's fields. `cupy.matmul` and the second operand of `cupy.dot` take only CuPy's own
      arrays, so write `x @ q`.
    - `np.asarray` and all other NumPy functions dequantize everything, and raise `TypeError` on a
      GPU. That includes `np.save`, so keep codes with `lowprec.save`. A function that would write
      to a quantized array, such as `np.copyto`, raises `TypeError`.

    Of PyTorch's functions, only `torch.matmul` takes a quantized array.
    """

    __slots__ = ("__weakref__", "_arrays", "_header", "_is_writable", "_placement", "_transpose")
    __array_priority__ = 1000  # So that CuPy's `@` gives way to `__rmatmul__`.
    __contains__ = None  # Or `in` would compare a value with each row.
    _arrays: Sequence[ArrayT]
    _header: Header
    _is_writable: bool  # False where a write would miss the result that it came from, or spoil it.
    _placement: Placement | None
    _transpose: Self | None

    def __init__(
        self,
        *,
        data: ArrayT,
        scale: Array,
        format: Format | str,
        shape: Sequence[int],
        dtype: DTypeLike,
        offset: Array | None = None,
        global_scale: Array | None = None,
        axis: int = -1,
        scale_layout: str = "compact",
    ) -> None:
        fields = data, scale, offset, global_scale
        q = _checked(fields, shape, format=format, dtype=dtype, axis=axis, layout=scale_layout)
        self._header, self._arrays, self._placement = q._header, q._arrays, q._placement
        self._transpose, self._is_writable = None, True

    @staticmethod
    def _wrap(
        header: Header, arrays: Sequence[Array], placement: Placement | None = None
    ) -> "QuantizedArray":
        """Without a placement, the arrays are checked when they are first used."""
        self = object.__new__(QuantizedArray)
        self._header, self._arrays, self._placement = header, arrays, placement
        self._transpose, self._is_writable = None, True
        return self

    def _derive(self, derived: Derived, placement: Placement | None = None) -> Self:
        result: Any = QuantizedArray._wrap(derived.header, derived.arrays, placement)
        result._is_writable = derived.is_new or (self._is_writable and derived.is_view)
        return result

    def _placed(self, shape: Shape | None = None) -> Placement:
        """Where its arrays are. They are checked against the plan once, and `shape` if given."""
        known = self._placement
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
                check_together(name, owner, views[-1].device, "data", framework, views[0].device)
                if not getattr(array.dtype, "isnative", True):
                    raise ValueError(f"{name} is not in native byte order; pass a contiguous copy")
            self._placement = placement_of(header, shape or self.shape, framework, *views)
        return self._placement

    @property
    def _views(self) -> Sequence[ArrayT]:
        """Its arrays with no copy, which only a `Prefix` has otherwise. They may be strided."""
        return self._arrays

    def _field(self, name: str) -> Any:
        names = self._header.names
        return self._arrays[names.index(name)] if name in names else None

    @property
    def data(self) -> ArrayT:
        """The packed codes: int8 for 8-bit integers and MXINT8, and otherwise uint8."""
        return self._arrays[0]

    @property
    def scale(self) -> ArrayT:
        """The scale of each block, row or tensor."""
        return self._arrays[1]

    @property
    def offset(self) -> ArrayT | Any:
        """The float32 offsets of asymmetric integers, shaped as `scale`, or None."""
        return self._field("offset")

    @property
    def global_scale(self) -> ArrayT | Any:
        """NVFP4's float32 tensor-wide scale, or None."""
        return self._field("global_scale")

    @property
    def format(self) -> Format:
        """The `Format`."""
        return self._header.format

    @property
    def dtype(self) -> str:
        """The name of x's dtype: a `str` subclass that also equals NumPy's dtype of that name."""
        return dtypes.NAMES[self._header.dtype]

    @property
    def axis(self) -> int:
        """The blocked axis, as a negative number."""
        return self._header.axis

    @property
    def scale_layout(self) -> str:
        """The layout of `scale`: "compact" or "gemm"."""
        return self._header.scale_layout

    @property
    def shape(self) -> Shape:
        """The shape of x."""
        return self._header.shape_for(self.data.shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.data.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def device(self) -> Any:
        """The device of the fields, as their framework gives it."""
        return getattr(self.data, "device", "cpu")

    @property
    def nbytes(self) -> int:
        """The size of all the fields, in bytes."""
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self._arrays)

    @property
    @in_graph
    def T(self) -> Self:
        """The transpose of a matrix. It copies nothing: the blocked axis -1 becomes -2."""
        if self._arrays[0].ndim != 2:
            raise ValueError(f"T is for matrices, but the shape is {self.shape}; see mT")
        return self._transpose if self._transpose is not None else self.mT

    @property
    @in_graph
    def mT(self) -> Self:
        """The last two axes swapped, with no copy. Blocks must run along one of them.

        It is cached, which makes `x @ q.T` cheap in a loop.
        """
        if self._transpose is not None:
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

    @in_graph
    def transpose(self, *axes: int | Sequence[int] | None) -> Self:
        """Return the array with its axes in this order, or reversed.

        Moving only the blocked axis copies nothing. Square blocks cannot leave the last two axes.
        """
        order: Any = axes[0] if len(axes) == 1 and not is_integer(axes[0]) else axes or None
        placement, reverse = self._placed(), range(self.ndim)[::-1]
        key = keys.permuting(reverse if order is None else order, placement.shape)
        with placement.framework.selecting(placement.device):
            return self._take(Part(placement, key))

    @in_graph
    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """Return the array with two axes exchanged, as `transpose` would."""
        a, b = negative_axis(axis1, self.shape), negative_axis(axis2, self.shape)
        order = list(range(self.ndim))
        order[a], order[b] = order[b], order[a]
        return self.transpose(order)

    @in_graph
    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """Return the same values in another shape. One size may be -1.

        Every block must stay whole and along one axis. A row cannot be split from its row scale, or
        mix tensor-wide scales. Merging the tensors of a stack repeats their tensor-wide scales.
        """
        return self._derive(reshaping.reshaped(self._placed(), self._arrays, shape))

    @in_graph
    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> Self:
        """`q[index]`: return a part, as a quantized array. Row and tensor-wide scales are kept.

        - Integers, slices and `...` must not cut any other block, a rotated run or a byte; the
          error names the nearest good cut. An integer cannot index either axis of square blocks, or
          the blocked axis, except that of unrotated 8-bit codes in a per-tensor format.
        - Integer arrays, lists and steps work on any axis that blocks do not run along. Unrotated
          8-bit codes with a scale for each row or tensor take them on the blocked axis too. A mask
          is refused: pass what `nonzero` gives.
        - None adds an axis, but not within or after the axes of square blocks.

        Index arrays stay on their device, so they may be traced, and a CUDA graph replays with
        other indices. A list or a host array is copied to the device first. The dimensions that
        they give are placed as the framework places them. An entry out of range never reaches
        outside an array: NumPy and PyTorch raise `IndexError` (on a GPU, PyTorch fails an
        assertion), CuPy wraps around, and JAX clamps a read and skips a write. A Python integer out
        of range is always an `IndexError`.

        The part shares every field with its source if they all stay contiguous, and otherwise
        copies them all, as when a matrix with "gemm" scales is cut.

        The exception is the filled part of a cache, as in `cache[layer, :batch, :, :t]`: the first
        rows of each matrix, along whichever of the last two axes is not blocked, with the axes
        before them contiguous. That is a read-only view which sees later writes, and `matmul` reads
        only those rows, with gradients and under `torch.compile`, where t may be symbolic. A CUDA
        graph replays one t. Any other use, such as `dequantize` or `data`, copies the rows at that
        moment. So does a product in JAX, with `offsets` or with "gemm" scales, or one where the
        part is `a` and `b` is quantized or a single matrix.
        """
        placement = self._placed()
        with placement.framework.selecting(placement.device):
            return self._take(*named_part(placement, key, self._views[0]))

    def _take(self, part: Part, vectors: Sequence[Array] = ()) -> Self:
        if part.whole:
            return cast(
                Self, lowprec.arrays.prefix.Prefix(self._take(part.whole), part.dims[-2][1])
            )
        known = None if part.q.framework.is_traced else part.placement
        return self._derive(indexing.taken(part, vectors, self._arrays), known)

    def __setitem__(self, key: _Index | tuple[_Index, ...], x: Values) -> None:
        """`q[index] = x`: write a part in place. In JAX, use `at`.

        x is a number, an array or a quantized array, and broadcasts to the part. Plain values are
        rounded to nearest. A quantized array is copied as it is, and must have the part's format
        and blocked axis. Where an index repeats, one of its rows is written whole.

        No value outside the part changes, so a write is a `ValueError` where the part shares a
        block, a byte, a row's scale or a tensor-wide scale with other values. Under a tensor-wide
        scale you can write whole tensors of a stack, or a quantized array with the same scale.
        Comparing those scales waits for the device and cannot be traced, unless x was constructed
        over the very same scale array.

        Writing to a slice, by index or as `out`, writes to its source. That is refused if the slice
        is not contiguous, or shares a scale with the source's other values. What an index array
        gathers is a copy, and is read-only if the index has no dimensions: write `q[i, j] = x`, not
        `q[i][j] = x`.

        As with a dense tensor, PyTorch refuses the backward pass of a product whose operand has
        been written since, even outside the rows that it read. To keep decoding before `backward`,
        multiply by `cache[:, :, :t].copy()`.
        """
        lowprec.ops.writing.write(self, key, x)

    @property
    def at(self) -> At[ArrayT]:
        """`q.at[index].set(x)` is `q[index] = x` on a new array, in every framework.

        It copies all of q, unless `jax.jit` has q donated. The index may be traced. In JAX, do not
        write rows with `jax.tree.map`, which would replace a scale that other rows share.
        """
        return At(self)

    @in_graph
    def copy(self) -> Self:
        """Return the same bytes in new, writable memory."""
        arrays = list(map(self._placed().framework.copy, self._views))
        return self._derive(Derived(self._header, arrays, False, is_new=True))

    def take(self, indices: Any, axis: int | None = None, out: Any = None) -> Any:
        """Return the plain values that `numpy.take` would. `cupy.take` calls this."""
        return lowprec.ops.numpy_functions.take(self, indices, axis, out)

    def dot(self, b: Any, out: Any = None) -> Any:
        """Return the plain values that `numpy.dot` would. `cupy.dot` calls this."""
        return lowprec.ops.numpy_functions.dot(self, b, out)

    @outside_graph
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return lowprec.ops.numpy_functions.call(function, args, kwargs)

    @_OnClass
    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """NumPy's `x @ q` comes here too, and cannot be told from `numpy.matmul(x, q)`."""
        if ufunc is np.matmul and args[0] is not self and not kwargs:
            try:
                return lowprec.matmul(*args)
            except (TypeError, ValueError):
                pass  # NumPy takes more, such as integers and lists, or else this comes again.
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.__array_function__(function, (), args, kwargs)

    def __matmul__(self, other: "Array | QuantizedArray") -> ArrayT:
        return lowprec.matmul(cast(Any, self), other)

    def __rmatmul__(self, other: "Array | QuantizedArray") -> ArrayT:
        return lowprec.matmul(cast(Any, other), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """A tensor's `@` would take 12 µs to give way to `__rmatmul__`, and break a graph."""
        name = getattr(function, "__name__", None)
        if name not in ("matmul", "__matmul__", "__rmatmul__") or len(args) != 2:
            raise TypeError(
                f"PyTorch's {name} takes no QuantizedArray. To multiply, write x @ q.T or call "
                "lowprec.matmul; for anything else, use q.dequantize()"
            )
        a, b = args[::-1] if name == "__rmatmul__" else args
        return lowprec.matmul(a, b, **kwargs) if kwargs else lowprec.matmul(a, b)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(self.shape[0]))

    @outside_graph
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("copy is False, but quantized values must be computed")
        if self._placed().device != HOST:
            raise TypeError("q is on a GPU; copy it with q.to('numpy') first")
        name = None if dtype is None else np.dtype(dtype).name
        values = self.to("numpy").dequantize(name if name in dtypes.FLOATS else None)
        return np.asarray(values, dtype)

    def dequantize(self, dtype: DTypeLike = None, *, out: Array | None = None) -> ArrayT:
        """Return the values, as `lowprec.dequantize` does."""
        return lowprec.dequantize(self, dtype, out=out)

    @in_graph
    def with_scale_layout(self, layout: str) -> Self:
        """Return the same values with "compact" or "gemm" scales.

        If the scales have to move, every field is copied, so that a write to one array cannot spoil
        the other. Quantizing with `scale_layout` avoids the copy.
        """
        check_choice("layout", layout, SCALE_LAYOUTS)
        q, old = self._placed(), self.scale_layout
        header = q.header._replace(scale_layout=layout)
        if layout == old or not header.scheme.has_gemm_layout:
            return self._derive(Derived(header, self._arrays, True))
        return self._derive(rebuilt(q, header, q.shape, self._views, old)._replace(is_new=True))

    @in_graph
    def to(self, framework: Any, device: object = None) -> "QuantizedArray[Any]":
        """Return the array in another framework or on another device, sharing memory if it can.

        Every field is shared or none is, so a write to one array changes the other wholly or not at
        all. It copies between devices, and into JAX if a field is not aligned to 64 bytes on the
        CPU or 16 on a GPU. JAX assumes that its arrays never change, so an array left in JAX's
        memory is read-only, and you must not write to one that you have given to JAX.

        Args:
            framework: "numpy", "cupy", "torch" or "jax". A device alone, as in `q.to("cuda")`,
                moves the array within its framework. NumPy has only the CPU, and CuPy only GPUs.
            device: "cpu", "cuda", "cuda:N", a GPU's index, or a framework's device object. A host
                array goes to JAX's CPU unless a device is named.
        """
        if device is None and interop.is_device(framework):
            framework, device = interop.adopt(self._views[0])[0].name, framework
        return self._derive(converted(self._header, self._arrays, framework, device))

    @in_graph
    def typed(self) -> tuple[ArrayT, ArrayT]:
        """Return `(data, scale)` viewed as the framework's float8 or packed float4 dtypes.

        It raises `TypeError` where there is no such dtype: only PyTorch has packed float4, and no
        framework has one for 6 bits, NF4 or integers narrower than 8 bits. In eager JAX, a view is
        a copy.
        """
        return typed.as_typed(self._placed(), self.data, self.scale)

    def __copy__(self) -> Self:
        return self._derive(Derived(self._header, self._arrays, True))

    def __reduce__(self) -> tuple[Any, ...]:
        # What comes back can be written, and PyTorch would keep its ties to any source.
        arrays = self._arrays if self._is_writable else self.copy()._arrays
        return unpickle, (str(self.format), *self._header[1:-1], list(arrays))

    def __repr__(self) -> str:
        shape = self.shape if hasattr(self._views[0], "shape") else "?"
        return (
            f"QuantizedArray(format='{self.format}', shape={shape}, dtype='{self.dtype}', "
            f"axis={self.axis}, scale_layout='{self.scale_layout}')"
        )


@in_graph
def _checked(
    fields: Sequence[Array | None],
    shape: Sequence[int],
    *,
    format: Format | str,
    dtype: DTypeLike,
    axis: int,
    layout: str,
) -> QuantizedArray:
    """A result over a caller's own arrays."""
    format, shape = as_format(format), read_shape(shape)
    check_choice("scale_layout", layout, SCALE_LAYOUTS)
    check_axis(axis := negative_axis(axis, shape), format)
    header, arrays = Header.of(format, dtypes.float_name(dtype), shape, axis, layout), []
    for name, array in zip(FIELD_NAMES, fields, strict=True):
        if (array is None) == (name in header.names):
            raise ValueError(f"{format} {'needs' if array is None else 'has no'} {name}")
        if array is not None:
            arrays.append(typed.as_stored(name, array, header, shape))
    q = QuantizedArray._wrap(header, arrays)
    if q._placed(shape).shape != shape:
        raise ValueError(f"data has shape {tuple(q.data.shape)}, which does not fit {shape}")
    return q


@in_graph
def in_layout(q: QuantizedArray[ArrayT], layout: str) -> QuantizedArray[ArrayT]:
    """`with_scale_layout` over the same codes. A write to either would spoil the other."""
    arrays = relaid(q._placed(), q._arrays, q.scale_layout, layout)
    return QuantizedArray._wrap(q._header._replace(scale_layout=layout), arrays)


def wrap(placements: Sequence[Placement], arrays: Sequence[Array]) -> list[QuantizedArray]:
    """A result for each placement, out of the arrays of them all, which are known to fit."""
    results, end = [], 0
    for placement in placements:
        header, start = placement.header, end
        end += len(header.names)
        known = None if placement.framework.is_traced else placement
        results.append(QuantizedArray._wrap(header, arrays[start:end], known))
    return results


def map_arrays(function: Callable[[Any], Any], q: QuantizedArray) -> QuantizedArray:
    return QuantizedArray._wrap(q._header, [function(array) for array in q._arrays])


def unpickle(
    name: str, dtype: str, axis: int, scale_layout: str, length: int, arrays: list[Array]
) -> QuantizedArray:
    """Pickles name this. It takes plain values, so it is all that `weights_only` has to trust."""
    format = Format.parse(name)
    check_choice("scale_layout", scale_layout, SCALE_LAYOUTS)
    if not (is_integer(axis) and is_integer(length) and axis < 0 <= length):
        raise ValueError(f"a pickled array has axis {axis!r} of length {length!r}")
    check_axis(axis, format)
    header = Header(
        format, dtypes.float_name(dtype), axis, scale_layout, length, format._scheme.field_names
    )
    return QuantizedArray._wrap(header, arrays)


def check_quantized(q: object, argument: str = "q") -> None:
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"{argument} is of type {type(q).__name__}; it must be a QuantizedArray")
