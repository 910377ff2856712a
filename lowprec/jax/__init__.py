"""Low-precision training and packed models, for JAX 0.10 or later and Flax.

The functions of `lowprec` take JAX arrays without this module. Importing it registers quantized
arrays as pytrees, which otherwise happens at lowprec's first JAX array, and lets an exported
program find lowprec's kernels.

- An eager call compiles once for each shape, dtype and format. A new `amax` or `seed` compiles
  nothing.
- Traced values cannot be read. So inside a transformation, `concatenate` needs `check=False` for a
  format with a tensor-wide scale, `q.to` cannot leave JAX, and `gptq` raises.

**`vmap`** gives the bytes of separate calls, stacked along a new first axis, which a tensor-wide
scale gains too. The stack dequantizes as a whole, and can be mapped or scanned again. Keep
`out_axes` at 0 for quantized arrays: another can raise `ValueError`, at once or at the array's
first use.

Quantizing, dequantizing, and a product of which only `a` is mapped run as one call. These run as a
loop: other products, stochastic rounding, an `amax=` or an x that is not mapped, `lowprec.amax`,
rearranging scales, and 1-D inputs with square blocks or padded "gemm" scales. A stack of the last
kind is not a quantized matrix, and raises `ValueError` outside `vmap`.

**Sharded arrays** are processed where they lie, on meshes with `Auto` or `Explicit` axes. Where
shards cannot work alone, XLA gathers first, and the bytes are still those of one device:

- A dimension is gathered if its shards are unequal, or cut a block, a packed byte, a rotated run, a
  row that has one scale, or the tiles or padding of "gemm" scales. With those, MX and NVFP4 can be
  cut only across rows, at multiples of 128.
- So is the mapped dimension of a `vmap` that loops, a product's experts, the tokens that `offsets`
  divides, and the leading dimensions of stacked weights.
- The whole array is gathered for stochastic rounding; for `amax=` or `scale=` in a per-tensor
  format with no NaN code, such as "int8-tensor"; for fused functions and rearranging scales or
  codes; for indexing, reshaping or joining that JAX cannot give an `Explicit` sharding; and in a
  program that does not use Shardy, JAX's default partitioner.

A product runs on the shards of its weight, cut along N or K, and keeps any other cut of its tokens.
Parts along K are added in float32. Tokens that are cut over the same devices move, so that the
weight need not. Of two quantized operands, the larger stays.

Inside `shard_map`, a shard is a tensor of its own, for `dot_general` too, and mesh axes that are
not manual are gathered. Cut shards at block boundaries. An array with compact scales may be cut
along its blocked last axis, as for a row-parallel layer.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from lowprec.formats.recipes import Recipe
from lowprec.jax import bridge  # noqa: F401
from lowprec.jax.packed import promote_dtype
from lowprec.jax.products import dot_general, einsum

if TYPE_CHECKING:
    from lowprec.jax.flax_types import PackedKernel
    from lowprec.jax.models import History, Packed, quantize_model, swap_linear

# Flax may be missing, or fail with this JAX. The names that need it then raise its error.
with contextlib.suppress(Exception):
    importlib.import_module("lowprec.jax.flax_types")

__all__ = [
    "History",
    "Packed",
    "PackedKernel",
    "Recipe",
    "dot_general",
    "einsum",
    "promote_dtype",
    "quantize_model",
    "swap_linear",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "flax_types" if name == "PackedKernel" else "models"
    return getattr(importlib.import_module(f"lowprec.jax.{home}"), name)
