"""Inputs, checks and timing for jobs that are bound by GPU memory."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

import lowprec as lp

ROTATED_BYTES = 256 << 20  # Five times an H100's L2 cache.
CHECKED_LINES = 128


@functools.cache
def _normal_values() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1 << 24) + 12345, np.float32)


@functools.lru_cache(maxsize=1)
def inputs(shape: tuple[int, ...], dtype: str) -> tuple[np.ndarray, list[Any]]:
    """Values on the host, and enough copies on the GPU that none is still cached when reused."""
    host = np.resize(_normal_values().astype(dtype), shape)
    return host, [cupy.asarray(host) for _ in range(math.ceil(ROTATED_BYTES / host.nbytes))]


@functools.cache
def _ballast() -> tuple[Any, Any]:
    return cupy.empty(1 << 30, np.uint8), cupy.empty(1 << 30, np.uint8)


def copy(target: Any, source: Any) -> None:
    target.data.copy_from_device_async(source.data, source.nbytes)


def microseconds(calls: Sequence[Callable[[], Any]], head_start: bool = True) -> float:
    """The median of 5 timings of 10 launches, taking the calls in turn."""
    turns, timings = itertools.cycle(calls), []
    for _ in range(len(calls) + 2):
        next(turns)()
    for _ in range(5):
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        if head_start:  # The host queues the launches while the GPU is busy with this.
            copy(*_ballast())
        start.record()
        for _ in range(10):
            next(turns)()
        stop.record()
        stop.synchronize()
        timings.append(cupy.cuda.get_elapsed_time(start, stop) * 100)
    return statistics.median(timings)


@functools.cache
def copy_speed(shape: tuple[int, ...], dtype: str) -> float:
    """Bytes read and written per microsecond by a device-to-device copy of such an input."""
    _, xs = inputs(shape, dtype)
    calls = [functools.partial(copy, cupy.empty_like(x), x) for x in xs]
    return 2 * xs[0].nbytes / microseconds(calls)


def figures(job: str, time: float, moved: int, speed: float, target: float | None) -> dict:
    row = {"job": job, "us": time, "GB/s": round(moved / time / 1e3), "share": moved / time / speed}
    return row if target is None else row | {"target": str(target), "met": row["share"] >= target}


def expect_equal(job: object, got: np.ndarray, expected: np.ndarray) -> None:
    if got.tobytes() != expected.tobytes():
        raise AssertionError(f"{job}: the GPU's result differs from NumPy's")


class Job(NamedTuple):
    function: str  # "quantize", "both", "dequantize" or "fake".
    format: str
    target: float | None
    options: tuple[str, ...] = ()  # Of: columnwise, gemm, amax, delayed, stochastic, search, cold.
    shape: tuple[int, ...] = (16384, 8192)
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape)) if self.shape != (16384, 8192) else ""
        dtype = self.dtype if self.dtype != "bfloat16" else ""
        return " ".join(filter(None, (self.function, self.format, *self.options, shape, dtype)))

    @property
    def axes(self) -> tuple[int, ...]:
        return (
            (-1, -2) if self.function == "both" else (-2 if "columnwise" in self.options else -1,)
        )

    @property
    def reads(self) -> int:
        """Two where a statistics pass must come first."""
        scheme = lp.Format.parse(self.format)._scheme
        if self.function == "dequantize" or {"amax", "delayed"} & set(self.options):
            return 1
        axis = self.axes[-1]
        block = min(scheme.block_columns or math.inf, self.shape[axis])
        return 1 + (scheme.needs_tensor_amax or block > (128 if axis == -2 else 16384))

    def measure(self) -> dict:
        host, xs = inputs(self.shape, self.dtype)
        if "cold" in self.options:  # So many outputs that no scale is still cached when rewritten.
            xs = xs * 16
        options: dict[str, Any] = {"scale_layout": "gemm" if "gemm" in self.options else "compact"}
        options["search"] = "search" in self.options
        format: Any = self.format
        if self.function != "both":
            options["axis"] = self.axes[0]
        if "stochastic" in self.options:
            options |= {"rounding": "stochastic", "seed": 1}
        if "amax" in self.options:
            options["amax"] = self._amax(self.axes[0])
        if "delayed" in self.options:
            format = lp.DelayedScaling(format, like=xs[0])
            lp.quantize(xs[0], format)
            format.update()

        function = {"both": lp.quantize_both, "fake": lp.fake_quantize}.get(
            self.function, lp.quantize
        )
        results = [function(x, format, **options) for x in xs]
        halves = list(results[0]) if self.function == "both" else results[:1]
        for axis, half in zip(self.axes, halves, strict=True):
            self._check(half if self.function == "fake" else half.dequantize(), host, axis)
        pairs = zip(xs, results, strict=True)
        if self.function == "dequantize":
            calls = [functools.partial(q.dequantize, out=cupy.empty_like(x)) for x, q in pairs]
        else:
            calls = [functools.partial(function, x, format, out=out, **options) for x, out in pairs]
        moved = self.reads * host.nbytes + sum(half.nbytes for half in halves)
        speed = copy_speed(self.shape, self.dtype)
        return figures(str(self), microseconds(calls), moved, speed, self.target)

    def _check(self, restored: Any, host: np.ndarray, axis: int) -> None:
        """Compare the first and last lines of blocks with the NumPy backend's."""
        options: dict[str, Any] = {"axis": axis, "search": "search" in self.options}
        if lp.Format.parse(self.format)._scheme.needs_tensor_amax:
            options["amax"] = self._amax(self.axes[0] if "amax" in self.options else axis).get()
        ends = [(0, slice(CHECKED_LINES)), (-1, slice(-CHECKED_LINES, None))]
        if "stochastic" in self.options:  # Noise depends on position, which only the start keeps.
            options, ends = options | {"rounding": "stochastic", "seed": 1}, ends[:1]
        for matrix, lines in ends:
            part = (*[matrix] * (host.ndim - 2), *[lines, slice(None)][:: 1 if axis == -1 else -1])
            expected = lp.fake_quantize(host[part], self.format, **options)
            expect_equal(self, restored[part].get(), expected)

    def _amax(self, axis: int) -> Any:
        x = inputs(self.shape, self.dtype)[1][0]
        return lp.amax(x.swapaxes(axis, -1), hadamard=lp.Format.parse(self.format).hadamard)
