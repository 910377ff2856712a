"""Sorting tokens among the experts of a transformers layer, with no wait for the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec.interop.torch import FRAMEWORK
from lowprec.interop.torch.internals import constant_while_compiling
from lowprec.ops.picking import sort_slots, sum_rows
from lowprec.torch.bridge.operators import is_traced

_FEW_SLOTS = 1024
_ACTIVATIONS = {
    **dict.fromkeys(["SiLU", "SiLUActivation"], "silu"),
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
}


class Routing(NamedTuple):
    """A slot is one of a token's choices of expert. Each expert has a run of rows, one for each."""

    offsets: Tensor  # `[E]`: where each run ends.
    places: Tensor  # `[T, k]`: each slot's row, or -1 if it names no expert.
    slots: Tensor  # Each row's slot. With padding, -1 for a row that has none.


def choices_in(*given: Tensor) -> tuple[Tensor, Tensor]:
    """The experts of each token and their weights. Models name them variously, so dtypes tell."""
    first, second = given
    return (second, first) if first.is_floating_point() else (first, second)


def route(index: Tensor, experts: int, unit: int = 1) -> Routing:
    """Each run is padded to a multiple of `unit`. Slots stay in order within it.

    An index below 0 or past the last expert, as for a row that another rank serves, names none.
    """
    count = index.numel()
    like: Any = {"device": index.device, "dtype": torch.int32}
    owners, order = (index.reshape(-1).clamp(-1, experts).int() % (experts + 1)).sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(experts, **like), right=True, out_int32=True)
    rows, offsets, slots = torch.arange(count, **like), ends, order
    if unit > 1:
        padding = -ends.diff(prepend=ends.new_zeros(1)) % unit
        shifts = torch.cat([ends.new_zeros(1), padding.cumsum(0, dtype=torch.int32)])
        rows, offsets = rows + shifts[owners], ends + shifts[1:]
        length = (count + experts * (unit - 1) + unit - 1) // unit * unit
        named = torch.where(owners < experts, order, -1).int()
        slots = torch.full((length,), -1, **like).scatter_(0, rows.long(), named)
    places = torch.empty_like(rows).scatter_(0, order, rows.masked_fill_(owners == experts, -1))
    return Routing(offsets, places.view(index.shape), slots)


def route_tokens(index: Tensor, experts: int) -> Sequence[Tensor]:
    """The `offsets` and `places` of `route`, and each row's token.

    For a few eager tokens that is one call, since `route`'s dozen would take most of their time.
    """
    is_few = not is_traced() and index.numel() <= _FEW_SLOTS
    if is_few and index.is_cuda and index.dtype in (torch.int32, torch.int64):
        return sort_slots(index, experts)
    offsets, places, slots = route(index, experts)
    return offsets, places, slots // index.shape[1]


def owners_of(count: int, ends: Tensor, rows_each: int = 1) -> Tensor:
    """The run that each of some rows, or tiles of rows, lies in. One more follows the last end."""
    starts = rows_each * torch.arange(count, device=ends.device, dtype=ends.dtype)
    return torch.searchsorted(ends, starts, right=True)


def combine(y: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For each token, the weighted sum of its rows. A compiler does as well on its own."""
    is_plain = torch.compiler.is_compiling() or not y.is_cuda or y.dtype == torch.float64
    if not (is_plain or FRAMEWORK.current().is_followed(y, weights)):
        return sum_rows(y, places, weights.float())
    is_idle = places < 0
    rows = y.index_select(0, places.clamp(min=0).reshape(-1)).view(*places.shape, y.shape[-1])
    rows, weights = rows.masked_fill(is_idle[..., None], 0), weights.masked_fill(is_idle, 0)
    return (rows * weights[..., None]).sum(1)


def activation_of(experts: Any) -> str:
    """Its name if the experts' gate is `activation(gate) * up` of two halves; otherwise empty."""
    if not experts.has_gate or "_apply_gate" in experts.__dict__:
        return ""
    return _activation_of(type(experts), type(getattr(experts, "act_fn", None)))


@constant_while_compiling
def _activation_of(experts: Any, activation: type) -> str:
    is_usual = getattr(experts._apply_gate, "__name__", "") == "_default_apply_gate"
    return _ACTIVATIONS.get(activation.__name__, "") if is_usual else ""


def activated(experts: Any, x: Tensor) -> Tensor:
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def projections_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def normed(experts: Any, y: Tensor, offsets: Tensor) -> Tensor:
    """For the models that have a norm after each expert."""
    return experts._apply_post_expert_norm(y, owners_of(y.shape[0], offsets[:-1]))
