"""A kernel's source: a few `constexpr` lines in front of fixed CUDA text."""

from collections.abc import Sequence
from typing import NamedTuple

from lowprec.core.layout import FIELD_NAMES
from lowprec.core.operands import OPERANDS, TYPED, Given, field_operand
from lowprec.kernels.planning.gpu import capability_of
from lowprec.kernels.planning.text import (
    RULE_PIECES,
    Constants,
    declarations,
    dtype_constant,
    labelled,
    piece,
)

SIDES = "straight", "turned"  # Of a kernel's first result and its second, such as b and a.
SLOT_OF = {
    field_operand(name, direction): f"{side}_{name}"
    for direction, side in enumerate(SIDES)
    for name in FIELD_NAMES
}

# Each piece of text by its name in `kernels.cuda`.
_COMMON = (
    "instructions.NUMBERS",
    "instructions.INSTRUCTIONS",
    "job.OPERANDS",
    "job.SCALE_POSITION",
)
_ELEMENTS = ("elements.ELEMENTS", "elements.LEVELS", "elements.OF_FORMAT")
_LOADING = ("job.JOB", "chunks.CHUNKS", "rotation.ROTATION")
_MEASURING = (*_LOADING, "statistics.STATISTICS", "fusion.FUSION")
_PACKING = (*_MEASURING, *_ELEMENTS, "packing.PACKING")
_DECODING = (*_PACKING, "rules.SCALE", "scales.SCALES")
_CHOOSING = (*_DECODING, *RULE_PIECES, "search.CANDIDATE", "search.SEARCH")
_ENCODING = (*_CHOOSING, "noise.PHILOX", "noise.NOISE", "state.RULE", "quantizer.QUANTIZER")
_FACTOR = (*_ELEMENTS, "products.tile.FACTOR")
_FACTORS = (*_FACTOR, *(f"second::{name}" for name in _FACTOR))
_MULTIPLYING = ("products.tile.EXTENT", *_FACTORS, "products.tile.TILE")
_ON_TENSOR_CORES = (*_MULTIPLYING, "products.instructions.INSTRUCTIONS")
_DENSE_A = (
    "pairs.PAIRS",
    "stages.STAGE",
    "stages.COPY",
    "coded.CODED",
    "stages.FEED",
    "tensor_cores.SUMS",
    "tensor_cores.MULTIPLY",
)
_CASTING_A = [
    f"second::{name}" for name in ("products.coded.STATISTICS", "rules.SCALE", *RULE_PIECES)
]
_WALK = ("stages.WORK", "stages.SHARED", "feeding.FEED", "sums.SUMS", "storing.STORE")
_PERSISTENT = (*_ON_TENSOR_CORES, *(f"products.persistent.{name}" for name in _WALK))
_PIECES = {
    "measure_rows": (*_MEASURING, "rows.WALK", "rows.MEASURE"),
    "quantize_rows": (*_ENCODING, "rows.WALK", "rows.CAST", "rows.QUANTIZE"),
    "search_rows": (*_ENCODING, "rows.WALK", "rows.CAST", "rows.SEARCH"),
    "factor_rows": (*_MEASURING, "rows.WALK", "rows.FACTOR"),
    "rotate_rows": (*_MEASURING, "rows.WALK", "rows.ROTATE"),
    "sum_rows": (*_MEASURING, "rows.WALK", "picking.SUM"),
    "dot_rows": (*_MEASURING, "rows.WALK", "picking.DOT"),
    "ungate_rows": (*_MEASURING, "rows.WALK", "fusion.GRADIENT"),
    "dequantize_rows": (*_DECODING, "rows.WALK", "rows.DEQUANTIZE"),
    "measure_tiles": (*_MEASURING, "tiles.WALK", "tiles.MEASURE"),
    "quantize_tiles": (*_ENCODING, "tiles.WALK", "tiles.QUANTIZE"),
    "dequantize_tiles": (*_DECODING, "tiles.WALK", "tiles.DEQUANTIZE"),
    "transpose_tiles": (*_PACKING, "tiles.WALK", "tiles.TRANSPOSE"),
    "multiply_tiles": (*_ON_TENSOR_CORES, *_CASTING_A, *(f"products.{name}" for name in _DENSE_A)),
    "multiply_results": (*_PERSISTENT, "products.persistent.results.MULTIPLY"),
    "multiply_many_tokens": (
        *_PERSISTENT,
        "products.pairs.PAIRS",
        "products.persistent.dense.MULTIPLY",
    ),
    "multiply_plainly": (*_MULTIPLYING, "products.plain.MULTIPLY"),
    "round_with_feedback": (*_ELEMENTS, "rules.SCALE", "feedback.ROUND"),
    "rearrange_scales": ("rearrange.REARRANGE_SCALES",),
    "update_scale": ("state.RULE", "state.UPDATE_SCALE"),
    "sort_slots": ("picking.SORT",),
    "draw": ("state.DRAW",),
}

# A kernel knows a result's fields by the way that its blocks run, not by its place in the call.
_SLOTS = (
    *(name for name in OPERANDS if name.removeprefix("second_") not in FIELD_NAMES),
    *(f"{side}_{name}" for side in ("straight", "turned") for name in FIELD_NAMES),
)


class Kernel(NamedTuple):
    """All that tells one compiled kernel from another, apart from the GPU."""

    name: str
    constants: str
    rule: str | None
    argument_bytes: int  # Of one job.

    @classmethod
    def define(
        cls,
        name: str,
        slots: Sequence[str],
        given: Given,
        size_count: int,
        constants: Constants,
        rule: str | None = None,
        wide_indices: bool = True,
    ) -> "Kernel":
        """A kernel that takes the operands that `slots` names, then `size_count` sizes."""
        dtypes = {name: dtype for name, dtype in given if name in slots}
        argument_bytes = 8 * (len(slots) + size_count)
        from_operands = {
            "OPERAND_COUNT": len(slots),
            "ARGUMENT_BYTES": argument_bytes,
            **{slot.upper(): slots.index(slot) if slot in slots else -1 for slot in _SLOTS},
            **{f"{slot.upper()}_DTYPE": dtype_constant(dtypes.get(slot)) for slot in sorted(TYPED)},
        }
        signed, unsigned = ("i64", "u64") if wide_indices else ("int", "u32")
        types = f"using Index = {signed};\nusing Unsigned = {unsigned};\n"
        return cls(name, types + declarations(from_operands | constants), rule, argument_bytes)

    def source(self, architecture: str, jobs: int = 1) -> str:
        """The whole text, for an architecture such as "sm_90", and up to `jobs` jobs a launch."""
        capability = capability_of(architecture)
        has_fp4 = capability >= 100 and not architecture[-1].isdigit()
        target = declarations({"ARCH": capability, "JOBS": jobs, "HAS_FP4": has_fp4})
        rest = [piece(name, self.rule) for name in (*_COMMON, *_PIECES[self.name])]
        head = piece("instructions.TYPES") + labelled("constants", target + self.constants)
        return head + "".join(rest)
