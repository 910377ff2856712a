"""A linear layer's three quantized products, as one function with a gradient."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lowprec import engine
from lowprec.core import dtypes
from lowprec.dispatch.torch_operators import define
from lowprec.formats import Format
from lowprec.torch import stages


def linear(x: Tensor, weight: Tensor, formats: tuple[str, ...], dtype: Any) -> Tensor:
    """`x @ weight.T`. `formats` name those of x, of the weight and of the output's gradient."""
    if torch.compiler.is_compiling():
        return torch.ops.lowprec.linear(x, weight, list(formats), dtype)
    return _apply(x, weight, formats, dtype, False)


def _apply(x: Tensor, w: Tensor, formats: tuple[str, ...], dtype: Any, in_graph: bool) -> Tensor:
    has_gradient = torch.is_grad_enabled() or torch._C._is_tracing()
    needs_dx, needs_dw = has_gradient and x.requires_grad, has_gradient and w.requires_grad
    apply = _Products.apply if torch._C._are_functorch_transforms_active() else _apply_products
    return apply(x, w, _layer(formats, dtype, needs_dx, needs_dw, in_graph))


class _Layer(NamedTuple):
    """The texts of its stages."""

    shared: str | None  # In a graph x is cast apart, so that layers with one input can share it.
    forward: str
    backward: str
    measured: Sequence[str]  # The matrices whose amax the graph itself finds.
    needs_dx: bool
    needs_dw: bool


@functools.cache
def _layer(
    formats: tuple[str, ...], dtype: Any, needs_dx: bool, needs_dw: bool, in_graph: bool
) -> _Layer:
    """Eagerly the weight's transpose is saved quantized, which spares the host a launch.

    A graph saves the weight itself, which takes no memory.
    """
    named = dict(zip(("x", "w", "dy"), formats, strict=True))
    text = functools.partial(stages.text_of, formats=named, dtype=dtypes.float_name(dtype))
    x_t, w_t = ["x.columns"] * needs_dw, ["w.columns"] * needs_dx
    gradients = ["dx"] * needs_dx + ["dw"] * needs_dw
    if not in_graph:
        texts = text(["x", "w"], ["y", *x_t, *w_t]), text(["dy", *x_t, *w_t], gradients)
        return _Layer(None, *texts, (), needs_dx, needs_dw)
    schemes = {name: Format.parse(format)._scheme for name, format in named.items()}
    measured = [name for name, own in schemes.items() if own.needs_tensor_amax and not own.hadamard]
    x, w, dy = ([name, f"{name}.amax"] if name in measured else [name] for name in named)
    return _Layer(
        text(x, ["x.rows", *x_t]),
        text(["x.rows", *w], ["y"]),
        text([*dy, *x_t, *w * needs_dx], gradients),
        measured,
        needs_dx,
        needs_dw,
    )


def _dense(tensor: Tensor, name: str, layer: _Layer) -> list[Tensor]:
    """A matrix and any amax, which the compiler can fuse with the work that makes the matrix."""
    if tensor.ndim != 2:
        tensor = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    if name not in layer.measured:
        return [tensor]
    has_values = statically_known_true(tensor.numel() > 0)
    return [tensor, tensor.abs().amax() if has_values else engine.amax(tensor)]


@contextlib.contextmanager
def _without_jit_trace() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, layer: _Layer) -> Tensor:
        if torch._C._is_tracing():  # `torch.jit.trace` records this function whole, to call again.
            with _without_jit_trace():
                y = _Products.forward(ctx, x, w, layer)
            return y.detach()  # The trace must see some operator give it.
        inputs = _dense(x, "x", layer)
        if layer.shared is None:
            y, *saved = stages.run(layer.forward, [*inputs, w])
        else:
            arrays, weight = stages.run(layer.shared, inputs), _dense(w, "w", layer)
            rowwise = len(arrays) // (1 + layer.needs_dw)
            (y,) = stages.run(layer.forward, arrays[:rowwise] + weight)
            saved = arrays[rowwise:] + weight * layer.needs_dx
        ctx.save_for_backward(*saved)
        ctx.layer = layer
        # Detached so that it is no view, which autograd would not let a caller change in place.
        return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return (_differentiable_once if torch.is_grad_enabled() else _gradients)(ctx, dy)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    layer = ctx.layer
    outputs = stages.run(layer.backward, [*_dense(dy, "dy", layer), *ctx.saved_tensors])
    dx, dw = outputs[0] if layer.needs_dx else None, outputs[-1] if layer.needs_dw else None
    if dx is not None and dy.ndim != 2:
        dx = dx.view(*dy.shape[:-1], dx.shape[1])
    return dx, dw, None


# What `apply` calls, after its dealings with torch.func.
_apply_products = super(torch.autograd.Function, _Products).apply
_differentiable_once = torch.autograd.function.once_differentiable(_gradients)

# One step for Dynamo and for an exported program, which thus keeps the gradient. The compiler's
# later stages look inside, and there find the layers that quantize the same input.
define(
    "linear(Tensor x, Tensor weight, str[] formats, ScalarType dtype) -> Tensor",
    lambda x, weight, formats, dtype: _apply(x, weight, tuple(formats), dtype, is_fake(weight)),
)
