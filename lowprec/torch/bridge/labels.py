"""How results cross into an operator: their arrays, their lengths, and a label for the rest."""

import functools
from collections.abc import Sequence
from typing import Any

from lowprec.arrays.placement import Header
from lowprec.dispatch.caching import SIGNATURES, constant
from lowprec.formats import Format


@constant
def label_of(*words: Any) -> str:
    """Of any words of the operator's own, and then each header's settings."""
    return " ".join(map(str, words))


def read_label(label: str, lengths: Sequence[int]) -> tuple[list[str], list[Header]]:
    """The lengths may be symbolic."""
    words, headers = _read(label, len(lengths))
    pairs = zip(headers, lengths, strict=True)
    return words, [header.along(header.axis, length) for header, length in pairs]


@functools.lru_cache(SIGNATURES)
def _read(label: str, count: int) -> tuple[list[str], list[Header]]:
    words, headers = label.split(), []
    for _ in range(count):
        *words, name, dtype, axis, layout = words
        format = Format.parse(name)
        headers.append(Header(format, dtype, int(axis), layout, 0, format._scheme.field_names))
    return words, headers[::-1]
