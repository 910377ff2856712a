"""A linear map with a transpose of its own. Unlike a `custom_vjp`, it also runs forwards."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[jax.Array]


class _Map(NamedTuple):
    forward: Callable[[Arrays, Arrays], jax.Array]  # Of the constants and the variables.
    backward: Callable[[Arrays, jax.Array], Arrays]  # Of the constants and a gradient.
    constants: int
    type: Any

    def __call__(self, *leaves: jax.Array) -> jax.Array:
        return self.forward(leaves[: self.constants], leaves[self.constants :])


def linear(
    forward: Callable[[Any, Any], jax.Array],
    backward: Callable[[Any, jax.Array], Any],
    constants: Any,
    variables: Any,
    type: Any,
) -> jax.Array:
    """`forward(constants, variables)`, an array of that type. Both arguments are pytrees.

    `backward(constants, gradient)` gives a tree like `variables`. Neither may close over a tracer.
    """
    (fixed, of_fixed), (varied, of_varied) = map(jax.tree.flatten, (constants, variables))
    own = _Map(
        lambda fixed, varied: forward(of_fixed.unflatten(fixed), of_varied.unflatten(varied)),
        lambda fixed, gradient: jax.tree.leaves(backward(of_fixed.unflatten(fixed), gradient)),
        len(fixed),
        type,
    )
    return _primitive.bind(*fixed, *varied, map=own)


def _jvp(leaves: Arrays, tangents: Sequence[Any], *, map: _Map) -> tuple[Any, Any]:
    varied = [ad.instantiate_zeros(each) for each in tangents[map.constants :]]
    fixed = leaves[: map.constants]
    return _primitive.bind(*leaves, map=map), _primitive.bind(*fixed, *varied, map=map)


def _transpose(gradient: Any, *leaves: Any, map: _Map) -> list[Any]:
    if isinstance(gradient, ad.Zero):
        return [None] * len(leaves)
    found = *[None] * map.constants, *map.backward(leaves[: map.constants], gradient)
    pairs = zip(leaves, found, strict=True)
    return [own if ad.is_undefined_primal(leaf) else None for leaf, own in pairs]


def _batch(leaves: Arrays, axes: Sequence[int | None], *, map: _Map) -> tuple[jax.Array, int]:
    of_fixed, of_varied = tuple(axes[: map.constants]), tuple(axes[map.constants :])

    def forward(fixed: Arrays, varied: Arrays) -> jax.Array:
        return jax.vmap(map.forward, (of_fixed, of_varied))(tuple(fixed), tuple(varied))

    def backward(fixed: Arrays, gradient: jax.Array) -> Arrays:
        stacks = jax.vmap(map.backward, (of_fixed, 0))(tuple(fixed), gradient)
        pairs = zip(stacks, of_varied, strict=True)
        return [own.sum(0) if axis is None else jnp.moveaxis(own, 0, axis) for own, axis in pairs]

    own = map._replace(forward=forward, backward=backward)
    return _primitive.bind(*leaves, map=own._replace(type=type_of(own, *leaves))), 0


def type_of(function: Any, *arguments: Any) -> Any:
    """That of its result, with how it is spread over devices."""
    return jax.make_jaxpr(function)(*arguments).out_avals[0]


def _apply(*leaves: jax.Array, map: _Map) -> jax.Array:
    return map(*leaves)


_primitive = Primitive("lowprec_linear")
_primitive.def_impl(_apply)
_primitive.def_abstract_eval(lambda *_, map: map.type)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_apply, multiple_results=False))
