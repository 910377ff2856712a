"""What a user asks of a conversion."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from lowprec.checkpoints import names
from lowprec.checkpoints.dialects import TARGETS
from lowprec.checkpoints.dialects.target import LOADERS
from lowprec.core.arguments import check_choice, check_flag
from lowprec.formats import Format, as_format

DENSE_FORMATS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

Storage = Format | str  # A string is a dense dtype.


class Request(NamedTuple):
    format: Storage
    target: str | None = None
    activations: str | None = None
    skip: tuple[str, ...] = ()
    overrides: tuple[tuple[str, Storage], ...] = ()  # The last that matches a weight counts.
    search: bool = False
    calibrate: Path | None = None  # A file of text.
    loader: str | None = None  # The only one that the output need be right in.

    def options_since(self, earlier: "Request") -> str:
        """What to add to the command line of `earlier`, or take from it, to ask for this."""
        options = []
        for option in ("format", "target", "activations"):
            if getattr(self, option) != getattr(earlier, option):
                options += [f"--{option}", storage_name(getattr(self, option))]
        if self.loader != earlier.loader:
            options += ["--for", str(self.loader)]
        for pattern in self.skip[len(earlier.skip) :]:
            options += ["--skip", pattern]
        for pattern, format in self.overrides[len(earlier.overrides) :]:
            options += ["--override", f"{pattern}={storage_name(format)}"]
        if earlier.overrides and not self.overrides:
            return f"{shlex.join(options) or 'the same'} without --override"
        return shlex.join(options)


def storage_name(storage: Storage) -> str:
    return next((name for name, dtype in DENSE_FORMATS.items() if dtype == storage), str(storage))


def can_search(storage: Storage) -> bool:
    return isinstance(storage, Format) and not storage._scheme.is_per_tensor


def check_searchable(formats: Sequence[Storage]) -> None:
    if not any(map(can_search, formats)):
        raise ValueError(
            f"--search chooses a scale for each block or row, and {storage_name(formats[0])} has "
            "none; drop it, or use a format such as fp8-row"
        )


def check_loader(loader: str | None, target: str | None) -> None:
    if loader is None:
        return
    check_choice("loader", loader, LOADERS)
    if target and loader not in (listed := TARGETS[target].loaders):
        raise ValueError(
            f"{LOADERS[loader]} does not read the {target} target, which is for {', '.join(listed)}"
        )


def pairs_of(overrides: Mapping[str, Format | str] | None) -> Iterable[tuple[str, Format | str]]:
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides is {overrides!r}; it must be a dict of patterns and formats")
    return (overrides or {}).items()


def parse_request(
    format: Format | str,
    target: str | None,
    activations: str | None,
    skip: Iterable[str],
    overrides: Iterable[tuple[str, Format | str]],
    search: bool,
    calibrate: Path | None,
    loader: str | None = None,
) -> Request:
    check_flag("search", search)
    check_loader(loader, target)
    request = Request(
        _storage(format),
        target,
        activations,
        (skip,) if isinstance(skip, str) or not isinstance(skip, Iterable) else tuple(skip),
        tuple((pattern, _storage(format)) for pattern, format in overrides),
        search,
        calibrate,
        loader,
    )
    formats = [request.format, *dict(request.overrides).values()]
    needing_codes = {"--activations": activations == "dynamic", "--calibrate": calibrate}
    for option, is_given in needing_codes.items():
        if is_given and all(isinstance(each, str) for each in formats):
            raise ValueError(f"--format {storage_name(request.format)} is dense; drop {option}")
    if search and not calibrate:
        check_searchable(formats)
    for pattern in (*request.skip, *dict(request.overrides)):
        if not isinstance(pattern, str):
            raise TypeError(f"the pattern {pattern!r} must be a string")
        names.matches(pattern, "")
    return request


def _storage(format: Format | str) -> Storage:
    if isinstance(format, str) and format.lower() in DENSE_FORMATS:
        return DENSE_FORMATS[format.lower()]
    return as_format(format)
