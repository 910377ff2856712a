"""Reading compressed-tensors checkpoints."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.activations import Activations
from lowprec.checkpoints.dialects import parts
from lowprec.checkpoints.dialects.compressed_tensors import int32
from lowprec.checkpoints.dialects.parts import take, take_matrix
from lowprec.checkpoints.expressions import Expressions
from lowprec.checkpoints.weight import Weight
from lowprec.core import dtypes
from lowprec.core.layout import Shape, ceil_div
from lowprec.core.scheme import Block
from lowprec.files.container import Stored
from lowprec.files.documents import blaming, entry
from lowprec.files.manifest import Record
from lowprec.formats import FP8, MXFP4, MXFP8, NVFP4, Format, Int4, Int8

_FORMATS = [
    f"{kind}-quantized"
    for kind in ("pack", "int", "float", "naive", "mxfp8", "mxfp4-pack", "nvfp4-pack")
]


def read(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    if entry(entry(settings, "sparsity_config", dict, {}), "format", str, "dense") != "dense":
        raise ValueError("it is stored sparse (sparsity_config), which lowprec does not read")
    if entry(settings, "transform_config", dict, {}):
        raise ValueError("its weights are rotated (transform_config), which lowprec does not undo")
    groups = _Groups(entry(settings, "config_groups", dict, {}).values())
    for name, stored in list(tensors.items()):
        module, _, leaf = name.rpartition(".")
        is_codes = leaf == "weight" and stored.dtype in ("int8", *parts.FP8_ELEMENTS)
        if is_codes or leaf == "weight_packed":
            with blaming(module):
                group = groups.of(module)
                format = entry(group, "format", str, None) or entry(settings, "format", str)
                if format not in (*_FORMATS, "mixed-precision"):
                    raise ValueError(f"format is {format!r}; lowprec reads {', '.join(_FORMATS)}")
                weight = _weight(tensors, module, group["weights"], dtype)
                inputs = entry(group, "input_activations", dict, None)
                yield _with_activations(weight, inputs, tensors) if inputs else weight
                _drop_zero_zero_point(tensors, f"{module}.weight_zero_point")


def _drop_zero_zero_point(tensors: dict[str, Stored], name: str) -> None:
    """Drop the all-zero, unpacked zero point that older writers gave symmetric weights."""
    if name in tensors and tensors[name].dtype != "int32" and not tensors[name].read().any():
        del tensors[name]


class _Groups:
    """The config groups that quantize weights. Of two with one target, the later has it."""

    def __init__(self, groups: Iterable[Any]) -> None:
        self._by_target = {
            str(target): group
            for group in groups
            if entry(group, "weights", dict, None)
            for target in entry(group, "targets", list)
        }
        self._expressions = Expressions(sorted(t for t in self._by_target if t.startswith("re:")))
        # A checkpoint does not say which class a module has.
        classes = [target for target in self._by_target if target[:1].isupper()]
        self._class = "Linear" if "Linear" in classes else next(iter(classes), None)

    def of(self, module: str) -> dict[str, Any]:
        """A module's group: by its own name, then expressions alphabetically, then a class."""
        if module in self._by_target:
            return self._by_target[module]
        if not (target := self._expressions.first_match(module) or self._class):
            raise ValueError("it is quantized, but none of config_groups targets it")
        return self._by_target[target]


def _weight(
    tensors: dict[str, Stored], module: str, arguments: dict[str, Any], dtype: str
) -> Weight:
    if f"{module}.weight_g_idx" in tensors:
        raise ValueError("its columns are reordered (weight_g_idx), which lowprec does not read")
    kind, bits = entry(arguments, "type", str, "int"), entry(arguments, "num_bits", int)
    name, block = f"{module}.weight", _block_of(arguments)
    scale = tensors.get(f"{name}_scale")
    if kind == "int" and bits in (4, 8):
        symmetric = entry(arguments, "symmetric", bool, True)
        return _integer_weight(tensors, name, bits, block, symmetric, dtype)
    if (kind, bits, block) == ("float", 4, (1, 16)):
        names = ("weight_packed", "weight_global_scale")
        return parts.nvfp4_weight(tensors, module, names, dtype, divides=True)
    if (kind, bits, block) == ("float", 4, (1, 32)):
        data = take_matrix(tensors, f"{name}_packed", ["uint8"])
        return parts.microscaled_weight(tensors, module, data, MXFP4(), dtype)
    if (kind, bits, block) == ("float", 8, (1, 32)) and scale and scale.dtype in parts.EXPONENTS:
        return parts.mxfp8_weight(tensors, module, dtype)
    if (kind, bits) == ("float", 8):
        return parts.fp8_weight(tensors, name, f"{name}_scale", block, dtype)
    raise ValueError(f"lowprec does not read {bits}-bit weights of type {kind!r}, block {block}")


