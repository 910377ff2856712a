"""The straight-through estimator: a function of x that has the identity as its gradient."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowprec.interop.torch.internals import is_in_forward_mode

Filling = Callable[[Tensor | None], Tensor]  # It fills the tensor that it is given, or a new one.


def straight_through(function: Filling, x: Tensor, out: Tensor | None) -> Tensor:
    if _wants_gradient(x, out) or is_in_forward_mode():
        return _StraightThrough.apply(out, x, functools.partial(function, out))
    return function(out)


def recorded_straight_through(function: Filling, x: Tensor, out: Tensor | None) -> Tensor:
    if out is None:  # An exported program may later be given an x that wants a gradient.
        return torch.ops.lowprec.with_gradient_of(x, function(None))
    if not _wants_gradient(x, out):
        return function(out)
    return out.copy_(torch.ops.lowprec.with_gradient_of(x, function(out.detach().clone())))


def _wants_gradient(x: Tensor, out: Tensor | None) -> bool:
    if not torch.is_grad_enabled():
        return False
    if out is not None and out.requires_grad:
        if out.is_leaf:
            raise ValueError("out is a leaf that requires grad; write to it under torch.no_grad()")
        return True
    return x.requires_grad


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor | None, x: Tensor, function: Callable[[], Tensor]) -> Tensor:
        if out is not None:
            ctx.mark_dirty(out)
        return function()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        return torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None, gradient, None

    @staticmethod
    def jvp(ctx: Any, of_out: Tensor | None, of_x: Tensor, _: None) -> Tensor:
        return of_x.clone() if of_out is None else of_out.copy_(of_x)


# As an operator, it keeps its gradient in an exported program. Compiling leaves nothing of it.
LIBRARY = torch.library.Library("lowprec", "FRAGMENT")
LIBRARY.define("with_gradient_of(Tensor x, Tensor y) -> Tensor")
LIBRARY.impl(
    "with_gradient_of",
    lambda x, y: _StraightThrough.apply(None, x, y.detach),
    "CompositeImplicitAutograd",
)
