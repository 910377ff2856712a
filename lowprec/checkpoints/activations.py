"""The format in which a layer with a quantized weight casts its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lowprec.core.text import has_text
from lowprec.formats import FP8, MXFP4, MXFP8, NVFP4, Format, Int, Int8, as_format

WITH_DYNAMIC = "int8-row, fp8, fp8-row, fp8-128x128, mxfp8, mxfp4 or nvfp4"


@has_text
@dataclass(frozen=True)
class Activations:
    """A format, and when it is used. Whichever that is, a saved model asks for it.

    "calibrated" ones have a scale from a weight's `input_amax`, and are only for other loaders.
    """

    format: str
    when: Literal["always", "where faster", "never", "calibrated"] = "always"

    @classmethod
    def stored(cls, format: Format | None) -> "Activations | None":
        """As a checkpoint asks for dynamic ones. Fewer bits than 8 cost too much accuracy."""
        if format is None:
            return None
        return cls(str(format), "where faster" if format._scheme.element.bits == 8 else "never")

    @property
    def may_run(self) -> bool:
        return self.when in ("always", "where faster")

    def __str__(self) -> str:
        return self.format if self.when == "always" else f"{self.format} ({self.when})"


def dynamic_format(weights: Format, for_experts: bool = False) -> Format | None:
    """What "dynamic" stands for beside weights in this format, as in vLLM; None if nothing."""
    match weights:
        case Int(bits=8, symmetric=True, group_size="row"):
            return Int8("row", hadamard=weights.hadamard)
        case FP8(block="tensor") if for_experts:  # vLLM pairs those with nothing else.
            return FP8(hadamard=weights.hadamard)
        case FP8():
            size = weights._scheme.block_columns
            return FP8(block=(1, size) if size else "row", hadamard=weights.hadamard)
        case MXFP8() | MXFP4() | NVFP4():
            return type(weights)(hadamard=weights.hadamard)
    return None


def for_weights(
    asked: Format | str | None, weights: Sequence[Format], for_experts: Sequence[bool]
) -> list[Activations | None]:
    """What an `activations=` argument means for each weight. With "dynamic" some may go without."""
    if asked is None or asked == "none":
        return [None] * len(weights)
    if asked != "dynamic":
        return [Activations(str(as_format(asked)))] * len(weights)
    formats = list(map(dynamic_format, weights, for_experts))
    if weights and not any(formats):
        raise ValueError(
            f'activations="dynamic" goes with {WITH_DYNAMIC}, not {weights[0]}; name a format, '
            'such as "fp8-row"'
        )
    return [Activations(str(format)) if format else None for format in formats]
