"""A layer's three products, whose operands are cast as a recipe says."""

import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lowprec import ops
from lowprec.arrays.quantized import QuantizedArray
from lowprec.formats import Format
from lowprec.formats.recipes import ROLES
from lowprec.interop.jax import FRAMEWORK, as_bits
from lowprec.jax.bridge.gradient import given, typed_as, varying_alike
from lowprec.jax.bridge.guard import undifferentiable
from lowprec.jax.bridge.linear import linear, type_of
from lowprec.jax.matrices import Matrix, MatrixDims, Rounding
from lowprec.ops.products.routes import has_quick_product

Amaxes = tuple[Array | None, Array | None]  # Of the input and the weight. None is measured.
_Wanted = tuple[bool, bool]  # The gradients of the input and of the weight.
_ONLY_FIRST = (
    "a product whose recipe quantizes the gradient has no second derivative, since it saves its "
    "operands quantized; use a Recipe whose gradient is None"
)


class Layer(NamedTuple):
    """The arguments of `dot_general` that are no arrays, and so are static under `jit`."""

    recipe: Any
    dimension_numbers: Any
    precision: Any
    dtype: Any
    out_sharding: Any

    def product(self, x: Array, w: Array) -> Array:
        settings = self.dimension_numbers, self.precision, self.dtype
        return jax.lax.dot_general(x, w, *settings, out_sharding=self.out_sharding)

    def matrices(self, x_rank: int, w_rank: int) -> tuple[MatrixDims, MatrixDims, MatrixDims]:
        """x as tokens by inputs, w as outputs by inputs, and y as tokens by outputs."""
        (x_summed, w_summed), (x_batch, w_batch) = self.dimension_numbers
        x, w = MatrixDims.of(x_rank, x_batch, x_summed), MatrixDims.of(w_rank, w_batch, w_summed)
        dims = tuple(range(len(x_batch) + len(x.rows) + len(w.rows)))
        start, end = len(x_batch), len(x_batch) + len(x.rows)
        return x, w, MatrixDims(dims[:start], dims[start:end], dims[end:])


class _Products(ABC):
    """One way to compute them, for operands of given types."""

    def __init__(self, layer: Layer, x: Array, w: Array) -> None:
        self.layer, self.recipe = layer, layer.recipe
        types = jax.typeof(x), jax.typeof(w), type_of(layer.product, x, w)
        self.types = dict(zip(ROLES, types, strict=True))
        self.dims = dict(zip(ROLES, layer.matrices(x.ndim, w.ndim), strict=True))

    @abstractmethod
    def forward(
        self, x: Array, w: Array, amaxes: Amaxes, wanted: _Wanted
    ) -> tuple[Array, Any, Any]:
        """y, and what is kept of x and of w. Either is None if no gradient needs it."""

    @abstractmethod
    def backward(self, x: Any, w: Any, dy: Array, keys: Any) -> tuple[Array | None, Array | None]:
        """dx and dw, from what was kept."""

    @abstractmethod
    def values(self, role: str, kept: Any) -> Array:
        """Those that the backward products use."""


class _Simulated(_Products):
    """XLA multiplies dequantized values.

    The input is kept quantized, and the weight as it is unless one cast serves both ways.
    """

    def forward(
        self, x: Array, w: Array, amaxes: Amaxes, wanted: _Wanted
    ) -> tuple[Array, Any, Any]:
        kept: Any = x if wanted[1] else None
        if wanted[1] and (format := self.recipe._column_format("input")):
            matrix = self._matrix("input", format, is_turned=True)
            (kept,) = matrix.quantize(x, format, (matrix.axis,), Rounding(amaxes[0]))
        weight = self._cast("weight", w, False, Rounding(amaxes[1]))
        y = self.layer.product(self._cast("input", x, False, Rounding(amaxes[0])), weight)
        return y, kept, (w if _has_direction(self.recipe.weight) else weight) if wanted[0] else None

    def backward(self, x: Any, w: Any, dy: Array, keys: Any) -> tuple[Array | None, Array | None]:
        def gradient(function: Any, role: str, is_turned: bool) -> Array:
            cast = self._cast("gradient", dy, is_turned, Rounding(key=keys[int(is_turned)]))
            return jax.vjp(function, jax.interpreters.ad.zeros_like_aval(self.types[role]))[1](
                cast
            )[0]

        product, dx, dw = self.layer.product, None, None
        if w is not None:
            dx = gradient(lambda own: product(own, self.values("weight", w)), "input", False)
        if x is not None:
            dw = gradient(lambda own: product(self.values("input", x), own), "weight", True)
        return dx, dw

    def values(self, role: str, kept: Any) -> Array:
        if isinstance(kept, QuantizedArray):
            return self._matrix(role, kept.format, is_turned=True).ungrouped(kept.dequantize())
        is_uncast = role == "weight" and _has_direction(self.recipe.weight)
        return self._cast(role, kept, True, Rounding()) if is_uncast else kept

    def _matrix(self, role: str, format: Format, is_turned: bool) -> Matrix:
        dims = self.dims[role]
        return Matrix.in_place(self.types[role], dims.T if is_turned else dims, format)

    def _cast(self, role: str, x: Array, is_turned: bool, rounding: Rounding) -> Array:
        format = self.recipe._column_format(role) if is_turned else getattr(self.recipe, role)
        if format is None:
            return x
        return self._matrix(role, format, is_turned).fake_quantize(x, format, rounding)


def _has_direction(format: Format | None) -> bool:
    return format is not None and format._scheme.has_direction


