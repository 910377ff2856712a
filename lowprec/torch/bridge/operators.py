"""Any call as a PyTorch operator, for `torch.compile`, `torch.export` and dispatch modes.

The operators take the texts of operations, joined; each one's rank and then its shape; its
arrays; and its numbers. They are defined on a `Library`, since `custom_op` adds 50 µs to a call.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.core.layout import View
from lowprec.core.operands import OPERANDS
from lowprec.core.operations import parse_operation
from lowprec.core.tasks import Slots, Task, slots_for
from lowprec.dispatch.caching import SIGNATURES, constant
from lowprec.dispatch.call import Call, Request
from lowprec.dispatch.direct import DirectCall
from lowprec.interop import device_label
from lowprec.interop.torch import DTYPES, FRAMEWORK, LIBRARY

_BETWEEN = ";"  # Not a line break: Inductor copies arguments into comments.
_HALF = 1 << 32  # An operator's integers are signed, so each number crosses as two halves.


class TracedCall(Call):
    def __init__(self, requests: Sequence[Request]) -> None:
        self._texts = _BETWEEN.join([str(request.operation) for request in requests])
        self._sizes = [n for request in requests for n in (len(request.shape), *request.shape)]

    def allocate(self, like: Tensor) -> list[Tensor]:
        return torch.ops.lowprec.allocate(self._texts, self._sizes, like)

    def run(self, inputs: Sequence[Any], outputs: Any = None, numbers: Sequence[int] = ()) -> Any:
        head, is_state = (self._texts, self._sizes), _state_flags(self._texts)
        halves = [half for number in numbers for half in (number // _HALF, number % _HALF)]
        inputs = detached(inputs)
        if outputs is None and not any(is_state):  # Pure, so the compiler may share or drop it.
            return torch.ops.lowprec.run(*head, inputs, halves)
        if outputs is None:
            outputs = self.allocate(inputs[0])
        read = [array for array, flag in zip(inputs, is_state, strict=True) if not flag]
        state = [array for array, flag in zip(inputs, is_state, strict=True) if flag]
        torch.ops.lowprec.run_into(*head, read, state + detached(outputs), halves)
        return outputs


def detached(arrays: Sequence[Tensor]) -> list[Tensor]:
    return [array.detach() if array.requires_grad else array for array in arrays]


def _slots_of(texts: str) -> Slots:
    return slots_for(tuple(map(parse_operation, texts.split(_BETWEEN))))


@constant
def _state_flags(texts: str) -> tuple[bool, ...]:
    return tuple(OPERANDS[name].kind == "state" for _, name in _slots_of(texts).inputs)


def _requests(texts: str, sizes: Sequence[int]) -> Iterator[Request]:
    unused = iter(sizes)
    for text in texts.split(_BETWEEN):
        yield Request(parse_operation(text), tuple(itertools.islice(unused, next(unused))))


@functools.lru_cache(SIGNATURES)
def _call_for(texts: str, sizes: tuple[int, ...], *views: View) -> DirectCall:
    """The views are of the inputs and any outputs. Nothing has checked them against the plan."""
    requests, slots = list(_requests(texts, sizes)), _slots_of(texts)
    tasks, device = [Task(*request) for request in requests], views[0].device
    for (index, name), view in zip(slots.all, views, strict=False):
        (shape, dtype), kind = tasks[index].fields[name], OPERANDS[name].kind
        if kind == "values":
            fits = view.shape == shape
            requests[index] = requests[index]._replace(
                strides=(*requests[index].strides, view.strides)
            )
        else:
            fits = view.shape == shape or kind in ("scalar", "state")
            fits = fits and view.is_contiguous and math.prod(view.shape) >= math.prod(shape)
        if not fits or (view.dtype, view.device) != (dtype, device):
            raise ValueError(
                f"{name} is {view.dtype} {tuple(view.shape)} with strides {view.strides} on "
                f"{device_label(view.device)}; it must be {dtype} {shape} on "
                f"{device_label(device)}{'' if kind == 'values' else ', and contiguous'}"
            )
    return DirectCall(FRAMEWORK, device, requests, range(len(tasks)) if len(tasks) > 1 else ())


def _run(
    texts: str, sizes: list[int], inputs: list[Tensor], halves: list[int], outputs: Any = None
) -> Sequence[Tensor]:
    arrays = inputs if outputs is None else inputs + outputs
    call = _call_for(texts, tuple(sizes), *map(FRAMEWORK.describe, arrays))
    numbers = [halves[at] * _HALF + halves[at + 1] for at in range(0, len(halves), 2)]
    return call.run(inputs, outputs, numbers)


def _run_into(
    texts: str, sizes: list[int], read: list[Tensor], written: list[Tensor], halves: list[int]
) -> None:
    unused_read, unused_written = iter(read), iter(written)
    inputs = [next(unused_written if flag else unused_read) for flag in _state_flags(texts)]
    _run(texts, sizes, inputs, halves, list(unused_written))


def _allocate(texts: str, sizes: list[int], like: Tensor) -> list[Tensor]:
    fields = [field for request in _requests(texts, sizes) for field in Task(*request).outputs]
    return [torch.empty(shape, dtype=DTYPES[dtype], device=like.device) for shape, dtype in fields]


def define(schema: str, body: Any, fake: Any = None) -> None:
    """An operator that is opaque to the compiler, or with no `fake` one that it looks into."""
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, body, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"lowprec::{name}", fake, lib=LIBRARY)


_HEAD = "str operations, SymInt[] sizes"
define(f"allocate({_HEAD}, Tensor like) -> Tensor[]", _allocate)
define(
    f"run({_HEAD}, Tensor[] inputs, SymInt[] numbers) -> Tensor[]",
    _run,
    lambda texts, sizes, inputs, halves: _allocate(texts, sizes, inputs[0]),
)
define(
    f"run_into({_HEAD}, Tensor[] read, Tensor(a!)[] written, SymInt[] numbers) -> ()",
    _run_into,
    lambda *arguments: None,
)
