"""NVFP4 as NVIDIA's ModelOpt writes it. Read only."""

from collections.abc import Iterator
from typing import Any

from lowprec.checkpoints.dialects.parts import nvfp4_weight
from lowprec.checkpoints.weight import Weight
from lowprec.files.container import Stored
from lowprec.files.documents import entry


def read(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> Iterator[Weight]:
    algorithm = entry(entry(settings, "quantization", dict, settings), "quant_algo", str)
    if algorithm != "NVFP4":
        raise ValueError(f"ModelOpt's quant_algo is {algorithm!r}; lowprec reads 'NVFP4'")
    # Excluded modules show by their dtype, so `exclude_modules` is not needed.
    for name, stored in list(tensors.items()):
        if name.endswith(".weight") and stored.dtype == "uint8":
            module = name.removesuffix(".weight")
            yield nvfp4_weight(tensors, module, ("weight", "weight_scale_2"), dtype, divides=False)
