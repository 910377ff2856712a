"""transformers' experts, which keep a layer's matrices in 3-D weights: one launch for each."""

from typing import Any

import torch
from torch import Tensor

from lowprec.torch import routing
from lowprec.torch.serving.modules import Packed, multiply


class RoutedExperts(Packed):
    """For the classes that follow transformers' `use_experts_implementation`."""

    def forward(self, hidden_states: Tensor, *given: Tensor, **named: Tensor) -> Tensor:
        index, weights = routing.choices_in(*given, *named.values())
        offsets, places, slots = routing.route(index, self.num_experts)

        def project(name: str, x: Tensor, *step: Any) -> Tensor:
            bias = getattr(self, f"{name}_bias") if self.has_bias else None
            return multiply(self, name, x, bias, offsets, *step)

        up, down = routing.projections_of(self)
        x = project(up, hidden_states, "gather", slots // index.shape[1])
        if activation := routing.activation_of(self):
            gate, x = x.chunk(2, -1)
            y = project(down, gate, activation, x)
        else:
            y = project(down, routing.activated(self, x))
        if getattr(self, "has_post_expert_norm", False):
            y = routing.normed(self, y, offsets)
        return routing.combine(y, places, weights).to(hidden_states.dtype)


class PartlyPackedExperts(Packed):
    """Routed experts with a dense weight too, which run transformers' own `forward`."""

    def forward(self, hidden_states: Tensor, *given: Tensor, **named: Tensor) -> Tensor:
        index, weights = routing.choices_in(*given, *named.values())
        nearest = index.clamp(0, self.num_experts - 1)
        weights = torch.where(nearest == index, weights, 0)
        return self.dense_class.forward(self, hidden_states, nearest, weights)


class EvenExperts(Packed):
    """For Llama 4, which gives every expert a row for each token."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, count = hidden_states.reshape(-1, hidden_states.shape[-1]), self.num_experts
        offsets = torch.arange(1, count + 1, device=x.device) * (x.shape[0] // count)
        gate, up = multiply(self, "gate_up_proj", x, None, offsets).chunk(2, -1)
        return multiply(self, "down_proj", up * self.act_fn(gate), None, offsets)
