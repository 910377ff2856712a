"""Whole Flax NNX models, for training in low precision or with packed weights."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import errors, nnx
from jax import Array

from lowprec import ops
from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints import names
from lowprec.checkpoints.planning.request import can_search, pairs_of, parse_request
from lowprec.core.layout import Shape
from lowprec.formats import Format
from lowprec.formats.recipes import Recipe, as_recipe
from lowprec.jax import packed, products
from lowprec.jax.matrices import Matrix, MatrixDims

Model = TypeVar("Model", bound=nnx.Module)
_USUAL = (
    *(None, jax.lax.dot_general, jnp.einsum, nnx.nn.dtypes.promote_dtype),
    *(products.dot_general, products.einsum, packed.promote_dtype),
)


class Packed(nnx.Variable):
    """An NNX variable that holds a packed kernel, as matrices `[..., outputs, inputs]`.

    It is no `Param`, so optimizers leave it alone. Its arrays stay sharded as the kernel was, but
    it has none of Flax's sharding metadata.
    """


class History(nnx.Variable):
    """An NNX variable that holds the latest amaxes of a delayed layer's input and weight.

    It is no `Param`, so optimizers leave it alone. A scale comes from the largest amax, which
    unlike in PyTorch includes the present one: a JAX transformation may drop what a layer writes,
    and a stale scale would saturate. The gradient's scale uses no history. Nor do the others after
    `model.eval()`, or in a `jax.jit` that closes over the model. An infinity gives NaN.
    """


def swap_linear(
    model: Model, recipe: Recipe | str = products.DEFAULT_RECIPE, *, skip: str | Iterable[str] = ()
) -> Model:
    """Convert a Flax NNX model to low-precision training, in place, and return it.

    It takes `Linear`, `LinearGeneral` and `Einsum` layers, so attention's projections too, and
    stacks of them along leading axes for `nnx.scan`. It leaves subclasses, which may compute
    something else, and raises for a layer that has a product of its own.

    Args:
        model: An `nnx.Module`.
        recipe: A `Recipe` or its name. "fp8-delayed" gives each layer a `History`.
        skip: One or more globs over whole parts of a layer's dotted path, such as "head" or
            "blocks.0". One that matches nothing raises.
    """
    recipe = as_recipe(recipe)
    for layer in _chosen(model, [skip] if isinstance(skip, str) else [*skip]).values():
        is_einsum = isinstance(layer, nnx.Einsum)
        product: Any = _Product(recipe, is_einsum)
        if recipe.history:
            product = nnx.data(_Delayed(product, _stack_of(layer)))
        _set_product(layer, product)
    return model


def quantize_model(
    model: Model,
    format: Format | str,
    *,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, Format | str] | None = None,
    search: bool = False,
) -> Model:
    """Pack the layers of a Flax NNX model that `swap_linear` takes, in place, and return it.

    Each kernel becomes a `Packed`, with blocks along the dimensions that its layer sums over. A
    head is packed unless you skip it. The model works under `nnx.jit`, `split` and `merge`, and
    gradients reach inputs and biases.

    Args:
        model: An `nnx.Module`.
        format: A format or its name.
        skip: Patterns of layers to leave, as for `swap_linear`.
        overrides: Maps such patterns to other formats. The last match counts.
        search: Whether to search for each block's scale.
    """
    request = parse_request(format, None, None, skip, pairs_of(overrides), search, None)
    kernels, layers = [], _chosen(model, request.skip, dict(request.overrides))
    norms = [
        m for _, m in nnx.iter_graph(model) if isinstance(m, nnx.SpectralNorm | nnx.WeightNorm)
    ]
    normalized = {id(inner) for norm in norms for _, inner in nnx.iter_graph(norm)}
    for path, layer in layers.items():
        if id(layer) in normalized or _own_hook(layer, "promote_dtype"):
            raise ValueError(
                f"{path} is changed at each call, which a packed one cannot be; skip it"
            )
        matching = [own for pattern, own in request.overrides if names.matches(pattern, path)]
        if not isinstance(own := [request.format, *matching][-1], Format):
            raise ValueError(f"{own} is no quantized format; to leave {path} dense, skip it")
        kernels.append((layer, *_pack(layer, own, search and can_search(own))))
    for layer, q, promotion in kernels:  # Nothing changes unless every layer can be packed.
        layer.kernel, layer.promote_dtype = Packed(q), promotion
        _set_product(layer, _Product(None, isinstance(layer, nnx.Einsum)))
    return model


def _chosen(model: object, skip: Iterable[str], others: Iterable[str] = ()) -> dict[str, Any]:
    """The dense layers, by the paths of their kernels. Every pattern must match some layer."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a Flax NNX module")
    layers = {
        ".".join(map(str, [*path, "kernel"])): module
        for path, module in nnx.iter_graph(model)
        if type(module) in (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)
    }
    for pattern in (*skip, *others):
        if not any(names.matches(pattern, path) for path in layers):
            raise ValueError(f"{pattern!r} matches no layer; their names begin {[*layers][:5]}")
    chosen = {
        path: layer
        for path, layer in layers.items()
        if not isinstance(layer.kernel, Packed) and not any(names.matches(p, path) for p in skip)
    }
    for path, layer in chosen.items():
        if hook := _own_hook(layer, "dot_general", "dot_general_cls", "einsum_op"):
            raise ValueError(
                f"the layer of {path} has its own {hook}, which would be lost; skip it"
            )
    return chosen


