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
