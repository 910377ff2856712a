"""Arrays to low-precision formats and back, at memory speed, in any framework."""

from lowprec.api import (
    amax,
    dequantize,
    empty,
    fake_quantize,
    gptq,
    matmul,
    quantize,
    quantize_both,
    quantize_many,
)
from lowprec.blocked import from_blocked, to_blocked
from lowprec.files import load, save
from lowprec.formats import FP8, MXFP4, MXFP6, MXFP8, MXINT8, NF4, NVFP4, Format, Int, Int4, Int8
from lowprec.interop.safe_globals import allow_in_torch_load as _allow_in_torch_load
from lowprec.pair import QuantizedPair
from lowprec.quantized import QuantizedArray
from lowprec.quantized import unpickle as _unpickle
from lowprec.shards import concatenate, stack
from lowprec.state import DelayedScaling, RandomState
from lowprec.version import __version__

__all__ = [
    "FP8",
    "MXFP4",
    "MXFP6",
    "MXFP8",
    "MXINT8",
    "NF4",
    "NVFP4",
    "DelayedScaling",
    "Format",
    "Int",
    "Int4",
    "Int8",
    "QuantizedArray",
    "QuantizedPair",
    "RandomState",
    "__version__",
    "amax",
    "concatenate",
    "dequantize",
    "empty",
    "fake_quantize",
    "from_blocked",
    "gptq",
    "load",
    "matmul",
    "quantize",
    "quantize_both",
    "quantize_many",
    "save",
    "stack",
    "to_blocked",
]

_allow_in_torch_load(_unpickle, QuantizedPair)
