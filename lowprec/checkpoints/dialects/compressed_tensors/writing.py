"""Writing compressed-tensors checkpoints."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.activations import WITH_DYNAMIC
from lowprec.checkpoints.dialects.compressed_tensors import config, int32
from lowprec.checkpoints.dialects.compressed_tensors.reading import input_format
from lowprec.checkpoints.dialects.parts import NVFP4_RANGE
from lowprec.checkpoints.dialects.target import Contents, Setting, Target, TargetError
from lowprec.core.dtypes import FLOAT32_MAX
from lowprec.core.layout import Field
from lowprec.files.manifest import Record
from lowprec.formats import FP8, MXFP4, MXFP8, NVFP4, Format, Int

PACKED_INTEGERS = "pack-quantized"


class CompressedTensors(Target):
    def _adapt(self, format: Format, activations: Setting) -> None:
        if self.for_experts and activations is None and isinstance(format, FP8):
            self.is_dynamic = True
            self.notes.append(
                "the experts get dynamic activations, since vLLM has no weight-only FP8 experts"
            )
        if activations == "dynamic" and not self.takes_activations(format):
            raise ValueError(f"--activations dynamic goes with {WITH_DYNAMIC}, not {format}")
        if self.given and not self._can_ask_for(Format.parse(self.given.format)):
            raise ValueError(f"compressed-tensors cannot ask for {self.given} activations")
        self.storage = _storage_of(format, self.is_dynamic)
        if isinstance(format, Int):
            self._adapt_integers(format)

    @classmethod
    def model_dtype(cls, formats: Iterable[Format], dtype: str) -> str:
        """transformers decodes MX and NVFP4 to nothing but bfloat16."""
        return "bfloat16" if any(isinstance(f, MXFP4 | MXFP8 | NVFP4) for f in formats) else dtype

    @classmethod
    def takes_activations(cls, format: Format) -> bool:
        if isinstance(format, Int):
            return format.bits == 8 and format.symmetric and format.group_size == "row"
        return True

    @classmethod
    def calibrates_activations(cls, format: Format) -> bool:
        return isinstance(format, NVFP4)

    @property
    def is_packed(self) -> bool:
        """Whether `weight_packed` takes the place of `weight`."""
        return "pack" in self.storage

    def _can_ask_for(self, inputs: Format) -> bool:
        is_described = input_format(_input_arguments(inputs, False)) == inputs
        return is_described and (self.needs_input_amax or not self.calibrates_activations(inputs))

    def _adapt_integers(self, format: Int) -> None:
        """Loaders cast scales to the model's dtype, and hold a zero point in place of an offset."""
        rule = "standard" if format.symmetric else "zero_point"
        self.format = replace(format, rule=rule, scale_dtype=self.dtype.replace("64", "32"))
        if self.format == format:
            return
        needs = f"compressed-tensors needs scales in the model's dtype ({self.dtype})"
        needs += "" if format.symmetric else " and integer zero points"
        is_adaptable = format.scale_dtype in ("float32", self.dtype)
        if format.rule not in ("standard", rule) or not is_adaptable:
            raise TargetError(f"{needs}, which {format} lacks", f"use {self.format} in its place")
        self.notes.append(f"writing {self.format} for {format}: {needs}")

    def fields(self, name: str, record: Record, batch_dims: int) -> dict[str, Field]:
        scheme, (rows, columns), plan = self.format._scheme, record.shape, record.plan
        bits = scheme.element.bits
        if self.storage == PACKED_INTEGERS:
            fields = {"_packed": Field((rows, int32.length(columns, bits)), "int32")}
        elif bits == 4:
            fields = {"_packed": plan.data}
        else:
            is_integer = isinstance(self.format, Int)
            fields = {"": Field(record.shape, "int8" if is_integer else "float8_e4m3fn")}
        scale_dtype = scheme.scale_dtype if scheme.has_global_scale else plan.scale.dtype
        fields["_scale"] = Field(plan.scale.shape or (1,), scale_dtype)
        if self.storage == PACKED_INTEGERS:
            fields["_shape"] = Field((2,), "int64")
        if scheme.has_offset:
            fields["_zero_point"] = Field((int32.length(rows, bits), plan.grid.columns), "int32")
        if scheme.has_global_scale:
            fields["_global_scale"] = Field((1,), "float32")
        named = {name + suffix: field for suffix, field in fields.items()}
        if self.needs_input_amax:
            leaf = "input_global_scale" if self.input_format == NVFP4() else "input_scale"
            named[f"{name.removesuffix('.weight')}.{leaf}"] = Field((1,), "float32")
        return named

    def pack(self, q: QuantizedArray, input_amax: float | None) -> list[np.ndarray]:
        if not (self.needs_input_amax and self.input_format and input_amax):
            return self._pack_weight(q)
        scale = input_amax / self.input_format._scheme.element.largest
        if self.input_format == NVFP4():
            scale = min(NVFP4_RANGE / input_amax, FLOAT32_MAX)
        return [*self._pack_weight(q), np.array(scale, np.float32)]

    def _pack_weight(self, q: QuantizedArray) -> list[np.ndarray]:
        if q.global_scale is not None:
            with np.errstate(over="ignore", divide="ignore"):
                divisor = np.minimum(np.float32(1) / q.global_scale, np.float32(FLOAT32_MAX))
            return [q.data, q.scale, np.asarray(divisor)]
        if self.storage != PACKED_INTEGERS:
            return list(q._arrays)
        bits = q.format._scheme.element.bits
        arrays = [int32.pack(q.data, q.shape[-1], bits), q.scale, np.array(q.shape, np.int64)]
        if q.offset is not None:
            step = q.scale.astype(np.float32)
            zero = np.full_like(step, -(1 << (bits - 1)))
            np.divide(-q.offset, step, out=zero, where=step != 0)
            arrays.append(int32.pack_zero_points(np.rint(zero), bits))
        return arrays

    @classmethod
    def settings(cls, contents: Contents) -> dict[str, Any]:
        return config.settings(contents, cls._group)

    def _group(self) -> dict[str, Any]:
        # Without a format of its own, transformers guesses the group's.
        group = {"format": self.storage, "weights": _arguments(self.format)}
        if inputs := self.input_format:
            group["input_activations"] = _input_arguments(inputs, self.needs_input_amax)
        return group


