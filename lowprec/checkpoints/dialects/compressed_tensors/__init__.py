"""The dialect of llm-compressor, which vLLM and transformers load."""

from lowprec.checkpoints.dialects.compressed_tensors.reading import read
from lowprec.checkpoints.dialects.compressed_tensors.writing import CompressedTensors

__all__ = ["CompressedTensors", "read"]
