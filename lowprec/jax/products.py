"""`dot_general` and `einsum`, of an input and a dense or a packed weight."""

import functools
import inspect
import itertools
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import DotDimensionNumbers, PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from opt_einsum.parser import parse_einsum_input

from lowprec.arrays.quantized import QuantizedArray
from lowprec.core import dtypes
from lowprec.formats.recipes import Recipe, as_recipe
from lowprec.interop.jax import FRAMEWORK
from lowprec.jax import packed, training

DEFAULT_RECIPE = "fp8-blockwise"


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedArray,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    recipe: Recipe | str | None = None,
    seed: Array | None = None,
) -> Array:
    """`jax.lax.dot_general` of an input `lhs` and a weight `rhs`, in low precision.

    It works under `jit`, `grad`, `jvp`, `vmap`, `checkpoint` and `scan`. Give a Linen or NNX layer
    `dot_general=functools.partial(dot_general, recipe=...)`. Flax casts a kernel to the layer's
    `dtype` first, so that copy is what is quantized. `jnp.einsum` may swap its operands, so it
    cannot take this function, which then raises: use `einsum`.

    Each product's operands are blocked along the dimensions that it sums over: the contracted ones
    for the output, the weight's others for the input's gradient, and the input's others for the
    weight's gradient. Several dimensions are flattened into one: contracted ones in the order
    given, and others in the array's. Each index of the batch dimensions has its own tensor-wide
    scale.

    - With a quantized gradient, the input is saved quantized, so a second derivative raises
      `TypeError`. `Recipe(None, format, None)` gives exactly the dense product with a
      `fake_quantize`d weight.
    - Sharded operands are cast where they lie. A weight that must be gathered is gathered after
      each cast, so twice if its blocks have a direction, as in "mxfp8". Each shard of a gradient
      draws its own noise, so a stochastic recipe's gradients depend on the sharding.

    Args:
        lhs: The input.
        rhs: The weight. A `QuantizedArray` takes no recipe: its codes are multiplied if its blocks
            let it be seen as matrices, and otherwise it is dequantized.
        dimension_numbers: As in JAX, like `preferred_element_type` and `out_sharding`.
        precision: As in JAX. "highest" simulates the formats, even on Hopper.
        recipe: A `Recipe` or its name. None means "fp8-blockwise". A delayed one is a `ValueError`,
            since a function has nowhere to keep a history.
        seed: A key to mix into a stochastic recipe's noise. That noise comes from a hash of the
            input, the weight and the gradient, so it differs between steps and layers, and a rerun
            repeats it. A key is needed only where all three can recur unchanged.
    """
    if isinstance(lhs, QuantizedArray) or _was_swapped(lhs):
        raise TypeError(
            "dot_general was given the weight as lhs, as jnp.einsum may do; it must be rhs. For "
            "subscripts, use lowprec.jax.einsum"
        )
    settings = dimension_numbers, precision, preferred_element_type
    return product(lhs, rhs, *settings, out_sharding=out_sharding, recipe=recipe, seed=seed)


def einsum(
    subscripts: str,
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedArray,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    recipe: Recipe | str | None = None,
    seed: Array | None = None,
) -> Array:
    """`jnp.einsum` of an input `lhs` and a weight `rhs`, computed by lowprec's `dot_general`.

    The keywords are those of `dot_general`. Contracted dimensions are flattened in the weight's
    order. No subscript may repeat within an operand, or be summed over in only one, and sizes of 1
    do not broadcast.
    """
    own = functools.partial(product, recipe=recipe, seed=seed)
    return einsum_by(own, subscripts, lhs, rhs, precision, preferred_element_type, out_sharding)


def product(
    lhs: Any,
    rhs: Any,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    recipe: Recipe | str | None = None,
    seed: Array | None = None,
    amaxes: training.Amaxes | None = None,
) -> Array:
    """`amaxes` are what a delayed recipe has made of its history."""
    numbers = tuple([tuple([tuple(map(int, dims)) for dims in pair]) for pair in dimension_numbers])
    if precision is None:  # The backward pass may be traced after the caller's setting has ended.
        precision = jax.config.jax_default_matmul_precision
    precision = tuple(precision) if isinstance(precision, list) else precision
    layer = training.Layer(None, numbers, precision, preferred_element_type, out_sharding)
    if isinstance(rhs, QuantizedArray | packed.Kernel):
        if recipe is not None or seed is not None:
            raise ValueError("the weight is packed, so it takes no recipe and no seed")
        return packed.apply(layer, jnp.asarray(lhs), rhs)
    recipe = as_recipe(DEFAULT_RECIPE if recipe is None else recipe)
    if recipe.history is not None and amaxes is None:
        raise ValueError(
            "the recipe delays its scales, but a function has no state to keep their history in; "
            "use swap_linear on a Flax NNX model, or 'fp8-current'"
        )
    if seed is not None and not recipe.stochastic:
        raise ValueError("seed is given, but the recipe is not stochastic, so nothing would use it")
    x, w = jnp.asarray(lhs), jnp.asarray(rhs)
    for name, array, format in (("lhs", x, recipe.input), ("rhs", w, recipe.weight)):
        if format is not None:
            dtypes.float_name(array.dtype, f"the dtype of {name}")
    draw = None if seed is None else FRAMEWORK.draw_from(seed)
    return training.apply(layer._replace(recipe=recipe), x, w, draw, amaxes or (None, None))


def einsum_by(
    product: Callable[..., Array],
    subscripts: str,
    lhs: Any,
    rhs: Any,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    numbers, order = read_subscripts(subscripts, jnp.shape(lhs), tuple(rhs.shape))
    if (
        out_sharding is not None
    ):  # It is of the result, and the product's axes are in another order.
        spec = [*getattr(out_sharding, "spec", out_sharding), *[None] * len(order)]
        own = PartitionSpec(*[spec[order.index(dim)] for dim in range(len(order))])
        is_named = isinstance(out_sharding, NamedSharding)
        out_sharding = out_sharding.update(spec=own) if is_named else own
    y = product(lhs, rhs, numbers, precision, preferred_element_type, out_sharding=out_sharding)
    return y.transpose(order)


def read_subscripts(subscripts: str, *shapes: tuple[int, ...]) -> tuple[Any, list[int]]:
    """The dimension numbers, and the axis of their product that each axis of the result is."""
    operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    terms, result, _ = parse_einsum_input((subscripts, *operands))
    x, w = terms.split(",")
    for term, other, shape in zip((x, w), (w, x), shapes, strict=True):
        if len(term) != len(shape):
            raise ValueError(f"subscripts is {subscripts!r}, but an operand has shape {shape}")
        if len(set(term)) < len(term) or set(term) - set(other + result):
            raise ValueError(
                f"subscripts is {subscripts!r}; none may repeat within an operand, or be summed "
                "over in only one"
            )
    summed, batch = (
        [name for name in w if name not in result],
        [n for n in w if n in x and n in result],
    )
    numbers = [[tuple(map(term.index, names)) for term in (x, w)] for names in (summed, batch)]
    given = [*batch, *[name for name in x + w if name not in (*summed, *batch)]]
    return numbers, list(map(given.index, result))


def _was_swapped(lhs: object) -> bool:
    """Whether `jnp.einsum` is the caller, and has put its second operand first."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 5):
        if frame.f_globals.get("__name__") == "jax._src.numpy.einsum":
            indices, first = frame.f_locals.get("operand_indices"), frame.f_locals.get("lhs")
            return indices is not None and (first is lhs) == (indices[0] == 1)
    return False
