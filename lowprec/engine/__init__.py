"""From a caller's arguments to prepared calls, and from their outputs to results.

Each function describes its arrays, looks up what was prepared for that signature, and runs it.
Everything is checked before anything runs, so that a refused call changes nothing.
"""

from lowprec.engine.fusing import gated, rms_norm
from lowprec.engine.many import quantize_many
from lowprec.engine.options import Options
from lowprec.engine.quantizing import BOTH, empty, fake_quantize, quantize
from lowprec.engine.values import amax, dequantize, rotate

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
