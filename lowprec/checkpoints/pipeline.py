"""Carrying out steps: while one weight is on the device, the next is read and the last written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from lowprec import api
from lowprec.checkpoints.conversion import Step
from lowprec.checkpoints.devices import Device, finite_amax, map_arrays
from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.weight import Value, Weight
from lowprec.core import dtypes
from lowprec.quantized import QuantizedArray


class Pipeline:
    def __init__(self, target: Target | None, device: Device) -> None:
        self._target, self._device = target, device
        self._amaxes: dict[str, float | None] = {}

    def run(
        self,
        steps: Sequence[Step],
        write: Callable[[str, np.ndarray], None],
        advance: Callable[[int], Any],
    ) -> None:
        def store(step: Step, result: Value) -> None:
            arrays = [result] if isinstance(result, np.ndarray) else self._pack(result)
            for name, array in zip(step.fields, arrays, strict=True):
                write(name, array)

        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reads = _one_ahead(reader.submit(self._read, step) for step in steps)
            stored: Future[None] | None = None
            for step, read in zip(steps, reads, strict=True):
                convert = self._quantize if step.quantize else self._make_dense
                result = convert(step, read.result())
                if stored:
                    stored.result()  # Or a slow disk would let results pile up in memory.
                stored = writer.submit(store, step, result)
                advance(step.weight.nbytes)
            if stored:
                stored.result()

    def _pack(self, q: QuantizedArray) -> list[np.ndarray]:
        assert self._target is not None
        return self._target.pack(q)

    def _read(self, step: Step) -> Value:
        stays_on_host = not step.quantize and step.weight.format is None
        return step.weight.read(np.empty if stays_on_host else self._device.empty)

    def _make_dense(self, step: Step, value: Value) -> np.ndarray:
        weight, dtype = step.weight, step.fields[step.weight.name].dtype
        if isinstance(value, QuantizedArray):
            values = self._device.upload(value).dequantize(dtype)
            finite_amax(weight.name, values)
            return self._device.download(values)
        is_checked = weight.is_float and "mask" not in weight.name  # A mask may rightly hold −∞.
        if is_checked and (amax := finite_amax(weight.name, value)) > dtypes.LARGEST[dtype]:
            raise ValueError(f"{weight.name} holds {amax:g}, which is too large for {dtype}")
        return value.astype(dtype, copy=False)

    def _quantize(self, step: Step, value: Value) -> QuantizedArray:
        assert self._target is not None
        values = self._on_device(value)
        finite_amax(step.weight.name, values)
        amax = self._shared_amax(step.fused) if step.fused else None
        if amax is None and (kept := self._already_quantized(value)):
            return kept
        q = api.quantize(values, self._target.format, amax=amax)
        return map_arrays(self._device.download, q)

    def _on_device(self, value: Value) -> Any:
        uploaded = self._device.upload(value)
        return uploaded.dequantize("float32") if isinstance(value, QuantizedArray) else uploaded

    def _already_quantized(self, value: Value) -> QuantizedArray | None:
        """Codes that are in the right format are kept, since rounding again could only lose."""
        assert self._target is not None
        if isinstance(value, QuantizedArray) and (value.format, value.axis) == (
            self._target.format,
            -1,
        ):
            return value.with_scale_layout("compact")
        return None

    def _shared_amax(self, members: Sequence[Weight]) -> float | None:
        """The largest amax of a fused set, or None if its members already share a scale."""
        key = members[0].name
        if key not in self._amaxes:
            amaxes, scales = [], set()
            for member in members:
                value = member.read(self._device.empty)
                amaxes.append(finite_amax(member.name, self._on_device(value)))
                kept = self._already_quantized(value)
                scales.add(kept and kept._arrays[-1].tobytes())  # The tensor-wide scale is last.
            self._amaxes[key] = None if len(scales) == 1 and None not in scales else max(amaxes)
        return self._amaxes[key]


def _one_ahead(futures: Iterable[Future[Value]]) -> Iterator[Future[Value]]:
    """Each future, once the one after it has been submitted too."""
    waiting = None
    for future in futures:
        if waiting:
            yield waiting
        waiting = future
    if waiting:
        yield waiting
