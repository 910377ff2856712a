"""JAX arrays and tracers. They cannot be written to, so each operation is a step of a program."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import PartitionSpec

from lowprec import kernels, registry
from lowprec.core.layout import HOST, Field, View, contiguous_strides
from lowprec.interop import dlpack
from lowprec.interop.base import Framework, device_label
from lowprec.interop.numpy import dtype_name

_GPU_ALIGNMENT = 16  # XLA runs no program on an argument that is less aligned.


@functools.cache
def ordinal_of(device: jax.Device) -> int:
    """A platform with no kernels, such as a TPU, takes the routes of the host."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return device.local_hardware_id if is_cuda else HOST


def _jax_device(ordinal: int) -> jax.Device:
    devices = jax.local_devices()
    if ordinal == HOST != ordinal_of(devices[0]):
        devices = jax.local_devices(backend="cpu")
    for device in devices:
        if ordinal_of(device) == ordinal:
            return device
    raise ValueError(f"JAX has no device {device_label(ordinal)}; its devices are {devices}")


def _home(array: jax.Array) -> jax.Device:
    """The first device of an array. A tracer has none yet, and is taken to be on the default."""
    if isinstance(array, Tracer):
        return jax.local_devices()[0]
    return min(array.sharding.addressable_devices, key=lambda device: device.id)


def _concrete(array: jax.Array) -> jax.Array:
    if isinstance(array, Tracer):
        raise TypeError(
            "a traced JAX array has no values to read. Inside jit, vmap or scan, keep every array "
            "in JAX, and give concatenate check=False"
        )
    return array


def check_width(dtype: Any, what: str) -> None:
    """Refuse a dtype that JAX would narrow, since the kernels would then overrun its buffer."""
    if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(
            f"{what} is {dtype}, which JAX holds only with jax_enable_x64; turn that on, or use "
            f"{narrow}"
        )


