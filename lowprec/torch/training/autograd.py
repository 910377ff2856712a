"""A linear layer's three quantized products, as one function with a gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lowprec import ops
from lowprec.interop.torch import internals
from lowprec.torch.bridge.operators import define
from lowprec.torch.distributed.dtensors import arrived, largest_among
from lowprec.torch.training import gates, passes
from lowprec.torch.training.plans import GemmInput, GemmInputs, plan_layer

State = dict[str, Tensor]  # A layer's buffers, by name.


def linear(
    x: Tensor,
    weight: Tensor,
    config: str,
    dtype: torch.dtype,
    state: State,
    cast: Sequence[Tensor],
    bias: Tensor | None = None,
    checks_weight: bool = True,
    is_operator: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`, under the `LinearConfig` that has the text `config`.

    `cast` is empty, or what `cast_weight` gave for this weight. `checks_weight` is whether a
    delayed layer looks for a change of the weight within a step.
    """
    if not is_operator and torch.compiler.is_compiling():
        tensors = list(state), list(state.values()), list(cast)
        y = torch.ops.lowprec.linear(x, weight, config, dtype, *tensors)
        return y if bias is None else y + bias
    in_graph = is_operator and internals.is_fake(weight)
    has_gradient = torch.is_grad_enabled() or internals.is_jit_tracing()
    needs_dx, needs_dw = has_gradient and x.requires_grad, has_gradient and weight.requires_grad
    plan = plan_layer(config, dtype, needs_dx, needs_dw, in_graph, bool(cast))
    factors = gates.factors_of(x) if plan.may_fuse_gate else ()
    apply = _Linear.apply if internals.is_func_transforming() else _apply_directly
    return apply(x, weight, bias, (plan, state, cast, factors, checks_weight))


def cast_weight(weight: Tensor, config: str, state: State) -> list[Tensor]:
    """The arrays of its rows, and then as many of its columns."""
    plan = plan_layer(config, "float32", True, False, False, False)  # An eager call that needs dx.
    arrays = passes.run(plan.cast_w, _tensors(weight.detach(), plan.w, state))
    if plan.w[0].is_delayed:
        _record_amax(state, "weight", arrays.pop(), checks_change=True)
    return arrays


def _tensors(tensor: Tensor, inputs: GemmInputs, state: State) -> list[Tensor]:
    """The tensor as a matrix for each of these inputs, followed by the operands of its cast."""
    if tensor.ndim != 2:
        tensor = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    tensors: list[Tensor] = []
    for each in inputs:
        tensors.append(tensor)
        if each.has_amax:
            tensors.append(_amax(tensor, each))
        if each.is_delayed:
            tensors.append(state[each.role + "_multiplier"])
        if each.is_stochastic:
            tensors.append(state["random_state"])
    return tensors


def _amax(matrix: Tensor, each: GemmInput) -> Tensor:
    run = each.hadamard
    if internals.is_fake(matrix) and not run and statically_known_true(matrix.numel() > 0):
        amax = matrix.abs().amax()  # The compiler can fuse this with the work that makes it.
    else:
        is_turned = run and each.sides == ("columns",)
        amax = ops.amax(arrived(matrix.T if is_turned else matrix), hadamard=run)
    return largest_among(amax, each.amax_groups) if each.amax_groups else amax


def _record_amax(state: State, role: str, amax: Tensor, checks_change: bool = False) -> None:
    """Keep the step's largest, so that a recomputed cast records nothing new."""
    latest = state[role + "_amaxes"][:1]
    if checks_change:  # A weight that has changed shows a step that updated no scale.
        unset_scales(state, ((latest != amax) & (latest != 0))[0])
    latest.clamp_(min=amax)


def unset_scales(state: State, condition: Tensor | None = None) -> None:
    """Have a layer's delayed casts measure their inputs until the next update."""
    for name, tensor in state.items():
        if name.endswith("multiplier"):
            tensor.zero_() if condition is None else tensor.masked_fill_(condition, 0)


class _Linear(torch.autograd.Function):
    """An eager layer adds its bias in here, which spares autograd a node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: Any) -> Tensor:
        if internals.is_jit_tracing():  # It records this function whole, to call again.
            with internals.without_jit_trace():
                y = _Linear.forward(ctx, x, weight, bias, rest)
            return y.detach()  # The trace must see some operator give it.
        plan, state, cast, factors, checks_weight = rest
        xs, half = _tensors(x, plan.x, state), len(cast) // 2
        ws = [weight, *cast[:half]] if cast else _tensors(weight, plan.w, state)
        if plan.cast_x is None:
            y, *saved = passes.run(plan.forward, xs + ws)
        else:
            if not factors:
                arrays = passes.run(plan.cast_x, xs)
            elif gates.is_cast_again(x):
                arrays = gates.cast(factors, plan.x[0].format, -1) + factors
            else:
                arrays, factors = gates.cast(factors, plan.x[0].format, -1, -2), ()
            y, *amaxes = passes.run(plan.forward, arrays[: plan.x_row_count] + ws)
            saved = arrays[plan.x_row_count :] + amaxes
        if plan.w[0].is_delayed and not cast:
            _record_amax(state, "weight", saved.pop(), checks_weight)
        if plan.x[0].is_delayed:
            _record_amax(state, "input", saved.pop())
        if plan.saves_x:
            saved = xs + saved
        if plan.saves_w:
            saved += ws
        elif cast and plan.needs_dx:
            saved += cast[half:]
        ctx.save_for_backward(*saved)
        ctx.context = plan, state, len(factors), bias is not None
        if bias is not None:
            return (y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])) + bias
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, dw = (_differentiable_once if torch.is_grad_enabled() else _gradients)(ctx, dy)
        return dx, dw, dy if ctx.context[3] else None, None  # Autograd sums dy to the bias's shape.


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (plan, state, factors, _), saved = ctx.context, ctx.saved_tensors
    if not (plan.needs_dx or plan.needs_dw):
        return None, None
    if factors:
        saved = *gates.cast(saved[:factors], plan.x[0].format, -2), *saved[factors:]
    outputs = iter(passes.run(plan.backward, [*_tensors(dy, plan.dy, state), *saved]))
    dgrad = next(outputs) if plan.needs_dx else None
    wgrad = next(outputs) if plan.needs_dw else None
    # A graph casts the weight again, but may not record that amax in what it has saved.
    if plan.dy[0].is_delayed:
        _record_amax(state, "gradient", next(outputs))
    if plan.dy[0].is_stochastic:  # Only here, so that a recomputed forward pass cannot move it on.
        state["random_state"][1:].add_(1)
    if dgrad is not None and dy.ndim != 2:
        dgrad = dgrad.view(*dy.shape[:-1], dgrad.shape[1])
    return dgrad, wgrad


_apply_directly = internals.direct_apply(_Linear)
_differentiable_once = torch.autograd.function.once_differentiable(_gradients)


def _operator(
    x: Tensor, w: Tensor, config: str, dtype: Any, names: list[str], state: list[Tensor], cast: Any
) -> Tensor:
    return linear(x, w, config, dtype, dict(zip(names, state, strict=True)), cast, is_operator=True)


# One step for Dynamo and for an exported program, which thus keeps the gradient. The compiler's
# later stages look inside, and there find the layers that quantize the same input.
_HEAD = "Tensor x, Tensor weight, str config, ScalarType dtype"
define(f"linear({_HEAD}, str[] names, Tensor(a!)[] state, Tensor[] cast) -> Tensor", _operator)
