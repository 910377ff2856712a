"""What `torch.compile` needs to follow lowprec's Python. It is imported only while that runs."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP
from torch._functorch import config as autograd_config
from torch.fx.experimental.symbolic_shapes import guard_scalar


@torch.compiler.disable(
    reason="lowprec compiles calls on PyTorch tensors only. It leaves out conversions, state that "
    "may be recomputed or is first used with no gradients, and an out= whose fields share a "
    "buffer. Drop fullgraph=True, or move this call out of the compiled function"
)
def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Break the graph and run a function eagerly."""
    return function(*arguments)


@torch.compiler.assume_constant_result
def may_recompute() -> bool:
    """Within a checkpoint or another nested graph, or under a budget for saved activations."""
    is_nested = InstructionTranslator.current_tx().output.current_tracer.parent is not None
    return torch.is_grad_enabled() and (is_nested or autograd_config.activation_memory_budget < 1)


def __rmatmul__(b: Any, a: Any) -> Any:
    """The tensor's own is beyond Dynamo, where a mode calls it."""
    return a.__matmul__(b)


@torch.compiler.assume_constant_result
def mend_reflected_matmul() -> bool:
    """Dynamo swaps the operands of `q @ x`, and without these entries does not say that it has."""
    if operator.matmul not in BUILTIN_TO_TENSOR_RFN_MAP:
        for function in (operator.matmul, operator.imatmul):
            BUILTIN_TO_TENSOR_RFN_MAP[function] = __rmatmul__
        InstructionTranslator.current_tx().speculation_log.clear()
        raise RestartAnalysis(restart_reason="lowprec told Dynamo how to reflect @")
    return True


def may_be_in_inference_mode() -> bool:
    """Dynamo does not tell it from `no_grad`."""
    return not torch.is_grad_enabled()


def fixed(value: Any) -> Any:
    """Dynamo makes a number symbolic once it has seen it change; this compiles for its value."""
    if isinstance(value, tuple):
        return tuple([fixed(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value
