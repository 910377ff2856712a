"""What each format costs and loses on a set of weights."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowprec import interop, ops
from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints import bands, experts
from lowprec.checkpoints.devices import Device, finite_amax
from lowprec.checkpoints.families import family_of
from lowprec.checkpoints.planning import selection
from lowprec.checkpoints.reading.model import Model
from lowprec.checkpoints.weight import Value, Weight
from lowprec.cpu.reference import elements
from lowprec.files.manifest import Record
from lowprec.formats import Format
from lowprec.formats.base import unrotated
from lowprec.ops.values import rotate

_GPU_REPEATS = 10
_ROUNDING_SLACK = 2.0**-21  # A block's amax may pass its top code by float32 rounding alone.


@dataclass(frozen=True)
class Tally:
    """Sizes, times and errors, summed over one tensor or, once added together, over many."""

    values: int = 0
    input_bytes: int = 0
    stored_bytes: int = 0
    quantize_seconds: float = 0.0
    dequantize_seconds: float = 0.0
    signal: float = 0.0
    noise: float = 0.0
    clipped: int = 0
    flushed: int = 0
    largest_error: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        sums = [a + b for a, b in zip(astuple(self), astuple(other), strict=True)]
        sums[-1] = max(self.largest_error, other.largest_error)
        return Tally(*sums)

    @property
    def snr_db(self) -> float:
        return 10 * math.log10(self.signal / self.noise) if self.noise else math.inf


def weights_to_compare(model: Model) -> dict[str, list[Weight]]:
    """The weights that `convert` would quantize or, failing that, any matrices or any floats.

    Each comes as the arrays that `convert` would round one by one: itself, or its experts.
    """
    family = family_of(model.config)
    dense = selection.defaults(model.weights, family, modules=bool(model.config))
    floats = [
        weight for weight in model.weights if weight.is_float and weight.shape and weight.size
    ]
    usual = [weight for weight in floats if weight.name not in dense]
    stacks = experts.stacks(model.weights, family.experts)
    return {
        weight.name: list(stacks[weight.name].matrices()) if weight.name in stacks else [weight]
        for weight in usual or [weight for weight in floats if len(weight.shape) > 1] or floats
    }


def generated_weights(device: Device) -> Iterator[tuple[str, np.ndarray]]:
    """Three kinds of bfloat16 matrix that trained models have. The same on every run."""
    random, shape = np.random.default_rng(0), (512, 4096)
    loud_columns = np.where(random.random(shape[1]) < 0.01, 8, 1)
    for name, values in {
        "normal": random.standard_normal(shape),
        "heavy-tailed": random.standard_t(5, shape),
        "outlier-columns": random.standard_normal(shape) * loud_columns,
    }.items():
        # Repeating the rows changes no error, and gives a GPU enough work to time.
        yield name, np.tile((0.02 * values).astype("bfloat16"), (32 if device.is_gpu else 1, 1))


class Method(NamedTuple):
    """A format, and whether its scales are searched for."""

    format: Format
    search: bool = False


def measure(
    name: str, value: Value, methods: Iterable[Method], device: Device
) -> dict[Method, Tally]:
    """The size, error and time of each method on one tensor, which is taken a band at a time."""
    tallies = dict.fromkeys(methods, Tally())
    formats = [method.format for method in tallies]
    spans = bands.spans(value, device.band_values, formats)

    def pieces() -> Iterator[np.ndarray]:
        for span in spans:
            band = bands.cut(value, *span)
            yield band if isinstance(band, np.ndarray) else band.dequantize()

    amaxes = {
        run: max(finite_amax(name, device.upload(piece), run) for piece in pieces())
        for run in {format.hadamard for format in formats}
    }
    for index, piece in enumerate(pieces()):
        x = device.upload(piece)
        for method in tallies:
            is_shared = len(spans) > 1 and method.format._scheme.needs_tensor_amax
            amax = amaxes[method.format.hadamard] if is_shared else None
            if not (device.is_gpu or index):  # One call is timed, and any shape compiles kernels.
                corner = x[(*[slice(1)] * (x.ndim - 1), slice(1024))]
                ops.quantize(corner, method.format, amax=amax, search=method.search).dequantize()
            tallies[method] += _measure(x, piece, method, amax, device)
    for method, tally in tallies.items():
        fields = Record(method.format, value.shape, "float32").fields().values()
        tallies[method] = replace(tally, stored_bytes=sum(field.nbytes for field in fields))
    return tallies


def _measure(x: Any, host: np.ndarray, method: Method, amax: float | None, device: Device) -> Tally:
    """Measure one band: `x` on the device, and `host`, which is the same in NumPy."""
    format, search = method
    quantize = partial(ops.quantize, format=format, amax=amax, search=search)
    q, seconds = _timed(partial(quantize, x), device)
    tally = Tally(x.size, x.nbytes, quantize_seconds=seconds)
    chunk = 1 << (24 if device.is_gpu else 16)
    for start, stop in bands.spans(q, device.band_values, axis=-1):
        part = bands.cut(q, start, stop, axis=-1)
        assert isinstance(part, QuantizedArray)
        tally += Tally(dequantize_seconds=_timed(part.dequantize, device)[1])
        reference = device.upload(np.ascontiguousarray(host[..., start:stop], np.float32))
        rounded = reference
        if format.hadamard:
            rounded = rotate(*interop.adopt(x[..., start:stop]), format.hadamard)
            rounded = rounded.astype(np.float32)
        arrays = [reference, part.dequantize("float32"), rounded, *_range_of(part, device)]
        arrays = [array.reshape(-1) for array in arrays]
        for first in range(0, reference.size, chunk):
            tally += _errors(*(array[first : first + chunk] for array in arrays))
    return tally


def _timed(work: Callable[..., Any], device: Device) -> tuple[Any, float]:
    started = time.perf_counter()
    result = work()
    if not device.is_gpu:
        return result, time.perf_counter() - started
    work(out=result)  # The first calls compile the kernels, and do not wait for them.
    device.synchronize()
    started = time.perf_counter()
    for _ in range(_GPU_REPEATS):
        work(out=result)
    device.synchronize()
    return result, (time.perf_counter() - started) / _GPU_REPEATS


def _range_of(q: QuantizedArray, device: Device) -> Iterator[Any]:
    """The ends of the range that q's scales allow at each position, with no rotation undone."""
    element = q.format._scheme.element
    header = q._header._replace(format=unrotated(q.format), dtype="float32")
    values = elements.code_values(element)
    values = np.where(np.isfinite(values), values, 0)
    for code in (values.argmin(), values.argmax()):
        row = elements.pack(np.full(q.shape[-1], code, np.uint8), element.bits)
        data = np.broadcast_to(row, q.data.shape).copy().view(q.data.dtype)
        yield QuantizedArray._wrap(header, [device.upload(data), *q._arrays[1:]]).dequantize()


def _errors(x: Any, restored: Any, rounded: Any, first: Any, last: Any) -> Tally:
    """The errors of NumPy or CuPy values. `rounded` is x after any rotation."""
    least, greatest = np.minimum(first, last), np.maximum(first, last)  # A scale may be negative.
    wide = x.astype(np.float64)
    error = abs(wide - restored)
    slack = abs(least) * _ROUNDING_SLACK + abs(greatest) * _ROUNDING_SLACK
    with np.errstate(over="ignore"):
        is_clipped = (rounded - greatest > slack) | (least - rounded > slack)
    return Tally(
        signal=float((wide * wide).sum()),
        noise=float((error * error).sum()),
        clipped=int(is_clipped.sum()),
        flushed=int(((restored == 0) & (x != 0)).sum()),
        largest_error=float(error.max()),
    )
