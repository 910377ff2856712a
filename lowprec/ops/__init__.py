"""The public functions. Each checks its arguments, and runs a call that was prepared for them."""

from lowprec.ops.api import (
    FormatLike,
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

__all__ = [
    "FormatLike",
    "amax",
    "dequantize",
    "empty",
    "fake_quantize",
    "gptq",
    "matmul",
    "quantize",
    "quantize_both",
    "quantize_many",
]
