"""The safetensors container, one tensor at a time.

The safetensors library checks each file. The bytes move here, because its NumPy interface has no
float8, cannot read into a given buffer, and writes a file only once every tensor is in memory.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from lowprec.core import dtypes
from lowprec.core.layout import Field, Shape
from lowprec.files.documents import blaming, parse_object, regular_size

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
}
_DTYPES = {tag: dtype for dtype, tag in TAGS.items()}
_LENGTH_BYTES = 8

Allocator = Callable[[Shape, str], np.ndarray]


def _bytes_of(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8)


class Stored(NamedTuple):
    """Where one array lies on disk."""

    path: Path
    name: str
    start: int
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return Field(self.shape, self.dtype).nbytes

    def read(self, empty: Allocator = np.empty) -> np.ndarray:
        array = empty(self.shape, self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(_bytes_of(array)) != array.nbytes:
                raise ValueError(f"{self.path}: it is truncated, inside {self.name}")
        return array


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors of a file and its metadata."""
    with blaming(path):
        size = regular_size(path)
        with path.open("rb") as file:
            length = _header_length(file.read(_LENGTH_BYTES), size)
            try:
                safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise ValueError(f"it is truncated or damaged ({error})") from None
            header = parse_object(file.read(length))
        metadata = header.pop(METADATA, None) or {}
        tensors = {}
        for name, item in header.items():
            with blaming(name):
                if not isinstance(item, dict) or item["dtype"] not in _DTYPES:
                    raise ValueError(f"{item} has no dtype that lowprec reads")
                start = _LENGTH_BYTES + length + item["data_offsets"][0]
                shape, dtype = tuple(item["shape"]), _DTYPES[item["dtype"]]
                np.broadcast_to(np.empty((), dtype), shape)  # Refuses shapes beyond NumPy.
                tensors[name] = Stored(path, name, start, shape, dtype)
        return tensors, metadata


def _header_length(prefix: bytes, size: int) -> int:
    if prefix == b"version ":
        raise ValueError("it is a Git LFS pointer, not the weights; run git lfs pull")
    length = int.from_bytes(prefix, "little")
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
        span = [end, end := end + field.nbytes]
        header[name] = {"dtype": TAGS[field.dtype], "shape": field.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_LIMIT:
        raise ValueError(
            f"the header would have {len(text):,} bytes; the limit is {HEADER_LIMIT:,}"
        )
    unwritten = set(fields)

    with path.open("xb") as file:

        def write(name: str, array: np.ndarray) -> None:
            first, last = header[name]["data_offsets"]
            if array.nbytes != last - first:
                raise RuntimeError(f"{name} has {array.nbytes} bytes, not {last - first}")
            file.seek(_LENGTH_BYTES + len(text) + first)
            file.write(_bytes_of(np.ascontiguousarray(array, array.dtype.name)))
            unwritten.remove(name)

        yield write
        if unwritten:
            raise RuntimeError(f"{min(unwritten)} was never written")
        # The header comes last, so that no reader opens a file that was cut short.
        file.seek(0)
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
