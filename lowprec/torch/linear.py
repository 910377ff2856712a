"""A linear layer whose three matrix products run in low precision."""

import dataclasses
import fnmatch
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowprec.api import quantize, quantize_both
from lowprec.formats import FP8, Format, as_format
from lowprec.quantized import QuantizedArray
from lowprec.torch.matmul import scaled_mm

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


def _quantize(x: Tensor, format: str, plain: bool, transposed: bool) -> tuple[Any, Any]:
    """x and x.T, each quantized along its last axis if wanted, from one read."""
    if plain and transposed:
        pair = quantize_both(x, format, scale_layout="gemm")
        rows, columns = pair.rowwise, pair.columnwise
    else:
        rows = quantize(x, format, scale_layout="gemm") if plain else None
        columns = quantize(x, format, axis=-2, scale_layout="gemm") if transposed else None
    if columns is not None:  # Its arrays are already those of the transpose.
        columns = QuantizedArray._wrap(columns._header._replace(axis=-1), columns._arrays)
    return rows, columns


class _Products(torch.autograd.Function):
    """y = x·wᵀ, dx = dy·w and dw = dyᵀ·x, with blocks along the axis that each one sums over."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        formats: _Formats,
        dtype: Any,
        needs_dx: bool,
        needs_dw: bool,
    ) -> Tensor:
        qx, qx_t = _quantize(x, formats.activation, True, needs_dw)
        qw, qw_t = _quantize(w, formats.weight, True, needs_dx)
        saved = [q for q in (qx_t, qw_t) if q is not None]
        ctx.save_for_backward(*[array for q in saved for array in q._arrays])
        ctx.headers = [q._header for q in saved]
        ctx.format, ctx.needs = formats.gradient, (needs_dx, needs_dw)
        return scaled_mm(qx, qw, dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        arrays, saved = ctx.saved_tensors, []
        for header in ctx.headers:
            saved.append(QuantizedArray._wrap(header, arrays[: len(header.names)]))
            arrays = arrays[len(header.names) :]
        qdy, qdy_t = _quantize(dy, ctx.format, *ctx.needs)
        dx = None if qdy is None else scaled_mm(qdy, saved[-1])
        dw = None if qdy_t is None else scaled_mm(qdy_t, saved[0])
        return dx, dw, None, None, None, None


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
        weight, dtype = self.weight, self._product_dtype(input)
        if input.ndim == 0 or input.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"input has shape {tuple(input.shape)}; its last size must be {weight.shape[1]}"
            )
        leading = input.shape[:-1]
        x = input.reshape(math.prod(leading), weight.shape[1])
        needs = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, weight)]
        y = _Products.apply(x, weight, self._formats, dtype, *needs)
        if self.bias is not None:
            y = y + self.bias.to(dtype)
        return y.view(*leading, weight.shape[0])

    def _product_dtype(self, input: Tensor) -> Any:
        """Autocast sets only this: quantizing reads any float dtype, so nothing is cast first."""
        device = input.device.type
        if torch.is_autocast_enabled(device) and input.dtype != torch.float64:
            return torch.get_autocast_dtype(device)
        if input.dtype != self.weight.dtype:
            raise TypeError(
                f"input is {input.dtype}, but the weight is {self.weight.dtype}; cast one of them "
                "or use torch.autocast"
            )
        return input.dtype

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
