"""Calls that hand a backend the arrays' own memory."""

import functools
import sys
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

from lowprec import cpu, kernels
from lowprec.core.layout import HOST
from lowprec.core.tasks import Task, slots_for
from lowprec.dispatch.caching import SIGNATURES
from lowprec.dispatch.call import Call, Request
from lowprec.dispatch.memory import MemoryCheck
from lowprec.interop import Framework, is_compiling, untraced


class DirectCall(Call):
    def __init__(
        self,
        framework: Framework,
        device: int,
        requests: Sequence[Request],
        indices: Sequence[int] = (),
    ) -> None:
        self._framework, self._device = framework, device
        self._tasks = tasks = list(starmap(Task, requests))
        self._slots = slots = slots_for(tuple([task.operation for task in tasks]))
        self._memory = MemoryCheck(framework, tasks, slots, indices)
        self._allocate = framework.allocator(
            [tasks[index].fields[name] for index, name in slots.outputs], device
        )
        self.launcher = None if device == HOST else kernels.Launcher(tasks, slots, device)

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
        framework, addresses = self._framework, self._memory.addresses(inputs, outputs)
        if outputs is None:
            outputs = self._allocate()
            addresses += map(framework.address, outputs)
        if self.launcher:
            addresses += numbers
            self.launcher.run(addresses, framework.stream(self._device), framework)
        else:
            row = [*map(framework.to_numpy, (*inputs, *outputs)), *numbers]
            run = _hidden_from_dynamo() if "torch._dynamo" in sys.modules else cpu.run
            run(self._tasks, self._slots.named(row), framework.host_matmul)
        return outputs

    def repeater(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """`run` for inputs whose addresses recur, as a layer's do. Their memory is checked once.

        A storage that is freed or shrinks also moves. Asking for its size is a fifth of a call.
        """
        if self.launcher is None:
            return self.run
        framework, device, allocate = self._framework, self._device, self._allocate
        address, launch, cleared = framework.address, self.launcher.run, set[tuple[int, ...]]()

        def run(inputs: Sequence[Any]) -> Sequence[Any]:
            if (addresses := tuple(map(address, inputs))) not in cleared:
                self.check(inputs, None)
                if len(cleared) == SIGNATURES:
                    cleared.clear()
                cleared.add(addresses)
            outputs = allocate()
            launch([*addresses, *map(address, outputs)], framework.stream(device), framework)
            return outputs

        return run


@functools.cache
def _hidden_from_dynamo() -> Callable[..., None]:
    """`torch.compile` rewrites any NumPy code it meets as PyTorch, whose arithmetic differs."""
    return sys.modules["torch"].compiler.disable(lambda *arguments: cpu.run(*arguments))