class _OfCodes(_Products):
    """lowprec's kernels multiply the codes. Each factor has its blocks along its last axis."""

    def is_quick(self, x: Array) -> bool:
        recipe, precision = self.recipe, np.ravel(self.layer.precision)
        is_exact = any(str(own).lower() in ("highest", "float32") for own in precision)
        has_kernel = all(own.dtype.itemsize <= 4 and own.size for own in self.types.values())
        if is_exact or not has_kernel or not all(getattr(recipe, role) for role in ROLES):
            return False
        of_tokens = map(recipe._column_format, ("gradient", "input"))
        pairs = (recipe.input, recipe.weight), (recipe.gradient, recipe.weight), of_tokens
        device = FRAMEWORK.describe(x).device
        return all(has_quick_product(FRAMEWORK, device, *pair) for pair in pairs)

    def forward(
        self, x: Array, w: Array, amaxes: Amaxes, wanted: _Wanted
    ) -> tuple[Array, Any, Any]:
        x_rows, x_columns = self._factors("input", x, (True, wanted[1]), Rounding(amaxes[0]))
        w_rows, w_columns = self._factors("weight", w, (True, wanted[0]), Rounding(amaxes[1]))
        return self._product("gradient", x_rows, w_rows), x_columns, w_columns

    def backward(self, x: Any, w: Any, dy: Array, keys: Any) -> tuple[Array | None, Array | None]:
        sides = w is not None, x is not None
        rows, columns = self._factors("gradient", dy, sides, Rounding(key=keys[0]))
        return w and self._product("input", rows, w), x and self._product("weight", columns, x)

    def values(self, role: str, kept: Any) -> Array:
        matrix = self._matrix(role)
        return matrix.ungrouped((kept.mT if matrix.axis == -1 else kept).dequantize())

    def _matrix(self, role: str) -> Matrix:
        return Matrix.flat(self.types[role], self.dims[role])

    def _factors(self, role: str, x: Array, sides: _Wanted, rounding: Rounding) -> list[Any]:
        """Its matrix blocked along the rows, and the transpose of that. None where not wanted."""
        matrix, format = self._matrix(role), getattr(self.recipe, role)
        axes = matrix.axis, -3 - matrix.axis
        formats = format, self.recipe._column_format(role)
        casts: dict[Format, list[int]] = {}
        for own, axis, is_wanted in zip(formats, axes, sides, strict=True):
            casts.setdefault(own, []).extend([axis] * is_wanted)
        found = {
            q.axis: q if q.axis == -1 else q.mT
            for own, each in casts.items()
            if each
            for q in matrix.quantize(x, own, tuple(sorted(each)[::-1]), rounding, "gemm")
        }
        return list(map(found.get, axes))

    def _product(self, role: str, rows: QuantizedArray, columns: QuantizedArray) -> Array:
        """An array like that of the role, which is written in the order that it lies."""
        matrix, type = self._matrix(role), self.types[role]
        a, b = (rows, columns) if matrix.axis == -1 else (columns, rows)
        return typed_as(matrix.ungrouped(ops.matmul(a, b.mT, out_dtype=type.dtype)), type)


def _products_for(layer: Layer, x: Array, w: Array) -> _Products:
    of_codes = _OfCodes(layer, x, w)
    return of_codes if of_codes.is_quick(x) else _Simulated(layer, x, w)


@functools.partial(jax.jit, static_argnums=0)
def apply(layer: Layer, x: Array, w: Array, draw: Array | None, amaxes: Amaxes) -> Array:
    x, w = varying_alike((x, w), (x, w, draw, amaxes))
    function = _forward if layer.recipe.gradient is None else _with_cast_gradients
    return function(layer, x, w, draw, amaxes)


def _forward(layer: Layer, x: Array, w: Array, draw: Array | None, amaxes: Amaxes) -> Array:
    """JAX's own gradient of this passes straight through the casts, and uses what they gave."""
    return _products_for(layer, x, w).forward(x, w, amaxes, (False, False))[0]


_with_cast_gradients = jax.custom_jvp(_forward, nondiff_argnums=(0,))


@functools.partial(_with_cast_gradients.defjvp, symbolic_zeros=True)
def _tangent(layer: Layer, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, w, draw, amaxes), changes = primals, tuple(map(given, tangents[:2]))
    products, wanted = _products_for(layer, x, w), (changes[0] is not None, changes[1] is not None)
    y, *kept = _first_order(products.forward(x, w, amaxes, wanted), x, w)
    if not any(wanted):
        return y, jnp.zeros_like(y)
    entropy = []
    if layer.recipe.stochastic:
        entropy = [_fingerprint(x), _fingerprint(w), *([] if draw is None else draw[:2])]

    def forward(constants: Any, changes: Any) -> Array:
        (x, w, _), (dx, dw) = constants, changes
        terms = [] if dx is None else [layer.product(dx, products.values("weight", w))]
        terms += [] if dw is None else [layer.product(products.values("input", x), dw)]
        return functools.reduce(jnp.add, terms)

    def backward(constants: Any, dy: Array) -> Any:
        (x, w, entropy), keys = constants, (None, None)
        if entropy:
            mixed = [*entropy, _fingerprint(dy)]
            keys = jax.random.split(functools.reduce(jax.random.fold_in, mixed, jax.random.key(0)))
        return _first_order(products.backward(x, w, dy, keys), dy)

    return y, linear(forward, backward, (*kept, entropy), changes, jax.typeof(y))


def _first_order(tree: Any, *sources: Array) -> Any:
    return jax.tree.map(lambda leaf: undifferentiable(leaf, sources, _ONLY_FIRST), tree)


def _fingerprint(x: Array) -> Array:
    """32 bits that change with x. A sum of integers is the same however x is sharded."""
    bits = as_bits(x.astype(np.float32))
    bits = (bits ^ bits >> 15) * np.uint32(0x9E3779B1)  # Or changes would often cancel.
    return (bits ^ bits >> 15).sum(dtype=np.uint32)
