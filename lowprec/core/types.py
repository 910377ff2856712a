"""Types for what callers pass in, whichever framework it comes from."""

from typing import Any, Protocol, TypeAlias, TypeVar


class Array(Protocol):
    """A NumPy, CuPy, PyTorch or JAX array, as far as they are alike."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> Any: ...

    @property
    def T(self) -> Any: ...

    def reshape(self, *args: Any, **kwargs: Any) -> Any: ...

    def __getitem__(self, key: Any, /) -> Any: ...

    def __mul__(self, other: Any, /) -> Any: ...  # A `QuantizedArray` has all of the above.


ArrayT = TypeVar("ArrayT", bound=Array)  # Results are arrays of the input's framework.
DTypeLike: TypeAlias = object  # A name, or any framework's dtype. They have no class in common.
