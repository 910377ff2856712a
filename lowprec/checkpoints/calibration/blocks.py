"""Running a model one block at a time, with every batch through a block before any enters the next.

What passes between blocks differs from model to model, so only its own `forward` can supply it.
Each batch therefore gets a thread, which runs `forward` and waits wherever that calls a block. The
caller's thread does the block's work, and only one thread runs at a time.
"""

import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch


def layers_of(module: Any, prefix: str = "") -> Iterator[str]:
    """The names of the members of its outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield prefix + name
        else:
            yield from layers_of(child, f"{prefix}{name}.")


def block_of(name: str, blocks: Container[str]) -> str | None:
    parts = name.split(".")
    prefixes = (".".join(parts[:count]) for count in range(1, len(parts)))
    return next((prefix for prefix in prefixes if prefix in blocks), None)


class _Call(NamedTuple):
    block: str
    work: Callable[[], Any]


class _Abandoned(BaseException):
    """Unwinds a `forward` that is not to be finished, past any `except Exception` in it."""


class _Pass(threading.Thread):
    """One batch's way through the model."""

    def __init__(self, forward: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._forward = forward
        self._calls: SimpleQueue[_Call | Exception | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self.waiting: _Call | None = None

    def run(self) -> None:
        try:
            with torch.no_grad():
                self._forward()
        except Exception as error:
            self._calls.put(error)
        except _Abandoned:
            pass
        finally:
            self._calls.put(None)

    def hand_over(self, call: _Call) -> Any:
        self._calls.put(call)
        if (result := self._results.get()) is _Abandoned:
            raise _Abandoned
        return result

    def wait(self) -> None:
        if isinstance(call := self._calls.get(), Exception):
            raise call
        self.waiting = call

    def advance(self) -> None:
        assert self.waiting is not None
        with torch.no_grad():
            self._results.put(self.waiting.work())
        self.wait()

    def abandon(self) -> None:
        self._results.put(_Abandoned)
        self.join()


class Lockstep:
    def __init__(self, passes: list[_Pass]) -> None:
        self._passes = passes

    @property
    def next_block(self) -> str | None:
        """None once every `forward` has returned."""
        return next((each.waiting.block for each in self._passes if each.waiting), None)

    def run_next_block(self) -> None:
        block = self.next_block
        for each in self._passes:
            if each.waiting and each.waiting.block == block:
                each.advance()


@contextmanager
def in_lockstep(
    model: Any, blocks: Iterable[str], forwards: Iterable[Callable[[], Any]]
) -> Iterator[Lockstep]:
    """Make each call of the model, as far as the first of the named blocks."""
    with ExitStack() as undo:
        for name in blocks:
            undo.enter_context(_handing_over(name, model.get_submodule(name)))
        passes = [*map(_Pass, forwards)]
        for each in passes:
            each.start()
            undo.callback(each.abandon)
            each.wait()
        yield Lockstep(passes)


@contextmanager
def _handing_over(name: str, block: Any) -> Iterator[None]:
    original, was_patched = block.forward, "forward" in vars(block)

    def forward(*arguments: Any, **keywords: Any) -> Any:
        work, thread = partial(original, *arguments, **keywords), threading.current_thread()
        return thread.hand_over(_Call(name, work)) if isinstance(thread, _Pass) else work()

    block.forward = forward
    try:
        yield
    finally:
        if was_patched:
            block.forward = original
        else:
            del block.forward
