"""The one way from operations to a backend: `prepare` gives a `Call`, for the caller to keep."""

from collections.abc import Sequence
from typing import Any

from lowprec.core.layout import Shape
from lowprec.core.operations import Operation
from lowprec.core.tasks import Task
from lowprec.dispatch.caching import prepared
from lowprec.dispatch.call import Call, Request
from lowprec.dispatch.direct import DirectCall
from lowprec.interop import Framework

__all__ = ["Call", "Request", "allocate", "prepare", "run"]


def prepare(
    framework: Framework, device: int, requests: Sequence[Request], indices: Sequence[int] = ()
) -> Call:
    """`indices` are the requests' places in the caller's lists, for errors to name."""
    if framework.is_traced:
        import lowprec.torch.bridge.operators as operators

        return operators.TracedCall(requests)
    if not framework.mutable:
        from lowprec.jax.bridge.primitive import JaxCall

        return JaxCall(requests)
    return DirectCall(framework, device, requests, indices)


def allocate(framework: Framework, device: int, request: Request, like: Any) -> Sequence[Any]:
    """The outputs of a request, unfilled. `like` is any array on the device."""
    if framework.is_traced:
        import lowprec.torch.bridge.operators as operators

        return operators.TracedCall([request]).allocate(like)
    return framework.allocator(Task(*request).outputs, device)()


@prepared
def _call_for(framework: Framework, device: int, operation: Operation, shape: Shape) -> Call:
    return prepare(framework, device, [Request(operation, shape)])


def run(
    framework: Framework, device: int, operation: Operation, shape: Shape, *inputs: Any
) -> Sequence[Any]:
    """The outputs of one operation on contiguous arrays."""
    return _call_for(framework, device, operation, shape).run(inputs)
