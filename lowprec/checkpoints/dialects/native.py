"""lowprec's own files, as `lowprec.save` writes them. They hold any format."""

from collections.abc import Mapping
from typing import Any

from lowprec.checkpoints.activations import Activations
from lowprec.checkpoints.dialects.target import Contents, Target
from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import Field
from lowprec.files import manifest
from lowprec.files.documents import entry
from lowprec.files.manifest import Record
from lowprec.formats import Format


def with_activations(settings: dict[str, Any], weights: list[Weight]) -> list[Weight]:
    """The shards describe the weights, and the config only the formats of their inputs."""
    named = entry(settings, "activations", dict, {})
    formats = {name: Format.parse(entry(named, name, str)) for name in named}
    return [w._replace(activations=Activations.stored(formats.get(w.name))) for w in weights]


class Native(Target):
    needs_config = False
    splits_experts = False
    holds_rotations = True
    holds_partial_blocks = True
    loaders = ("lowprec",)

    def _adapt(self, format: Format, activations: Format | str | None) -> None:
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
            weight.name: str(target.input_format)
            for target, weights in contents.quantized.items()
            for weight in weights
            if target.is_dynamic
        }
        own = {"quant_method": "lowprec", "format": str(contents.first.format)}
        return own | {"activations": inputs} if inputs else own

    @classmethod
    def metadata(cls, records: Mapping[str, Record]) -> dict[str, str]:
        return manifest.describe(records)
