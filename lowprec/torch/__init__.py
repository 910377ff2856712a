"""Packed models, training and communication in low precision, for PyTorch."""

from lowprec.torch.distributed import all_gather, all_reduce_amax
from lowprec.torch.linear import Linear, swap_linear
from lowprec.torch.matmul import scaled_mm
from lowprec.torch.models.loading import from_pretrained
from lowprec.torch.models.modules import QuantizedLinear
from lowprec.torch.models.quantizing import quantize_model
from lowprec.torch.models.saving import save_pretrained

__all__ = [
    "Linear",
    "QuantizedLinear",
    "all_gather",
    "all_reduce_amax",
    "from_pretrained",
    "quantize_model",
    "save_pretrained",
    "scaled_mm",
    "swap_linear",
]
