"""What `torch.compile` needs to follow lowprec's Python. It is imported only while that runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar


@torch.compiler.disable(
    reason="lowprec compiles calls on PyTorch tensors only, and no conversion to or from other "
    "arrays. Drop fullgraph=True, or move this call out of the compiled function"
)
def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Break the graph and run a function eagerly."""
    return function(*arguments)


def fixed(value: Any) -> Any:
    """Dynamo makes a number symbolic once it has seen it change; this compiles for its value."""
    if isinstance(value, tuple):
        return tuple([fixed(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value
