"""A kernel's source: a few `constexpr` lines in front of fixed CUDA text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowprec.kernels.cuda import (
    chunks,
    elements,
    housekeeping,
    instructions,
    job,
    noise,
    quantizer,
    rows,
    rules,
    scales,
    statistics,
    tiles,
)

_MEASURING = (job.JOB, chunks.CHUNKS, statistics.STATISTICS_TEXT)
_DECODING = (*_MEASURING, elements.ELEMENTS, rules.RULE_TOOLS, scales.SCALES)
_RULE = "the scheme's rule goes here"
_ENCODING = (*_DECODING, _RULE, noise.NOISE, quantizer.QUANTIZER)
_TEXTS = {
    "measure_rows": (*_MEASURING, rows.WALK, rows.MEASURE),
    "quantize_rows": (*_ENCODING, rows.WALK, rows.QUANTIZE),
    "dequantize_rows": (*_DECODING, rows.WALK, rows.DEQUANTIZE),
    "measure_tiles": (*_MEASURING, tiles.WALK, tiles.MEASURE),
    "quantize_tiles": (*_ENCODING, tiles.WALK, tiles.QUANTIZE),
    "dequantize_tiles": (*_DECODING, tiles.WALK, tiles.DEQUANTIZE),
    "transpose_tiles": (*_MEASURING, elements.ELEMENTS, tiles.WALK, tiles.TRANSPOSE),
    "rearrange_scales": (housekeeping.REARRANGE_SCALES,),
    "update_scale": (housekeeping.UPDATE_SCALE,),
    "count_call": (housekeeping.COUNT_CALL,),
}
KERNEL_NAMES = tuple(_TEXTS)

_SLOTS = (
    *("x", "restored", "statistics", "amax", "amax_bits", "multiplier", "history", "noop"),
    *("random_state", "seed", "tensor_index", "source", "target"),
    *(
        f"{side}_{field}"
        for side in ("straight", "turned")
        for field in ("data", "scale", "offset", "global_scale")
    ),
)


def dtype_constant(name: str | None) -> str:
    """A value of the CUDA text's `Dtype`, which knows bool and unsigned types only by size."""
    if name is None or name.startswith(("float", "bfloat", "int")):
        return (name or "float32").upper()
    return f"BITS{8 * np.dtype(name).itemsize}"


def _literal(value: Any) -> str:
    if isinstance(value, float):
        return f"{float(np.float32(value)).hex()}f"
    return str(value).lower() if isinstance(value, bool) else str(value)


class Kernel(NamedTuple):
    """All that tells one compiled kernel from another, apart from the GPU."""

    name: str
    constants: str
    rule: str | None

    @classmethod
    def define(
        cls,
        name: str,
        slots: Sequence[str],
        constants: Mapping[str, Any],
        rule: str | None = None,
        wide_indices: bool = True,
    ) -> "Kernel":
        """`slots` names the operands, in the order that they are packed."""
        constants = {
            "OPERAND_COUNT": len(slots),
            **{slot.upper(): slots.index(slot) if slot in slots else -1 for slot in _SLOTS},
            "NOOP_DTYPE": "FLOAT32",
            **constants,
        }
        lines = (f"constexpr auto {key} = {_literal(value)};\n" for key, value in constants.items())
        signed, unsigned = ("i64", "u64") if wide_indices else ("int", "u32")
        types = f"using Index = {signed};\nusing Unsigned = {unsigned};\n"
        return cls(name, types + "".join(lines), rule)

    def source(self, architecture: str, jobs: int = 1) -> str:
        """The whole text, for an architecture such as "sm_90", and up to `jobs` jobs a launch."""
        capability = int(architecture.partition("_")[2].rstrip("af"))
        has_fp4 = capability >= 100 and not architecture[-1].isdigit()
        target = f"constexpr int ARCH = {capability}, JOBS = {jobs};\n"
        target += f"constexpr bool HAS_FP4 = {_literal(has_fp4)};\n"
        texts = (rules.RULES[str(self.rule)] if t is _RULE else t for t in _TEXTS[self.name])
        head = (instructions.TYPES, target, self.constants, instructions.INSTRUCTIONS, job.OPERANDS)
        return "".join((*head, *texts))
