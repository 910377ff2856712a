"""Telling `torch.load` what it may rebuild under `weights_only`, without importing PyTorch."""

import sys
from typing import Any


class _Watcher:
    """An import finder that finds nothing. It only notices that PyTorch is being imported.

    It stays in `sys.meta_path`, since leaving during an import would skip the finder after it.
    """

    def __init__(self, waiting: list[Any]) -> None:
        self.waiting = waiting

    def register(self) -> None:
        if add := getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None):
            waiting, self.waiting = self.waiting, []
            add(waiting)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if self.waiting and name.startswith("torch."):
            self.register()


def allow_in_torch_load(*builders: Any) -> None:
    """Now, or else when PyTorch is imported: a load may come before lowprec sees any tensor."""
    watcher = _Watcher(list(builders))
    watcher.register()
    if watcher.waiting:
        sys.meta_path.insert(0, watcher)
