"""Arrays to low-precision formats and back, at memory speed, in any framework."""

from lowprec.arrays.blocked import from_blocked, to_blocked
from lowprec.arrays.joining import concatenate, stack
from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.quantized import QuantizedArray
from lowprec.arrays.state import DelayedScaling, RandomState
from lowprec.core.version import __version__
from lowprec.files import load, save
from lowprec.formats import FP8, MXFP4, MXFP6, MXFP8, MXINT8, NF4, NVFP4, Format, Int, Int4, Int8
from lowprec.interop.safe_globals import allow_in_torch_load as _allow_in_torch_load
from lowprec.migrations import SAFE_TO_LOAD as _SAFE_TO_LOAD
from lowprec.ops import (
    amax,
    dequantize,
    empty,
    fake_quantize,
    gptq,
    matmul,
    quantize,
    quantize_both,
    quantize_many,
    zeros,
)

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
    "zeros",
]

_allow_in_torch_load(*_SAFE_TO_LOAD)
