"""The larger model of the training part, under each FP8 recipe."""

from collections.abc import Callable, Iterator
from typing import Any

from parts.training import recipe_rows


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    return recipe_rows(wanted)
