"""What lowprec asks of a framework."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import numpy as np

from lowprec.core.layout import HOST, Field, View
from lowprec.core.tasks import Task
from lowprec.core.types import Array, ArrayT
from lowprec.cpu.threads import Threads, thread_count


class Cublas(NamedTuple):
    """What decides which scaled products a framework's cuBLAS has for a GPU."""

    capability: tuple[int, int]
    has_own_rows: bool = True  # Whether the framework adds a kernel for row scales, to bfloat16.


def device_label(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


class WrappedArray(TypeError):
    """Refuses an array that only holds others, such as a tensor that is sharded among ranks."""

    def __init__(self, array: object, framework: str) -> None:
        kind = type(array).__name__
        super().__init__(f"a {kind} has no memory of its own; pass the plain tensor in it")
        self.framework = framework


class Framework(ABC, Generic[ArrayT]):
    """The caller's framework allocates every array, and its current stream runs every kernel."""

    name: str
    namespace: Any  # The module that has its `where` and the like.
    mutable = True  # Whether its arrays can be written to.
    has_gpu_product = False  # Whether its own product on a GPU is there to be relied on.
    may_be_sharded = False  # Whether a slice might have to come from other devices.
    is_traced = False  # Whether calls are being recorded, and their sizes may then be symbols.
    gathers_by_integers = True  # Whether an integer beside index arrays counts as one of them.
    mask_dtypes: tuple[str, ...] = ()  # Integers that it reads, in an index, as a mask.

    def adapter_for(self, array: object) -> "Framework | None":
        """None for another framework's array; raises for a kind of its own that cannot be used."""
        return None

    def current(self) -> "Framework":
        """The adapter for this moment, which is another while calls are being recorded."""
        return self

    @abstractmethod
    def describe(self, array: ArrayT) -> View: ...

    def describe_all(self, arrays: Sequence[ArrayT]) -> Sequence[tuple]:
        """Tuples that equal the arrays' views."""
        return [self.describe(array) for array in arrays]

    @abstractmethod
    def contiguous(self, array: ArrayT) -> ArrayT: ...

    @abstractmethod
    def concatenate(self, arrays: Sequence[ArrayT], axis: int) -> ArrayT: ...

    def copy(self, array: Any) -> ArrayT:
        """A contiguous one."""
        return array.copy()

    def astype(self, array: Any, dtype: str) -> ArrayT:
        """The array itself, if it is of that dtype."""
        return array.astype(dtype, copy=False)

    def arange(self, count: int, like: ArrayT, start: int = 0, step: int = 1) -> ArrayT:
        return self.namespace.arange(start, start + count * step, step)

    def beside(self, array: Any, like: ArrayT) -> ArrayT:
        """Its own array or NumPy's, on the device of `like`, which is the current one."""
        return self.namespace.asarray(array)

    def as_indices(self, array: ArrayT) -> ArrayT:
        """Integers, in a dtype that it can index by."""
        return self.astype(array, "int64")

    def in_range(self, indices: Any, size: int, beyond: int | None) -> ArrayT:
        """From 0 to `size`, the entries that they reach. Any that a write skips become `beyond`."""
        return indices % size

    def product(
        self, a: Any, b: Any, bias: ArrayT | None = None, out: ArrayT | None = None
    ) -> ArrayT:
        """`a @ b + bias` for arrays of one dtype, summed in float32 or more. It may use `out`."""
        return a @ b if bias is None else a @ b + bias

    def cholesky(self, matrix: ArrayT) -> ArrayT | None:
        """The lower factor. Unless the matrix is positive definite, None or one that holds NaN."""
        linalg = self.namespace.linalg
        try:
            return linalg.cholesky(matrix)
        except getattr(linalg, "LinAlgError", np.linalg.LinAlgError):
            return None

    def backed(self, array: ArrayT) -> ArrayT:
        """The array, once its memory is known to be there."""
        return array

    def detached(self, array: ArrayT) -> ArrayT:
        """The same values, as no view to automatic differentiation."""
        return array

    def take(self, array: ArrayT, key: object) -> ArrayT:
        return array[key]

    def write(self, array: Any, index: object, values: ArrayT) -> ArrayT:
        """The array with its framework's `values` at that index: itself, if it is mutable."""
        array[index] = values
        return array

    def reshape(self, array: ArrayT, shape: Sequence[int]) -> ArrayT:
        return array.reshape(shape)

    def broadcast(self, array: ArrayT, shape: Sequence[int]) -> ArrayT:
        is_same = tuple(array.shape) == tuple(shape)
        return array if is_same else self.namespace.broadcast_to(array, tuple(shape))

    def repeat(self, vector: Any, times: int) -> ArrayT:
        """Each entry that many times in a row."""
        return vector.repeat(times)

    @abstractmethod
    def reinterpret(self, array: ArrayT, dtype: str) -> ArrayT:
        """A view of one-byte values as another one-byte dtype; TypeError if there is none such."""

    @abstractmethod
    def to_numpy(self, array: ArrayT) -> np.ndarray:
        """A view of a host array, for use within this call, or a copy of a GPU array."""

    def share(self, array: ArrayT) -> np.ndarray:
        """The same, to be kept: the framework may then not free the memory under it."""
        return self.to_numpy(array)

    @abstractmethod
    def from_numpy(self, array: np.ndarray, device: int) -> ArrayT: ...

    @abstractmethod
    def allocator(self, fields: Sequence[Field], device: int) -> Callable[[], list[ArrayT]]: ...

    def allocate(self, fields: Sequence[Field], like: ArrayT) -> list[ArrayT]:
        """The same just once, on an array's device. Sizes may be symbolic."""
        return self.allocator(fields, self.describe(like).device)()

    def zeros(self, field: Field, like: ArrayT) -> ArrayT:
        return self.namespace.zeros_like(*self.allocate([field], like))

    def padded(self, array: ArrayT, field: Field) -> ArrayT:
        """A copy, with zeros at the end of each dimension. They add nothing to a product."""
        padded = self.zeros(field, array)
        self.write(padded, tuple(map(slice, array.shape)), self.backed(array))
        return padded

    def move(self, array: ArrayT, device: int) -> ArrayT:
        """A copy on another device."""
        return self.from_numpy(self.to_numpy(array), device)

    def new_state(self, array: np.ndarray, device: int) -> ArrayT:
        """An array that later calls, in whatever mode, may change in place."""
        return self.from_numpy(array, device)

    def from_dlpack(self, producer: object) -> ArrayT:
        """A view of another framework's GPU array."""
        raise NotImplementedError

    def shares(self, array: ArrayT, owner: "Framework", original: Array) -> bool:
        """Whether an immutable array lies over the memory of the one that it was made from."""
        raise NotImplementedError

    def exportable(self, array: ArrayT) -> ArrayT:
        """The array in a form that DLPack can hand over."""
        return array

    def selecting(self, device: int) -> contextlib.AbstractContextManager:
        """Make a GPU the current one, if this framework has such a thing."""
        return contextlib.nullcontext()

    def default_device(self, device: int) -> int:
        """Where an array that is now on `device` goes when it moves to this framework."""
        return device

    def check_device(self, device: int) -> None:
        """Raise if this framework cannot hold arrays there."""

    def is_followed(self, *arrays: ArrayT | None) -> bool:
        """Whether a gradient or a tracer must see what is made of these. Any may be None."""
        return False

    def straight_through(
        self, function: Callable[[Any], ArrayT], x: ArrayT, out: ArrayT | None
    ) -> ArrayT:
        """`function(out)`, a function of x that fills any `out`, with the identity as gradient."""
        return function(out)

    # The rest is for frameworks with mutable arrays, whose memory the backends work on directly.

    address: Callable[[Any], int]

    def addresses(self, arrays: Sequence[ArrayT], needed: Sequence[int]) -> list[int] | None:
        """None if one has fewer bytes than it needs, since its memory was freed or shrunk."""
        return list(map(self.address, arrays))

    def address_test(self, count: int) -> Callable[[list[ArrayT], list[int]], bool]:
        """Whether so many arrays are at some addresses."""
        address = self.address
        return lambda arrays, addresses: [*map(address, arrays)] == addresses

    def claim(self, arrays: Sequence[ArrayT]) -> None:
        """Announce that the caller's arrays will be overwritten; raise if they cannot be."""

    def scratch(self, nbytes: int, device: int) -> tuple[int, object]:
        (array,) = _scratch_allocator(self, nbytes, device)()
        return self.address(array), array

    def are_native(self, inputs: Sequence[ArrayT], outputs: Sequence[ArrayT]) -> bool:
        """Whether their bytes are in this machine's order, and their strides are whole items."""
        return True

    def host_threads(self) -> Threads:
        return thread_count(), None

    def host_matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """On the threads that its other work uses. Two pools would spin in each other's way."""
        return a @ b

    def assign(self, array: ArrayT, values: np.ndarray) -> None:
        raise NotImplementedError

    def stream(self, device: int) -> int:
        raise NotImplementedError

    def cublas(self, device: int) -> Cublas | None:
        """None unless the framework has loaded cuBLAS, and the device is an NVIDIA GPU."""
        return None

    def scaled_product(self, task: Task) -> Callable[[Sequence[ArrayT]], Sequence[ArrayT]]:
        """Its own call of cuBLAS, for a `Multiply` of two results in the GEMM layout."""
        raise NotImplementedError


def check_together(
    name: str, owner: Framework, where: int, other: str, framework: Framework, device: int
) -> None:
    """That an argument is in the framework of another, and on its device. JAX checks its own."""
    if owner.name != framework.name or (where != device and framework.mutable):
        raise ValueError(
            f"{name} is in {owner.name} on {device_label(where)}, but {other} is in "
            f"{framework.name} on {device_label(device)}; they must be together"
        )


@functools.lru_cache
def _scratch_allocator(framework: Framework, nbytes: int, device: int) -> Callable[[], list[Array]]:
    return framework.allocator([Field((nbytes,), "uint8")], device)
