"""The parts that import a framework. Lower layers reach them only through here, on first use.

A bridge has what its framework does its own way:

- `RecordedCall(requests)`, a `Call` that becomes a step of the framework's program;
- `multiply(problem, inputs)`, a dense x by packed weights with its gradient;
- where its adapter can be traced, `RecordedProduct(problem)`, a `Call` that is routed when it runs;
- where its adapter raises `WrappedArray`, `fake_quantize_wrapped`, for such arrays.
"""

from types import ModuleType


def bridge(framework: str) -> ModuleType:
    if framework == "jax":
        import lowprec.jax.bridge as in_jax

        return in_jax
    import lowprec.torch.bridge as in_torch

    return in_torch


def compiler() -> ModuleType:
    """The part of PyTorch's bridge that `torch.compile` follows."""
    import lowprec.torch.bridge.dynamo as dynamo

    return dynamo


def calibrator() -> type:
    from lowprec.torch.calibration.calibrator import Calibrator

    return Calibrator
