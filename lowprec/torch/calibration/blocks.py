"""Running a model one block at a time, with every batch through a block before any enters the next.

What passes between blocks differs from model to model, so only its own `forward` can supply it.
Each batch therefore gets a thread, which runs `forward` and waits wherever that calls a block. Only
one thread runs at a time, and the caller's does all the arithmetic: any other that did would get a
pool of CPU threads and a GPU workspace of its own.
"""

import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import nn

from lowprec.interop.torch.internals import is_func_transforming
from lowprec.torch.calibration.precision import full_precision


def layers_of(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of the members of its outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + name
        else:
            yield from layers_of(child, f"{prefix}{name}.")


def block_of(name: str, blocks: Container[str]) -> str | None:
    """The outermost of the blocks that holds the named parameter or module."""
    parts = name.split(".")
    prefixes = (".".join(parts[:count]) for count in range(1, len(parts)))
    return next((prefix for prefix in prefixes if prefix in blocks), None)


class _Call(NamedTuple):
    block: str | None  # None for one of PyTorch's functions, between blocks.
    work: Callable[[], Any]


class _Abandoned(BaseException):
    """Unwinds a `forward` that is not to be finished, past any `except Exception` in it."""


def _hand_over(
    block: str | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a function, in the calibrating thread if this one is a batch's."""
    work, thread = partial(function, *args, **kwargs), threading.current_thread()
    return thread.wait_for(_Call(block, work)) if isinstance(thread, _BatchThread) else work()


class _HandingOver(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A property computes nothing, and the state of `vmap` belongs to its thread.
        if getattr(function, "__name__", "") == "__get__" or is_func_transforming():
            return function(*args, **(kwargs or {}))
        return _hand_over(None, function, *args, **(kwargs or {}))


class _BatchThread(threading.Thread):
    """Runs `forward` for one batch, and leaves each call in it to whoever calls `advance`."""

    def __init__(self, forward: Callable[[], Any], around: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._forward, self._around = forward, around
        self._calls: SimpleQueue[_Call | Exception | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self.waiting: _Call | None = None

    def run(self) -> None:
        try:
            with torch.no_grad(), _HandingOver():
                self._forward()
        except Exception as error:
            self._calls.put(error)
        except _Abandoned:
            pass
        finally:
            self._calls.put(None)

    def wait_for(self, call: _Call) -> object:
        self._calls.put(call)
        result, error = self._results.get()
        if isinstance(error, _Abandoned):
            self._results.put((None, error))  # For whatever is called as `forward` unwinds.
        if error:
            raise error
        return result

    def advance(self) -> None:
        """Run the block that it waits at, if any, and on to the next."""
        with torch.no_grad(), self._around():
            call = self.waiting or self._calls.get()
            while isinstance(call, _Call) and (call is self.waiting or call.block is None):
                try:
                    self._results.put((call.work(), None))
                except Exception as error:  # `forward` may catch it.
                    self._results.put((None, error))
                call = self._calls.get()
        if isinstance(call, Exception):
            raise call
        self.waiting = call

    def abandon(self) -> None:
        self._results.put((None, _Abandoned()))
        self.join()


class Lockstep(NamedTuple):
    """Calls of a model, each paused in front of a block."""

    threads: list[_BatchThread]
    blocks: list[str]  # In the model's order.

    @property
    def next_block(self) -> str | None:
        """The earliest block that a batch waits at; None once every `forward` has returned."""
        awaited = {each.waiting.block for each in self.threads if each.waiting}
        return min(filter(None, awaited), key=self.blocks.index, default=None)

    def run_next_block(self) -> int:
        """Run it for the batches that wait there, and return their count."""
        block = self.next_block
        ready = [each for each in self.threads if each.waiting and each.waiting.block == block]
        for each in ready:
            each.advance()
        return len(ready)


@contextmanager
def in_lockstep(
    model: nn.Module,
    blocks: Container[str],
    forwards: Iterable[Callable[[], Any]],
    around: Callable[[int], AbstractContextManager[Any]] = nullcontext,
) -> Iterator[Lockstep]:
    """Make each call of the model, in full precision, as far as the first of the named blocks.

    `around` is given a batch's number, and entered, for each stretch that the batch runs.
    """
    modules = model.named_modules(remove_duplicate=False)
    named = {name: module for name, module in modules if name in blocks}
    with full_precision(), ExitStack() as undo:
        for name, module in named.items():
            if "forward" in vars(module):
                undo.callback(setattr, module, "forward", module.forward)
            else:
                undo.callback(delattr, module, "forward")
            module.forward = partial(_hand_over, name, module.forward)
        threads = [_BatchThread(forward, partial(around, n)) for n, forward in enumerate(forwards)]
        for each in threads:
            each.start()
            undo.callback(each.abandon)
            each.advance()
        yield Lockstep(threads, [*named])
