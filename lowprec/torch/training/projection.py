"""One projection of all the experts: its three products, as one function with a gradient.

Its input is the tokens, which it gathers; `[gate, up]`, which it activates; or else its own rows.
Given the routing weights, it sums its rows for each token.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec import ops
from lowprec.arrays.quantized import QuantizedArray
from lowprec.arrays.state import RandomState
from lowprec.core import dtypes
from lowprec.core.text import from_text
from lowprec.formats import Format
from lowprec.interop.torch import FRAMEWORK
from lowprec.interop.torch.internals import constant_while_compiling
from lowprec.ops.picking import dot_rows, sum_rows
from lowprec.ops.products.experts import bias_gradient
from lowprec.ops.values import swiglu_gradient
from lowprec.torch import inputs
from lowprec.torch.arguments import autocast_dtype
from lowprec.torch.bridge.operators import define
from lowprec.torch.routing import Routing
from lowprec.torch.training import runs
from lowprec.torch.training.plans import LinearConfig
from lowprec.torch.training.runs import TILE, Factor

ROWS, COLUMNS = -1, -2


def project(
    config: str,
    step: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slot_weights: Tensor | None,
    route: Routing,
) -> Tensor:
    """By `[E, N, K]`, under the `LinearConfig` that has this text. `step` is one of `inputs`."""
    dtype = autocast_dtype(weight) or weight.dtype
    run = torch.ops.lowprec.project if torch.compiler.is_compiling() else _project
    return run(config, step, dtype, _rank(), x, weight, bias, slot_weights, [*route])


@constant_while_compiling
def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _project(config: str, step: str, dtype: torch.dtype, rank: int, *tensors: Any) -> Tensor:
    *operands, route = tensors
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in operands[:2]]
    return _Project.apply(
        *operands, Routing(*route), (from_text(config), step, dtype, rank, *wanted)
    )


# One step for Dynamo and for an exported program, which thus keeps the gradient.
_SETTINGS = "str config, str step, ScalarType dtype, int rank"
_TENSORS = "Tensor x, Tensor weight, Tensor? bias, Tensor? slot_weights, Tensor[] route"
define(f"project({_SETTINGS}, {_TENSORS}) -> Tensor", _project)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, slot_weights: Any, route: Routing, rest: Any
    ) -> Tensor:
        config, step, dtype, _, needs_dx, needs_dw = ctx.rest = rest
        if step in inputs.ACTIVATIONS:
            source = step, x.chunk(2, -1)
        else:
            source = "gather", [x, _tokens(route) if step else _own_rows(route)]
        # With a dense gradient, the backward pass uses the values that the forward pass did.
        again = COLUMNS if config.formats[2] else ROWS
        xs = _cast(source, config.formats[0], {ROWS, again if needs_dw else ROWS}, route)
        ws = _cast_weight(weight, config.formats[1], {ROWS, again if needs_dx else ROWS})
        y = runs.multiply(xs[ROWS], ws[ROWS].mT, route.offsets, dtype, bias)

        needs_dots = slot_weights is not None and slot_weights.requires_grad
        saved = [xs[again] if needs_dw else None, ws[again] if needs_dx else None]
        saved += x if needs_dx and step in inputs.ACTIVATIONS else None, y if needs_dots else None
        _save(ctx, [*saved, slot_weights, *route])
        ctx.is_transposed, ctx.bias_dtype = weight.stride(-1) != 1, bias is not None and bias.dtype
        return y if slot_weights is None else sum_rows(y, route.places, slot_weights.float())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        config, step, dtype, rank, needs_dx, needs_dw = ctx.rest
        x, weight, gate_up, y, slot_weights, *rest = _restore(ctx)
        route, source = Routing(*rest), ("", [gradient])
        dx = dw = of_bias = dots = None
        if slot_weights is not None:
            gradient, of_rows = gradient.contiguous(), _of_rows(slot_weights.float(), route)
            source = "gather", [gradient, _tokens(route), of_rows]
        if ctx.needs_input_grad[2]:
            source = "", [runs.values_of(*source)]
            of_bias = _bias_gradient(source[1][0], ctx.bias_dtype, route)
        if y is not None:
            dots = dot_rows(y, route.places, gradient).to(slot_weights.dtype)

        axes = {axis for axis, is_needed in ((ROWS, needs_dx), (COLUMNS, needs_dw)) if is_needed}
        dys = _cast(source, config.formats[2], axes, route, **_noise(config, rank, gradient))
        if needs_dw and ctx.is_transposed:  # In the parameter's own layout.
            dw = runs.multiply(x.mT, dys[COLUMNS], route.offsets, dtype).mT
        elif needs_dw:
            dw = runs.multiply(dys[COLUMNS].mT, x, route.offsets, dtype)
        if needs_dx:
            dx = runs.multiply(dys[ROWS], weight, route.offsets, dtype)
            if step:
                dx = sum_rows(dx, route.places) if step == "gather" else _ungated(dx, gate_up, step)
        return dx, dw, of_bias, dots, None, None


def _tokens(route: Routing) -> Tensor:
    """Each row's. Division rounds down, so padding keeps its -1."""
    return route.slots // route.places.shape[1]


