"""Working things out once: in a cache for eager calls, and while tracing for compiled ones.

Only plain values may go into and come out of what `torch.compile` takes as a constant: it neither
guards on other objects nor calls their methods. So a format crosses as its name, and an operation
as its text.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from lowprec import formats
from lowprec.core.operations import Operation
from lowprec.formats import Format
from lowprec.formats.base import FAMILIES
from lowprec.interop import is_compiling

T = TypeVar("T")
SIGNATURES = 4096  # Beyond these, the least recently used is prepared again when it comes back.


def prepared(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of a framework and sizes, unless tracing may have made those symbolic."""
    remembered = functools.lru_cache(SIGNATURES)(function)

    def call(*arguments: Any) -> T:
        return (function if arguments[0].is_traced else remembered)(*arguments)

    return call


def constant(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of formats and plain values, which `torch.compile` then does not follow."""
    remembered = functools.lru_cache(SIGNATURES)(function)

    def while_tracing(*arguments: Any) -> Any:
        result = remembered(*arguments)
        return str(result) if isinstance(result, Operation) else result

    # All that torch.compiler.assume_constant_result does, without importing PyTorch.
    while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def call(*arguments: Any) -> T:
        if not is_compiling():
            return remembered(*arguments)
        import lowprec.torch.bridge.dynamo as dynamo

        plain = [name_of(each) if isinstance(each, Format) else each for each in arguments]
        return while_tracing(*dynamo.fixed(tuple(plain)))

    return call


def name_of(format: Format) -> str:
    """`str`, in a form that `torch.compile` can follow."""
    return _spell(format._family, *_arguments(format))


def format_of(format: Format | str) -> Format:
    """`as_format`, likewise."""
    if not (is_compiling() and isinstance(format, str)):
        return formats.as_format(format)
    kind, arguments = _declaration(format)
    return getattr(formats, kind)(*arguments)


def _arguments(format: Format) -> tuple[Any, ...]:
    names: tuple[str, ...] = format.__match_args__
    return tuple([getattr(format, name) for name in names])


@constant
def _spell(family: str, *arguments: Any) -> str:
    return str(FAMILIES[family](*arguments))


@constant
def _declaration(name: str) -> tuple[Any, ...]:
    """A format's class name, and its arguments."""
    format = Format.parse(name)
    return type(format).__name__, _arguments(format)
