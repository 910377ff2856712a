"""A call's tasks as one program, which runs in one call of C++."""

import math
import struct
from collections.abc import Callable, Sequence

from lowprec.core import operations as ops
from lowprec.core.layout import round_up
from lowprec.core.tasks import Slots, Task
from lowprec.cpu.simd import casts, libraries, products, structs
from lowprec.cpu.simd.layouts import Pass, given_dtype
from lowprec.cpu.threads import Threads

_PLANNERS: dict[type, Callable[[Task], list[Pass]]] = {
    ops.Quantize: casts.quantize,
    ops.Dequantize: casts.dequantize,
    ops.Amax: casts.amax,
    ops.Rotate: casts.rotate,
    ops.Multiply: products.multiply,
}
_DRAW_BYTES = 16


def has_kernel(operation: ops.Operation) -> bool:
    """The reference keeps fused casts, products in float64, and all that is not listed above."""
    if isinstance(operation, ops.Multiply):
        return operation.a != "float64"
    return type(operation) in _PLANNERS and not getattr(operation, "fusion", None)


def _step(own: Pass, places: dict[str, int], noop_dtype: int) -> bytes:
    slots = structs.Slots(tuple(places.get(own.renamed.get(n, n), -1) for n in structs.NAMES))
    plan = structs.to_bytes(own.plan)
    step = structs.Step(own.work, own.items, own.most_threads, noop_dtype, len(plan), slots)
    return structs.to_bytes(step) + plan


class Launcher:
    def __init__(self, tasks: Sequence[Task], slots: Slots) -> None:
        self._run, self._pack = libraries.runner(), struct.Struct(f"{len(slots.all)}Q").pack
        steps: list[bytes] = []
        shared_bytes, drawn, self._is_parallel = _DRAW_BYTES, {}, False
        for task, places in zip(tasks, slots.places, strict=True):
            passes = _PLANNERS[type(task.operation)](task)
            if "random_state" in places:
                passes, drawn = [Pass(libraries.CASTS["draw"], ()), *passes], {"draw": -2}
            places = places | drawn
            for name in sorted({each.renamed.get("measured") or "" for each in passes} - {""}):
                places[name] = -2 - shared_bytes
                tensors = math.prod(task.shape[: task.operation.stacked_dims])
                shared_bytes += round_up(4 * tensors, 8)
            noop = given_dtype(task, "noop")
            steps += [_step(each, places, noop) for each in passes if each.items]
            self._is_parallel |= any(each.most_threads > 1 for each in passes)
        header = structs.to_bytes(structs.Program(len(steps), shared_bytes))
        self.program = b"".join([header, *steps])

    def run(self, row: Sequence[int], threads: Callable[[], Threads]) -> None:
        """`row` has the address of each array, and then the numbers."""
        count, openmp = threads() if self._is_parallel else (1, None)
        if not self._run(self.program, self._pack(*row), count, openmp):
            raise MemoryError("there is no memory for lowprec's working space")