def _own_rows(route: Routing) -> Tensor:
    rows = torch.arange(route.slots.shape[0], device=route.slots.device, dtype=torch.int32)
    return torch.where(route.slots < 0, -1, rows)


def _of_rows(of_slots: Tensor, route: Routing) -> Tensor:
    return torch.cat([of_slots.reshape(-1), of_slots.new_zeros(1)])[route.slots]


def _cast(
    source: Any, formats: tuple[str, ...], axes: set[int], route: Routing, **options: Any
) -> dict[int, Factor]:
    """`formats` are those along rows and columns, or none."""
    if not formats:
        return dict.fromkeys(axes, runs.values_of(*source))
    wanted = {axis: Format.parse(formats[-1 - axis]) for axis in sorted(axes, reverse=True)}
    return runs.cast(source[0], source[1], wanted, route.offsets, **options)


def _cast_weight(weight: Tensor, formats: tuple[str, ...], axes: set[int]) -> dict[int, Factor]:
    if not formats:
        return dict.fromkeys(axes, weight)
    if axes == {ROWS}:
        return {ROWS: ops.quantize(weight, formats[0], batch_dims=1)}
    return dict(
        zip((ROWS, COLUMNS), ops.quantize_both(weight, formats[0], batch_dims=1), strict=True)
    )


def _noise(config: LinearConfig, rank: int, like: Tensor) -> dict[str, Any]:
    """From PyTorch's generator. Ranks often share its seed, so each adds its own number."""
    if not config.is_stochastic:
        return {}
    state = torch.randint(1 << 62, (2,), device=like.device) + rank
    return {"rounding": "stochastic", "seed": RandomState._over(state)}


def _bias_gradient(dy: Tensor, dtype: torch.dtype, route: Routing) -> Tensor:
    of_tiles = dy.unflatten(0, (-1, TILE)).sum(1, dtype=torch.promote_types(dtype, torch.float32))
    return bias_gradient(FRAMEWORK, of_tiles, 2, dtypes.float_name(dtype), route.offsets // TILE)


def _ungated(gradient: Tensor, gate_up: Tensor, step: str) -> Tensor:
    """The gradient of `[gate, up]`, from that of their gated product."""
    if step == "silu" and inputs.can_fuse(gate_up):
        return swiglu_gradient(gate_up, gradient)
    (gate, up), (forward, backward) = gate_up.chunk(2, -1), inputs.ACTIVATIONS[step]
    return torch.cat([backward(gradient * up, gate), gradient * forward(gate)], -1)


def _save(ctx: Any, factors: Sequence[Factor | None]) -> None:
    ctx.headers = [own._header if isinstance(own, QuantizedArray) else None for own in factors]
    ctx.save_for_backward(*(each for own in factors for each in getattr(own, "_arrays", [own])))


def _restore(ctx: Any) -> list[Any]:
    saved = iter(ctx.saved_tensors)
    return [
        QuantizedArray._wrap(header, [next(saved) for _ in header.names]) if header else next(saved)
        for header in ctx.headers
    ]
