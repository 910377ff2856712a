"""lowprec as a quantizer of transformers, diffusers and sentence-transformers.

Importing this module registers it. Until then, those libraries raise on a model that was saved in
the "lowprec" target. However a transformers model was packed:

- `model.save_pretrained(folder)` writes the "lowprec" target, under the rules of
  `lowprec.torch.save_pretrained` and with its `force`. It refuses `target`, `variant`,
  `push_to_hub=True` (use `model.push_to_hub`), and a `state_dict` that is not the model's. After
  `add_adapter` or `load_adapter` it writes only the adapter.
- `model.dequantize()` is `lowprec.torch.dequantize_model`, and `num_parameters()` gives the dense
  model's count.
- `Trainer` raises unless the model has an adapter.
- A `device_map` may put packed layers on the CPU or on disk, and "auto" plans with their packed
  sizes. Each call brings in a layer's codes and scales. Disk needs an `offload_folder`, and a tied
  embedding stays in host memory even then. Saving gathers the weights on the host. A model with an
  offloaded packed layer takes no adapter, and cannot be dequantized.

diffusers 0.44 or later saves the state dict, and lists each weight's formats in the config. It
replaces a dense model's folder only with `force=True`. `convert` does not read that folder, and
diffusers cannot offload it to disk or cast it layerwise.

sentence-transformers' own modules, such as `Dense`, stay dense.
"""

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
