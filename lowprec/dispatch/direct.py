"""Calls that hand a backend the arrays' own memory."""

import functools
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from lowprec import cpu, kernels
from lowprec.core.layout import HOST
from lowprec.core.tasks import Task, slots_for
from lowprec.dispatch.call import Call, Request
from lowprec.dispatch.memory import MemoryCheck
from lowprec.interop import Framework, is_compiling, untraced


class DirectCall(Call):
    def __init__(
        self, framework: Framework, device: int, requests: Sequence[Request], indices: Sequence[int]
    ) -> None:
        self._framework, self._device = framework, device
        self.tasks = [Task(*request) for request in requests]
        self.slots = slots_for(tuple([task.operation for task in self.tasks]))
        self._memory = MemoryCheck(framework, self.tasks, self.slots, indices)
        fields = [field for task in self.tasks for field in task.outputs]
        self._allocate = framework.allocator(fields, device)

    def check(self, inputs: Sequence[Any], outputs: Sequence[Any] | None) -> None:
        self._memory.addresses(inputs, outputs)

    def run(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any] | None = None,
        numbers: Sequence[int] = (),
    ) -> Sequence[Any]:
        if is_compiling():  # After a graph break. A graph cannot see writes through a pointer.
            return untraced(self.run, inputs, outputs, numbers)
        addresses = self._memory.addresses(inputs, outputs)
        if outputs is None:
            outputs = self._allocate()
            addresses += map(self._framework.address, outputs)
        self._fill(inputs, outputs, addresses, numbers)
        return outputs

    @abstractmethod
    def _fill(self, inputs: Any, outputs: Any, addresses: list[int], numbers: Any) -> None: ...


class _HostCall(DirectCall):
    def _fill(self, inputs: Any, outputs: Any, addresses: list[int], numbers: Any) -> None:
        row = [*map(self._framework.to_numpy, (*inputs, *outputs)), *numbers]
        run = _hidden_from_dynamo() if "torch._dynamo" in sys.modules else cpu.run
        for index, task in enumerate(self.tasks):
            run(task, self.slots.named(index, row))


@functools.cache
def _hidden_from_dynamo() -> Callable[..., None]:
    """`torch.compile` rewrites any NumPy code it meets as PyTorch, whose arithmetic differs."""
    return sys.modules["torch"].compiler.disable(lambda *arguments: cpu.run(*arguments))


class _GpuCall(DirectCall):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._launcher = kernels.Launcher(self.tasks, self.slots, self._device)

    def _fill(self, inputs: Any, outputs: Any, addresses: list[int], numbers: Any) -> None:
        addresses += numbers
        self._launcher.run(addresses, self._framework.stream(self._device), self._framework)


def direct_call(
    framework: Framework, device: int, requests: Sequence[Request], indices: Sequence[int] = ()
) -> DirectCall:
    return (_HostCall if device == HOST else _GpuCall)(framework, device, requests, indices)
