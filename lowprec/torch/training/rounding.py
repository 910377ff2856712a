"""Rounding a weight in training exactly as `quantize_model` will."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.interop.torch.internals import constant_while_compiling
from lowprec.ops import amax, fake_quantize
from lowprec.torch.distributed.dtensors import arrived, largest_among, mesh_groups


@dataclasses.dataclass(eq=False)
class Rounding:
    """How one weight is rounded. It holds plain values, since Dynamo cannot parse a format."""

    formats: dict[torch.dtype, str]  # By the weight's dtype, which integers' scales follow.
    dtype: torch.dtype  # The weight's, when this was made.
    axis: int = -1
    batch_dims: int = 0
    pieces: int = 1  # Side by side, and each rounded alone.
    fellows: tuple[nn.Module, ...] = ()  # The other layers that share its amax.
    hadamard: int | None = None  # The length of the runs that the format rotates.
    last_dtype: torch.dtype | None = None  # That of its last eager call.

    def __call__(self, weight: Tensor, is_lent: bool = False) -> Tensor:
        """`is_lent`: the weight may be FSDP's copy, in another dtype than the one that is kept."""
        if not torch.compiler.is_compiling():
            self.last_dtype = weight.dtype
        if is_lent and weight.dtype != self.dtype:
            _warn_of_copies(str(weight.dtype))
        format, side = self.formats[weight.dtype], -3 - self.axis
        options: Any = {"axis": self.axis, "batch_dims": self.batch_dims}
        if self.fellows:
            weights = [weight, *[fellow.weight for fellow in self.fellows]]
            options["amax"] = torch.stack([self._amax(each, weight) for each in weights]).amax()
        if self.pieces == 1:
            return fake_quantize(weight, format, **options)
        pieces = weight.chunk(self.pieces, side)
        return torch.cat([fake_quantize(piece, format, **options) for piece in pieces], side)

    def _amax(self, weight: Tensor, own: Tensor) -> Tensor:
        """The amax of a fellow's whole weight, as that layer will see it."""
        weight, groups, run = weight.detach(), mesh_groups(weight), self.hadamard
        if hasattr(weight, "placements"):
            # A shard may cut a rotated run.
            weight, groups = (weight.full_tensor(), ()) if run else (weight.to_local(), groups)
            if not hasattr(own, "placements"):  # FSDP has yet to gather it, and to cast it.
                weight = weight.to(own.dtype)
        found = amax(arrived(weight).swapaxes(self.axis, -1), hadamard=run)
        return (largest_among(found, groups) if groups else found).to(own.device)


@constant_while_compiling  # So that it warns while a graph is traced.
def _warn_of_copies(dtype: str) -> None:
    warnings.warn(
        f"training rounds {dtype} copies of the weights, as under FSDP's mixed precision; to "
        f"serve what was trained, cast the model to {dtype} before quantize_model",
        stacklevel=1,
    )


class Rounded(nn.Module):
    """Mixed into the class of a module, other than `Linear`, whose weights are rounded."""

    _roundings: dict[str, Rounding]
    dense_class: type[nn.Module]

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Run the module's own, so that experts keep the implementation that their config names."""
        weights = {}
        for name, rounding in self._roundings.items():
            weight = getattr(self, name)
            weights[name] = weight if weight.is_meta else rounding(weight)
        return self.dense_class.forward(_WithWeights(self, weights), *arguments, **keywords)

    def extra_repr(self) -> str:
        formats = [f"{name}={own.formats[own.dtype]}" for name, own in self._roundings.items()]
        return ", ".join(filter(None, [super().extra_repr(), *formats]))


class _WithWeights:
    """A module with other weights. A graph or another thread forbids putting them in it."""

    def __init__(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        self._module, self._weights = module, weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._module, name)
