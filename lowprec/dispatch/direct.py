"""Calls that hand a backend the arrays' own memory."""

import functools
from collections.abc import Sequence
from typing import Any

from lowprec import cpu, kernels
from lowprec.core.layout import HOST
from lowprec.core.tasks import Request, Task, slots_for, tasks_for
from lowprec.core.types import Array
from lowprec.dispatch.call import Call
from lowprec.dispatch.memory import MemoryCheck
from lowprec.interop import Framework


class DirectCall(Call):
    """Runs on lowprec's kernels, for a GPU or the CPU, or else on the NumPy backend."""

    def __init__(
        self,
        framework: Framework,
        device: int,
        requests: Sequence[Request],
        indices: Sequence[int] = (),
    ) -> None:
        self._framework, self._device, self._indices = framework, device, indices
        self._requests = requests = tuple(requests)
        tasks = tasks_for(requests)
        self._slots = slots = slots_for(tuple([task.operation for task in tasks]))
        self._input_bytes = tuple([tasks[index].reach(name) for index, name in slots.inputs])
        self._allocate = framework.allocator(
            [tasks[index].fields[name] for index, name in slots.outputs], device
        )
        self.launcher = None if device == HOST else kernels.Launcher(requests, slots, device)
        self._host_launcher = cpu.launcher_for(tasks, slots) if device == HOST else None

    @functools.cached_property
    def _tasks(self) -> Sequence[Task]:
        return tasks_for(self._requests)

    @functools.cached_property
    def _memory(self) -> MemoryCheck:
        return MemoryCheck(self._framework, self._tasks, self._slots, self._indices)

    def check(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> None:
        if outputs is None:
            self._memory.refuse_freed(inputs)
        else:
            self._memory.claim(inputs, outputs)

    def run(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array] | None = None,
        numbers: Sequence[int] = (),
    ) -> Sequence[Array]:
        framework = self._framework
        if outputs is not None:
            row: Any = self._memory.claim(inputs, outputs)
        else:
            if (row := framework.addresses(inputs, self._input_bytes)) is None:
                self._memory.refuse_freed(inputs)
            outputs = self._allocate()
            row += map(framework.address, outputs)
        if self.launcher:
            row += numbers
            self.launcher.run(row, framework.stream(self._device), framework)
        elif self._host_launcher and framework.are_native(inputs, outputs):
            row += numbers
            self._host_launcher.run(row, framework.host_threads)
        else:
            row = [*map(framework.to_numpy, (*inputs, *outputs)), *numbers]
            cpu.run(self._tasks, self._slots.named(row), framework.host_matmul)
        return outputs
