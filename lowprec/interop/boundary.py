"""The decorators of public functions, which keep `torch.compile` from following their Python.

It sees one opaque step, which `torch/bridge/dynamo.py` makes. Nothing below here knows of it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from lowprec import registry

F = TypeVar("F", bound=Callable[..., Any])
IN_GRAPH: dict[str, Callable[..., Any]] = {}  # By the names that a graph calls them by.


def in_graph(function: F) -> F:
    """For a function of arrays, results and plain values that changes no Python object."""
    name = f"{function.__module__}.{function.__qualname__}"
    IN_GRAPH[name] = function
    return outside_graph(function, name)


def outside_graph(function: F, name: str | None = None) -> F:
    """For one that reads values on the host, and so breaks a graph."""

    def public(*args: Any, **kwargs: Any) -> Any:
        # Dynamo would pass over a frame that has no tensor and does not name NumPy, but not over
        # the frames that it calls.
        if _is_compiling() and np:
            return registry.compiler().call(function, name, args, kwargs)
        return function(*args, **kwargs)

    # Dynamo keeps its graphs, and counts its recompilations, for each code object.
    public.__code__ = public.__code__.replace(co_name=function.__name__)
    return cast(F, functools.wraps(function)(public))


def _is_compiling() -> bool:
    """`torch.compiler.is_dynamo_compiling`, without importing PyTorch."""
    return False


_is_compiling._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]  # Followed instead.
