"""transformers' experts, which keep a layer's matrices in 3-D weights: one launch for each."""

from typing import Any

import torch
from torch import Tensor

from lowprec.core.text import from_text
from lowprec.interop.torch.internals import constant_while_compiling
from lowprec.torch import routing
from lowprec.torch.inputs import values_of
from lowprec.torch.serving.modules import Packed
from lowprec.torch.serving.products import multiply

Factors = tuple[Tensor, Tensor, float]  # A weight's update is the scaled product of the first two.


class Experts(Packed):
    """Experts that multiply by their packed weights themselves, and so can take adapters."""

    _updates: dict[str, list[Factors]] = {}  # noqa: RUF012  (An adapter sets it for one call.)

    def _project(self, name: str, x: Tensor, bias: Any, offsets: Tensor, *step: Any) -> Tensor:
        y = multiply(self, name, x, bias, offsets, *step)
        for factors in self._updates.get(name, ()):
            rows = values_of(step[0], [x, step[1]]) if step else x
            y = y + _low_rank(rows, offsets, factors, _is_transposed(self._packs[name])).to(y.dtype)
        return y


@constant_while_compiling
def _is_transposed(text: str) -> bool:
    return from_text(text).is_transposed


def _low_rank(x: Tensor, offsets: Tensor, factors: Factors, is_transposed: bool) -> Tensor:
    """Each row by its expert's update, which is never formed: a mask picks among all of them."""
    left, right, scaling = factors
    first, second = (left, right) if is_transposed else (right.mT, left.mT)
    experts = torch.arange(len(offsets), device=x.device)
    is_own = routing.owners_of(x.shape[0], offsets)[:, None] == experts
    narrow = torch.einsum("ti,eir->ter", x, first.to(x.dtype)).where(is_own[..., None], 0)
    return torch.einsum("ter,ero->to", narrow, second.to(x.dtype)) * scaling


class RoutedExperts(Experts):
    """For the classes that follow transformers' `use_experts_implementation`."""

    def forward(self, hidden_states: Tensor, *given: Tensor, **named: Tensor) -> Tensor:
        index, weights = routing.choices_in(*given, *named.values())
        offsets, places, tokens = routing.route_tokens(index, self.num_experts)

        def project(name: str, x: Tensor, *step: Any) -> Tensor:
            bias = getattr(self, f"{name}_bias") if self.has_bias else None
            return self._project(name, x, bias, offsets, *step)

        up, down = routing.projections_of(self)
        x = project(up, hidden_states, "gather", tokens)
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


class EvenExperts(Experts):
    """For Llama 4, which gives every expert a row for each token."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, count = hidden_states.reshape(-1, hidden_states.shape[-1]), self.num_experts
        offsets = torch.arange(1, count + 1, device=x.device) * (x.shape[0] // count)
        gate, up = self._project("gate_up_proj", x, None, offsets).chunk(2, -1)
        return self._project("down_proj", up * self.act_fn(gate), None, offsets)
