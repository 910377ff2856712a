"""lowprec's own files, as `lowprec.save` writes them. They hold any format."""

import math
from collections.abc import Mapping
from typing import Any

from lowprec.checkpoints.activations import Activations
from lowprec.checkpoints.dialects.target import Contents, Setting, Target
from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import Field
from lowprec.files import manifest
from lowprec.files.documents import entry
from lowprec.files.manifest import Record
from lowprec.formats import Format


def with_activations(settings: dict[str, Any], weights: list[Weight]) -> list[Weight]:
    """The shards describe the weights, and the config only the formats of their inputs."""
    named = entry(settings, "activations", dict, {})
    return [_with(w, entry(named, w.name, dict)) if w.name in named else w for w in weights]


def _with(weight: Weight, inputs: dict[str, Any]) -> Weight:
    format, amax = Format.parse(entry(inputs, "format", str)), inputs.get("amax")
    if not (isinstance(amax, float) and 0 < amax < math.inf):
        return weight._replace(activations=Activations.stored(format))
    return weight._replace(activations=Activations(str(format), "calibrated"), input_amax=amax)


class Native(Target):
    needs_config = False
    splits_experts = False
    holds_rotations = True
    holds_partial_blocks = True
    loaders = ("lowprec",)

    def _adapt(self, format: Format, activations: Setting) -> None:
        if activations == "dynamic":
            raise ValueError(
                "the lowprec target takes no --activations; give them to from_pretrained instead"
            )

    def fields(self, name: str, record: Record, batch_dims: int) -> dict[str, Field]:
        fields = record.fields(batch_dims)
        return {manifest.field_name(name, role): field for role, field in fields.items()}

    @classmethod
    def settings(cls, contents: Contents) -> dict[str, Any]:
        inputs = {
            weight.name: {"format": str(target.input_format), "amax": weight.input_amax}
            for target, weights in contents.quantized.items()
            for weight in weights
            if target.is_dynamic
        }
        own = {"quant_method": "lowprec", "format": str(contents.first.format)}
        return own | {"activations": inputs} if inputs else own

    @classmethod
    def metadata(cls, records: Mapping[str, Record]) -> dict[str, str]:
        return manifest.describe(records)
