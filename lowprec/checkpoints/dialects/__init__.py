"""The ways that checkpoints store quantized weights, one module for each."""

from typing import Any

from lowprec.checkpoints.dialects import (
    bitsandbytes,
    compressed_tensors,
    gpt_oss,
    gptq,
    hf_fp8,
    modelopt,
)
from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors
from lowprec.checkpoints.dialects.native import Native
from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.weight import Weight
from lowprec.files.container import Stored
from lowprec.files.documents import blaming, entry

DEFAULT_TARGET = "compressed-tensors"
TARGETS: dict[str, type[Target]] = {
    "compressed-tensors": CompressedTensors,
    "hf-fp8": hf_fp8.HfFp8,
    "gpt-oss": gpt_oss.GptOss,
    "lowprec": Native,
}
_READERS = {
    "compressed-tensors": compressed_tensors.read,
    "fp8": hf_fp8.read,
    "modelopt": modelopt.read,
    "mxfp4": gpt_oss.read,
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "bitsandbytes": bitsandbytes.read,
}
_IMPLIED = {"quant_algo": "modelopt", "load_in_8bit": "bitsandbytes"}  # By older configs' keys.


def read(settings: dict[str, Any], tensors: dict[str, Stored], dtype: str) -> list[Weight]:
    """The weights that a `quantization_config` describes. Their arrays leave `tensors`."""
    with blaming("quantization_config"):
        implied = next((_IMPLIED[key] for key in _IMPLIED if key in settings), "")
        method = entry(settings, "quant_method", str, implied)
        if method not in _READERS:
            raise ValueError(f"quant_method is {method!r}; lowprec reads {', '.join(_READERS)}")
    return list(_READERS[method](settings, tensors, dtype))
