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
from lowprec.core.operations import Operation
from lowprec.interop import dlpack


def on_host(*inputs: Any, operation: Operation, numbers: tuple[int, ...]) -> Sequence[Any]:
    worker = _worker()

    def callback(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        operands: list[Any] = [*map(np.asarray, (*inputs, *outputs)), *numbers]
        worker.call(functools.partial(cpu.run, operation, operands))

    return buffer_callback(callback, _output_types(operation))(*inputs)


def on_gpu(*inputs: Any, operation: Operation, numbers: tuple[int, ...]) -> Sequence[Any]:
    kernels.import_cupy()  # From inside the callback, XLA would bury the hint to install it.

    def callback(context: Any, results: Any, *inputs: Any) -> None:
        outputs, scratch = results
        # Unlike __cuda_array_interface__, DLPack has a pointer for every dtype.
        words = [*map(dlpack.address, (*inputs, *outputs)), *numbers]
        device = inputs[0].__dlpack_device__()[1]
        kernels.run(operation, words, device, context.stream, _Reserved(scratch))

    scratch_words = kernels.scratch_words(operation)
    scratch = jax.ShapeDtypeStruct((scratch_words,), np.uint32) if scratch_words else None
    return buffer_callback(callback, (_output_types(operation), scratch))(*inputs)[0]


def _output_types(operation: Operation) -> list[Any]:
    return [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in operation.allocations]


class _Reserved(NamedTuple):
    """The kernels' allocator: a callback cannot allocate, so XLA sets an extra output aside."""

    buffer: Any

    def scratch(self, words: int, device: int) -> Any:
        return self.buffer

    def address(self, buffer: Any) -> int:
        return dlpack.address(buffer)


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
