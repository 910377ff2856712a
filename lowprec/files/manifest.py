"""The metadata that says which tensors of a file make up quantized arrays."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from lowprec.arrays.placement import check_axis, negative_axis
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core import dtypes
from lowprec.core.arguments import check_choice
from lowprec.core.layout import FIELD_NAMES, SCALE_LAYOUTS, Field, Plan, Shape, plan_for
from lowprec.files.container import Stored
from lowprec.files.documents import blaming, entry, parse_json
from lowprec.formats import Format

KEY = "lowprec"
VERSION = 1


class Record(NamedTuple):
    """The description of a quantized array: all but the arrays of its fields."""

    format: Format
    shape: Shape
    dtype: str
    axis: int = -1
    scale_layout: str = "compact"

    @property
    def plan(self) -> Plan:
        check_axis(axis := negative_axis(self.axis, self.shape), self.format)
        return plan_for(self.format._scheme, self.shape, axis, self.scale_layout)

    def fields(self, batch_dims: int = 0) -> dict[str, Field]:
        """The stored fields, with a tensor-wide scale for each index of `batch_dims` axes."""
        plan = self.plan
        return plan.stacked_fields(min(batch_dims, plan.most_stacked_dims))

    def assemble(self, **arrays: Any) -> QuantizedArray:
        return QuantizedArray(**self._asdict(), **arrays)


Claimed = tuple[Record, dict[str, Stored]]  # A quantized array, and where each field lies.


def field_name(name: str, field: str) -> str:
    return f"{name}:{field}"


def describe(records: Mapping[str, Record]) -> dict[str, str]:
    """The safetensors metadata of a file that holds these."""
    quantized = {
        name: record._asdict() | {"format": str(record.format)} for name, record in records.items()
    }
    return {KEY: json.dumps({"version": VERSION, "quantized": quantized})}


def claim(metadata: Mapping[str, str], tensors: dict[str, Stored]) -> dict[str, Claimed]:
    """Check the quantized arrays that `metadata` lists, and take their fields out of `tensors`."""
    if KEY not in metadata:
        return {}
    with blaming("lowprec metadata"):
        document = parse_json(metadata[KEY])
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


def _claim_one(name: str, item: object, tensors: dict[str, Stored]) -> Claimed:
    record = Record(
        Format.parse(entry(item, "format", str)),
        tuple(entry(item, "shape", list)),
        entry(item, "dtype", str),
        entry(item, "axis", int),
        entry(item, "scale_layout", str),
    )
    names = {field: field_name(name, field) for field in FIELD_NAMES}
    parts = {field: tensors.pop(key) for field, key in names.items() if key in tensors}
    try:
        _check(record, parts)
    except (TypeError, SyntaxError) as error:  # NumPy raises either for a garbled dtype.
        raise ValueError(str(error)) from None
    return record, parts


def _check(record: Record, parts: dict[str, Stored]) -> None:
    """Check a record against the header alone, as the constructor would need every array."""
    check_choice("scale_layout", record.scale_layout, SCALE_LAYOUTS)
    dtypes.float_name(record.dtype)
    if not all(type(size) is int and size >= 0 for size in record.shape):
        raise ValueError(f"shape is {list(record.shape)}; it must be a list of sizes")
    # Each index of some leading dimensions may have a tensor-wide scale of its own.
    wide = parts.get(record.plan.scheme.tensor_wide_field or "")
    fields = record.fields(batch_dims=len(wide.shape) if wide else 0)
    for name in FIELD_NAMES:
        if (name in parts) != (name in fields):
            raise ValueError(f"{record.format} {'has no' if name in parts else 'needs'} {name}")
    for name, field in fields.items():
        if (parts[name].shape, parts[name].dtype) != field:
            raise ValueError(
                f"{name} is {parts[name].dtype} {parts[name].shape}, but {record.format} of shape "
                f"{record.shape} needs {field.dtype} {field.shape}"
            )
