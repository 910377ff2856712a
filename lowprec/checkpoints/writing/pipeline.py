"""Carrying out steps: while one weight is on the device, the next is read and the last written."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, pairwise
from typing import Any

import numpy as np

from lowprec import ops
from lowprec.arrays.quantized import QuantizedArray, in_layout, map_arrays
from lowprec.checkpoints import bands
from lowprec.checkpoints.devices import Device, finite_amax
from lowprec.checkpoints.planning.steps import Observed, Stage, Step
from lowprec.checkpoints.weight import Value
from lowprec.checkpoints.writing.sharding import Write
from lowprec.core import dtypes
from lowprec.cpu.reference import elements
from lowprec.formats import Format


class Pipeline:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._amaxes: dict[str, float | None] = {}

    def run(self, stage: Stage, write: Write, advance: Callable[[int], object]) -> None:
        def store(step: Step, result: Any) -> None:
            observed = stage.observed.get(step.weight.name)
            input_amax = observed.input_amax if observed else step.weight.input_amax
            arrays = step.target.pack(result, input_amax) if step.target else [result]
            for name, array in zip(step.fields, arrays, strict=True):
                write(name, array)

        steps, device = stage.steps, self._device
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reads = _prefetched(reader.submit(self._read, step) for step in steps)
            stored: Future[None] | None = None
            for step, read in zip(steps, reads, strict=True):
                observed = stage.observed.get(step.weight.name)
                result = (
                    device.call(self._quantize, step, read.result(), observed)
                    if step.target
                    else device.call(self._make_dense, step, read.result())
                )
                if stored:
                    stored.result()  # Or a slow disk would let results pile up in memory.
                stored = writer.submit(store, step, result)
                advance(step.nbytes)
            if stored:
                stored.result()

    def keeps_codes(self, step: Step) -> bool:
        """Whether a weight that is to be quantized will be written without being rounded."""
        if step.weight.format != step.storage or not _already_quantized(step, self._read(step)):
            return False
        return not step.joined or self._shared_amax(step) is None

    def _read(self, step: Step) -> Value:
        stays_on_host = not step.target and step.weight.format is None
        return step.weight.read(np.empty if stays_on_host else self._device.empty)

    def _make_dense(self, step: Step, value: Value) -> np.ndarray:
        weight, dtype = step.weight, step.fields[step.weight.name].dtype
        if not weight.size:  # Its other dimensions may still be too long to walk.
            return np.empty(0, dtype)
        if isinstance(value, QuantizedArray):
            values = self._device.upload(value).dequantize(dtype)
            finite_amax(weight.name, values)
            return self._device.download(values)
        amax = finite_amax(weight.name, value) if weight.must_be_finite else None
        if amax and amax > dtypes.LARGEST[dtype]:
            raise ValueError(f"{weight.name} holds {amax:g}, which is too large for {dtype}")
        return value.astype(dtype, copy=False)

    def _quantize(self, step: Step, value: Value, observed: Observed | None) -> QuantizedArray:
        amax = self._shared_amax(step) if step.joined else None
        if amax is None and (kept := _already_quantized(step, value)):
            for span in self._spans(kept):
                finite_amax(step.weight.name, self._on_device(bands.cut(kept, *span)))
            return kept
        if step.keeps_codes:
            raise ValueError(f"{step.weight.name} would have to be rounded again for this target")
        if step.batch_dims:
            spans = [(index, index + 1) for index in range(value.shape[0])]
        elif observed:  # Each band would factor the Hessian again.
            spans = [(0, value.shape[0])]
        else:
            spans = self._spans(value, step.record.format)
            if amax is None and len(spans) > 1 and step.tensor_wide_field:
                amax = self._amax(step, value)
        results = (
            self._round(step, bands.cut(value, *span), amax, observed and observed.hessian(index))
            for index, span in enumerate(spans)
        )
        if len(spans) == 1 and not step.batch_dims:
            return next(results)
        return bands.join(results, step.record, step.batch_dims)

    def _round(
        self, step: Step, value: Value, amax: float | None, hessian: np.ndarray | None
    ) -> QuantizedArray:
        values, format = self._on_device(value), step.record.format
        # An amax that is given has shown all of a dense value to be finite.
        if amax is None or isinstance(value, QuantizedArray):
            measured = step.finite_amax(values)
            amax = measured if amax is None and step.tensor_wide_field else amax
        if hessian is None:
            q = ops.quantize(values, format, axis=step.axis, amax=amax, search=step.search)
        else:  # An expert's fields are those of its matrix, whichever way that lies.
            matrix = values.swapaxes(step.axis, -1).reshape(-1, len(hessian))
            q = ops.gptq(matrix, format, self._device.upload(hessian), amax=amax)
        return map_arrays(self._device.download, q)

    def _spans(self, value: Value, *formats: Format) -> list[tuple[int, int]]:
        """The bands to work in. Only a quantized value gets a float32 copy, and so is cut."""
        if isinstance(value, np.ndarray):
            return [(0, len(value))]
        return bands.spans(value, self._device.band_values, formats)

    def _on_device(self, value: Value) -> Any:
        uploaded = self._device.upload(value)
        return uploaded.dequantize("float32") if isinstance(value, QuantizedArray) else uploaded

    def _amax(self, step: Step, value: Value) -> float:
        """A value's amax, dequantizing only the bands whose scales could give the largest."""
        bounds = [(_amax_bound(bands.cut(value, *span)), span) for span in self._spans(value)]
        amax = 0.0
        for bound, span in sorted(bounds, reverse=True):
            if bound > amax or step.record.format.hadamard:  # Rotating may raise a value.
                amax = max(amax, step.finite_amax(self._on_device(bands.cut(value, *span))))
        return amax

    def _shared_amax(self, step: Step) -> float | None:
        """The largest amax of a joined set, or None if its members already share a scale."""
        key = step.joined[0].name
        if key not in self._amaxes:
            amaxes, scales = [], set()
            for member in step.joined:
                value = member.read(self._device.empty)
                own = step._replace(weight=member)
                amaxes.append(self._amax(own, value))
                kept = _already_quantized(own, value)
                scales.add(kept and getattr(kept, step.tensor_wide_field or "").item())
            self._amaxes[key] = None if len(scales) == 1 and None not in scales else max(amaxes)
        return self._amaxes[key]


def _amax_bound(value: Value) -> float:
    """An upper bound on a value's magnitudes, from its scales alone."""
    if isinstance(value, np.ndarray) or value.offset is not None or value.format.hadamard:
        return math.inf
    scheme = value.format._scheme
    codes = np.abs(elements.code_values(scheme.element))
    with np.errstate(all="ignore"):
        step = np.abs(value.scale.view(scheme.scale_dtype).astype(np.float32)).max()
        step *= 1 if value.global_scale is None else np.abs(value.global_scale).max()
        bound = float(codes[np.isfinite(codes)].max() * step)
    return math.inf if math.isnan(bound) else bound


def _already_quantized(step: Step, value: Value) -> QuantizedArray | None:
    """The value, if its codes are in the step's format, since rounding again only loses."""
    record = step.record
    if isinstance(value, np.ndarray) or (value.format, value.axis) != (record.format, record.axis):
        return None
    wide = step.tensor_wide_field
    if wide and getattr(value, wide).ndim != step.batch_dims:
        return None
    return in_layout(value, "compact")


def _prefetched(futures: Iterable[Future[Value]]) -> Iterator[Any]:
    """Each future, once the one after it has been submitted too."""
    return (future for future, _ in pairwise(chain(futures, [None])))
