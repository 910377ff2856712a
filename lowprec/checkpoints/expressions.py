"""Regular expressions that users and configs give, matched within a limit of time."""

import importlib
import math
import re
import reprlib
import time
from collections.abc import Sequence
from typing import Any

# Seconds of CPU time. All names draw on one reserve, so many slow matches run out as one does.
_RESERVE, _PER_NAME = 2.0, 0.001
_SIZE_LIMIT = 500_000  # Characters, with repeats written out.
_COUNTED = re.compile(r"(\)?)\s*\{\s*([0-9]+)")


class Expressions:
    """Patterns of the form "re:EXPRESSION" in Python's syntax, matched from the start of a name."""

    def __init__(self, patterns: Sequence[str]) -> None:
        if sum(map(_unrolled_size, patterns)) > _SIZE_LIMIT:
            raise ValueError(
                f"patterns may have {_SIZE_LIMIT:,} characters in all, with repeats written out; "
                f"shorten {reprlib.repr(max(patterns, key=_unrolled_size))}"
            )
        self._compiled = {pattern: _compile(pattern) for pattern in patterns}
        self._seconds = _RESERVE

    def first_match(self, name: str) -> str | None:
        """The first of the patterns that matches, if any does."""
        seconds, started = min(self._seconds + _PER_NAME, _RESERVE), time.thread_time()
        found = None
        for pattern, compiled in self._compiled.items():
            try:
                left = max(started + seconds - time.thread_time(), 0)
                is_match = compiled.match(name, timeout=left)
            except (TimeoutError, MemoryError):
                self._seconds = _RESERVE  # The next job starts afresh.
                raise ValueError(f"{pattern!r} takes too long to match; simplify it") from None
            if is_match:
                found = pattern
                break
        self._seconds = seconds - (time.thread_time() - started)
        return found


def _compile(pattern: str) -> Any:
    """Compile a pattern with the regex package, since `re` has no timeout."""
    regex = importlib.import_module("regex")
    try:
        re.compile(pattern[3:])  # Loaders take only this syntax.
        return regex.compile(pattern[3:], regex.VERSION0, cache_pattern=False)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


def _unrolled_size(pattern: str) -> int:
    """A bound on a pattern's size with its repeats written out, as compiling does untimed."""
    counts = [(int(count[:9]) or 1) + bool(group) for group, count in _COUNTED.findall(pattern)]
    counts += [2] * len(re.findall(r"\)\s*\+", pattern))
    return len(pattern) * math.prod(sorted(counts)[-64:])
