"""Reading and converting model checkpoints, with no need of PyTorch."""

from lowprec.checkpoints.api import convert, load

__all__ = ["convert", "load"]
