"""Telling a user what went amiss, and what to install."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def needing(job: str, packages: str) -> Iterator[None]:
    """Around the imports of a job that needs more than lowprec's own dependencies."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{job} needs {error.name}; run: pip install {packages}") from None


def warn(texts: Iterable[str]) -> None:
    """On behalf of the public function that calls this."""
    for text in texts:
        warnings.warn(text, stacklevel=3)
