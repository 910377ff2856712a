"""Telling a user what went amiss, and what to install."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def needing(job: str, packages: str) -> Iterator[None]:
    """Turn an ImportError in the block into advice on which packages a job needs."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{job} needs {error.name}; run: pip install {packages}") from None


def warn(texts: Iterable[str]) -> None:
    """Issue warnings, attributed to the caller of the public function that calls this."""
    for text in texts:
        warnings.warn(text, stacklevel=3)
