"""Saying which modules of a compressed-tensors checkpoint are in which format.

The commonest format targets the class `Linear`, which holds however vLLM fuses and names its
modules. `ignore` then takes out all that is dense or was never seen, and the other formats get
regular expressions, which every loader puts before a class.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from lowprec.checkpoints import names
from lowprec.checkpoints.dialects import patterns
from lowprec.checkpoints.dialects.target import Contents


class _Group(NamedTuple):
    scheme: dict[str, Any]
    for_experts: bool
    modules: list[str]


def settings(contents: Contents, scheme_of: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    groups = _groups(contents, scheme_of)
    # transformers gives all experts the first group that has "experts" in an expression.
    described = [
        {"targets": _targets(group, groups, contents), **group.scheme}
        for group in sorted(groups, key=lambda group: not group.for_experts)
    ]
    formats = {group.scheme["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": [*contents.dense_modules(), *(f"re:{e}" for e in contents.dense_expressions())],
        "config_groups": {f"group_{place}": group for place, group in enumerate(described)},
    }


def _groups(contents: Contents, scheme_of: Callable[[Any], dict[str, Any]]) -> list[_Group]:
    schemes = [*map(scheme_of, contents.quantized)]
    is_uniform = schemes.count(schemes[0]) == len(schemes)
    groups: dict[tuple[int, bool], _Group] = {}
    for scheme, (target, weights) in zip(schemes, contents.quantized.items(), strict=True):
        key = schemes.index(scheme), target.for_experts and not is_uniform
        group = groups.setdefault(key, _Group(scheme, target.for_experts, []))
        group.modules.extend(weight.module for weight in weights)
    return list(groups.values())


def _targets(group: _Group, groups: list[_Group], contents: Contents) -> list[str]:
    classes, modules = [], group.modules
    if group is groups[0] and not group.for_experts:
        # vLLM's output head is not of that class.
        asked = (module for module in modules if f"{module}.weight" in contents.asked)
        classes, modules = ["Linear"], [module for module in asked if not names.in_layer(module)]
    others = [module for other in groups if other is not group for module in other.modules]
    # A shared expert's group must not pass for that of the routed ones.
    spelling = "experts" if group.for_experts else "expert[s]"
    # Older versions of vLLM try a joined module's class before the names of its members.
    expressions = patterns.covering(names.with_joined(modules), others)
    return [*classes, *(f"re:{each.replace('experts', spelling)}" for each in expressions)]
