"""The public functions.

Each describes its arrays, looks up the call that was prepared for that signature, and runs it.
Everything is checked before anything runs, so that a refused call changes nothing.
"""

from lowprec.ops import numpy_functions, writing
from lowprec.ops.feedback import gptq
from lowprec.ops.many import quantize_many
from lowprec.ops.products import matmul
from lowprec.ops.quantizing import empty, fake_quantize, quantize, quantize_both, zeros
from lowprec.ops.values import amax, dequantize

__all__ = [
    "amax",
    "dequantize",
    "empty",
    "fake_quantize",
    "gptq",
    "matmul",
    "numpy_functions",
    "quantize",
    "quantize_both",
    "quantize_many",
    "writing",
    "zeros",
]
