"""From a caller's arguments to prepared calls, and from their outputs to results.

Each function describes its arrays, looks up what was prepared for that signature, and runs it.
Everything is checked before anything runs, so that a refused call changes nothing.
"""

from lowprec.ops.fusing import gated, rms_norm
from lowprec.ops.many import quantize_many
from lowprec.ops.options import Options
from lowprec.ops.quantizing import BOTH, empty, fake_quantize, quantize
from lowprec.ops.values import amax, dequantize, rotate

__all__ = [
    "BOTH",
    "Options",
    "amax",
    "dequantize",
    "empty",
    "fake_quantize",
    "gated",
    "quantize",
    "quantize_many",
    "rms_norm",
    "rotate",
]
