"""Opening a model: its config and the headers of its shards, but none of its values."""

import re
import tokenize
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowprec.checkpoints import configs, dialects, names
from lowprec.checkpoints.dialects import native
from lowprec.checkpoints.dialects.parts import FP8_ELEMENTS
from lowprec.checkpoints.families import family_of
from lowprec.checkpoints.reading.locate import (
    CONFIG,
    GPTQ_CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    Location,
    has_suffix,
    locate,
    read_config,
)
from lowprec.checkpoints.weight import Weight, assembled
from lowprec.files import container, manifest
from lowprec.files.container import Stored
from lowprec.files.documents import blaming, checked_size

# Calibration that only means something under the quantization config that it came with.
_CALIBRATION = re.compile(
    r"(\.(input|output|[qkv])|[._]activation)_(global_scale|scale|zero_point)$"
)
_WEIGHT_PARAMETERS = re.compile(r"\.weight_(scale(_inv|_2)?|zero_point|global_scale)$")
# In these states of compressed-tensors, weights have their scales but are still dense.
_UNCOMPRESSED = ("initialized", "calibration", "frozen")
_NEEDS_CONFIG = (".weight_packed", ".qweight", ".weight_scale_2", "_proj_blocks", ".weight.absmax")


class Model(NamedTuple):
    location: Location
    config: dict[str, Any]  # Empty if there is none.
    weights: list[Weight]
    dtype: str  # What a loader will compute in.
    warnings: list[str]


def open_model(model: str, location: Location | None = None) -> Model:
    """`location` is for a model whose shards another loader has chosen."""
    location = location or locate(model)
    config = read_config(location.folder)
    stated = configs.stated_dtype(config)
    if has_suffix(location.shards[0], ".npy"):
        weight = _npy_weight(location.shards[0])
        return Model(location, config, [weight], _commonest_dtype([weight]), [])

    warnings = [*location.warnings]
    tensors, weights, is_native = _read_shards(location, warnings)
    dtype = stated or _commonest_dtype([*map(Weight.plain, tensors.values())])
    with blaming(model):
        settings = configs.quantization(config)
        if not settings and any(name.endswith(".qweight") for name in tensors):
            settings = _beside_config(location, GPTQ_CONFIG, "gptq")
        settings = settings or _beside_config(location, MODELOPT_CONFIG, "modelopt")
        if settings and settings.get("quant_method") == "lowprec":
            weights = native.with_activations(settings, weights)
        elif settings:
            found = dialects.read(settings, tensors, dtype)
            weights += _as_the_model_holds_them(found, settings, config)
            warnings += _drop_calibration(tensors, settings)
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


def _as_the_model_holds_them(weights: list[Weight], settings: Any, config: Any) -> list[Weight]:
    """These libraries turn GPT-2's `[in, out]` matrices into those of linear layers."""
    if settings.get("quant_method", "bitsandbytes") not in ("gptq", "awq", "bitsandbytes"):
        return weights
    conv1d = family_of(config).conv1d
    return [w.transposed() if names.ends_in(w.module, conv1d) else w for w in weights]


def _beside_config(location: Location, name: str, method: str) -> dict[str, Any]:
    settings = read_config(location.folder, name)
    return settings and {"quant_method": method, **settings}


def _drop_calibration(tensors: dict[str, Stored], settings: dict[str, Any]) -> list[str]:
    """Drop activation scales. An unused weight scale is an error: the config was misread."""
    unused = [*filter(_WEIGHT_PARAMETERS.search, tensors)]
    for name in unused:
        is_dense = f"{name.rpartition('.')[0]}.weight" in tensors
        if not (is_dense and settings.get("quantization_status") in _UNCOMPRESSED):
            raise ValueError(f"{name} is left over: the quantization_config has no use for it")
    stale = [tensors.pop(name) for name in [*unused, *filter(_CALIBRATION.search, tensors)]]
    if not stale:
        return []
    return [f"{len(stale)} calibration tensors, such as {stale[0].name}, are left out"]


def _read_shards(
    location: Location, warnings: list[str]
) -> tuple[dict[str, Stored], list[Weight], bool]:
    """The loose tensors, the arrays that lowprec quantized, and whether lowprec wrote the files."""
    tensors: dict[str, Stored] = {}
    weights, is_native, unseen = [], False, dict(location.shard_of)
    for shard in location.shards:
        found, metadata = container.read_header(shard)
        if twice := found.keys() & tensors.keys():
            clash = f"{min(twice)} is in both {tensors[min(twice)].path} and {shard}"
            if not location.shard_of:
                raise ValueError(clash)
            warnings.append(f"{clash}; lowprec reads the second, as transformers does")
        for name in found:
            if unseen.get(name) == shard:
                del unseen[name]
        is_native |= manifest.KEY in metadata
        with blaming(shard):
            for name, (record, parts) in manifest.claim(metadata, found).items():
                assemble = partial(assembled, record)
                weights.append(
                    Weight(name, record.shape, record.dtype, record.format, parts, assemble)
                )
        tensors |= found
    if unseen:
        name, shard = unseen.popitem()
        raise ValueError(f"{shard} does not hold {name}, though {INDEX} says so")
    return tensors, weights, is_native


def _refuse_unread_codes(tensors: dict[str, Stored]) -> None:
    """Refuse leftover codes, which would be garbage if copied or cast without scales."""
    for name, stored in tensors.items():
        is_codes = stored.dtype in ("int8", "uint8", *FP8_ELEMENTS)
        if name.endswith(_NEEDS_CONFIG) or (is_codes and name.endswith((".weight", "_proj"))):
            raise ValueError(
                f"{name} is quantized ({stored.dtype}), but has no scale that a "
                f"quantization_config in {CONFIG} accounts for"
            )


def _npy_weight(path: Path) -> Weight:
    with blaming(path):
        checked_size(path)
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
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name)
