"""Integers as GPTQ's and AWQ's checkpoints pack them, with inputs down the rows. Read only.

Both hold unsigned codes q, and a zero point z and a scale for each group: `(q − z) · scale`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.dialects.parts import take
from lowprec.checkpoints.expressions import Expressions
from lowprec.checkpoints.weight import Reordered, Weight
from lowprec.core.layout import ceil_div
from lowprec.cpu.reference import elements
from lowprec.files.container import Stored
from lowprec.files.documents import blaming, entry
from lowprec.files.manifest import Record
from lowprec.formats import Format

_GPTQ_FORMATS = ("gptq", "gptq_v2")
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # The nibble that holds each of a word's outputs.
_SCALE_WORDS = {"float16": "-fp16", "bfloat16": "-bf16", "float32": ""}


class _Packing(NamedTuple):
    bits: int
    group_size: int
    is_symmetric: bool  # So the config says. The zero points decide.
    zeros: Callable[[np.ndarray, int, int], np.ndarray]  # As `_fields`.
    is_awq: bool = False


def read_gptq(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    format = entry(settings, "checkpoint_format", str, entry(settings, "format", str, "gptq"))
    format = "marlin" if settings.get("is_marlin_format") else format.lower()
    if format not in _GPTQ_FORMATS:
        raise ValueError(
            f"checkpoint_format is {format!r}; lowprec reads {', '.join(_GPTQ_FORMATS)}"
        )
    if (words := entry(settings, "pack_dtype", str, "int32")) != "int32":
        raise ValueError(f"pack_dtype is {words!r}; lowprec reads int32")
    for key in ("rotation", "adapter"):
        if settings.get(key):
            raise ValueError(f"it needs its {key}, which lowprec does not apply")
    dynamic = entry(settings, "dynamic", dict, {})
    overrides = {f"re:{p.removeprefix('+:')}": p for p in dynamic if not p.startswith("-:")}
    patterns, zeros = Expressions([*overrides]), _fields if format == "gptq_v2" else _raised_fields
    for module in _modules(tensors):
        with blaming(module):
            pattern = patterns.first_match(module)
            own = settings | (entry(dynamic, overrides[pattern], dict, {}) if pattern else {})
            if (bits := entry(own, "bits", int)) not in (2, 3, 4, 8):
                raise ValueError(f"bits is {bits}; lowprec reads GPTQ's 2, 3, 4 and 8")
            sizes = bits, entry(own, "group_size", int, -1), entry(own, "sym", bool, True)
            yield _weight(tensors, module, _Packing(*sizes, zeros), dtype)


def read_awq(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    for key in ("version", "format", "checkpoint_format"):
        if (version := entry(settings, key, str, "gemm").lower()) != "gemm":
            raise ValueError(f"AWQ's {key} is {version!r}; lowprec reads gemm")
    if (backend := entry(settings, "backend", str, "")) == "llm-awq":
        raise ValueError(f"AWQ's backend is {backend!r}, whose packing lowprec does not read")
    if (bits := entry(settings, "bits", int, 4)) != 4:
        raise ValueError(f"bits is {bits}; lowprec reads AWQ's 4")
    is_symmetric = not entry(settings, "zero_point", bool, True)
    packing = _Packing(
        bits, entry(settings, "group_size", int, 128), is_symmetric, _awq_fields, True
    )
    for module in _modules(tensors):
        with blaming(module):
            yield _weight(tensors, module, packing, dtype)


def _modules(tensors: dict[str, Stored]) -> list[str]:
    return [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]


def _fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first unsigned fields of each row, lowest bits first."""
    return elements.unpack(np.ascontiguousarray(words).view(np.uint8), bits, count)[:, :count]


def _raised_fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Version 1 stores z − 1, taken from whole words, so a 0 has borrowed from its neighbour."""
    if bits == 3:
        return (_fields(words, bits, count) + 1) % 8
    return _fields(words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits, count)


def _awq_fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    nibbles = _fields(words, bits, 8 * words.shape[1]).reshape(*words.shape, 8)
    return nibbles[..., _AWQ_PLACES].reshape(len(words), -1)[:, :count]


def _weight(tensors: dict[str, Stored], module: str, packing: _Packing, dtype: str) -> Weight:
    bits, size, half = packing.bits, packing.group_size, 1 << (packing.bits - 1)
    if size != -1 and (size < 1 or size % 8):
        raise ValueError(f"group_size is {size}; it must be -1 or a multiple of 8")
    scales = take(tensors, f"{module}.scales", _SCALE_WORDS)
    codes, groups = take(tensors, f"{module}.qweight", ["int32"]), tensors.get(f"{module}.g_idx")
    if len(scales.shape) != 2 or len(codes.shape) != 2 or 0 in codes.shape:
        raise ValueError(f"qweight is {list(codes.shape)} and scales {list(scales.shape)}")
    rows, length = (
        scales.shape[1],
        codes.shape[0] if packing.is_awq else codes.shape[0] * 32 // bits,
    )
    length = groups.shape[0] if groups and groups.shape else length
    count, words = 1 if size == -1 else ceil_div(length, size), ceil_div(rows * bits, 32)
    wanted = (length, words) if packing.is_awq else (ceil_div(length * bits, 32), rows)
    if (codes.shape, scales.shape[0]) != (wanted, count):
        raise ValueError(
            f"qweight is {list(codes.shape)} and scales {list(scales.shape)}; the config calls for "
            f"{list(wanted)} and {[count, rows]}"
        )
    parts = {"codes": codes, "scales": scales}
    parts["zeros"] = take(tensors, f"{module}.qzeros", ["int32"], (count, words))
    order = groups and _order(take(tensors, groups.name, ["int32", "int64"], (length,)), size)
    is_symmetric = packing.is_symmetric
    is_symmetric = is_symmetric and (packing.zeros(parts["zeros"].read(), bits, rows) == half).all()
    name = f"int{bits}-{'row' if size == -1 else f'g{size}'}{'' if is_symmetric else '-asym-zp'}"
    record = Record(Format.parse(name + _SCALE_WORDS[scales.dtype]), (rows, length), dtype)

    def assemble(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> QuantizedArray:
        raised = (
            _awq_fields(codes, bits, rows).T if packing.is_awq else _fields(codes.T, bits, length)
        )
        raised = np.ascontiguousarray(raised if order is None else raised[:, order])
        # Flipping the top bit gives the two's complement of q − half.
        data = np.ascontiguousarray(elements.pack(raised ^ half, bits)).view(record.plan.data.dtype)
        steps = half - packing.zeros(zeros, bits, rows).T.astype(np.float32)
        offset = None if is_symmetric else np.ascontiguousarray(steps * scales.T.astype(np.float32))
        return record.assemble(data=data, scale=np.ascontiguousarray(scales.T), offset=offset)

    weight = Weight(f"{module}.weight", record.shape, dtype, record.format, parts, assemble)
    return weight if order is None else Reordered(weight, order).as_values()


def _order(stored: Stored, size: int) -> np.ndarray | None:
    """The columns by group, or None if they are in that order."""
    groups = stored.read()
    order, usual = np.argsort(groups, kind="stable"), np.arange(len(groups)) // size * (size > 0)
    if not np.array_equal(groups[order], usual):
        raise ValueError(f"g_idx does not give each group its {size} columns")
    return None if np.array_equal(groups, usual) else order.astype(np.int32)
