"""Casting a packed layer's input, once for all the layers that take it."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from lowprec import fused, interop
from lowprec.checkpoints.activations import Activations
from lowprec.formats import Format
from lowprec.interop.torch import FRAMEWORK, internals
from lowprec.ops.casts import prepare_cast
from lowprec.ops.products.routes import has_quick_product
from lowprec.torch import inputs
from lowprec.torch.bridge.operators import define, detached, is_traced
from lowprec.torch.serving import fusing


def format_on(
    device: int, activations: Activations | None, weights: Sequence[Format], is_grouped: bool
) -> Format | None:
    """That of the input of weights in these formats, if this device quantizes it."""
    if activations is None or not activations.may_run:
        return None
    format = Format.parse(activations.format)
    are_quick = (has_quick_product(FRAMEWORK, device, format, each, is_grouped) for each in weights)
    return format if activations.when == "always" or all(are_quick) else None


def cast_input(format: str, step: str, tensors: list[Any]) -> Sequence[Tensor]:
    """The arrays of what a step in `inputs` gives, quantized along its rows."""
    if is_traced():
        return torch.ops.lowprec.cast_input(format, step, 0.0, detached(tensors))
    return _cast(format, step, 0.0, tensors)


def _cast(format: str, step: str, eps: float, tensors: list[Tensor]) -> Sequence[Tensor]:
    """The step may also be "rms_norm", of x, a weight and any residual, whose sum comes last."""
    if step == "gather":
        tensors = [tensors[0], tensors[1].int()]
    if step != "rms_norm":
        return inputs.quantize(step, tensors, format, (-1,))[0]._arrays
    if len(tensors) == 2:
        return fused.rms_norm(tensors[0], tensors[1], format, eps=eps)._arrays
    q, summed = fused.rms_norm(tensors[0], tensors[1], format, eps=eps, residual=tensors[2])
    return [*q._arrays, summed]


def _fake(*arguments: Any) -> list[Tensor]:
    fusing.install(torch.ops.lowprec.cast_input.default)
    return list(_cast(*arguments))


define("cast_input(str format, str step, float eps, Tensor[] tensors) -> Tensor[]", _cast, _fake)


def _plain_cast(format: str, x: Tensor) -> Sequence[Tensor]:
    for is_same, run in (recent := internals.recent("cast", format, x.numel())):
        if is_same(x):
            return run([x])
    framework, x = interop.adopt(x, "input")
    settings = framework.describe(x), format, (-1,), "compact", ()
    call, _ = prepare_cast[framework.is_traced](framework, *settings)
    return internals.remember(recent, [x], call.run)([x])


class _Scope(threading.local):
    """The call of one of transformers' modules, which write only by PyTorch's operators.

    Other code may write where no version counts it, as through `.data` or in a kernel of its own.
    """

    is_open = False
    # An input, what shows that it is the same, its cast, and the layer that made that.
    last: tuple[Tensor, tuple[object, ...], Sequence[Tensor], object] | None = None


_scope = _Scope()


def shared_cast(format: str, x: Tensor, layer: object) -> Sequence[Tensor]:
    """That of another layer, if it was the same. In a graph, `fusing` finds those."""
    if is_traced():
        return cast_input(format, "", [x])
    if not _scope.is_open or (version := internals.version_of(x)) is None:
        return _plain_cast(format, x)
    stamp = format, version, x.is_cuda and FRAMEWORK.stream(x.get_device())
    if not (last := _scope.last) or last[0] is not x or last[1] != stamp or last[3] is layer:
        last = _scope.last = x, stamp, _plain_cast(format, x), layer
    return last[2]


def share_casts(parent: nn.Module) -> None:
    """Among the layers that a module calls, if it is transformers' own."""
    if type(parent).forward.__module__.startswith("transformers."):
        internals.hook_around(parent, _open, _close)


def _open(*_: object) -> None:
    if not is_compiling():
        _scope.is_open, _scope.last = True, None


def _close(*_: object) -> None:
    if not is_compiling():
        _scope.is_open, _scope.last = False, None
