"""The safetensors container, one tensor at a time.

The safetensors library does not serve here: it maps a whole file to check its header, has no float8
for NumPy, cannot read into a given buffer, and writes only once every tensor is in memory.
"""

import json
import math
import mmap
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowprec.core import dtypes
from lowprec.core.layout import Field, Shape, packed_bytes
from lowprec.cpu.reference import elements
from lowprec.files.documents import blaming, check_items, checked_size, entry, parse_json

HEADER_LIMIT = 100_000_000  # Bytes: the safetensors library opens nothing larger.
METADATA = "__metadata__"
TAGS = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float6_e2m3fn": "F6_E2M3",
    "float6_e3m2fn": "F6_E3M2",
    "float4_e2m1fn": "F4",
}
# A file packs these, the first value in the lowest bits. NumPy gives each value a byte.
_PACKED_BITS = {"float6_e2m3fn": 6, "float6_e3m2fn": 6, "float4_e2m1fn": 4}
_DTYPES = {tag: dtype for dtype, tag in TAGS.items()}
_LENGTH_BYTES = 8
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.
IS_GGUF = "it is llama.cpp's GGUF, which lowprec does not read; use the model's safetensors"

Allocator = Callable[[Shape, str], np.ndarray]


def _bytes_of(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8)


def _bits(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * _PACKED_BITS.get(dtype, 8 * dtypes.itemsize(dtype))


def stored_bytes(shape: Shape, dtype: str) -> int:
    return packed_bytes(_bits(shape, dtype), 1)


class Stored(NamedTuple):
    """Where one array lies on disk."""

    path: Path
    name: str
    start: int
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.shape, self.dtype)

    def slab(self, index: int) -> "Stored":
        """Where the part `[index : index + 1]` lies."""
        shape = (1, *self.shape[1:])
        return self._replace(
            start=self.start + index * stored_bytes(shape, self.dtype), shape=shape
        )

    def read(self, empty: Allocator = np.empty) -> np.ndarray:
        array = empty(self.shape, self.dtype)
        data = _bytes_of(array)[: self.nbytes]
        with self.path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(data) != data.size:
                raise ValueError(f"{self.path}: it is truncated, inside {self.name}")
        if data.size and self.dtype in _PACKED_BITS:
            _bytes_of(array)[:] = elements.unpack(data, _PACKED_BITS[self.dtype], array.size)
        return array

    def over(self, pages: mmap.mmap) -> np.ndarray:
        """A read-only array over its file's pages. One that NumPy stores otherwise is a copy."""
        if self.dtype in _PACKED_BITS or self.start % dtypes.itemsize(self.dtype):
            array = self.read()
        else:
            data = np.frombuffer(pages, np.uint8, self.nbytes, self.start)
            array = data.view(self.dtype).reshape(self.shape)
        array.flags.writeable = False
        return array


def map_pages(path: Path) -> mmap.mmap:
    """PyTorch has no read-only tensor, so a write must go to a private page and not crash."""
    with path.open("rb") as file:
        try:
            if sys.platform == "linux":  # It would refuse more than there is memory for.
                return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:  # The system promises no memory that it lacks.
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors of a file and its metadata."""
    with blaming(path):
        size = checked_size(path)
        with path.open("rb") as file:
            length = _header_length(file.read(_LENGTH_BYTES), size)
            check_items(text := file.read(length))
        with blaming("it is truncated or damaged"):
            header = parse_json(text.decode())
            metadata = entry(header, METADATA, dict, {})
            for key in metadata:
                (key + entry(metadata, key, str)).encode()  # As for the names of tensors.
            header.pop(METADATA, None)
            start = _LENGTH_BYTES + length
            tensors = {name: _stored(path, name, item, start) for name, item in header.items()}
            _check_coverage(tensors, start, size)
        return tensors, metadata


def _stored(path: Path, name: str, item: object, start: int) -> Stored:
    with blaming(name):
        name.encode()  # JSON can spell half of a surrogate pair, which no file can hold.
        if (tag := entry(item, "dtype", str)) not in _DTYPES:
            raise ValueError(f"{tag!r} is no dtype that lowprec reads")
        shape, span = tuple(entry(item, "shape", list)), entry(item, "data_offsets", list)
        if len(span) != 2 or not all(type(n) is int and n >= 0 for n in (*shape, *span)):
            raise ValueError("its shape must hold sizes, and its data_offsets two places")
        np.broadcast_to(np.empty((), _DTYPES[tag]), shape)  # Refuses shapes beyond NumPy.
        if 8 * (span[1] - span[0]) != _bits(shape, _DTYPES[tag]):
            raise ValueError(f"{tag} {list(shape)} does not fill the data_offsets {span}")
        return Stored(path, name, start + span[0], shape, _DTYPES[tag])


def _check_coverage(tensors: dict[str, Stored], start: int, size: int) -> None:
    """The tensors must follow one another to the end of the file."""
    for stored in sorted(tensors.values(), key=lambda each: (each.start, each.nbytes)):
        if stored.start != start:
            raise ValueError(f"{stored.name} starts at byte {stored.start:,}, not {start:,}")
        start += stored.nbytes
    if start != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {start:,}")


def _header_length(prefix: bytes, size: int) -> int:
    length = int.from_bytes(prefix, "little")
    if prefix.startswith(b"GGUF"):
        raise ValueError(IS_GGUF)
    if length > HEADER_LIMIT:
        raise ValueError(
            f"its header claims {length:,} bytes and the limit is {HEADER_LIMIT:,}; "
            "is it a safetensors file?"
        )
    if _LENGTH_BYTES + length > size:
        raise ValueError(f"it is truncated: it ends inside its header, after {size:,} bytes")
    return length


@contextmanager
def writing(
    path: Path, fields: Mapping[str, Field], metadata: dict[str, str]
) -> Iterator[Callable[[str, np.ndarray], None]]:
    """A function that writes one tensor. Each of `fields` must be written, in any order.

    Only an array's bytes count: its field says which shape and dtype they are stored as.
    """
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    # With the widest dtypes first, every tensor is aligned.
    for name, field in sorted(fields.items(), key=lambda item: -dtypes.itemsize(item[1].dtype)):
        if _bits(*field) % 8:
            raise ValueError(f"{name}, of {field.dtype} {field.shape}, does not fill whole bytes")
        span = [end, end := end + stored_bytes(*field)]
        header[name] = {"dtype": TAGS[field.dtype], "shape": field.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_LIMIT:
        raise ValueError(
            f"the header would have {len(text):,} bytes; the limit is {HEADER_LIMIT:,}"
        )
    with blaming("there are too many arrays for one file"):
        check_items(text)
    unwritten = set(fields)

    with path.open("xb") as file:

        def write(name: str, array: np.ndarray) -> None:
            first, last = header[name]["data_offsets"]
            data = _bytes_of(np.ascontiguousarray(array, array.dtype.name))
            if data.size and array.dtype.name in _PACKED_BITS:
                data = elements.pack(data, _PACKED_BITS[array.dtype.name])
            if data.size != last - first:
                raise RuntimeError(f"{name} has {data.size} bytes, not {last - first}")
            file.seek(_LENGTH_BYTES + len(text) + first)
            file.write(data)
            unwritten.remove(name)

        yield write
        if unwritten:
            raise RuntimeError(f"{min(unwritten)} was never written")
        # The header comes last, so that no reader opens a file that was cut short.
        file.seek(0)
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
