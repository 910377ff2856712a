"""A public function as one step of Dynamo's graph. This is imported only while that traces.

Dynamo follows `call`, which takes results, pairs, formats and state apart into tensors and a layout
of plain values. `_step` puts them together again and runs the function, on fake tensors for Dynamo
and then under the later tracers, which record its operators. Its result comes back the same way.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.placement import Header
from lowprec.arrays.prefix import Prefix
from lowprec.arrays.quantized import QuantizedArray
from lowprec.arrays.state import DelayedScaling, RandomState, State
from lowprec.core.dtypes import Name
from lowprec.formats.base import FAMILIES, Format
from lowprec.interop.boundary import IN_GRAPH
from lowprec.interop.torch import internals

Layout = tuple[Any, ...]  # A kind of value, and then the layouts of its parts.

_LEFT_OUT = (
    "lowprec compiles calls on PyTorch tensors only. It leaves out whatever reads values, state "
    "that may be recomputed or is first used with no gradients, and an out= whose fields share a "
    "buffer. Drop fullgraph=True, or move this call out of the compiled function"
)
_SYMBOLIC = ("seed", "shape")  # Other keywords are compiled in, whereas sizes come by position.
_returned = threading.local()


@internals.without_nested_graph_breaks
def call(function: Callable[..., Any], name: str | None, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # The graph broke in here.
        return function(*args, **kwargs)
    if name is None:
        internals.break_graph(_LEFT_OUT)
    if name == "lowprec.ops.products.matmul":
        internals.mend_reflected_matmul()
    kwargs = {key: own if key in _SYMBOLIC else _fixed(own) for key, own in kwargs.items()}
    given = _Packing([])
    layout = given.pack([args, kwargs])
    outputs = _step(name, layout, given.leaves)
    result, bound = _Unpacking(outputs, given.objects).unpack(_returned_layout())
    for state, home, arrays in bound:
        state._home, state._arrays = home, arrays
    return result


internals.hide_from_dynamo(call, may_inline=True)


@torch.fx.node.has_side_effect
@torch.compiler.allow_in_graph
def _step(name: str, layout: Layout, leaves: list[Any]) -> list[Tensor]:
    try:
        given = _Unpacking(leaves, [])
        args, kwargs = given.unpack(layout)
        states = [each for each in given.objects if isinstance(each, State)]
        unbound = [state for state in states if state._home is None]
        # A cast that is repeated in the backward pass would find its state moved on.
        if internals.is_faking() and (
            (states and internals.may_recompute()) or _is_one_buffer(kwargs)
        ):
            raise TypeError("a graph cannot hold this call")
        result = IN_GRAPH[name](*args, **kwargs)
    except (TypeError, ValueError, IndexError) as error:
        if not internals.is_faking():
            raise
        # Dynamo then breaks the graph, and the eager call either works or raises this itself.
        raise NotImplementedError(f"{error}. {_LEFT_OUT}") from error
    made = _Packing(given.objects)
    _returned.layout = made.pack([result, [(own, own._home, own._arrays) for own in unbound]])
    # Only tensors can be returned, so a length, which may be symbolic, is the size of an empty one.
    return [
        own if isinstance(own, Tensor) else made.leaves[0].new_empty(0, own) for own in made.leaves
    ]


@internals.constant_while_compiling
def _returned_layout() -> Layout:
    return _returned.layout


def _is_one_buffer(kwargs: dict[str, Any]) -> bool:
    """Whether `out` may have views of one buffer in several dtypes, which no graph can write."""
    out = _Packing([])
    out.pack(kwargs.get("out"))
    tensors = [tensor for q in out.objects if isinstance(q, QuantizedArray) for tensor in q._arrays]
    return len({tensor.dtype for tensor in tensors}) > 1 and any(map(internals.is_view, tensors))


def _fixed(value: Any) -> Any:
    """Dynamo makes a number symbolic once it has seen it change; this compiles for its value."""
    if isinstance(value, (tuple, list)):
        return type(value)([_fixed(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


class _Packing:
    """Takes values apart. `known` are the caller's own objects, which come back as themselves."""

    def __init__(self, known: list[Any]) -> None:
        self.leaves: list[Any] = []  # Tensors, and the lengths of results.
        self.objects: list[Any] = []  # Results, pairs and state, each after its parts.
        self._known = {id(each): place for place, each in enumerate(known)}
        self._unbound: list[int] = []

    def pack(self, value: Any) -> Layout:
        if isinstance(value, Tensor):
            self.leaves.append(value)
            return ("leaf",)
        if isinstance(value, (QuantizedArray, QuantizedPair, State)):
            if self._known and id(value) in self._known:
                return "known", self._known[id(value)]
            for place in self._unbound:  # It must be bound once, however often it is listed.
                if self.objects[place] is value:
                    return "known", place
            layout = self._object(value)
            self.objects.append(value)
            return layout
        if isinstance(value, Format):
            names: tuple[str, ...] = value.__match_args__
            return "format", value._family, _fixed(tuple([getattr(value, name) for name in names]))
        if isinstance(value, Name):
            return "plain", value.name
        if isinstance(value, (str, int, float, torch.dtype, torch.device)):
            return "plain", value
        if isinstance(value, slice):  # Before `is`, which would fix any symbols in it.
            return "slice", self.pack([value.start, value.stop, value.step])
        if value is None or value is Ellipsis:
            return ("none" if value is None else "ellipsis",)
        if isinstance(value, dict):
            return "dict", self.pack([[key, own] for key, own in value.items()])
        if isinstance(value, Iterable) and not hasattr(value, "shape"):
            return "tuple" if isinstance(value, tuple) else "list", *[self.pack(v) for v in value]
        return ("other",)

    def _object(self, value: QuantizedArray | QuantizedPair | State) -> Layout:
        if isinstance(value, QuantizedPair):
            return "pair", self.pack(value._halves)
        if isinstance(value, Prefix):
            whole = self.pack(value.whole)
            self.leaves.append(value.count)
            return "prefix", whole
        if isinstance(value, QuantizedArray):
            format, dtype, axis, scale_layout, length, names = value._header
            parts = self.pack([format, list(value._arrays)])
            self.leaves.append(length)
            return "result", parts, dtype, _fixed(axis), scale_layout, names, value._is_writable
        members: dict[str, Any] = {"_home": _fixed(value._home)}
        if value._home is not None:
            members["_arrays"] = value._arrays
        elif torch.is_grad_enabled():
            members["_arrays"] = [torch.from_numpy(array) for array in value._arrays]
            self._unbound.append(len(self.objects))
        else:  # In inference mode, which looks the same, Dynamo cannot guard on NumPy's arrays.
            return ("other",)
        if isinstance(value, DelayedScaling):
            members.update(_format=value._format, _settings=_fixed(value._settings))
        return "state", self.pack(members), isinstance(value, DelayedScaling)


