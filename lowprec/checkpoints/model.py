"""Opening a model: its config and the headers of its shards, but none of its values."""

import re
import tokenize
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowprec.checkpoints import dialects
from lowprec.checkpoints.locate import CONFIG, INDEX, MODELOPT_CONFIG, Location, locate
from lowprec.checkpoints.weight import Weight
from lowprec.core import dtypes
from lowprec.files import container, manifest
from lowprec.files.container import Stored
from lowprec.files.documents import blaming, entry, read_object, regular_size

CONFIG_LIMIT = 16_000_000  # Bytes.
DTYPE_KEYS = ("dtype", "torch_dtype")

# Calibration that only means something under the quantization config that it came with.
_CALIBRATION = re.compile(
    r"\.((input|output|activation|[qkv])_(global_scale|scale|zero_point)"
    r"|weight_(scale|zero_point|global_scale))$"
)
_NEEDS_CONFIG = (".weight_packed", ".qweight", ".weight_scale_2", "_proj_blocks")


class Model(NamedTuple):
    location: Location
    config: dict[str, Any]  # Empty if there is none.
    weights: list[Weight]
    dtype: str  # What a loader will compute in.
    warnings: list[str]


def open_model(model: str) -> Model:
    location = locate(model)
    config = _read_config(location, CONFIG)
    stated = [config[key] for key in DTYPE_KEYS if config.get(key) in dtypes.FLOATS]
    if location.shards[0].suffix == ".npy":
        weight = _npy_weight(location.shards[0])
        return Model(location, config, [weight], _commonest_dtype([weight]), [])

    tensors, weights, is_native = _read_shards(location)
    dtype = stated[0] if stated else _commonest_dtype([*map(Weight.plain, tensors.values())])
    warnings = []
    modelopt = _read_config(location, MODELOPT_CONFIG)
    with blaming(model):
        settings = entry(config, "quantization_config", dict, {})
        if modelopt and not settings:
            settings = {"quant_method": "modelopt", **modelopt}
        if settings and settings.get("quant_method") != "lowprec":
            weights += dialects.read(settings, tensors, dtype)
            if stale := [tensors.pop(name) for name in [*filter(_CALIBRATION.search, tensors)]]:
                warnings.append(
                    f"{len(stale)} calibration tensors, such as {stale[0].name}, are left out"
                )
        if settings or not is_native:  # `lowprec.save` takes plain arrays of any dtype.
            _refuse_unread_codes(tensors)
        weights += map(Weight.plain, tensors.values())
        for name, count in Counter(weight.name for weight in weights).items():
            if count > 1:
                raise ValueError(f"{name} is stored {count} times")
    weights.sort(key=lambda weight: _natural_order(weight.name))
    warnings += [f"{weight.name}: {weight.warning}" for weight in weights if weight.warning]
    return Model(
        location, config, weights, dtype if stated else _commonest_dtype(weights), warnings
    )


def _read_config(location: Location, name: str) -> dict[str, Any]:
    if location.folder is None or not (location.folder / name).exists():
        return {}
    return read_object(location.folder / name, CONFIG_LIMIT)


def _read_shards(location: Location) -> tuple[dict[str, Stored], list[Weight], bool]:
    """The loose tensors, the arrays that lowprec quantized, and whether lowprec wrote the files."""
    tensors: dict[str, Stored] = {}
    weights, is_native, unseen = [], False, dict(location.shard_of)
    for shard in location.shards:
        found, metadata = container.read_header(shard)
        found = {
            name: at for name, at in found.items() if location.shard_of.get(name, shard) == shard
        }
        for name in found:
            if name in tensors:
                raise ValueError(f"{name} is in both {tensors[name].path} and {shard}")
            unseen.pop(name, None)
        is_native |= manifest.KEY in metadata
        with blaming(shard):
            for name, (record, parts) in manifest.claim(metadata, found).items():
                weights.append(
                    Weight(name, record.shape, record.dtype, record.format, parts, record.assemble)
                )
        tensors |= found
    if unseen:
        name, shard = unseen.popitem()
        raise ValueError(f"{shard} does not hold {name}, though {INDEX} says so")
    return tensors, weights, is_native


def _refuse_unread_codes(tensors: dict[str, Stored]) -> None:
    """Codes that were copied or cast without their scales would be garbage."""
    for name, stored in tensors.items():
        is_codes = stored.dtype.startswith("float8") or stored.dtype in ("int8", "uint8")
        if name.endswith(_NEEDS_CONFIG) or (is_codes and name.endswith((".weight", "_proj"))):
            raise ValueError(
                f"{name} is quantized ({stored.dtype}), but has no scale that a "
                f"quantization_config in {CONFIG} accounts for"
            )


def _npy_weight(path: Path) -> Weight:
    with blaming(path):
        regular_size(path)
        try:
            mapped = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, SyntaxError, TypeError, OverflowError, tokenize.TokenError) as error:
            raise ValueError(f"it is truncated, or not a .npy file of numbers ({error})") from None
        dtype, is_transposed = mapped.dtype.name, not mapped.flags.c_contiguous
        if dtype not in container.TAGS:
            raise ValueError(f"its dtype is {mapped.dtype}; save it as float32")

    def assemble(data: np.ndarray) -> np.ndarray:
        return np.asarray(data.T if is_transposed else data, dtype, order="C")

    stored_shape = mapped.shape[::-1] if is_transposed else mapped.shape
    stored = Stored(path, path.stem, mapped.offset, stored_shape, mapped.dtype.str)
    return Weight(path.stem, mapped.shape, dtype, None, {"data": stored}, assemble)


def _commonest_dtype(weights: list[Weight]) -> str:
    sizes: Counter[str] = Counter()
    for weight in weights:
        if weight.is_float and "scale" not in weight.name:
            sizes[weight.dtype] += weight.size
    return sizes.most_common(1)[0][0] if sizes else "bfloat16"


def _natural_order(name: str) -> str:
    """Puts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name)
