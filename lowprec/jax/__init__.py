"""Training in JAX. Importing this also makes results pytrees."""

from lowprec.formats.recipes import Recipe
from lowprec.jax import bridge  # noqa: F401
from lowprec.jax.training import dot_general

__all__ = ["Recipe", "dot_general"]
