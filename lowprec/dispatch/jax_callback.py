"""The backends, called back by a running XLA program to fill its own buffers."""

import functools
import queue
import threading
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


def on_host(
    *inputs: Any, operation: Operation, shape: Shape, numbers: tuple[int, ...]
) -> Sequence[Any]:
    task, worker = Task(operation, shape), _worker()

    def callback(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        row = [*map(np.asarray, (*inputs, *outputs)), *numbers]
        operands = dict(zip(operation.operands, row, strict=True))
        worker.call(functools.partial(cpu.run, [task], [operands]))

    return buffer_callback(callback, _output_types(task))(*inputs)


def on_gpu(
    *inputs: Any, operation: Operation, shape: Shape, numbers: tuple[int, ...]
) -> Sequence[Any]:
    kernels.import_cupy()  # From inside the callback, XLA would bury the hint to install it.

    def callback(context: Any, results: Any, *inputs: Any) -> None:
        outputs, scratch = results
        # Unlike __cuda_array_interface__, DLPack has a pointer for every dtype.
        row = [*map(dlpack.address, (*inputs, *outputs)), *numbers]
        launcher = _launcher(operation, shape, inputs[0].__dlpack_device__()[1])
        launcher.run(row, context.stream, _Reserved(scratch))

    task = Task(operation, shape)
    nbytes = kernels.program_for(task).scratch_bytes
    scratch = jax.ShapeDtypeStruct((nbytes,), np.uint8) if nbytes else None
    return buffer_callback(callback, (_output_types(task), scratch))(*inputs)[0]


@functools.lru_cache(maxsize=4096)
def _launcher(operation: Operation, shape: Shape, device: int) -> kernels.Launcher:
    return kernels.Launcher([Task(operation, shape)], slots_for((operation,)), device)


def _output_types(task: Task) -> list[Any]:
    return [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in task.outputs]


class _Reserved(NamedTuple):
    """The kernels' scratch: a callback cannot allocate, so XLA sets an extra output aside."""

    buffer: Any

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
