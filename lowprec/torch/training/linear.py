"""A linear layer whose three matrix products run in low precision."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lowprec.formats import FP8, Format, as_format
from lowprec.formats.recipes import NAMED, Recipe, as_recipe
from lowprec.interop.torch.internals import constant_while_compiling
from lowprec.ops import amax, fake_quantize
from lowprec.torch.arguments import NESTED, autocast_dtype
from lowprec.torch.distributed.dtensors import (
    arrived,
    from_shard,
    largest_among,
    mesh_groups,
    shard_groups,
)
from lowprec.torch.parents import watch_parents
from lowprec.torch.training import autograd, hooks, parallel, plans
from lowprec.torch.training.plans import Groups
from lowprec.torch.training.stateful import Stateful


class _Default(str):
    """A name that can be told from the same one given by a caller."""


DEFAULT_FORMAT = _Default("fp8-1x128")


def choose_recipe(
    format: Format | str,
    weight_format: Format | str | None,
    gradient_format: Format | str | None,
    recipe: Recipe | str | None,
) -> Recipe:
    """The recipe that the keywords of `Linear` and `swap_linear` describe."""
    if recipe is not None:
        if format is not DEFAULT_FORMAT or (weight_format, gradient_format) != (None, None):
            raise ValueError("recipe is given with a format, but it names all three; drop one")
        return as_recipe(recipe)
    try:
        format = as_format(format)
    except ValueError:
        if format not in NAMED:
            raise
        raise ValueError(f"{format!r} is a recipe, not a format; pass it as recipe=") from None
    if weight_format is None:
        weight_format = format
        if isinstance(format, FP8) and format.block == (1, 128):
            weight_format = dataclasses.replace(format, block=(128, 128))
    return Recipe(format, weight_format, format if gradient_format is None else gradient_format)


def _product_dtype(input: Tensor, weight: Tensor) -> torch.dtype:
    """Autocast sets only this: quantizing reads any float dtype, so nothing is cast first."""
    if dtype := autocast_dtype(input):
        return dtype
    if (dtype := input.dtype) != weight.dtype:
        raise TypeError(
            f"input is {dtype}, but the weight is {weight.dtype}; cast one of them or use "
            "torch.autocast"
        )
    return dtype


class Linear(nn.Linear, Stateful):
    """An `nn.Linear` whose forward product and both backward products are quantized.

    Give it `recipe`, a `Recipe` or its name, or else plain formats, which round to nearest.
    `format` is that of the activations. `gradient_format` defaults to it, and so does
    `weight_format`, with 128×128 blocks in place of FP8's 1×128. The defaults thus equal the recipe
    "fp8-blockwise". With `Recipe(None, format, None)`, a layer on its own computes exactly
    `F.linear(x, fake_quantize(weight, format), bias)`.

    - Every recipe compiles with `fullgraph=True`, and can be captured in a CUDA graph.
    - Under autocast the products have the autocast dtype, and float32 weights are quantized
      directly. The bias is not quantized. The quantized products have no second derivatives.
    - It saves only what a wanted gradient needs. Eagerly, that is the quantized input and weight.
      Compiled, layers that share an input save it once, unless scales are delayed, and the weight
      is quantized again, so it must not change before the backward pass. With `gradient=None` and
      no `history`, it saves the rounded values in their own dtype.
    - A compiled graph that needs no gradient quantizes a shared input for each layer.
    - A compiled layer whose 16-bit input is `silu(gate) * up` fuses that into its cast, so a code
      may differ from an eager layer's. From 2^26 values it casts again in the backward pass,
      instead of saving the input. Tensor-wide scales and `hadamard` are not fused.
    - A parent that reads `layer.weight` gets the dense weight. The fused inference path of
      `nn.TransformerEncoderLayer` would, so lowprec turns it off in an encoder with a `Linear`.

    **State.** With `history`, the buffers `input_multiplier`, `weight_multiplier` and
    `gradient_multiplier` hold what the next cast multiplies by, or 0 if it is to measure, and
    `input_amaxes`, `weight_amaxes` and `gradient_amaxes` hold the history. With `stochastic`,
    `random_state` holds a seed and the count of backward passes. The seed is drawn from PyTorch's
    CPU generator when the recipe is set, so set it after cloning layers. With any other recipe, the
    state dict is that of `nn.Linear`.

    - Loading the state dict resumes training exactly, and one with none of these buffers loads too.
      For a dense distributed checkpoint, give `torch.distributed.checkpoint.load` the argument
      `planner=DefaultLoadPlanner(allow_partial_load=True)`. The buffers follow the layer's device,
      but keep their dtype.
    - Activation checkpointing recomputes the same bytes, except for a reentrant checkpoint around
      delayed layers in `eval()` mode, whose first pass measures.
    - With the debugging backend `aot_eager`, a layer with state must finish each backward pass
      before its next forward pass.

    **Delayed scales** follow `lowprec.DelayedScaling`, and `update_scales` says when a step ends.
    The first step measures each operand. All micro-batches of a later step use the same scales, and
    an idle layer keeps its history. A value that outgrows its scale saturates, but an infinity
    becomes NaN, so that `GradScaler` sees it.

    A delayed layer measures each operand, and records nothing, if its weight is frozen or it is in
    `eval()` mode under `no_grad`. It measures until its next update if its weight's amax changes
    within a step, if it has made 512 eager calls in one, or if it has loaded a weight with no
    scales.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        *,
        format: Format | str = DEFAULT_FORMAT,
        weight_format: Format | str | None = None,
        gradient_format: Format | str | None = None,
        recipe: Recipe | str | None = None,
    ) -> None:
        chosen = choose_recipe(format, weight_format, gradient_format, recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_recipe(chosen, shares_scales=recipe is not None)

    @property
    def recipe(self) -> Recipe:
        """The layer's `Recipe`. Setting another restarts any delayed scales and random state."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._set_recipe(as_recipe(recipe), shares_scales=True)

    def _set_recipe(self, recipe: Recipe, *, shares_scales: bool) -> None:
        """A layer that was given formats shares no scales with data-parallel ranks."""
        if (recipe, shares_scales) != (getattr(self, "_recipe", None), self._shares_scales):
            self._start(recipe, shares_scales)
            self._install_hooks()

    def __setstate__(self, members: dict[str, Any]) -> None:
        super().__setstate__(members)
        self._install_hooks()

    def _install_hooks(self) -> None:
        watch_parents()
        if self._recipe.history:
            hooks.watch_optimizers(self)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if weight.is_meta:
            return functional.linear(input, weight, bias)
        dtype = _product_dtype(input, weight)
        if input.is_nested:
            raise TypeError(NESTED)
        if input.ndim == 0 or input.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"input has shape {tuple(input.shape)}; its last size must be {weight.shape[1]}"
            )
        state = self._state_tensors() if self._state else {}
        is_delayed, kept = len(state) > 0 and self._takes_steps(), self._kept
        if is_delayed and not (self.training or torch.is_grad_enabled()):
            is_delayed, kept = False, None  # No step follows an evaluation to correct a scale.
        is_overdue = is_delayed and (torch.compiler.is_compiling() or self._count_call())
        cast = () if kept is None else kept.fresh(weight, self._cast_weight)
        if self._is_straight_through():
            weight = _with_gradient_of(weight, cast[0]) if cast else self._round_weight()
            return functional.linear(self._round_input(input), weight, bias)
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        if not hasattr(weight, "placements"):
            config = self._config_for(is_delayed) if state or self._peers.groups else self._config
            return autograd.linear(input, weight, config, dtype, state, cast, bias, is_overdue)

        def multiply(x: Tensor, w: Tensor, *groups: Any) -> Tensor:
            config = self._config_for(is_delayed, *groups)
            return autograd.linear(x, w, config, dtype, state, cast, None, is_overdue)

        y = parallel.on_shards(multiply, input, weight)
        return y if bias is None else y + bias

    def _is_straight_through(self) -> bool:
        """With a dense gradient, the backward pass uses the values that the forward pass did."""
        return self._formats[2] is None and not self._state

    def _round_weight(self) -> Tensor:
        format = self._formats[1]
        if self._roundings:
            return self._roundings["weight"](self.weight, bool(self._peers.groups))
        return self.weight if format is None else fake_quantize(self.weight, format)

    def _round_input(self, input: Tensor) -> Tensor:
        format, shared = self._formats[0], None
        if format is None:
            return input
        is_square, has_amax, run = _blocks_of(format)
        x = input.reshape(-1, input.shape[-1]) if is_square else input
        if has_amax and (groups := self._lockstep_groups()):
            local: Any = x.detach()
            if hasattr(local, "placements"):
                groups, local = groups + mesh_groups(local), local.to_local()
            shared = largest_among(amax(arrived(local), hadamard=run), groups)
        x = fake_quantize(x, format, amax=shared)
        return x.view(input.shape) if is_square else x

    def _cast_weight(self) -> list[Tensor]:
        """What `reuse_weights` keeps."""
        weight: Any = self.weight
        if self._formats[1] is None:
            return []
        if self._is_straight_through():
            return [self._round_weight().detach()]
        groups: Groups = ()
        if hasattr(weight, "placements"):
            groups = shard_groups(weight.device_mesh, weight.placements)
            weight = weight.to_local()
        config = self._config_for(self._takes_steps(), [(), groups, ()])
        return autograd.cast_weight(weight, config, self._state_tensors())

    def _lockstep_groups(self) -> Groups:
        """As for `SyncBatchNorm`, a layer in `eval()` mode may run on one rank alone."""
        peers = self._peers
        is_sharing = peers.groups and peers.in_lockstep and self._shares_scales and self.training
        return peers.groups if is_sharing else ()

    def _takes_steps(self) -> bool:
        """Nothing would update the delayed scales of a frozen layer, so it measures instead."""
        return bool(self._state and self._recipe.history) and self.weight.requires_grad

    def _config_for(
        self, is_delayed: bool, splits: Sequence[Groups] = ((), (), ()), replicas: Groups = ()
    ) -> str:
        """The text of this call's `LinearConfig`, with the groups that `on_shards` gives."""
        # A layer that measures in place of its delayed scales may run on some ranks alone.
        batch = self._lockstep_groups() if is_delayed or not self._recipe.history else ()
        groups = batch + splits[0], splits[1], batch + splits[2]
        if is_delayed and groups != ((), (), ()) and self._has_stepped:
            groups = (), (), ()  # The scales are set, and ranks share amaxes when the step ends.
        return plans.changed(
            self._config, is_delayed=is_delayed, amax_groups=groups, replicas=replicas
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep its own arguments under these names.
        if name in ("format", "weight_format", "gradient_format") and type(self) is Linear:
            raise AttributeError(f"{name} cannot be set on a layer; set its recipe instead")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._recipe}"


@constant_while_compiling
def _blocks_of(format: str) -> tuple[bool, bool, int | None]:
    """Whether its blocks span rows, whether it needs a tensor-wide amax, and its rotated run."""
    scheme = Format.parse(format)._scheme
    return scheme.is_square, scheme.needs_tensor_amax, scheme.hadamard or None


def _with_gradient_of(weight: Any, rounded: Any) -> Tensor:
    if not hasattr(weight, "placements"):
        return torch.ops.lowprec.with_gradient_of(weight, rounded)
    local = torch.ops.lowprec.with_gradient_of(weight.to_local(), rounded.to_local())
    return from_shard(local, weight.device_mesh, weight.placements, weight.shape)
