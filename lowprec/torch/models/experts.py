"""transformers' experts, which keep a layer's matrices in 3-D weights: one launch for each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowprec.torch.models.modules import Packed

# Of a weight's name, rows that are sorted by expert, any bias, and the end of each expert's rows.
Product = Callable[[str, Tensor, Tensor | None, Tensor], Tensor]


def run_routed(
    module: Any, multiply: Product, hidden_states: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    """For the classes that follow transformers' `use_experts_implementation`.

    An index past the last expert marks a row that another rank serves, and its products are zero.
    """
    tokens, chosen = index.shape
    owners, order = index.reshape(-1).sort()
    every = torch.arange(module.num_experts, device=owners.device)
    offsets = torch.searchsorted(owners, every, right=True)

    def project(name: str, x: Tensor) -> Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return multiply(name, x, bias, offsets)

    x = hidden_states.index_select(0, order // chosen)
    if module.has_gate:
        y = project("down_proj", module._apply_gate(project("gate_up_proj", x)))
    else:
        y = project("down_proj", module.act_fn(project("up_proj", x)))
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, owners.clamp(max=module.num_experts - 1))
    y = torch.empty_like(y).index_copy_(0, order, y).view(tokens, chosen, y.shape[-1])
    return (y * weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def run_even(module: Any, multiply: Product, hidden_states: Tensor) -> Tensor:
    """For Llama 4, which gives every expert a row for each token."""
    x, count = hidden_states.reshape(-1, hidden_states.shape[-1]), module.num_experts
    offsets = torch.arange(1, count + 1, device=x.device) * (x.shape[0] // count)
    gate, up = multiply("gate_up_proj", x, None, offsets).chunk(2, -1)
    return multiply("down_proj", up * module.act_fn(gate), None, offsets)


class RoutedExperts(Packed):
    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        """Models name the choice of experts and their weights variously, so dtypes tell."""
        index, weights = sorted([*routing, *named.values()], key=Tensor.is_floating_point)
        return run_routed(self, self._multiply, hidden_states, index, weights)


class EvenExperts(Packed):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return run_even(self, self._multiply, hidden_states)
