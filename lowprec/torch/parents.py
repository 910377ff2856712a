"""Noticing a layer that is put in an encoder, or under DDP or PEFT, which tell it nothing."""

import functools
from collections.abc import Callable

from torch import nn

watchers: list[Callable[[nn.Module, nn.Module | None], None]] = []  # Each takes a parent and child.


@functools.cache
def watch_parents() -> None:
    """The hook acts on the whole process, so the first layer that needs it installs it."""
    nn.modules.module.register_module_module_registration_hook(_on_child)


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # A `forward` that slices its layers makes one of these, and Dynamo would trace the watchers.
    if isinstance(parent, (nn.ModuleList, nn.Sequential)):
        return
    for watcher in watchers:
        watcher(parent, child)