class _Unpacking:
    """The inverse of `_Packing`."""

    def __init__(self, leaves: list[Any], known: list[Any]) -> None:
        self._leaves: Iterator[Any] = iter(leaves)
        self.objects = known

    def unpack(self, layout: Layout) -> Any:
        kind, *parts = layout
        if kind in ("result", "prefix", "pair", "state"):
            self.objects.append(self._object(kind, self.unpack(parts[0]), *parts[1:]))
            return self.objects[-1]
        if kind in ("list", "tuple"):
            items = [self.unpack(part) for part in parts]
            return items if kind == "list" else tuple(items)
        if kind == "leaf":
            return next(self._leaves)
        if kind == "known":
            return self.objects[parts[0]]
        if kind == "format":
            return FAMILIES[parts[0]](*parts[1])
        if kind == "dict":
            return dict(self.unpack(parts[0]))
        if kind == "slice":
            return slice(*self.unpack(parts[0]))
        if kind == "other":
            raise TypeError("an argument is no tensor, or is state that has no device yet")
        return parts[0] if kind == "plain" else None if kind == "none" else ...

    def _object(self, kind: str, held: Any, *settings: Any) -> object:
        if kind == "pair":
            return QuantizedPair._wrap(*held)
        if kind == "state":
            state = object.__new__(DelayedScaling if settings[0] else RandomState)
            vars(state).update(held)
            return state
        length = next(self._leaves)
        length = length.shape[1] if isinstance(length, Tensor) else length
        if kind == "prefix":
            return Prefix(held, length)
        (format, arrays), (dtype, axis, scale_layout, names, is_writable) = held, settings
        q = QuantizedArray._wrap(Header(format, dtype, axis, scale_layout, length, names), arrays)
        q._is_writable = is_writable
        return q
