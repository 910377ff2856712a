"""What converting asks of a dialect that can be written."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import Field, Shape
from lowprec.formats import Format
from lowprec.quantized import QuantizedArray


class Target(ABC):
    """One format in one dialect. The constructor refuses what the dialect cannot hold.

    `format` and `dtype` (the model's) may then differ from those asked for; `notes` says why.
    """

    needs_config = True  # Whether its weights are unreadable without config.json.

    def __init__(self, format: Format, activations: str | None, dtype: str) -> None:
        self.format, self.dtype = format, dtype
        self.is_dynamic = activations == "dynamic"
        self.notes: list[str] = []

    @property
    def shares_amax(self) -> bool:
        """Whether fused projections need one tensor-wide scale: vLLM keeps only the largest."""
        scheme = self.format._scheme
        return scheme.has_global_scale or (scheme.is_per_tensor and self.is_dynamic)

    def fits(self, shape: Shape) -> bool:
        return True

    def alternative(self, shapes: Sequence[Shape]) -> str:
        """Command-line options that hold all these shapes."""
        return f"--format {self.format} --target lowprec"

    @abstractmethod
    def fields(self, weight: Weight) -> dict[str, Field]:
        """The tensors that take a weight's place."""

    @abstractmethod
    def pack(self, q: QuantizedArray) -> list[np.ndarray]:
        """The bytes of each of `fields`, in order."""

    @abstractmethod
    def settings(self, ignored: list[str]) -> dict[str, Any]:
        """The `quantization_config`, given the modules that stay dense."""

    def metadata(self, quantized: Sequence[Weight]) -> dict[str, str]:
        """What a shard's header must say of the quantized weights in it."""
        return {}
