"""transformers' experts, which keep a layer's matrices in 3-D weights: one launch for each."""

import torch
from torch import Tensor

from lowprec.torch.serving.modules import Packed, multiply


def _routing(count: int, *given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each slot, an expert that exists, its weight, and whether it named none."""
    # Models name the choice of experts and their weights variously, so dtypes tell.
    index, weights = sorted(given, key=Tensor.is_floating_point)
    nearest = index.clamp(0, count - 1)
    is_idle = nearest != index
    return nearest, torch.where(is_idle, 0, weights), is_idle


class RoutedExperts(Packed):
    """For the classes that follow transformers' `use_experts_implementation`.

    An index below 0 or past the last expert, as for a row that another rank serves, adds nothing.
    """

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        index, weights, is_idle = _routing(self.num_experts, *routing, *named.values())
        tokens, chosen = index.shape
        # Idle slots sort past the last expert's rows, where products are zero.
        owners, order = torch.where(is_idle, self.num_experts, index).reshape(-1).sort()
        every = torch.arange(self.num_experts, device=owners.device)
        offsets = torch.searchsorted(owners, every, right=True)

        def project(name: str, x: Tensor) -> Tensor:
            bias = getattr(self, f"{name}_bias") if self.has_bias else None
            return multiply(self, name, x, bias, offsets)

        x = hidden_states.index_select(0, order // chosen)
        if self.has_gate:
            y = project("down_proj", self._apply_gate(project("gate_up_proj", x)))
        else:
            y = project("down_proj", self.act_fn(project("up_proj", x)))
        if getattr(self, "has_post_expert_norm", False):
            y = self._apply_post_expert_norm(y, owners.clamp(max=self.num_experts - 1))
            y = torch.where(owners[:, None] < self.num_experts, y, 0)
        y = torch.empty_like(y).index_copy_(0, order, y).view(tokens, chosen, y.shape[-1])
        return (y * weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


class PartlyPackedExperts(Packed):
    """Routed experts with a dense weight too, which run transformers' own `forward`."""

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        index, weights, _ = _routing(self.num_experts, *routing, *named.values())
        return self.dense_class.forward(self, hidden_states, index, weights)


class EvenExperts(Packed):
    """For Llama 4, which gives every expert a row for each token."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, count = hidden_states.reshape(-1, hidden_states.shape[-1]), self.num_experts
        offsets = torch.arange(1, count + 1, device=x.device) * (x.shape[0] // count)
        gate, up = multiply(self, "gate_up_proj", x, None, offsets).chunk(2, -1)
        return multiply(self, "down_proj", up * self.act_fn(gate), None, offsets)
