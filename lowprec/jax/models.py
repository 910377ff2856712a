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


class Packed(nnx.Variable):
    """A packed kernel, as matrices `[..., outputs, inputs]`. No optimizer changes it."""


class History(nnx.Variable):
    """The latest amaxes of a layer's input and of its weight. No optimizer changes them."""


def swap_linear(
    model: Model, recipe: Recipe | str = products.DEFAULT_RECIPE, *, skip: str | Iterable[str] = ()
) -> Model:
    """Train a model's `Linear`, `LinearGeneral` and `Einsum` layers in low precision.

    It changes the model in place, and returns it. `skip` holds patterns of layers to leave, such as
    "head" or "blocks.0". Subclasses are left too, since they may compute something else.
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
    """Pack the kernels of a model's `Linear`, `LinearGeneral` and `Einsum` layers.

    It changes the model in place, and returns it. Blocks run along the dimensions that a layer sums
    over. `skip` and the keys of `overrides` are patterns, as for `swap_linear`.
    """
    request = parse_request(format, None, None, skip, pairs_of(overrides), search, None)
    kernels = []
    for path, layer in _chosen(model, request.skip, dict(request.overrides)).items():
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
    return {
        path: layer
        for path, layer in layers.items()
        if not isinstance(layer.kernel, Packed) and not any(names.matches(p, path) for p in skip)
    }


def _kernel_dims(layer: Any) -> MatrixDims:
    if isinstance(layer, nnx.Linear):
        return MatrixDims((), (1,), (0,))
    if isinstance(layer, nnx.LinearGeneral):
        start, end = len(layer.batch_axis), len(layer.batch_axis) + len(layer.in_features)
        rank = end + len(layer.out_features)
        return MatrixDims.of(rank, tuple(range(start)), tuple(range(start, end)))
    term = layer.einsum_str.partition(",")[0].replace("...", "")
    shapes = (1,) * len(term), tuple(layer.kernel_shape)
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
    if isinstance(layer, nnx.LinearGeneral):
        layer.dot_general_cls = None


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
    """A product whose input and weight take their scales from earlier calls.

    They are measured instead until there is a history, after `eval()`, and wherever it cannot be
    written. So no scale goes stale.
    """

    def __init__(self, product: _Product, stack: Shape) -> None:
        assert product.recipe and product.recipe.history
        self.product, self.deterministic = product, False
        self.history = History(jnp.zeros((*stack, 2, product.recipe.history), jnp.float32))

    def __call__(self, *arguments: Any, **options: Any) -> Array:
        operands = arguments[self.product.is_einsum :][:2]
        amaxes = jnp.stack([ops.amax(own) for own in operands])
        history, is_finite = self.history[...], jnp.isfinite(amaxes)
        if not self.deterministic and self._record(history, jnp.where(is_finite, amaxes, 0)):
            earlier = history.max(1)  # Saturating an infinity would hide divergence.
            amaxes = jnp.where(is_finite & (earlier > 0), earlier, amaxes)
        formats = self.product.recipe.input, self.product.recipe.weight  # type: ignore[union-attr]
        given = tuple([format and amax for format, amax in zip(formats, amaxes, strict=True)])
        return self.product(*arguments, amaxes=given, **options)

    def _record(self, history: Array, amaxes: Array) -> bool:
        try:
            self.history[...] = jnp.concatenate([amaxes[:, None], history[:, :-1]], 1)
        except errors.TraceContextError:  # The model was not passed to this transformation.
            return False
        return True
