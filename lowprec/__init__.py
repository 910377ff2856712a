"""Low-precision arrays for NumPy, CuPy, PyTorch and JAX.

These rules hold for every function:

- An input is a NumPy, CuPy, PyTorch or JAX array, or any object with `__dlpack__`. Values to
  quantize are float16, bfloat16, float32 or float64, with at least one dimension and any strides.
- Work runs on the input's device and its framework's current stream, and outputs are arrays of that
  framework. Other DLPack objects give NumPy arrays on the host and CuPy arrays on a GPU. A GPU
  array is never processed on the CPU.
- A format is a `Format` or its name, such as "mxfp4". A *tensor-wide scale* is the scale of a
  per-tensor format, or NVFP4's global scale.
- An `out` argument is overwritten and returned. It must not overlap an input, a state object or
  another output, unless the function says that it may.
- JAX arrays are immutable, so with them `out`, `noop`, `DelayedScaling` and `RandomState` raise
  `TypeError`.
- A wrong argument raises `TypeError` or `ValueError`, and the call then changes nothing.

`import lowprec` imports no framework but NumPy, and none of `lowprec.checkpoints`, `compat`,
`fused`, `jax` or `torch`. `lowprec.__version__` is the version, as a string.
"""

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
from lowprec.ops.blocked import from_blocked, to_blocked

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
