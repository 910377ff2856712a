"""A stand-in for a NumPy array that records what is done to it, as `jax.numpy` operations.

It keeps NumPy's meaning: its dtypes, views that can be written through, and each float operation
rounded once. XLA alone would fuse a product with a sum, and divide by way of a reciprocal.
It needs `jax.enable_x64`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lowprec.cpu.reference.fusion import ERF


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, value: Any) -> None:
        self._value = jnp.asarray(value)
        self.shape, self.dtype = self._value.shape, np.dtype(self._value.dtype)

    @property
    def value(self) -> jax.Array:
        return self._value

    def _set(self, value: jax.Array) -> None:
        self._value = value

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    strides = property(lambda self: tuple(range(self.ndim, 0, -1)))  # Only their order counts.
    T = property(lambda self: self.transpose(*reversed(range(self.ndim))))
    mT = property(lambda self: self.swapaxes(-1, -2))
    flat = property(None, lambda self, value: self.reshape(-1).__setitem__(..., value))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.value)  # JAX refuses.

    def __getitem__(self, key: Any) -> "Traced":
        key = _plain(key)
        return _View(self, lambda whole: whole[key], lambda whole, part: whole.at[key].set(part))

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = _plain(key), _converted(value, self.dtype)
        if getattr(key, "dtype", None) == np.bool_:
            self._set(jnp.where(key, value, self.value))
        else:
            self._set(self.value.at[key].set(value))

    def reshape(self, *shape: Any) -> "Traced":
        return _View(self, lambda a: a.reshape(*shape), lambda a, new: new.reshape(a.shape))

    def transpose(self, *order: int) -> "Traced":
        back = np.argsort(order).tolist()
        return _View(self, lambda a: a.transpose(order), lambda _, new: new.transpose(back))

    def swapaxes(self, first: int, second: int) -> "Traced":
        return _View(self, *[lambda *arrays: arrays[-1].swapaxes(first, second)] * 2)

    def view(self, dtype: Any) -> "Traced":
        return _View(self, lambda a: a.view(np.dtype(dtype)), lambda a, new: new.view(a.dtype))

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> "Traced":
        return Traced(_converted(self, np.dtype(dtype)))

    def copy(self) -> "Traced":
        return Traced(self.value)

    def take(self, indices: Any) -> "Traced":
        return Traced(self.value.ravel().take(_plain(indices).astype(int), mode="clip"))

    def repeat(self, times: int, axis: int) -> "Traced":
        return Traced(self.value.repeat(times, axis))

    def max(self, axis: Any) -> "Traced":
        largest = self.value.max(axis)
        if self.dtype.kind != "f":
            return Traced(largest)
        # XLA's CPU backend can lose a NaN in a long reduction.
        return Traced(jnp.where(jnp.isnan(self.value).any(axis), np.nan, largest))

    def sum(self, axis: int, keepdims: bool) -> "Traced":
        return Traced(self.value.sum(axis, keepdims=keepdims))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is ERF:
            return Traced(jax.lax.erf(self.value))
        kinds = [getattr(each, "dtype", type(each)) for each in inputs]
        kinds = [options["dtype"]] * ufunc.nin if "dtype" in options else kinds
        kinds = [np.dtype(each) if each not in (int, float) else each for each in kinds]
        dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
        function = _EXACT.get(ufunc) if dtypes[0] == np.float32 else None
        result = (function or getattr(jnp, ufunc.__name__))(*map(_converted, inputs, dtypes))
        return _delivered(result, *options.get("out", ()))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.moveaxis:
            source, target = arguments[1:]
            return _View(
                self,
                lambda a: jnp.moveaxis(a, source, target),
                lambda _, new: jnp.moveaxis(new, target, source),
            )
        if function is np.atleast_2d:
            return self.reshape(*[1] * (2 - self.ndim), *self.shape)
        out = options.pop("out", None)
        with jax.numpy_dtype_promotion("standard"):
            result = getattr(jnp, function.__name__)(*_plain(arguments), **options)
        return _delivered(result, out)


class _View(Traced):
    """`read` gives it from its base's value, and `write` gives that value with it changed."""

    def __init__(self, base: Traced, read: Callable[..., Any], write: Callable[..., Any]) -> None:
        self._base, self._read, self._write, self._seen = base, read, write, base.value
        super().__init__(read(self._seen))

    @property
    def value(self) -> jax.Array:
        if (current := self._base.value) is not self._seen:
            self._seen, self._value = current, self._read(current)
        return self._value

    def _set(self, value: jax.Array) -> None:
        self._base._set(self._write(self._base.value, value))


def _plain(tree: Any) -> Any:
    return jax.tree.map(lambda each: each.value if isinstance(each, Traced) else each, tree)


def _delivered(result: Any, out: Traced | None = None) -> Any:
    if out is None:
        return jax.tree.map(Traced, result)
    out._set(_converted(result, out.dtype))
    return out


def _converted(value: Any, dtype: np.dtype) -> jax.Array:
    if not isinstance(value := _plain(value), jax.Array):
        return jnp.asarray(np.asarray(value).astype(dtype))
    if value.dtype.itemsize <= dtype.itemsize or not jnp.issubdtype(dtype, jnp.floating):
        return value.astype(dtype)
    return jax.lax.optimization_barrier(value.astype(dtype))  # Or widening would cancel it.


def _settled(value: jax.Array) -> jax.Array:
    """The same number, but nothing that the compiler could fuse with the next operation."""
    return jnp.where(jnp.isnan(value), np.float32("nan"), value)


def _add(a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA drops the adding of a constant 0, which would leave a −0."""
    zeros = a.view(np.uint32) & b.view(np.uint32)
    return _settled(jnp.where((a == 0) & (b == 0), zeros.view(np.float32), a + b))


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """A quotient of normal numbers is corrected by its remainder, which integers give exactly."""
    (high, top), (low, bottom) = (jnp.divmod(abs(x).view(np.int32), 1 << 23) for x in (a, b))
    is_less = (top < bottom).astype(np.int32)
    top, bottom = top + (1 << 23) << is_less, bottom + (1 << 23)
    guess = (top.astype(np.float32) / bottom.astype(np.float32) * 2.0**23).astype(np.int32)
    remainder = (top << 23) - guess * bottom  # It is small, so overflows cancel.
    exponent = high - low - is_less + 127
    bits = (exponent - 1 << 23) + guess + (2 * remainder + bottom) // (2 * bottom)
    exact = jnp.where(jnp.signbit(a) ^ jnp.signbit(b), -1, 1) * bits.view(np.float32)
    is_normal = [(field > 0) & (field < 255) for field in (high, low, exponent)]
    return _settled(jnp.where(is_normal[0] & is_normal[1] & is_normal[2], exact, a / b))


_EXACT: dict[np.ufunc, Callable[..., jax.Array]] = {
    np.add: _add,
    np.subtract: lambda a, b: _add(a, -b),
    np.multiply: lambda a, b: _settled(a * b),
    np.divide: _divide,
}
