"""What lowprec asks of a framework."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowprec.core.layout import HOST, Field, View


def device_label(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


class Framework(ABC):
    """The caller's framework allocates every array, and its current stream runs every kernel."""

    name: str
    namespace: Any  # The module that has its `where` and the like.
    mutable = True  # Whether its arrays can be written to.
    has_quick_product = False  # Whether its own product on a GPU is there to be relied on.
    is_traced = False  # Whether PyTorch is recording calls, whose sizes may then be symbols.

    @abstractmethod
    def adapter_for(self, array: Any) -> "Framework | None":
        """None for another framework's array; raises for a kind of its own that cannot be used."""

    def current(self) -> "Framework":
        """The adapter for this moment, which is another while calls are being recorded."""
        return self

    @abstractmethod
    def describe(self, array: Any) -> View: ...

    def describe_all(self, arrays: Sequence[Any]) -> Sequence[tuple]:
        """Tuples that equal the arrays' views."""
        return [self.describe(array) for array in arrays]

    @abstractmethod
    def contiguous(self, array: Any) -> Any: ...

    @abstractmethod
    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any: ...

    def copy(self, array: Any) -> Any:
        return self.concatenate([array.reshape(-1)], 0).reshape(array.shape)

    def astype(self, array: Any, dtype: str) -> Any:
        """The array itself, if it is of that dtype."""
        return array.astype(dtype, copy=False)

    def arange(self, count: int, like: Any) -> Any:
        return self.namespace.arange(count)

    def product(self, a: Any, b: Any, bias: Any = None, out: Any = None) -> Any:
        """`a @ b + bias` for matrices of one dtype, summed in float32 or more. It may use `out`."""
        return a @ b if bias is None else a @ b + bias

    def cholesky(self, matrix: Any) -> Any:
        """The lower factor. Unless the matrix is positive definite, None or one that holds NaN."""
        linalg = self.namespace.linalg
        try:
            return linalg.cholesky(matrix)
        except getattr(linalg, "LinAlgError", np.linalg.LinAlgError):
            return None

    def backed(self, array: Any) -> Any:
        """The array, once its memory is known to be there."""
        return array

    def detached(self, array: Any) -> Any:
        """The same values, as no view to automatic differentiation."""
        return array

    def take(self, array: Any, key: Any) -> Any:
        return array[key]

    def reshape(self, array: Any, shape: Sequence[int]) -> Any:
        return array.reshape(shape)

    def repeat(self, vector: Any, times: int) -> Any:
        """Each entry that many times in a row."""
        return vector.repeat(times)

    @abstractmethod
    def reinterpret(self, array: Any, dtype: str) -> Any:
        """A view of one-byte values as another one-byte dtype; TypeError if there is none such."""

    @abstractmethod
    def to_numpy(self, array: Any) -> np.ndarray:
        """A view of a host array, for use within this call, or a copy of a GPU array."""

    def share(self, array: Any) -> np.ndarray:
        """The same, to be kept: the framework may then not free the memory under it."""
        return self.to_numpy(array)

    @abstractmethod
    def from_numpy(self, array: np.ndarray, device: int) -> Any: ...

    @abstractmethod
    def allocator(self, fields: Sequence[Field], device: int) -> Callable[[], list[Any]]: ...

    def new_state(self, array: np.ndarray, device: int) -> Any:
        """An array that later calls, in whatever mode, may change in place."""
        return self.from_numpy(array, device)

    def from_dlpack(self, producer: Any) -> Any:
        """A view of another framework's GPU array."""
        raise NotImplementedError

    def exportable(self, array: Any) -> Any:
        """The array in a form that DLPack can hand over."""
        return array

    def selecting(self, device: int) -> contextlib.AbstractContextManager:
        """Make a GPU the current one, if this framework has such a thing."""
        return contextlib.nullcontext()

    def default_device(self, device: int) -> int:
        """Where an array that is now on `device` goes when it moves to this framework."""
        return device

    def check_device(self, device: int) -> None:  # noqa: B027
        """Raise if this framework cannot hold arrays there."""

    def is_followed(self, *arrays: Any) -> bool:
        """Whether a gradient or a tracer must see what is made of these. Any may be None."""
        return False

    def straight_through(self, function: Callable[[Any], Any], x: Any, out: Any) -> Any:
        """`function(out)`, a function of x that fills any `out`, with the identity as gradient."""
        return function(out)

    # The rest is for frameworks with mutable arrays, whose memory the backends work on directly.

    address: Callable[[Any], int]

    def addresses(self, arrays: Sequence[Any], needed: Sequence[int]) -> list[int] | None:
        """None if one has fewer bytes than it needs, since its memory was freed or shrunk."""
        return list(map(self.address, arrays))

    def claim(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Announce that the caller's arrays will be overwritten; raise if they cannot be."""

    def scratch(self, nbytes: int, device: int) -> tuple[int, Any]:
        (array,) = _scratch_allocator(self, nbytes, device)()
        return self.address(array), array

    def host_matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """On the threads that its other work uses. Two pools would spin in each other's way."""
        return a @ b

    def write(self, array: Any, index: Any, values: Any) -> None:
        """`values` are this framework's."""
        array[index] = values

    def assign(self, array: Any, values: np.ndarray) -> None:
        raise NotImplementedError

    def stream(self, device: int) -> int:
        raise NotImplementedError


@functools.lru_cache
def _scratch_allocator(framework: Framework, nbytes: int, device: int) -> Callable[[], list[Any]]:
    return framework.allocator([Field((nbytes,), "uint8")], device)
