"""lowprec's own files, as `lowprec.save` writes them. They hold any format."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import Field, plan_for
from lowprec.files import manifest
from lowprec.formats import Format
from lowprec.quantized import QuantizedArray


class Native(Target):
    needs_config = False

    def __init__(self, format: Format, activations: str | None, dtype: str) -> None:
        super().__init__(format, activations, dtype)
        if self.is_dynamic:
            raise ValueError("the lowprec target holds weights only; drop --activations")

    def fields(self, weight: Weight) -> dict[str, Field]:
        fields = plan_for(self.format._scheme, weight.shape, -1, "compact").fields
        return {manifest.field_name(weight.name, name): field for name, field in fields.items()}

    def pack(self, q: QuantizedArray) -> list[np.ndarray]:
        return list(q._arrays)

    def settings(self, ignored: list[str]) -> dict[str, Any]:
        return {"quant_method": "lowprec", "format": str(self.format)}

    def metadata(self, quantized: Sequence[Weight]) -> dict[str, str]:
        return manifest.describe(
            {each.name: manifest.Record(self.format, each.shape, each.dtype) for each in quantized}
        )
