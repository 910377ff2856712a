"""Reading the dotted names of tensors and modules, and the patterns that users give for them."""

import fnmatch
import functools
import re
from collections.abc import Iterable

from lowprec.checkpoints.expressions import Expressions
from lowprec.checkpoints.families import JOINED, TOWER

# These two are written into configs too, where they match from the start of a name.
IN_LAYER = r"(.*\.)?[0-9]+\."
IN_TOWER = rf"([^.0-9][^.]*\.)*?({TOWER})\."

_ONE_EXPERT = re.compile(r"((?:.*\.)?experts)\.([0-9]+)\.(.+)")
_JOINED = {
    member: (joined, members[0], place)
    for joined, members in JOINED
    for place, member in enumerate(members)
}


def matches(pattern: str, name: str) -> bool:
    """Whether a pattern matches: a glob over whole dotted parts, or "re:" and an expression."""
    if not pattern.startswith("re:"):
        return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
    return any(map(_compiled(pattern).first_match, {name, name.removesuffix(".weight")}))


@functools.lru_cache(maxsize=64)
def _compiled(pattern: str) -> Expressions:
    return Expressions([pattern])


def ends_in(module: str, expression: str | None) -> re.Match[str] | None:
    """Match an expression against a name's last parts, in any letter case, as group 1."""
    return re.search(rf"(?:^|\.)({expression})$", module.lower()) if expression else None


def in_layer(module: str) -> bool:
    return re.match(IN_LAYER, module) is not None


def in_tower(module: str) -> re.Match[str] | None:
    """Match a name that lies in a vision or audio tower. Group 2 is the tower's own part."""
    return re.match(IN_TOWER, module)


def one_expert(module: str) -> tuple[str, int, str] | None:
    """Split `mlp.experts.3.up_proj` into `("mlp.experts", 3, "up_proj")`, if it is an expert."""
    match = _ONE_EXPERT.fullmatch(module)
    return (match[1], int(match[2]), match[3]) if match else None


def joined_as(module: str) -> tuple[str, str, int] | None:
    """The matrix that servers join a module into, that set's first member, and its place in it."""
    return _JOINED.get(module.rpartition(".")[2])


def with_joined(modules: Iterable[str]) -> list[str]:
    """The modules, each followed by the matrix that a server joins it into."""
    found = []
    for module in modules:
        found.append(module)
        if (joined := joined_as(module)) and not one_expert(module):
            found.append(re.sub(r"[^.]+$", joined[0], module))
    return list(dict.fromkeys(found))