def _with_activations(weight: Weight, arguments: dict[str, Any], tensors: Any) -> Weight:
    """No format has a static zero point, so a scale for each token stands in for that."""
    is_dynamic = arguments.get("dynamic") is True
    if arguments.get("symmetric") is False and arguments.get("strategy") == "tensor":
        arguments, is_dynamic = arguments | {"strategy": "token"}, True
    format = input_format(arguments)
    if format is None or is_dynamic:
        return weight._replace(activations=Activations.stored(format))
    return parts.calibrated(weight, tensors, format)


def input_format(arguments: dict[str, Any]) -> Format | None:
    """That of `input_activations`, or None where lowprec has none like it."""
    kind = arguments.get("type", "int"), arguments.get("num_bits")
    strategy, size = arguments.get("strategy"), arguments.get("group_size")
    block: Any = (1, size) if strategy == "group" else "row" if strategy == "token" else strategy
    if (kind, strategy, size) == (("float", 4), "tensor_group", 16):
        return NVFP4()
    if kind[0] == "float" and block == (1, 32) and "uint8" in str(arguments.get("scale_dtype")):
        return MXFP8() if kind[1] == 8 else MXFP4() if kind[1] == 4 else None
    symmetric = arguments.get("symmetric", True)
    with contextlib.suppress(TypeError, ValueError):
        if kind == ("int", 8):
            rule = "standard" if symmetric else "zero_point"
            return Int8(block[1] if strategy == "group" else block, symmetric, rule)
        if kind == ("float", 8):
            return FP8(block=block)
    return None


def _block_of(arguments: dict[str, Any]) -> Block:
    size = entry(arguments, "group_size", int, 0)
    implied = "group" if size > 0 else "channel" if size == -1 else "tensor"
    strategy = entry(arguments, "strategy", str, implied)
    if strategy in ("group", "tensor_group"):
        return parts.read_block("group_size", [1, size])
    if strategy == "block":
        return parts.read_block("block_structure", entry(arguments, "block_structure", list))
    if strategy not in ("channel", "tensor"):
        raise ValueError(f"strategy is {strategy!r}; it must be tensor, channel, group or block")
    return "row" if strategy == "channel" else "tensor"


def _take_codes(
    tensors: dict[str, Stored], name: str, bits: int
) -> tuple[dict[str, Stored], Shape]:
    if f"{name}_packed" not in tensors:
        data = take(tensors, name, ["int8"])
        if len(data.shape) != 2:
            raise ValueError(f"{name} has shape {list(data.shape)}; it must be a matrix")
        return {"data": data}, data.shape
    sizes = take(tensors, f"{name}_shape", ["int64", "int32"], (2,))
    rows, columns = sizes.read().tolist()
    if columns < 0:
        raise ValueError(f"{sizes.name} holds a negative size")
    data = take(tensors, f"{name}_packed", ["int32"], (rows, int32.length(columns, bits)))
    return {"data": data, "sizes": sizes}, (rows, columns)


def _integer_weight(
    tensors: dict[str, Stored], name: str, bits: int, block: Block, symmetric: bool, dtype: str
) -> Weight:
    if isinstance(block, tuple) and block[0] != 1:
        raise ValueError("lowprec does not read integers in blocks of several rows")
    stored, (rows, columns) = _take_codes(tensors, name, bits)
    is_packed = "sizes" in stored
    grid = (rows, ceil_div(columns, block[1]) if isinstance(block, tuple) else 1)
    stored_grid = () if block == "tensor" else grid
    stored["scale"] = take(tensors, f"{name}_scale", dtypes.FLOATS, stored_grid)
    if not symmetric and is_packed and block != "tensor":
        packed_grid = (int32.length(rows, bits), grid[1])
        stored["zero"] = take(tensors, f"{name}_zero_point", ["int32"], packed_grid)
    elif not symmetric:
        stored["zero"] = take(tensors, f"{name}_zero_point", ["int8"], stored_grid)
    format = (Int4 if is_packed and bits == 4 else Int8)(
        block[1] if isinstance(block, tuple) else "row",
        symmetric,
        "standard" if symmetric else "zero_point",
        stored["scale"].dtype.replace("64", "32"),
    )
    record = Record(format, (rows, columns), dtype)

    def assemble(
        data: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None, **_: np.ndarray
    ) -> QuantizedArray:
        scale = np.broadcast_to(scale, grid).astype(format.scale_dtype, order="C")
        offset = None
        if zero is not None:
            if zero.dtype == np.int32:
                zero = int32.unpack_zero_points(zero, rows, bits)
            offset = np.ascontiguousarray(0 - zero * scale.astype(np.float32))
        data = int32.unpack(data, columns, bits) if is_packed else data
        return record.assemble(data=data, scale=scale, offset=offset)

    return Weight(name, (rows, columns), dtype, format, stored, assemble)
