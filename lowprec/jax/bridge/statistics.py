"""An amax in XLA's own operations, which it can shard, or fuse with what makes the values."""

import jax

from lowprec.interop.jax import as_bits


def largest(x: jax.Array, stacked_dims: int) -> jax.Array:
    """That of each stacked tensor. Magnitudes order as their bits do, with NaN on top."""
    magnitudes = as_bits(jax.lax.stop_gradient(x)) << 1 >> 1
    bits = magnitudes.max(tuple(range(stacked_dims, x.ndim)), initial=0)
    return jax.lax.bitcast_convert_type(bits, x.dtype)
