"""What lowprec asks of a framework, and how an operation runs on its arrays."""

import functools
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowprec import cpu, kernels
from lowprec.core.layout import Shape
from lowprec.core.operations import HOST, Operation

# An array's dtype name, shape, strides in elements, and device.
Description = tuple[str, Shape, Shape, int]


def device_label(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


class Work(NamedTuple):
    """An operation and its operands. Outputs are allocated where they are None."""

    operation: Operation
    inputs: Sequence[Any]
    outputs: Sequence[Any] | None = None
    numbers: Sequence[int] = ()


class Framework(ABC):
    """The caller's framework allocates every array, and its current stream runs every kernel."""

    name: str
    mutable = True  # Whether its arrays can be written to.

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[str]]:
        return _adapter_in, (type(self).__module__,)

    @abstractmethod
    def owns(self, array: Any) -> bool:
        """Whether this is one of its arrays; raises for a kind of them that cannot be used."""

    @abstractmethod
    def describe(self, array: Any) -> Description: ...

    @abstractmethod
    def is_contiguous(self, array: Any) -> bool: ...

    @abstractmethod
    def contiguous(self, array: Any) -> Any: ...

    @abstractmethod
    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any: ...

    @abstractmethod
    def reinterpret(self, array: Any, dtype: str) -> Any:
        """A view of one-byte values as another one-byte dtype; TypeError if there is none such."""

    @abstractmethod
    def to_numpy(self, array: Any) -> np.ndarray:
        """A view of a host array, or a copy of a GPU array."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, device: int) -> Any: ...

    @abstractmethod
    def from_dlpack(self, producer: Any) -> Any: ...

    def exportable(self, array: Any) -> Any:
        """The array in a form that DLPack can hand over."""
        return array

    def default_device(self, device: int) -> int:
        """Where an array that is now on `device` goes when it moves to this framework."""
        return device

    def check_device(self, device: int) -> None:  # noqa: B027
        """Raise if this framework cannot hold arrays there."""

    def claim(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Announce that the caller's arrays will be overwritten; raise if they cannot be."""

    def straight_through(self, function: Callable[[Any], Any], x: Any, out: Any = None) -> Any:
        """`function(x)`, whose result is `out` if given, with the identity as its gradient."""
        return function(x)

    # Frameworks with mutable arrays supply these four; one without them overrides `run` instead.

    def empty(self, shape: Shape, dtype: str, device: int) -> Any:
        raise NotImplementedError

    def assign(self, array: Any, values: np.ndarray) -> None:
        raise NotImplementedError

    address: Callable[[Any], int]

    def stream(self, device: int) -> int:
        raise NotImplementedError

    def scratch(self, words: int, device: int) -> Any:
        return self.empty((words,), "float32", device)

    def run(
        self,
        operation: Operation,
        device: int,
        inputs: Sequence[Any],
        outputs: Sequence[Any] | None = None,
        numbers: Sequence[int] = (),
    ) -> Sequence[Any]:
        """Run an operation where its arrays are, and return its outputs."""
        if outputs is None:
            outputs = [self.empty(shape, dtype, device) for shape, dtype in operation.allocations]
        if device == HOST:
            run = _hidden_from_dynamo() if "torch._dynamo" in sys.modules else cpu.run
            run(operation, [*map(self.to_numpy, (*inputs, *outputs)), *numbers])
        else:
            words = [*map(self.address, (*inputs, *outputs)), *numbers]
            kernels.run(operation, words, device, self.stream(device), self)
        return outputs

    def run_many(self, works: Sequence[Work], device: int) -> list[Sequence[Any]]:
        """Run independent operations; on a GPU, those that are alike share launches."""
        if device == HOST or not self.mutable:
            return [self.run(work[0], device, *work[1:]) for work in works]
        results, jobs = [], []
        for operation, inputs, outputs, numbers in works:
            if outputs is None:
                outputs = [self.empty(*field, device) for field in operation.allocations]
            results.append(outputs)
            jobs.append((operation, [*map(self.address, (*inputs, *outputs)), *numbers]))
        kernels.run_many(jobs, device, self.stream(device), self)
        return results


@functools.cache
def _hidden_from_dynamo() -> Callable[..., None]:
    """`torch.compile` rewrites any NumPy code it meets as PyTorch, whose arithmetic differs."""
    return sys.modules["torch"].compiler.disable(cpu.run)


def _adapter_in(module: str) -> Framework:
    return importlib.import_module(module).FRAMEWORK
