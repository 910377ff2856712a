"""Packed models, training and communication in low precision, for PyTorch."""

from lowprec.recipes import Recipe
from lowprec.torch.distributed import all_gather, all_reduce_amax
from lowprec.torch.linear import Linear
from lowprec.torch.matmul import scaled_mm
from lowprec.torch.models.loading import from_pretrained
from lowprec.torch.models.modules import QuantizedLinear
from lowprec.torch.models.quantizing import quantize_model
from lowprec.torch.models.saving import save_pretrained
from lowprec.torch.parallel import share_scales
from lowprec.torch.steps import reuse_weights, update_scales
from lowprec.torch.swapping import swap_linear

__all__ = [
    "Linear",
    "QuantizedLinear",
    "Recipe",
    "all_gather",
    "all_reduce_amax",
    "from_pretrained",
    "quantize_model",
    "reuse_weights",
    "save_pretrained",
    "scaled_mm",
    "share_scales",
    "swap_linear",
    "update_scales",
]
