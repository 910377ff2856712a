"""Any call as a PyTorch operator, for `torch.compile`, `torch.export` and dispatch modes.

The operators take the text of its operations; each one's rank and then its shape; its arrays; and
its numbers. They are defined on a `Library`, since `custom_op` adds 50 µs to a call.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lowprec.core.layout import View
from lowprec.core.operands import OPERANDS
from lowprec.core.tasks import Task, slots_for
from lowprec.core.text import from_text, to_text
from lowprec.dispatch import SIGNATURES, Call, DirectCall, Request
from lowprec.interop import device_label
from lowprec.interop.torch import FRAMEWORK
from lowprec.interop.torch.gradients import LIBRARY

_HALF = 1 << 32  # An operator's integers are signed, so each number crosses as two halves.


class RecordedCall(Call):
    def __init__(self, requests: Sequence[Request]) -> None:
        self._text = to_text([request.operation for request in requests])
        self._sizes = [n for request in requests for n in (len(request.shape), *request.shape)]

    def run(
        self, inputs: Sequence[Tensor], outputs: Any = None, numbers: Sequence[int] = ()
    ) -> Any:
        head, is_state = (self._text, self._sizes), _state_flags(self._text)
        halves = [half for number in numbers for half in (number // _HALF, number % _HALF)]
        inputs = detached(inputs)
        if outputs is None and not any(is_state):  # Pure, so the compiler may share or drop it.
            return torch.ops.lowprec.run(*head, inputs, halves)
        if outputs is None:
            outputs = _new_outputs(*head, inputs)
        read = [array for array, flag in zip(inputs, is_state, strict=True) if not flag]
        state = [array for array, flag in zip(inputs, is_state, strict=True) if flag]
        torch.ops.lowprec.run_into(*head, read, state + detached(outputs), halves)
        return outputs


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode must see calls as operators."""
    return is_dynamo_compiling() or FRAMEWORK.current().is_traced


def detached(arrays: Sequence[Tensor]) -> list[Tensor]:
    return [array.detach() if array.requires_grad else array for array in arrays]


@functools.lru_cache(SIGNATURES)
def _state_flags(text: str) -> list[bool]:
    return [OPERANDS[name].kind == "state" for _, name in slots_for(from_text(text)).inputs]


def _requests(text: str, sizes: Sequence[int]) -> Iterator[Request]:
    unused = iter(sizes)
    for operation in from_text(text):
        yield Request(operation, tuple(itertools.islice(unused, next(unused))))


@functools.lru_cache(SIGNATURES)
def _call_for(text: str, sizes: tuple[int, ...], *views: View) -> DirectCall:
    """The views are of the inputs and any outputs. Nothing has checked them against the plan."""
    requests, slots = list(_requests(text, sizes)), slots_for(from_text(text))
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
    text: str, sizes: list[int], inputs: list[Tensor], halves: list[int], outputs: Any = None
) -> Sequence[Tensor]:
    arrays = inputs if outputs is None else inputs + outputs
    call = _call_for(text, tuple(sizes), *map(FRAMEWORK.describe, arrays))
    numbers = [halves[at] * _HALF + halves[at + 1] for at in range(0, len(halves), 2)]
    return call.run(inputs, outputs, numbers)


def _run_into(
    text: str, sizes: list[int], read: list[Tensor], written: list[Tensor], halves: list[int]
) -> None:
    unused_read, unused_written = iter(read), iter(written)
    inputs = [next(unused_written if flag else unused_read) for flag in _state_flags(text)]
    _run(text, sizes, inputs, halves, list(unused_written))


def _new_outputs(text: str, sizes: list[int], inputs: list[Tensor], *_: object) -> list[Tensor]:
    fields = [field for request in _requests(text, sizes) for field in Task(*request).outputs]
    return FRAMEWORK.allocate(fields, inputs[0])


def define(
    schema: str, body: Callable[..., object], fake: Callable[..., object] | None = None
) -> None:
    """An operator that is opaque to the compiler, or with no `fake` one that it looks into."""
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, body, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"lowprec::{name}", fake, lib=LIBRARY)


_HEAD = "str operations, SymInt[] sizes"
define(f"run({_HEAD}, Tensor[] inputs, SymInt[] numbers) -> Tensor[]", _run, _new_outputs)
define(
    f"run_into({_HEAD}, Tensor[] read, Tensor(a!)[] written, SymInt[] numbers) -> ()",
    _run_into,
    lambda *arguments: None,
)