def _own_hook(layer: Any, *hooks: str) -> str | None:
    """The first that is neither Flax's default nor lowprec's."""
    for name in hooks:
        hook = getattr(layer, name, None)
        hook = hook.func if isinstance(hook, functools.partial) else hook
        if not isinstance(hook, _Product | _Delayed) and not any(hook is own for own in _USUAL):
            return name
    return None


def _kernel_dims(layer: Any) -> MatrixDims:
    if isinstance(layer, nnx.Linear):
        return MatrixDims((), (1,), (0,))
    if isinstance(layer, nnx.LinearGeneral):
        start, end = len(layer.batch_axis), len(layer.batch_axis) + len(layer.in_features)
        rank = end + len(layer.out_features)
        return MatrixDims.of(rank, tuple(range(start)), tuple(range(start, end)))
    of_x, of_w = layer.einsum_str.partition("->")[0].split(",")
    elided = len(layer.kernel_shape) - len(of_w.replace("...", ""))
    shapes = (1,) * len(of_x.replace("...", "." * elided)), tuple(layer.kernel_shape)
    ((_, summed), (_, batch)), _ = products.read_subscripts(layer.einsum_str, *shapes)
    return MatrixDims.of(len(shapes[1]), batch, summed)


def _stack_of(layer: Any) -> Shape:
    """The leading dimensions of layers that were made under `vmap`, to run under `scan`."""
    if isinstance(layer, nnx.Einsum):
        return layer.kernel.shape[: layer.kernel.ndim - len(layer.kernel_shape)]
    return layer.kernel.shape[: -sum(map(len, _kernel_dims(layer)))]


def _pack(layer: Any, format: Format, search: bool) -> tuple[QuantizedArray, "_Promotion"]:
    kernel, dims, stack = layer.kernel[...], _kernel_dims(layer), len(_stack_of(layer))
    batch, rows, columns = [tuple([dim + stack for dim in own]) for own in dims]
    matrix = Matrix.flat(jax.typeof(kernel), MatrixDims((*range(stack), *batch), rows, columns))
    options: Any = {"axis": matrix.axis, "batch_dims": matrix.batch_dims, "search": search}
    q = ops.quantize(matrix.grouped(kernel), format, **options)
    return q if q.axis == -1 else q.mT, _Promotion(kernel.shape[stack:], dims)


def _set_product(layer: Any, product: Any) -> None:
    name = "einsum_op" if isinstance(layer, nnx.Einsum) else "dot_general"
    setattr(layer, name, nnx.static(product) if isinstance(product, _Product) else product)


@dataclass(frozen=True)
class _Promotion:
    """A packed layer's `promote_dtype`, which gives its kernel the dense one's shape again."""

    shape: Shape
    dims: MatrixDims

    def __call__(self, operands: tuple[Any, Any, Any], *, dtype: Any = None) -> Any:
        x, q, bias = operands
        return packed.promote_dtype(x, packed.Kernel(q, self.shape, self.dims), bias, dtype=dtype)


@dataclass(frozen=True)
class _Product:
    """A layer's `dot_general` or `einsum_op`. Equal ones share a compiled program."""

    recipe: Recipe | None
    is_einsum: bool

    def __call__(self, *arguments: Any, amaxes: Any = None, **options: Any) -> Array:
        product = functools.partial(products.product, recipe=self.recipe, amaxes=amaxes)
        if self.is_einsum:
            return products.einsum_by(product, *arguments, **options)
        return product(*arguments, **options)


class _Delayed(nnx.Module):
    """A product whose input and weight take their scales from the largest of their latest amaxes.

    Those include this call's. JAX may drop what a layer writes, and a stale history would saturate.
    """

    def __init__(self, product: _Product, stack: Shape) -> None:
        assert product.recipe and product.recipe.history
        self.product, self.deterministic = product, False
        self.history = History(jnp.zeros((*stack, 2, product.recipe.history), jnp.float32))

    def __call__(self, *arguments: Any, **options: Any) -> Array:
        operands = arguments[self.product.is_einsum :][:2]
        amaxes = jnp.stack([ops.amax(own) for own in operands])
        history = self.history[...]
        if not self.deterministic and self._record(history, amaxes):
            amaxes = jnp.maximum(history.max(1), amaxes)
        formats = self.product.recipe.input, self.product.recipe.weight  # type: ignore[union-attr]
        given = tuple([format and amax for format, amax in zip(formats, amaxes, strict=True)])
        return self.product(*arguments, amaxes=given, **options)

    def _record(self, history: Array, amaxes: Array) -> bool:
        amaxes = jnp.where(jnp.isfinite(amaxes), amaxes, 0)
        ours, theirs = (jax.typeof(own).manual_axis_type.varying for own in (amaxes, history))
        amaxes = jax.lax.pmax(amaxes, tuple(ours - theirs))
        try:
            self.history[...] = _pushed(*jax.lax.stop_gradient((history, amaxes)))
        except errors.TraceContextError:  # The model was not passed to this transformation.
            return False
        return True


@jax.custom_batching.custom_vmap
def _pushed(history: Array, amaxes: Array) -> Array:
    amaxes = jnp.broadcast_to(amaxes, history.shape[:-1])
    return jnp.concatenate([amaxes[..., None], history[..., :-1]], -1)


@_pushed.def_vmap
def _pushed_by_many(_: int, are_mapped: list[bool], history: Array, amaxes: Array) -> Any:
    """Mapped calls that share a history count as one."""
    return _pushed(history, amaxes if are_mapped[0] else amaxes.max(0)), are_mapped[0]
