"""transformers' experts, with all three products of each projection in low precision."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.formats.recipes import Recipe
from lowprec.interop.torch.internals import constant_while_compiling
from lowprec.torch import routing
from lowprec.torch.routing import Routing
from lowprec.torch.training.plans import config_text
from lowprec.torch.training.projection import project
from lowprec.torch.training.runs import unit_of


class TrainedExperts(nn.Module):
    """Mixed into the class of a module of experts. It adds no parameter and no buffer."""

    _recipe: Recipe
    _config: str  # The text of its `LinearConfig`.
    _unit: int  # Each expert's run of rows is padded to a multiple of it.

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    def _set_recipe(self, recipe: Recipe) -> None:
        self._recipe, self._config, self._unit = recipe, config_text(recipe), unit_of(recipe)

    def _is_straight_through(self) -> bool:
        return self._recipe.gradient is None

    def _project(
        self, name: str, step: str, x: Tensor, route: Routing, weights: Tensor | None = None
    ) -> Tensor:
        weight = getattr(self, name)
        weight = weight.mT if getattr(self, "is_transposed", True) else weight
        bias = getattr(self, f"{name}_bias") if getattr(self, "has_bias", False) else None
        return project(self._config, step, x, weight, bias, weights, route)

    def _runs_dense(self) -> bool:
        if is_split := hasattr(self.down_proj, "placements"):
            _warn_of_shards()
        return is_split or self.down_proj.is_meta

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={self._recipe}"]))


class RoutedTraining(TrainedExperts):
    """For the classes that follow transformers' `use_experts_implementation`."""

    def forward(self, hidden_states: Tensor, *given: Tensor, **named: Tensor) -> Any:
        if self._runs_dense():
            return self.dense_class.forward(self, hidden_states, *given, **named)
        index, weights = routing.choices_in(*given, *named.values())
        route = routing.route(index, self.num_experts, self._unit)
        up, down = routing.projections_of(self)
        x = self._project(up, "gather", hidden_states, route)
        # A bias makes the padding other than zero, and only a cast of the gate's result clears it.
        step = "" if self.has_bias else routing.activation_of(self)
        x = x if step else routing.activated(self, x)
        if not getattr(self, "has_post_expert_norm", False):
            return self._project(down, step, x, route, weights).to(hidden_states.dtype)
        y = routing.normed(self, self._project(down, step, x, route), route.offsets)
        return routing.combine(y, route.places, weights).to(hidden_states.dtype)


class EvenTraining(TrainedExperts):
    """For Llama 4, which gives every expert a row for each token."""

    def forward(self, hidden_states: Tensor) -> Any:
        if self._runs_dense():
            return self.dense_class.forward(self, hidden_states)
        x, count = hidden_states.reshape(-1, hidden_states.shape[-1]), self.num_experts
        index = torch.arange(count, device=x.device)[:, None].expand(count, len(x) // count)
        route = routing.route(index.reshape(-1, 1), count, self._unit)
        gate, up = self._project("gate_up_proj", "gather", x, route).chunk(2, -1)
        return self._project("down_proj", "", up * self.act_fn(gate), route, x.new_ones(len(x), 1))


@constant_while_compiling  # So that it warns while a graph is traced.
def _warn_of_shards() -> None:
    warnings.warn(
        "experts whose weights are DTensors in the forward pass run dense; give swap_linear "
        'skip="experts"',
        stacklevel=1,
    )
