"""A linear layer's three quantized products, as one function with a gradient."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lowprec.ops import engine
from lowprec.torch.bridge.operators import define
from lowprec.torch.distributed.dtensors import arrived, largest_among
from lowprec.torch.training import gates, stages
from lowprec.torch.training.plans import Plan, Source, plan_layer, plan_weight

State = dict[str, Tensor]  # By the names that `plans` gives.


def linear(
    x: Tensor,
    weight: Tensor,
    settings: tuple[str, ...],
    dtype: Any,
    state: State,
    cast: Sequence[Tensor],
    bias: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias`. `cast` is empty, or what `cast_weight` gave for this weight."""
    if not torch.compiler.is_compiling():
        return _apply(x, weight, settings, dtype, state, cast, False, bias)
    if state or cast:
        arrays = list(state), list(state.values()), list(cast)
        y = torch.ops.lowprec.linear_with_state(x, weight, list(settings), dtype, *arrays)
    else:
        y = torch.ops.lowprec.linear(x, weight, list(settings), dtype)
    return y if bias is None else y + bias


def cast_weight(weight: Tensor, settings: tuple[str, ...], state: State) -> list[Tensor]:
    """The arrays of its rows, and then as many of its columns."""
    plan = plan_weight(settings)
    outputs = stages.run(plan.forward, _inputs(weight.detach(), "w", plan, state))
    return _record(outputs, plan.recorded[0], plan, state)


def _apply(
    x: Tensor,
    w: Tensor,
    settings: tuple[str, ...],
    dtype: Any,
    state: State,
    cast: Sequence[Tensor],
    in_graph: bool,
    bias: Tensor | None = None,
) -> Tensor:
    has_gradient = torch.is_grad_enabled() or torch._C._is_tracing()
    needs_dx, needs_dw = has_gradient and x.requires_grad, has_gradient and w.requires_grad
    apply = _Products.apply if torch._C._are_functorch_transforms_active() else _apply_products
    plan = plan_layer(settings, dtype, needs_dx, needs_dw, in_graph, bool(cast))
    factors = gates.factors_of(x) if plan.gated else ()
    return apply(x, w, bias, (plan, state, cast, factors))


def _inputs(tensor: Tensor, name: str, plan: Plan, state: State) -> list[Tensor]:
    """A matrix for each time that a stage lists it, each with the operands of its cast."""
    if tensor.ndim != 2:
        tensor = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    if name not in plan.sources:
        return [tensor]
    inputs = []
    for source in plan.sources[name]:
        inputs += [tensor, _amax(tensor, source)] if source.is_measured else [tensor]
        inputs += [state[key] for key in source.state]
    return inputs


def _amax(matrix: Tensor, source: Source) -> Tensor:
    if is_fake(matrix) and not source.hadamard and statically_known_true(matrix.numel() > 0):
        amax = matrix.abs().amax()  # The compiler can fuse this with the work that makes it.
    else:
        is_turned = source.hadamard and source.sides == ["columns"]
        amax = engine.amax(arrived(matrix.T if is_turned else matrix), source.hadamard or None)
    return largest_among(amax, source.groups) if source.groups else amax


def _record(outputs: list[Tensor], histories: list[str], plan: Plan, state: State) -> list[Tensor]:
    """The outputs without the amaxes at their end. A repeated cast records nothing new."""
    count = len(outputs) - len(histories)
    for key, amax in zip(histories, outputs[count:], strict=True):
        latest = state[key][:1]
        if key == "w.history":
            # A graph's backward pass casts the weight again, and may not change what it saved.
            if histories is plan.recorded[1]:
                continue
            if plan.checks_weight:  # One that has changed shows a step that updated no scale.
                unset_scales(state, ((latest != amax) & (latest != 0))[0])
        latest.clamp_(min=amax)
    return outputs[:count]


