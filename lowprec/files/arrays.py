"""`save` and `load`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowprec import interop
from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.arguments import check_flag
from lowprec.core.layout import FIELD_NAMES, HOST, Field
from lowprec.core.types import Array
from lowprec.files import container, manifest
from lowprec.files.atomic import replacing
from lowprec.files.documents import blaming
from lowprec.files.manifest import Record


@interop.outside_graph
def save(path: str | os.PathLike[str], arrays: Mapping[str, Array | QuantizedArray]) -> None:
    """Write a dict of quantized and plain arrays to one safetensors file.

    The arrays may have any framework, device and strides. A pair is refused: save its halves under
    two names. The write is atomic, so after a failure the old file is still there. Saving to a
    symbolic link replaces its target.

    The header may have 100,000,000 bytes and 6,000,000 keys and values, which is about 500,000
    plain arrays or 100,000 quantized ones. `save` writes no larger one, and `load` refuses it
    unparsed.
    """
    path = Path(path)
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays is of type {type(arrays).__name__}; it must be a dict of arrays")
    records, tensors = {}, {}
    for name, value in arrays.items():
        _check_entry(name, value)
        if isinstance(value, QuantizedArray):
            records[name] = Record(*(getattr(value, member) for member in Record._fields))
            for field in FIELD_NAMES:
                key = manifest.field_name(name, field)
                if key in arrays:
                    raise ValueError(f"the name {key!r} is kept for a field of {name!r}; rename it")
                if getattr(value, field) is not None:
                    tensors[key] = getattr(value, field)
        else:
            tensors[name] = value
    fields = {name: _field_of(name, array) for name, array in tensors.items()}
    with (
        replacing(path) as staged,
        container.writing(staged, fields, manifest.describe(records)) as write,
    ):
        for name, array in tensors.items():
            framework, array = interop.adopt(array)
            write(name, framework.to_numpy(array))


def _check_entry(name: object, value: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"the name {name!r} must be a string")
    if name == container.METADATA:
        raise ValueError(f"safetensors keeps the name {name!r} for itself; choose another")
    if isinstance(value, QuantizedPair):
        raise TypeError(
            f"arrays[{name!r}] is a pair; save .rowwise and .columnwise under two names"
        )
    if isinstance(value, QuantizedArray):
        value._placed()  # Never write what `load` would refuse.


def _field_of(name: str, array: Array) -> Field:
    framework, array = interop.adopt(array, f"arrays[{name!r}]")
    dtype, shape, _, _ = framework.describe(array)
    if dtype not in container.TAGS:
        raise TypeError(f"arrays[{name!r}] is {dtype}; a file holds {', '.join(container.TAGS)}")
    return Field(tuple(shape), dtype)


@interop.outside_graph
def load(
    path: str | os.PathLike[str],
    *,
    framework: str = "numpy",
    device: object = None,
    mmap: bool = False,
) -> dict[str, Any]:
    """Read a file that `save` wrote, or any safetensors file, into a dict sorted by name.

    Every shape and dtype is checked against its format before any array is read. A truncated,
    inconsistent or newer file raises a `ValueError` that names the file and the cause. There is no
    checksum, so changed values go unseen.

    Args:
        path: The file.
        framework: "numpy", "cupy", "torch" or "jax".
        device: As for `QuantizedArray.to`.
        mmap: Whether to map the file and read only its header, for NumPy or PyTorch on the CPU. The
            system reads pages as they are used, and can drop them again. Quantized arrays and
            NumPy's are then read-only. PyTorch has no read-only tensor, but no write reaches the
            file. `save` may replace the file meanwhile, except on Windows. A program that shortens
            it in place ends this process at the next read.
    """
    path = Path(path)
    target = interop.framework_named(framework)
    check_flag("mmap", mmap)
    is_on_host = device is None or interop.read_device(device) == HOST
    if mmap and not (is_on_host and framework in ("numpy", "torch")):
        raise ValueError(
            "mmap=True gives NumPy's or PyTorch's arrays on the CPU, since any others would be "
            "copies; move the parts that you need with q[index].to(...)"
        )
    tensors, metadata = container.read_header(path)
    with blaming(path):
        quantized = manifest.claim(metadata, tensors)
    pages = container.map_pages(path) if mmap else None

    def fetch(stored: container.Stored) -> Any:
        array = stored.read() if pages is None else stored.over(pages)
        array = interop.convert(array, framework, device)
        if (dtype := target.describe(array)[0]) != stored.dtype:
            raise ValueError(
                f"{path}: {stored.name} is {stored.dtype}, which {framework} would narrow to "
                f"{dtype}; load it with framework='numpy'"
            )
        return array

    arrays = {name: fetch(stored) for name, stored in tensors.items()}
    for name, (record, parts) in quantized.items():
        arrays[name] = record.assemble(**{field: fetch(part) for field, part in parts.items()})
        arrays[name]._is_writable = not mmap
    return dict(sorted(arrays.items()))
