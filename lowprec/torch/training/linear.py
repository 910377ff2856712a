"""A linear layer whose three matrix products run in low precision."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lowprec.arrays.fields import Blocks
from lowprec.formats import FP8, Format, as_format
from lowprec.formats.recipes import Recipe, as_recipe
from lowprec.ops import amax, fake_quantize
from lowprec.torch.distributed.dtensors import arrived, from_shard, largest_among
from lowprec.torch.training import autograd, parallel, steps
from lowprec.torch.training.outlines import DENSE
from lowprec.torch.training.stateful import ROLES, Stateful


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
    format = as_format(format)
    if weight_format is None:
        weight_format = format
        if isinstance(format, FP8) and format.block == (1, 128):
            weight_format = dataclasses.replace(format, block=(128, 128))
    return Recipe(format, weight_format, format if gradient_format is None else gradient_format)


def _product_dtype(input: Tensor, weight: Tensor) -> Any:
    """Autocast sets only this: quantizing reads any float dtype, so nothing is cast first."""
    device, dtype = "cuda" if input.is_cuda else input.device.type, input.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    if dtype != weight.dtype:
        raise TypeError(
            f"input is {dtype}, but the weight is {weight.dtype}; cast one of them or use "
            "torch.autocast"
        )
    return dtype


class Linear(nn.Linear, Stateful):
    """`nn.Linear`, with the same parameters, whose forward and backward products are quantized.

    `recipe` is a `Recipe` or the name of one. Or else `format` is that of the activations, and of
    the weight and gradients unless they are given their own. It is by default FP8 in 1×128 blocks,
    which takes 128×128 blocks for the weight.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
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
        """Setting another starts any delayed scales and random state anew."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._set_recipe(as_recipe(recipe), shares_scales=True)

    def _set_recipe(self, recipe: Recipe, *, shares_scales: bool) -> None:
        """A layer that was given formats shares no scales with data-parallel ranks."""
        if (recipe, shares_scales) == (vars(self).get("_recipe"), self._shares_scales):
            return
        self._clear()
        self._recipe, self._shares_scales = recipe, shares_scales
        self._formats = tuple(str(getattr(recipe, role) or DENSE) for role in ROLES.values())
        words = {"stochastic": recipe.stochastic, "delayed": recipe.history}
        words[f"hadamard={recipe.hadamard}"] = recipe.hadamard
        self._options = tuple([word for word, is_set in words.items() if is_set])
        self._start(recipe)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if weight.is_meta:
            return functional.linear(input, weight, bias)
        dtype = _product_dtype(input, weight)
        if input.is_nested:
            raise TypeError(
                "input is a nested tensor. If nn.TransformerEncoder made it, call swap_linear on "
                "the whole encoder, or set its use_nested_tensor to False"
            )
        if input.ndim == 0 or input.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"input has shape {tuple(input.shape)}; its last size must be {weight.shape[1]}"
            )
        is_delayed, kept = self._takes_steps(), self._kept
        if is_delayed and not (self.training or torch.is_grad_enabled()):
            is_delayed, kept = False, None  # No step follows an evaluation to correct a scale.
        is_usual = is_delayed and not torch.compiler.is_compiling() and steps.begin_call(self)
        settings = self._settings(is_delayed) + ("usual",) * is_usual
        state = self._state_tensors()
        cast = () if kept is None else kept.fresh(self)
        if self._is_straight_through():
            weight = _with_gradient_of(weight, cast[0]) if cast else self._round_weight()
            return functional.linear(self._round_input(input), weight, bias)
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        if not hasattr(weight, "placements"):
            return autograd.linear(input, weight, settings, dtype, state, cast, bias)
        y = parallel.on_shards(
            lambda x, w, more: autograd.linear(x, w, (*settings, *more), dtype, state, cast),
            input,
            weight,
        )
        return y if bias is None else y + bias

    def _is_straight_through(self) -> bool:
        """With a dense gradient, the backward pass uses the values that the forward pass did."""
        return self._formats[2] == DENSE and not self._options

    def _round_weight(self) -> Tensor:
        format = self._formats[1]
        if self._roundings:
            return self._roundings["weight"](self.weight, bool(self._peers.groups))
        return self.weight if format == DENSE else fake_quantize(self.weight, format)

    def _round_input(self, input: Tensor) -> Tensor:
        format, shared = self._formats[0], None
        if format == DENSE:
            return input
        blocks = Blocks.of(format)
        rows, has_amax, run = blocks.rows, blocks.tensor_wide_field, blocks.hadamard
        x = input.reshape(-1, input.shape[-1]) if rows > 1 else input
        if has_amax and (groups := self._lockstep_groups()):
            local: Any = x.detach()
            if hasattr(local, "placements"):
                groups, local = groups + parallel.mesh_groups(local), local.to_local()
            shared = largest_among(amax(arrived(local), hadamard=run or None), groups)
        x = fake_quantize(x, format, amax=shared)
        return x.view(input.shape) if rows > 1 else x

    def _cast_weight(self) -> list[Tensor]:
        """What `reuse_weights` keeps."""
        weight: Any = self.weight
        if self._formats[1] == DENSE:
            return []
        if self._is_straight_through():
            return [self._round_weight().detach()]
        settings = self._settings(self._takes_steps())
        if hasattr(weight, "placements"):
            weight, settings = weight.to_local(), settings + parallel.weight_settings(weight)
        return autograd.cast_weight(weight, settings, self._state_tensors())

    def _lockstep_groups(self) -> tuple[str, ...]:
        """As for `SyncBatchNorm`, a layer in `eval()` mode may run on one rank alone."""
        peers = self._peers
        is_sharing = peers.groups and peers.in_lockstep and self._shares_scales and self.training
        return peers.groups if is_sharing else ()

    def _takes_steps(self) -> bool:
        """Nothing would update the delayed scales of a frozen layer, so it measures instead."""
        return "delayed" in self._options and self.weight.requires_grad

    def _settings(self, is_delayed: bool) -> tuple[str, ...]:
        words, groups = [*self._formats, *self._options], self._lockstep_groups()
        if is_delayed:
            if (groups or hasattr(self.weight, "placements")) and not self._has_stepped:
                words.append("starting")
        elif "delayed" in words:
            words.remove("delayed")
            groups = ()  # Such a layer may run on some ranks alone.
        if "stochastic" in self._options:
            words += self._peers.noise
        for group in groups:
            words += ["x=" + group, "dy=" + group]
        return tuple(words)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep its own arguments under these names.
        if name in ("format", "weight_format", "gradient_format") and type(self) is Linear:
            raise AttributeError(f"{name} cannot be set on a layer; set its recipe instead")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._recipe}"


def _with_gradient_of(weight: Any, rounded: Any) -> Tensor:
    if not hasattr(weight, "placements"):
        return torch.ops.lowprec.with_gradient_of(weight, rounded)
    local = torch.ops.lowprec.with_gradient_of(weight.to_local(), rounded.to_local())
    return from_shard(local, weight.device_mesh, weight.placements, weight.shape)
