"""A linear layer whose three matrix products run in low precision."""

import dataclasses
import fnmatch
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowprec.formats import FP8, Format, as_format
from lowprec.torch.training import linear

_DEFAULT_FORMAT = "fp8-1x128"


class _Formats(NamedTuple):
    """By name, which is how they cross into a compiled graph."""

    activation: str
    weight: str
    gradient: str

    @classmethod
    def choose(cls, format: Any, weight_format: Any, gradient_format: Any) -> "_Formats":
        format = as_format(format)
        if weight_format is None:
            has_squares = isinstance(format, FP8) and format.block == (1, 128)
            weight_format = dataclasses.replace(format, block=(128, 128)) if has_squares else format
        if gradient_format is None:
            gradient_format = format
        return cls(str(format), str(as_format(weight_format)), str(as_format(gradient_format)))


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


class Linear(nn.Linear):
    """`nn.Linear`, with the same parameters, whose forward and backward products are quantized.

    `format` is that of the activations, and of the weight and gradients unless they are given
    their own. FP8 in 1×128 blocks takes 128×128 blocks for the weight. Only quantized activations
    are kept for the backward pass.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        format: Format | str = _DEFAULT_FORMAT,
        weight_format: Format | str | None = None,
        gradient_format: Format | str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._formats = _Formats.choose(format, weight_format, gradient_format)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        dtype = _product_dtype(input, weight)
        if input.ndim == 0 or input.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"input has shape {tuple(input.shape)}; its last size must be {weight.shape[1]}"
            )
        y = linear(input, weight, self._formats, dtype)
        return y if bias is None else y + (bias if bias.dtype == dtype else bias.to(dtype))

    def extra_repr(self) -> str:
        formats = "format={}, weight_format={}, gradient_format={}".format(*self._formats)
        return f"{super().extra_repr()}, {formats}"


def swap_linear(
    model: nn.Module,
    format: Format | str = _DEFAULT_FORMAT,
    *,
    weight_format: Format | str | None = None,
    gradient_format: Format | str | None = None,
    skip: str | Iterable[str] = (),
) -> nn.Module:
    """Turn each `nn.Linear` of a model into a `Linear`, in place, and return the model.

    `skip` names layers to leave, as `named_modules` does, with `*` as a wildcard. Subclasses of
    `nn.Linear` are left too, since they may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be an nn.Module")
    formats = _Formats.choose(format, weight_format, gradient_format)
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, nn.Linear)}
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {layer for name, layer in layers.items() if fnmatch.fnmatchcase(name, pattern)}
        if not matches:
            raise ValueError(
                f"skip has {pattern!r}, which matches no linear layer; their names begin "
                f"{list(layers)[:5]}"
            )
        skipped |= matches
    for layer in layers.values():
        if type(layer) in (nn.Linear, Linear) and layer not in skipped:
            # The module stays the same object, so its hooks, ties and optimizer state all hold.
            layer.__class__, layer._formats = Linear, formats
    return model