def gathered(array: jax.Array, dims: Sequence[int] | None = None) -> jax.Array:
    """Without explicit sharding, along which no loop can run, in these dimensions or in all."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    spec = [None if dims is None or dim in dims else own for dim, own in enumerate(sharding.spec)]
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*spec)))


def _gathering(function: Callable[..., Any], *arrays: Any) -> jax.Array:
    """Gather first if JAX finds no explicit sharding for the result, as a caller can name none."""
    try:
        return function(*arrays)
    except Exception:  # JAX's errors for this share no public class. Any other will come again.
        if not any(any(jax.typeof(array).sharding.spec) for array in arrays):
            raise
    return function(*map(gathered, arrays))


def as_bits(array: jax.Array) -> jax.Array:
    """Floats as unsigned integers of their width, whose subnormals XLA cannot flush."""
    return jax.lax.bitcast_convert_type(array, np.dtype(f"uint{8 * array.dtype.itemsize}"))


def varying_along(array: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """Inside `shard_map`, marked as differing from device to device along these axes too."""
    gained = axes - jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(gained), to="varying") if gained else array


@jax.jit
def _draw_state(key: Any) -> jax.Array:
    return jnp.pad(jax.random.bits(key, (2,), np.uint32), (0, 2))


@jax.custom_jvp
def _with_gradient_of(x: jax.Array, y: jax.Array) -> jax.Array:
    """Exactly y, which `x + stop_gradient(y - x)` is not."""
    return y


@_with_gradient_of.defjvp
def _pass_tangent(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return _with_gradient_of(*primals), tangents[0]


class Jax(Framework[jax.Array]):
    name = "jax"
    namespace = jnp
    mutable = False
    has_gpu_product = True
    may_be_sharded = property(lambda _: jax.device_count() > 1)  # type: ignore[assignment]

    def adapter_for(self, array: object) -> Framework | None:
        registry.bridge("jax")  # From the first JAX array on, results are pytrees.
        return self if isinstance(array, jax.Array | Tracer) else None

    def describe(self, array: jax.Array) -> View:
        strides = contiguous_strides(array.shape)  # As XLA hands every buffer over.
        return View(dtype_name(array.dtype), array.shape, strides, ordinal_of(_home(array)))

    def contiguous(self, array: jax.Array) -> jax.Array:
        return array

    def concatenate(self, arrays: Sequence[jax.Array], axis: int) -> jax.Array:
        return _gathering(lambda *arrays: jnp.concatenate(arrays, axis), *arrays)

    def take(self, array: jax.Array, key: Any) -> jax.Array:
        return _gathering(lambda array: array[key], array)

    def write(self, array: jax.Array, index: Any, values: jax.Array) -> jax.Array:
        return _gathering(lambda array, values: array.at[index].set(values), array, values)

    def as_indices(self, array: jax.Array) -> jax.Array:
        indices = gathered(array)
        return indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices

    def in_range(self, indices: jax.Array, size: int, beyond: int | None) -> jax.Array:
        """A read clamps an index that is out of range, and a write skips it."""
        indices = jnp.where(indices < 0, indices + size, indices)
        clamped = jnp.clip(indices, 0, size - 1)
        found = clamped if beyond is None else jnp.where(clamped == indices, clamped, beyond)
        return found.astype(int)

    def reshape(self, array: jax.Array, shape: Sequence[int]) -> jax.Array:
        return _gathering(lambda array: array.reshape(shape), array)

    def astype(self, array: jax.Array, dtype: str) -> jax.Array:
        check_width(np.dtype(dtype), "the result's dtype")
        return array.astype(dtype)

    def product(self, a: jax.Array, b: jax.Array, bias: Any = None, out: Any = None) -> jax.Array:
        matmul = functools.partial(jnp.matmul, precision="highest")
        if bias is None:
            return _gathering(matmul, a, b)
        summed_in = jnp.promote_types(a.dtype, np.float32)
        product = _gathering(functools.partial(matmul, preferred_element_type=summed_in), a, b)
        return (product + jnp.broadcast_to(bias, product.shape)).astype(a.dtype)

    def padded(self, array: jax.Array, field: Field) -> jax.Array:
        widths = [(0, wanted - size) for size, wanted in zip(array.shape, field.shape, strict=True)]
        return _gathering(lambda array: jnp.pad(array, widths), array)

    def is_followed(self, *arrays: Any) -> bool:
        return any(isinstance(array, Tracer) for array in arrays)

    def reinterpret(self, array: jax.Array, dtype: str) -> jax.Array:
        if not hasattr(jnp, dtype):
            raise TypeError(f"JAX has no dtype {dtype}")
        return array if dtype_name(array.dtype) == dtype else array.view(getattr(jnp, dtype))

    def to_numpy(self, array: jax.Array) -> np.ndarray:
        return np.asarray(_concrete(array))

    def from_numpy(self, array: np.ndarray, device: int) -> jax.Array:
        return jax.device_put(array, _jax_device(device), may_alias=True)

    def allocator(self, fields: Sequence[Field], device: int) -> Callable[[], list[jax.Array]]:
        def allocate() -> list[Any]:
            # Work on an array that is not committed to its device moves to the default one.
            place = _jax_device(device)
            place = None if place == jax.local_devices()[0] else place
            return [jnp.zeros(*field, device=place) for field in fields]

        return allocate

    def from_dlpack(self, producer: Any) -> jax.Array:
        if dlpack.address(producer) % _GPU_ALIGNMENT:
            view = kernels.import_cupy().from_dlpack(producer)
            with view.device:
                producer = view.copy()
        return jax.dlpack.from_dlpack(producer)

    def shares(self, array: jax.Array, owner: Framework, original: Any) -> bool:
        """Only if that happened to be aligned."""
        if isinstance(array, Tracer):
            return False
        if owner.describe(original).device == HOST:  # A copy would race with a later write.
            array.block_until_ready()
        return array.unsafe_buffer_pointer() == owner.address(original)

    def exportable(self, array: jax.Array) -> jax.Array:
        is_whole = len(_concrete(array).devices()) == 1
        return array if is_whole else jax.device_put(array, _home(array))

    def selecting(self, device: int) -> contextlib.AbstractContextManager:
        """Shared code broadcasts as NumPy does, whatever the caller allows in their own."""
        return jax.numpy_rank_promotion("allow")

    def check_device(self, device: int) -> None:
        _jax_device(device)
        registry.bridge("jax")  # What is moving there may be the first JAX array.

    def draw_from(self, key: Any) -> jax.Array:
        """Four 32-bit words: a 64-bit seed drawn from the key, then a count of zero calls."""
        if isinstance(key, jax.Array):
            is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
            if key.ndim == 0 if is_typed else (key.ndim, key.dtype) == (1, np.uint32):
                return _draw_state(key)
        given = jax.typeof(key) if isinstance(key, jax.Array) else repr(key)
        raise TypeError(f"seed is {given}; it must be one key, such as jax.random.key(0)")

    def straight_through(self, function: Callable[[Any], Any], x: jax.Array, out: Any) -> jax.Array:
        y = function(out)
        # A tangent must have its value's type, which includes how it is spread over devices.
        x_type, y_type = jax.typeof(x), jax.typeof(y)
        if any(x_type.sharding.spec):
            y = jax.sharding.reshard(y, x_type.sharding)
        if not isinstance(x, Tracer):
            return y
        return _with_gradient_of(varying_along(x, y_type.manual_axis_type.varying), y)


FRAMEWORK = Jax()
