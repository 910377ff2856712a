"""The one way from operations to a backend: `prepare` gives a `Call`, for the caller to keep."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lowprec import registry
from lowprec.core.layout import Shape
from lowprec.core.operations import Operation
from lowprec.core.tasks import Request
from lowprec.core.types import Array
from lowprec.dispatch.call import Call
from lowprec.dispatch.direct import DirectCall
from lowprec.interop import Framework

__all__ = ["SIGNATURES", "Call", "DirectCall", "Request", "prepare", "prepared", "run"]

T = TypeVar("T")
SIGNATURES = 4096  # Beyond these, the least recently used is prepared again when it comes back.


def prepared(function: Callable[..., T]) -> dict[bool, Callable[..., T]]:
    """A function of sizes, by `framework.is_traced`: cached, unless those may be symbols."""
    return {False: functools.lru_cache(SIGNATURES)(function), True: function}


def prepare(
    framework: Framework, device: int, requests: Sequence[Request], indices: Sequence[int] = ()
) -> Call:
    """`indices` are the requests' places in the caller's lists, for errors to name."""
    if framework.is_traced or not framework.mutable:
        return registry.bridge(framework.name).RecordedCall(requests)
    return DirectCall(framework, device, requests, indices)


@prepared
def _call_for(framework: Framework, device: int, operation: Operation, shape: Shape) -> Call:
    return prepare(framework, device, [Request(operation, shape)])


def run(
    framework: Framework, device: int, operation: Operation, shape: Shape, *inputs: Array
) -> Sequence[Any]:
    """The outputs of one operation on contiguous arrays."""
    return _call_for[framework.is_traced](framework, device, operation, shape).run(inputs)
