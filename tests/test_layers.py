"""Imports point one way, those inside functions too.

A lower layer reaches a higher one only through the slots of lowprec/late.py, which the package
fills as it loads.
"""

import ast
import graphlib
from pathlib import Path

import lowprec

PACKAGE = Path(lowprec.__file__).parent

# Lowest first. A part may import only from the lines above its own.
LAYERS = [
    {"core", "late", "version"},
    {"cpu", "kernels", "operations"},
    {"interop"},
    {"formats"},
    {"quantized", "state", "blocked"},
    {"pair", "shards", "options"},
    {"outs"},
    {"engine", "files"},
    {"tracing"},
    {"api"},
    {"checkpoints", "compat", "jax", "torch"},
    {"cli", "__init__"},
    {"__main__"},
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys()


def part_of(module):
    return f"{module}.__init__".split(".")[1]


def test_every_part_has_a_layer():
    assert set(map(part_of, MODULES)) == HEIGHTS.keys()


def test_imports_point_down():
    upward = [
        f"{module} imports {target}"
        for module in MODULES
        for target in imports_of(module)
        if part_of(target) != part_of(module)
        and HEIGHTS[part_of(target)] >= HEIGHTS[part_of(module)]
    ]
    assert not upward


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).prepare()
