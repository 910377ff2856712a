"""Matrix products, training and communication in low precision, for PyTorch."""

from lowprec.recipes import Recipe
from lowprec.torch.distributed import all_gather, all_reduce_amax
from lowprec.torch.linear import Linear
from lowprec.torch.matmul import scaled_mm
from lowprec.torch.parallel import share_scales
from lowprec.torch.steps import reuse_weights, update_scales
from lowprec.torch.swapping import swap_linear

__all__ = [
    "Linear",
    "Recipe",
    "all_gather",
    "all_reduce_amax",
    "reuse_weights",
    "scaled_mm",
    "share_scales",
    "swap_linear",
    "update_scales",
]
