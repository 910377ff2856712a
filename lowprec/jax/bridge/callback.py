"""The backends, called back by a running XLA program to fill its own buffers."""

import functools
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from lowprec import cpu, kernels
from lowprec.core.layout import Shape
from lowprec.core.operations import Operation
from lowprec.core.tasks import Task, slots_for
from lowprec.interop import dlpack
from lowprec.jax.bridge.cuts import Cuts, cuts_of


class Step(NamedTuple):
    """What is compiled into one use of the primitive."""

    operation: Operation
    shape: Shape
    numbers: tuple[int, ...] = ()
    is_noise_local: bool = False

    @property
    def task(self) -> Task:
        return Task(self.operation, self.shape)

    @property
    def cuts(self) -> Cuts | None:
        return cuts_of(self.operation, self.shape, self.is_noise_local)


class Backend(ABC):
    target: str  # XLA's name for the callbacks of its platform.

    @abstractmethod
    def start(self) -> None:
        """Do what cannot be done from inside a callback."""

    def buffers(self, task: Task) -> list[Any]:
        """The types of the outputs, and then of any scratch."""
        return [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in task.outputs]

    @abstractmethod
    def run(self, step: Step, context: Any, buffers: Sequence[Any]) -> None:
        """The callback. `buffers` are the inputs, the outputs and any scratch."""

    def whole(self, step: Step, inputs: Sequence[Any]) -> Sequence[Any]:
        """If the inputs are sharded XLA gathers them, and every device does all of the work."""
        task = step.task

        def callback(context: Any, results: Sequence[Any], *inputs: Any) -> None:
            self.run(step, context, (*inputs, *results))

        self.start()
        return buffer_callback(callback, self.buffers(task))(*inputs)[: len(task.outputs)]


class Host(Backend):
    target = "xla_buffer_python_cpu_callback"
    _worker: "_Worker"

    def start(self) -> None:
        self._worker = _worker()

    def run(self, step: Step, context: Any, buffers: Sequence[Any]) -> None:
        operation, shape, numbers, _ = step
        arrays = list(map(np.asarray, buffers))
        if launcher := _host_launcher(operation, shape):
            return launcher.run([*[each.ctypes.data for each in arrays], *numbers], cpu.own_threads)
        row = [*arrays, *numbers]
        operands: dict[str, Any] = dict(zip(operation.operands, row, strict=True))
        if "draw" in operands:  # A shard may be handed several.
            operands["draw"] = operands["draw"][:4]
        self._worker.call(functools.partial(cpu.run, [_task(operation, shape)], [operands]))


class Gpu(Backend):
    target = "xla_buffer_python_gpu_callback"

    def start(self) -> None:
        kernels.import_cupy()  # From inside the callback, XLA would bury the hint to install it.

    def buffers(self, task: Task) -> list[Any]:
        nbytes = kernels.program_for(task, gpu=kernels.gpu_of(0)).scratch_bytes
        return super().buffers(task) + [jax.ShapeDtypeStruct((nbytes,), np.uint8)] * bool(nbytes)

    def run(self, step: Step, context: Any, buffers: Sequence[Any]) -> None:
        operation, shape, numbers, _ = step
        count = len(operation.operands) - len(numbers)
        # Unlike __cuda_array_interface__, DLPack has a pointer for every dtype.
        row = [*map(dlpack.address, buffers[:count]), *numbers]
        launcher = _launcher(operation, shape, buffers[0].__dlpack_device__()[1])
        launcher.run(row, context.stream, _Reserved(*buffers[count:]))


_task = functools.lru_cache(maxsize=4096)(Task)


@functools.lru_cache(maxsize=4096)
def _host_launcher(operation: Operation, shape: Shape) -> cpu.Launcher | None:
    return cpu.launcher_for([_task(operation, shape)], slots_for((operation,)))


@functools.lru_cache(maxsize=4096)
def _launcher(operation: Operation, shape: Shape, device: int) -> kernels.Launcher:
    return kernels.Launcher([Task(operation, shape)], slots_for((operation,)), device)


class _Reserved(NamedTuple):
    """The kernels' scratch: a callback cannot allocate, so XLA sets an extra output aside."""

    buffer: Any = None

    def scratch(self, nbytes: int, device: int) -> tuple[int, Any]:
        return dlpack.address(self.buffer), self.buffer


class _Worker:
    """A thread that keeps subnormals. XLA's flush them, and so does any that they start.

    It is no executor, because those refuse work at exit, when XLA may still have some queued.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], Future]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="lowprec-jax", daemon=True).start()

    def call(self, job: Callable[[], None]) -> None:
        outcome: Future = Future()
        self._jobs.put((job, outcome))
        outcome.result()

    def _serve(self) -> None:
        while True:
            job, outcome = self._jobs.get()
            try:
                job()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)


_worker = functools.cache(_Worker)
