"""Importing this makes `QuantizedArray` and `QuantizedPair` JAX pytrees.

JAX cuts and stacks the leaves by their own axes, of which the blocked one is last. Where that is
not the axis of the values that a caller would mean, rebuilding raises. The rest is checked when a
result is first used, because JAX also puts placeholders and partition specs where the arrays go.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.export import register_pytree_node_serialization
from jax.tree_util import GetAttrKey, register_pytree_with_keys

from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.placement import Header
from lowprec.arrays.prefix import Prefix
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.cuts import grain_name, grains
from lowprec.core.layout import Shape, packed_bytes
from lowprec.core.text import from_text, to_text
from lowprec.formats import Format

_Children = list[tuple[GetAttrKey, Any]]


class _Static(NamedTuple):
    header: Header  # Its length leaves out whole grains, where the leaves may be cut along them.
    later: Shape  # The sizes of the axes after the blocked one.

    def to_bytes(self) -> bytes:
        return to_text((str(self.header.format), *self.header[1:], self.later)).encode()

    @classmethod
    def from_bytes(cls, text: bytes) -> "_Static":
        format, *settings, later = from_text(text.decode())
        return cls(Header(Format.parse(format), *settings), later)


class _Mapped(_Static):
    """Of a result under `vmap` that maps as many entries as one of its later axes has.

    Shapes then cannot show where `out_axes` puts them, so its codes must come back unmoved.
    """

    codes: weakref.ref
    rank: int  # Of those, with the mapped axis.


class _Placeholders(list):
    """The leaves of a result that holds no arrays, with all that it must give back to JAX."""

    static: _Static
    label: Any


@functools.lru_cache(maxsize=512)
def label_of(header: Header) -> str:
    """What gives the arrays their meaning."""
    return f"{header.format} along {header.axis} {header.scale_layout}"


def _grain(header: Header) -> int | None:
    is_compact = header.scale_layout == "compact" or not header.scheme.has_gemm_layout
    return grains(header.scheme, 1)[0] if header.axis == -1 and is_compact else None


def _flatten(q: QuantizedArray) -> tuple[list[Any], _Static]:
    """The last child is empty. Its key is for checkpoints, which store keys and leaves alone."""
    header, arrays = q._header, q._arrays
    if isinstance(arrays, _Placeholders):
        return [*arrays, arrays.label], arrays.static
    if grain := _grain(header):
        header = header.along(-1, header.length % grain)
    data = arrays[0]
    static = _Static(header, later := tuple(data.shape[header.axis : -1]))
    if later and (axis := _mapped_axis(data)) is not None and data.val.shape[axis] in later:
        static = _Mapped(*static)
        static.codes, static.rank = weakref.ref(data.val), data.val.ndim
    return [*arrays, ()], static


def _mapped_axis(array: Any) -> int | None:
    """Where `vmap` has taken an axis away."""
    axis = getattr(array, "batch_dim", None)
    return axis if isinstance(axis, int) else None


def _with_keys(q: QuantizedArray) -> tuple[_Children, _Static]:
    children, static = _flatten(q)
    names = *static.header.names, label_of(static.header)
    return list(zip(map(GetAttrKey, names), children, strict=True)), static


def _unflatten(static: _Static, children: Sequence[Any]) -> QuantizedArray:
    (*arrays, label), (header, later) = children, static
    data, is_empty = arrays[0], isinstance(label, tuple) and not label
    is_codes = getattr(data, "dtype", None) == header.scheme.data_storage
    if not (is_empty and is_codes and len(getattr(data, "shape", ())) >= -header.axis):
        held = _Placeholders(arrays)
        held.static, held.label = static, label
        return QuantizedArray._wrap(header, held)
    mapped, rank = _mapped_axis(data), len(data.shape)
    is_mapped_late = mapped is not None and mapped > rank + header.axis
    is_moved = isinstance(static, _Mapped) and rank == static.rank and data is not static.codes()
    if is_mapped_late or is_moved or tuple(data.shape[header.axis : -1]) != later:
        raise ValueError(
            f"an array that is blocked along axis {header.axis} stores that axis last, so JAX can "
            "map or cut only the axes in front of it. Pass or return one that is blocked along "
            "its last axis, and transpose it where it is used"
        )
    if grain := _grain(header):
        bits = header.scheme.element.bits
        spare = data.shape[-1] - packed_bytes(header.length, bits)
        whole, rest = divmod(spare, packed_bytes(grain, bits))
        if whole < 0 or rest:
            unit = grain_name(header.scheme)
            raise ValueError(f"data has shape {data.shape}, which cuts a {unit} of {header.format}")
        header = header.along(-1, header.length + whole * grain)
    return QuantizedArray._wrap(header, arrays)


def _halves(pair: QuantizedPair) -> tuple[_Children, None]:
    rowwise, columnwise = pair
    return [(GetAttrKey("rowwise"), rowwise), (GetAttrKey("columnwise"), columnwise)], None


def _make_exportable(kind: type, write: Any, read: Any) -> None:
    name = f"lowprec.{kind.__name__}"
    register_pytree_node_serialization(
        kind, serialized_name=name, serialize_auxdata=write, deserialize_auxdata=read
    )


for _kind in (QuantizedArray, Prefix):
    register_pytree_with_keys(_kind, _with_keys, _unflatten, _flatten)
    _make_exportable(_kind, _Static.to_bytes, _Static.from_bytes)
register_pytree_with_keys(QuantizedPair, _halves, lambda _, halves: QuantizedPair._wrap(*halves))
_make_exportable(QuantizedPair, lambda _: b"", lambda _: None)
