"""Packed weights under accelerate's offloading, which by default leaves buffers on the device."""

import contextlib
import importlib
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lowprec.torch.serving.modules import Packed


def is_offloaded(module: nn.Module) -> bool:
    return getattr(vars(module).get("_hf_hook"), "offload", False)


def check_not_offloaded(model: nn.Module, action: str) -> None:
    for path, module in model.named_modules():
        if isinstance(module, Packed) and is_offloaded(module):
            raise ValueError(
                f"{path} is offloaded, so the model cannot {action}; load it with no offloading"
            )


def withhold(module: Packed) -> dict[str, Tensor]:
    """Take its fields out while accelerate gives it a hook, which would move them to the device.

    The formats' names stay, or it might get no hook. They are returned too, not being on disk.
    """
    held = {name: module._buffers[name] for name in module.state_names()}
    for name in module._field_names():
        del module._buffers[name]
    return held


def give_back(module: Packed, fields: dict[str, Tensor]) -> None:
    """If the module is offloaded, its hook then brings them in for each call.

    A field on the meta device is on disk, where the hook finds it.
    """
    module._buffers.update(fields)
    if not is_offloaded(module):
        return
    hook, buffers = module._hf_hook, dict(module.named_buffers(recurse=False))
    hook.offload_buffers = True
    in_memory = {name: buffer for name, buffer in buffers.items() if not buffer.is_meta}
    hook.weights_map = ChainMap(in_memory, hook.weights_map)
    hook.original_devices |= {name: field.device for name, field in fields.items()}
    module._buffers.update({name: field.to("meta") for name, field in fields.items()})


@contextlib.contextmanager
def onloaded(model: nn.Module) -> Iterator[None]:
    """Within it, the weights of offloaded modules are on the CPU."""
    with contextlib.ExitStack() as stack:
        for module in filter(is_offloaded, model.modules()):
            accelerate: Any = importlib.import_module("accelerate.utils")
            stack.enter_context(accelerate.align_module_device(module, "cpu"))
        yield
