"""What a user asks of a conversion."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from lowprec.checkpoints import names
from lowprec.formats import Format, as_format

DENSE_FORMATS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

Storage = Format | str  # A string is a dense dtype.


class Request(NamedTuple):
    format: Storage
    target: str | None = None
    activations: str | None = None
    skip: tuple[str, ...] = ()
    overrides: tuple[tuple[str, Storage], ...] = ()  # The last that matches a weight counts.

    def options_since(self, earlier: "Request") -> str:
        """What to add to the command line of `earlier`, or take from it, to ask for this."""
        words = []
        for option in ("format", "target", "activations"):
            if getattr(self, option) != getattr(earlier, option):
                words += [f"--{option}", name_of(getattr(self, option))]
        for pattern in self.skip[len(earlier.skip) :]:
            words += ["--skip", pattern]
        for pattern, format in self.overrides[len(earlier.overrides) :]:
            words += ["--override", f"{pattern}={name_of(format)}"]
        if earlier.overrides and not self.overrides:
            return f"{shlex.join(words) or 'the same'} without --override"
        return shlex.join(words)


def name_of(storage: Storage) -> str:
    return next((name for name, dtype in DENSE_FORMATS.items() if dtype == storage), str(storage))


def parse_request(
    format: Format | str,
    target: str | None,
    activations: str | None,
    skip: Iterable[str],
    overrides: Iterable[tuple[str, Format | str]],
) -> Request:
    request = Request(
        _storage(format),
        target,
        activations,
        (skip,) if isinstance(skip, str) else tuple(skip),
        tuple((pattern, _storage(format)) for pattern, format in overrides),
    )
    is_dense = all(isinstance(f, str) for f in (request.format, *dict(request.overrides).values()))
    if is_dense and activations == "dynamic":
        raise ValueError(f"--format {name_of(request.format)} is dense; drop --activations")
    for pattern in (*request.skip, *dict(request.overrides)):
        if not isinstance(pattern, str):
            raise TypeError(f"the pattern {pattern!r} must be a string")
        names.matches(pattern, "")
    return request


def _storage(format: Format | str) -> Storage:
    if isinstance(format, str) and format.lower() in DENSE_FORMATS:
        return DENSE_FORMATS[format.lower()]
    return as_format(format)
