"""lowprec's operations as a JAX primitive, with its gradient, batching and sharding."""

from lowprec.jax.bridge import native, pytrees  # noqa: F401
from lowprec.jax.bridge.gradient import multiply
from lowprec.jax.bridge.primitive import RecordedCall

__all__ = ["RecordedCall", "multiply"]

native.register()
