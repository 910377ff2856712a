"""Setting aside the ways in which a caller may have lowered PyTorch's precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Without autocast, and with float32 products in neither TF32 nor bfloat16."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with ExitStack() as undo:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(device, enabled=False))
        if any(backend.fp32_precision not in ("none", "ieee") for backend in backends):
            for backend in backends:
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
            # PyTorch has an older setting too, and raises wherever it finds the two at odds.
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield
