"""Training in JAX. Importing this also makes results pytrees."""

from lowprec.jax import pytrees  # noqa: F401
from lowprec.jax.training import dot_general
from lowprec.recipes import Recipe

__all__ = ["Recipe", "dot_general"]
