"""Training and packed models in JAX.

Importing this also makes results pytrees, and lets a stored program find lowprec's kernels.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from lowprec.formats.recipes import Recipe
from lowprec.jax import bridge  # noqa: F401
from lowprec.jax.packed import promote_dtype
from lowprec.jax.products import dot_general, einsum

if TYPE_CHECKING:
    from lowprec.jax.models import quantize_model, swap_linear

with contextlib.suppress(ImportError):  # Flax is optional.
    from lowprec.jax import flax_types  # noqa: F401

__all__ = ["Recipe", "dot_general", "einsum", "promote_dtype", "quantize_model", "swap_linear"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("lowprec.jax.models"), name)
