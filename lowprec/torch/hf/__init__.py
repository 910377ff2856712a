"""lowprec as a quantizer of Hugging Face's libraries. Importing this registers it with them."""

import contextlib
from importlib.util import find_spec

from torch import nn

__all__ = ["LowprecConfig"]

_integrations = []
if find_spec("transformers"):
    from lowprec.torch.hf import quantizer
    from lowprec.torch.hf.config import LowprecConfig

    _integrations.append(quantizer)
if find_spec("diffusers"):
    with contextlib.suppress(ImportError, RuntimeError):  # A broken one must not stop the other.
        from lowprec.torch.hf import diffusion

        _integrations.append(diffusion)


def mark_packed(model: nn.Module) -> None:
    """Tell each library which of its models, within this one, have packed layers."""
    for integration in _integrations:
        integration.mark_packed(model)
