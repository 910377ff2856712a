"""An identity that refuses derivatives, where JAX would take a missing one for zero."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def undifferentiable(value: jax.Array, sources: Sequence[jax.Array], why: str) -> jax.Array:
    """The value, which came from these but has no derivative in them: asking for one raises."""
    return _guard.bind(value, *sources, why=why)


def _refuse(*_: Any, why: str) -> None:
    raise TypeError(why)


_guard = Primitive("lowprec_undifferentiable")
_guard.def_impl(lambda value, *_, why: value)
_guard.def_abstract_eval(lambda value, *_, why: value)
ad.primitive_jvps[_guard] = _refuse
batching.primitive_batchers[_guard] = lambda leaves, axes, why: (
    _guard.bind(*leaves, why=why),
    axes[0],
)
mlir.register_lowering(_guard, lambda _, value, *sources, why: [value])
