"""Saying what to install for a job that needs more than lowprec's own dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(job: str, packages: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{job} needs {error.name}; run: pip install {packages}") from None
