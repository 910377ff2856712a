"""Checkpoints that are valid, but that a well-known loader refuses or misreads."""

from lowprec.checkpoints.dialects.target import Contents
from lowprec.checkpoints.loaders import transformers, vllm
from lowprec.checkpoints.loaders.finding import Finding


def loading_options(contents: Contents) -> dict[str, bool]:
    """What the `quantization_config` must tell a loader, beyond what was written."""
    return {"dequantize": True} if transformers.should_dequantize(contents) else {}


def findings(contents: Contents, dtype: str) -> list[Finding]:
    """`dtype` is that of the model before it is converted."""
    found = [*transformers.findings(contents, dtype), *vllm.findings(contents)]
    return list({finding.text: finding for finding in found}.values())
