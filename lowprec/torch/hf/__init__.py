"""lowprec as a quantizer of Hugging Face's libraries. Importing this registers it with them."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from torch import nn

__all__ = ["LowprecConfig"]

_DIFFUSERS = "diffusers.models.modeling_utils"
_integrations: list[ModuleType] = []


def mark_packed(model: nn.Module) -> None:
    """Tell each library which of its models, within this one, have packed layers."""
    for integration in _integrations:
        integration.mark_packed(model)


def _join_diffusers() -> None:
    from lowprec.torch.hf import diffusion

    _integrations.append(diffusion)


class _Watcher:
    """An import finder that waits for diffusers, which is slow and noisy to import unasked."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _DIFFUSERS or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_join(module: ModuleType) -> None:
            run(module)
            _join_diffusers()

        loader.exec_module = run_and_join
        return spec


if find_spec("transformers"):
    from lowprec.torch.hf import quantizer
    from lowprec.torch.hf.config import LowprecConfig

    _integrations.append(quantizer)
if _DIFFUSERS in sys.modules:
    _join_diffusers()
else:
    sys.meta_path.insert(0, _Watcher())
