"""A pass of Inductor's, on the casts of packed layers' inputs and on nothing else.

Layers with one input share its cast. A norm or a gate that only the cast reads becomes its step.
"""

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from lowprec.interop.torch import internals
from lowprec.torch import inputs

# A pattern is a name to bind, a number, or an operator's name and then patterns for its arguments.
Pattern = Any
_SCALED = "mul", "x", 0.5
_CUBIC = "add", "x", ("mul", ("mul", ("mul", "x", "x"), "x"), 0.044715)
_ACTIVATED = [
    ("silu", ("mul", "x", ("sigmoid", "x"))),
    ("silu", ("div", "x", ("add", ("exp", ("neg", "x")), 1))),
    ("gelu", ("mul", _SCALED, ("add", ("erf", ("mul", "x", 0.5**0.5)), 1))),
    ("gelu_tanh", ("mul", _SCALED, ("add", ("tanh", ("mul", _CUBIC, (2 / math.pi) ** 0.5)), 1))),
]
_FACTOR = "rsqrt", ("add", ("mean", ("pow", "x", 2), "axes", True), "eps")
_NORM = "mul", ("mul", "x", _FACTOR), "weight"


@functools.cache
def install(cast: Any) -> None:
    """`cast` is the operator."""
    internals.rewrite_in_inductor(cast, _rewrite)


def _rewrite(cast: Node) -> None:
    format, step, _, (x, *_) = arguments = cast.args  # type: ignore[misc]
    if step:
        return
    first = min(n for n in x.users if (n.target, n.args) == (cast.target, arguments))
    if cast is not first:  # Inductor goes backwards, so the first comes last.
        cast.replace_all_uses_with(first)
        cast.graph.erase_node(cast)
    elif len(x.users) == 1 and inputs.can_fuse(x.meta["val"]) and (found := _gate(x) or _norm(x)):
        cast.args = format, *found
        cast.meta.pop("eager_input_vals", None)  # Those were of x. Any strides will do.
        if found[0] == "rms_norm":
            _add_residual(cast)


def _gate(x: Node) -> tuple[str, float, list[Node]] | None:
    for name, activated in _ACTIVATED:
        bound = _match(x, ("mul", activated, "up"), {}, x)
        if bound and _is_like(bound["x"], x) and _is_like(bound["up"], x):
            return name, 0.0, [bound["x"], bound["up"]]
    return None


def _norm(x: Node) -> tuple[str, float, list[Node]] | None:
    if not (bound := _match(x, _NORM, {}, x)):
        return None
    values, weight, eps = x.meta["val"], bound["weight"], bound["eps"]
    is_by_rows = list(bound["axes"] or ()) in ([-1], [values.ndim - 1])
    has_weight = isinstance(weight, Node) and weight.meta["val"].is_floating_point()
    has_weight = has_weight and internals.is_known_equal(
        weight.meta["val"].shape, values.shape[-1:]
    )
    if is_by_rows and has_weight and type(eps) is float and eps >= 0 and _is_like(bound["x"], x):
        return "rms_norm", eps, [bound["x"], weight]
    return None


def _add_residual(cast: Node) -> None:
    """If the norm's input is a sum, the cast takes its place and gives it too."""
    *settings, (summed, weight) = cast.args  # type: ignore[misc]
    if summed.target is not torch.ops.aten.add.Tensor or summed.kwargs or weight > summed:
        return
    value = summed.meta["val"]
    if not (value.is_contiguous() and all(_is_like(term, summed) for term in summed.args)):
        return
    summed.append(cast)
    cast.args = *settings, [summed.args[0], weight, summed.args[1]]
    cast.meta["val"] = [*cast.meta["val"], value]
    with cast.graph.inserting_after(cast):
        own = cast.graph.call_function(operator.getitem, (cast, len(cast.meta["val"]) - 1))
    summed.replace_all_uses_with(own, propagate_meta=True)


def _is_like(node: object, x: Node) -> bool:
    own, wanted = node.meta["val"] if isinstance(node, Node) else None, x.meta["val"]
    if not isinstance(own, torch.Tensor) or (own.dtype, own.device) != (
        wanted.dtype,
        wanted.device,
    ):
        return False
    return internals.is_known_equal(own.shape, wanted.shape)


def _match(node: Any, pattern: Pattern, bound: dict[str, Any], x: Node) -> dict[str, Any] | None:
    """`bound` with the pattern's names added, or None. It passes over widening and rounding."""
    while _name_of(node) == "convert_element_type":
        is_narrowed = node.args[1] == x.meta["val"].dtype and not isinstance(pattern, str)
        if not (is_narrowed or _is_widening(node)):
            break
        node = node.args[0]
    if isinstance(pattern, str):
        return bound | {pattern: node} if bound.get(pattern, node) is node else None
    if not isinstance(pattern, tuple):
        return bound if isinstance(node, int | float) and math.isclose(node, pattern) else None
    name, *parts = pattern
    if _name_of(node) != name or node.kwargs or len(node.args) != len(parts):
        return None
    for arguments in (node.args, node.args[::-1])[: 1 + (name in ("add", "mul"))]:
        found: Any = bound
        for argument, part in zip(arguments, parts, strict=True):
            found = None if found is None else _match(argument, part, found, x)
        if found is not None:
            return found
    return None


def _is_widening(node: Any) -> bool:
    narrow = torch.float16, torch.bfloat16
    return node.args[1] == torch.float32 and node.args[0].meta["val"].dtype in narrow


def _name_of(node: object) -> str | None:
    """Of an operator of PyTorch's own, without its overload."""
    target = getattr(node, "target", None)
    is_own = getattr(target, "namespace", None) in ("aten", "prims")
    return target.overloadpacket.__name__ if is_own else None  # type: ignore[union-attr]
