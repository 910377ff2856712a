"""Packed models, training and communication in low precision, for PyTorch."""

from lowprec.formats.recipes import Recipe
from lowprec.torch.distributed.collectives import all_gather, all_reduce_amax
from lowprec.torch.matmul import scaled_mm
from lowprec.torch.serving.loading import from_pretrained
from lowprec.torch.serving.modules import QuantizedLinear
from lowprec.torch.serving.quantizing import quantize_model
from lowprec.torch.serving.saving import save_pretrained
from lowprec.torch.serving.unpacking import dequantize_model
from lowprec.torch.training.controls import reuse_weights, share_scales, update_scales
from lowprec.torch.training.linear import Linear
from lowprec.torch.training.swapping import swap_linear

__all__ = [
    "Linear",
    "QuantizedLinear",
    "Recipe",
    "all_gather",
    "all_reduce_amax",
    "dequantize_model",
    "from_pretrained",
    "quantize_model",
    "reuse_weights",
    "save_pretrained",
    "scaled_mm",
    "share_scales",
    "swap_linear",
    "update_scales",
]
