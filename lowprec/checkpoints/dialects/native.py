"""lowprec's own files, as `lowprec.save` writes them. They hold any format."""

from collections.abc import Mapping
from typing import Any

from lowprec.checkpoints.dialects.target import Contents, Target
from lowprec.core.layout import Field
from lowprec.files import manifest
from lowprec.files.manifest import Record
from lowprec.formats import Format


class Native(Target):
    needs_config = False
    splits_experts = False
    holds_rotations = True
    holds_partial_blocks = True
    loaders = ("lowprec",)

    def _adapt(self, format: Format, activations: str | None) -> None:
        if self.is_dynamic:
            raise ValueError("the lowprec target holds weights only; drop --activations")

    def fields(self, name: str, record: Record, batch_dims: int) -> dict[str, Field]:
        fields = record.fields(batch_dims)
        return {manifest.field_name(name, role): field for role, field in fields.items()}

    @classmethod
    def settings(cls, contents: Contents) -> dict[str, Any]:
        return {"quant_method": "lowprec", "format": str(contents.first.format)}

    @classmethod
    def metadata(cls, records: Mapping[str, Record]) -> dict[str, str]:
        return manifest.describe(records)