def _arguments(format: Format) -> dict[str, Any]:
    scheme = format._scheme
    arguments: dict[str, Any] = {
        "num_bits": scheme.element.bits,
        "type": "int" if isinstance(format, Int) else "float",
        "symmetric": not scheme.has_offset,
    }
    if scheme.is_square:
        return arguments | {"strategy": "block", "block_structure": list(scheme.block)}
    if not scheme.block_columns:
        return arguments | {"strategy": "tensor" if scheme.is_per_tensor else "channel"}
    arguments |= {"strategy": "group", "group_size": scheme.block_columns}
    if scheme.has_global_scale:
        return arguments | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    return arguments | ({"scale_dtype": "torch.uint8"} if scheme.rule == "mx" else {})


def _input_arguments(format: Format, is_calibrated: bool) -> dict[str, Any]:
    """Under a global scale, only the blocks' scales are found as the model runs."""
    arguments = _arguments(format)
    dynamic = "local" if format._scheme.has_global_scale else not is_calibrated
    strategy = arguments["strategy"].replace("channel", "token")
    return arguments | {"strategy": strategy, "dynamic": dynamic}


def _storage_of(format: Format, is_dynamic: bool) -> str:
    """What compressed-tensors calls the way that it stores a format."""
    match format:
        case Int(group_size="tensor"):
            pass
        case Int(bits=8, symmetric=True) if is_dynamic:
            return "int-quantized"
        case Int(bits=4) | Int(bits=8, symmetric=True):
            return PACKED_INTEGERS
        case FP8(element="e4m3", block="tensor" | "row" | (128, 128)):
            return "float-quantized"
        case MXFP8(element="e4m3"):
            return "mxfp8-quantized"
        case MXFP4(element="e2m1"):
            return "mxfp4-pack-quantized"
        case NVFP4(block=(1, 16)):
            return "nvfp4-pack-quantized"
    raise TargetError(
        f"compressed-tensors cannot hold {format}",
        "use int4, int4-asym, int8, fp8, fp8-row, fp8-128x128, mxfp8, mxfp4 or nvfp4, or "
        "--target lowprec",
    )
