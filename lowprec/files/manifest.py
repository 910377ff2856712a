"""The metadata that says which tensors of a file make up quantized arrays."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lowprec.core.layout import FIELD_NAMES, Shape
from lowprec.files.container import Stored
from lowprec.files.documents import blaming, entry, parse_object
from lowprec.formats import Format
from lowprec.quantized import QuantizedArray

KEY = "lowprec"
VERSION = 1


class Record(NamedTuple):
    """A quantized array, less its arrays."""

    format: Format
    shape: Shape
    dtype: str
    axis: int = -1
    scale_layout: str = "compact"

    def assemble(self, **arrays: Any) -> QuantizedArray:
        return QuantizedArray(**self._asdict(), **arrays)


def field_name(name: str, field: str) -> str:
    return f"{name}:{field}"


def describe(records: Mapping[str, Record]) -> dict[str, str]:
    """The safetensors metadata of a file that holds these."""
    quantized = {
        name: record._asdict() | {"format": str(record.format)} for name, record in records.items()
    }
    return {KEY: json.dumps({"version": VERSION, "quantized": quantized})}


def claim(
    metadata: Mapping[str, str], tensors: dict[str, Stored]
) -> dict[str, tuple[Record, dict[str, Stored]]]:
    """Check the quantized arrays that `metadata` lists, and take their fields out of `tensors`."""
    if KEY not in metadata:
        return {}
    with blaming("lowprec metadata"):
        document = parse_object(metadata[KEY])
        version = entry(document, "version", int)
        if version != VERSION:
            advice = "; a newer lowprec wrote it, so upgrade" if version > VERSION else ""
            raise ValueError(f"version is {version}, but this release reads {VERSION}{advice}")
        listed = entry(document, "quantized", dict)
    claimed = {}
    for name, item in listed.items():
        with blaming(name):
            claimed[name] = _claim_one(name, item, tensors)
    if twice := claimed.keys() & tensors.keys():
        raise ValueError(f"{min(twice)} is both a quantized and a plain array")
    return claimed


def _claim_one(
    name: str, item: Any, tensors: dict[str, Stored]
) -> tuple[Record, dict[str, Stored]]:
    record = Record(
        Format.parse(entry(item, "format", str)),
        tuple(entry(item, "shape", list)),
        entry(item, "dtype", str),
        entry(item, "axis", int),
        entry(item, "scale_layout", str),
    )
    names = {field: field_name(name, field) for field in FIELD_NAMES}
    parts = {field: tensors.pop(key) for field, key in names.items() if key in tensors}
    # The constructor does the checking. Memory that is never touched costs nothing.
    blanks = {field: np.empty(part.shape, part.dtype) for field, part in parts.items()}
    try:
        record.assemble(**dict.fromkeys(FIELD_NAMES) | blanks)
    except (TypeError, SyntaxError) as error:  # NumPy raises either for a garbled dtype.
        raise ValueError(str(error)) from None
    return record, parts
