"""Matrix products, training and communication in low precision, for PyTorch."""

from lowprec.torch.distributed import all_gather, all_reduce_amax
from lowprec.torch.linear import Linear, swap_linear
from lowprec.torch.matmul import scaled_mm

__all__ = ["Linear", "all_gather", "all_reduce_amax", "scaled_mm", "swap_linear"]