def unset_scales(state: State, condition: Tensor | None = None) -> None:
    """Have a layer's delayed casts measure their inputs until the next update."""
    for key, tensor in state.items():
        if key.endswith("multiplier"):
            tensor.zero_() if condition is None else tensor.masked_fill_(condition, 0)


@contextlib.contextmanager
def _without_jit_trace() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


class _Products(torch.autograd.Function):
    """An eager layer adds its bias in here, which spares autograd a node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, rest: Any) -> Tensor:
        if torch._C._is_tracing():  # `torch.jit.trace` records this function whole, to call again.
            with _without_jit_trace():
                y = _Products.forward(ctx, x, w, bias, rest)
            return y.detach()  # The trace must see some operator give it.
        plan, state, cast, factors = rest
        inputs, half = _inputs(x, "x", plan, state), len(cast) // 2
        weight = [w, *cast[:half]] if cast else _inputs(w, "w", plan, state)
        if plan.shared is None:
            y, *saved = stages.run(plan.forward, inputs + weight)
        else:
            if not factors:
                arrays = stages.run(plan.shared, inputs)
            elif gates.cast_again(x):
                arrays = gates.cast(factors, plan.gated, -1) + factors
            else:
                arrays, factors = gates.cast(factors, plan.gated, None), ()
            y, *amaxes = stages.run(plan.forward, arrays[: plan.rowwise] + weight)
            saved = arrays[plan.rowwise :] + amaxes
        if state:
            saved = _record(saved, plan.recorded[0], plan, state)
        if plan.saves_x:
            saved = inputs + saved
        if plan.saves_w:
            saved += weight
        elif cast and plan.needs_dx:
            saved += cast[half:]
        ctx.save_for_backward(*saved)
        ctx.context = plan, state, len(factors), bias is not None
        if bias is not None:
            return (y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])) + bias
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        dx, dw = (_differentiable_once if torch.is_grad_enabled() else _gradients)(ctx, dy)
        return dx, dw, dy if ctx.context[3] else None, None  # Autograd sums dy to the bias's shape.


def _gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    (plan, state, factors, _), saved = ctx.context, ctx.saved_tensors
    if not (plan.needs_dx or plan.needs_dw):
        return None, None
    if factors:
        saved = *gates.cast(saved[:factors], plan.gated, -2), *saved[factors:]
    outputs = stages.run(plan.backward, [*_inputs(dy, "dy", plan, state), *saved])
    if state:
        outputs = _record(outputs, plan.recorded[1], plan, state)
        if "dy.draw" in state:  # Only here, so that a recomputed forward pass cannot move it on.
            state["dy.draw"][1:].add_(1)
    dx, dw = outputs[0] if plan.needs_dx else None, outputs[-1] if plan.needs_dw else None
    if dx is not None and dy.ndim != 2:
        dx = dx.view(*dy.shape[:-1], dx.shape[1])
    return dx, dw


# What `apply` calls, after its dealings with torch.func.
_apply_products = super(torch.autograd.Function, _Products).apply
_differentiable_once = torch.autograd.function.once_differentiable(_gradients)


def _operator(
    x: Tensor,
    weight: Tensor,
    settings: list[str],
    dtype: Any,
    names: Sequence[str] = (),
    state: Sequence[Tensor] = (),
    cast: Sequence[Tensor] = (),
) -> Tensor:
    named = dict(zip(names, state, strict=True))
    return _apply(x, weight, tuple(settings), dtype, named, cast, is_fake(weight))


# One step for Dynamo and for an exported program, which thus keeps the gradient. The compiler's
# later stages look inside, and there find the layers that quantize the same input.
_HEAD = "Tensor x, Tensor weight, str[] formats, ScalarType dtype"
define(f"linear({_HEAD}) -> Tensor", _operator)
define(
    f"linear_with_state({_HEAD}, str[] names, Tensor(a!)[] state, Tensor[] cast) -> Tensor",
    _operator,
)
