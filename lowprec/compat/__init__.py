"""Convert to and from DeepSpeed's and TransformerEngine's arrays. Neither need be installed."""

from lowprec.compat.deepspeed import from_deepspeed, to_deepspeed
from lowprec.compat.transformer_engine import from_transformer_engine, to_transformer_engine

__all__ = ["from_deepspeed", "from_transformer_engine", "to_deepspeed", "to_transformer_engine"]
