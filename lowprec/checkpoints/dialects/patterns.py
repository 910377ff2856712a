"""Regular expressions that pick out modules under the names that any loader gives them.

Loaders add, drop and reorder the wrappers at the start of a name, and rename some parts inside a
layer. So each expression says as little as it can, and still sets its modules apart on disk.
"""

import functools
import re
from collections.abc import Iterable, Iterator

from lowprec.checkpoints import families, names

_ANY = r"(.*\.)?"
_WRAPPERS = {"model", "language_model", "text_model", "vision_model", "transformer", "thinker"}


def covering(modules: Iterable[str], others: Iterable[str], given: Iterable[str] = ()) -> list[str]:
    """Extend `given` until the expressions match all of `modules` and none of `others`."""
    rivals = names.with_joined(_without_repeats(others))
    found = [re.compile(expression) for expression in given]

    @functools.cache
    def suits(candidate: str) -> bool:
        return not any(map(re.compile(candidate).match, rivals))

    for module in _without_repeats(modules):
        if not any(expression.match(module) for expression in found):
            exact = f"{re.escape(module)}$"
            found.append(re.compile(next(filter(suits, _candidates(module)), exact)))
    return [expression.pattern for expression in found]


def outside_the_layers(quantized: Iterable[str]) -> str:
    """Matches what no numbered layer holds, but for the quantized modules.

    A tied head has no tensor, and a loader may add a head of its own, so neither can be named.
    """
    outside = (module for module in quantized if not names.in_layer(module))
    spared = set(map(_leaf, names.with_joined(outside)))
    exceptions = f"(?!{_ANY}({'|'.join(sorted(spared))})$)" if spared else ""
    return f"(?!{names.IN_LAYER}){exceptions}.+$"


def _without_repeats(modules: Iterable[str]) -> list[str]:
    """The modules, with a layer's first expert standing for all, since they are alike."""
    return [each for each in modules if not (expert := names.one_expert(each)) or not expert[1]]


def _leaf(module: str) -> str:
    """The last part of a name that is not a number, and whatever follows it."""
    match = re.search(r"[^.]*[^.0-9][^.]*(\.[0-9]+)*$", module)
    return re.escape(match[0] if match else module)


def _candidates(module: str) -> Iterator[str]:
    """Expressions that match a module, the most general first."""
    tower = names.in_tower(module)
    if tower:
        yield f"{names.IN_TOWER}.+$"
    expert = names.one_expert(module)
    if expert:
        module, end = expert[0], r"experts(\..+)?"
    elif names.ends_in(module, families.ROUTER):
        end = f"({families.ROUTER})"
    else:
        end = _leaf(module)
    bodies = [end]
    scope = module.split(".")[:-1]
    if layer := re.search(r"(?:[^.]+\.)?(?<![^.])[0-9]+\.", module):
        start, scope = re.escape(layer[0]), module[: layer.start()].split(".")
        rest = re.escape(module[layer.end() :]) + (r"(\..+)?" if expert else "")
        bodies += [f"{start}.+"] * (not expert) + [start + _ANY + end, start + rest]
    guards = _guards(scope, is_tower=bool(tower))
    for body in bodies:
        yield from (f"{guard}{_ANY}{body}$" for guard in guards)


def _guards(scope: list[str], is_tower: bool) -> list[str]:
    """Conditions on what holds a module's stack of layers, such as an encoder or a tower."""
    side = f"(?={names.IN_TOWER})" if is_tower else f"(?!{names.IN_TOWER})"
    own = [part for part in scope if part and part not in _WRAPPERS]
    within = [rf"(?={_ANY}{re.escape(part)}\.)" for part in reversed(own)]
    return ["", side, *within, *(side + each for each in within)]
