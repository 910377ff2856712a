"""The MXFP4 experts of gpt-oss. Read only."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowprec.checkpoints.dialects.parts import EXPONENTS, take
from lowprec.checkpoints.weight import Weight
from lowprec.files.container import Stored
from lowprec.files.manifest import Record
from lowprec.formats import MXFP4
from lowprec.quantized import QuantizedArray


def read(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    for name in [name for name in tensors if name.endswith("_blocks")]:
        yield _experts(tensors, name.removesuffix("_blocks"), dtype)


def _experts(tensors: dict[str, Stored], name: str, dtype: str) -> Weight:
    data = take(tensors, f"{name}_blocks", ["uint8"])
    if len(data.shape) != 4 or data.shape[-1] != 16:
        raise ValueError(f"{data.name} has shape {list(data.shape)}; it must be [E, N, K/32, 16]")
    experts, outputs, blocks, _ = data.shape
    scale = take(tensors, f"{name}_scales", EXPONENTS, data.shape[:-1])
    # The dense model holds [E, K, N], so the stored blocks run along its axis -2.
    record = Record(MXFP4(), (experts, blocks * 32, outputs), dtype, axis=-2)

    def assemble(data: np.ndarray, scale: np.ndarray) -> QuantizedArray:
        rows = data.reshape(experts, outputs, blocks * 16)
        return record.assemble(data=rows, scale=scale.view(np.uint8))

    parts = {"data": data, "scale": scale}
    return Weight(name, record.shape, dtype, record.format, parts, assemble)
