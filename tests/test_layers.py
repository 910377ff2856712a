"""Imports point one way, those inside functions too, apart from the three in UPWARD."""

import ast
import graphlib
from pathlib import Path

import lowprec

PACKAGE = Path(lowprec.__file__).parent

# Lowest first. A part may import only from the lines above its own.
LAYERS = [
    {"core", "operations", "version"},
    {"cpu", "kernels", "formats"},
    {"interop"},
    {"dispatch"},
    {"results"},
    {"quantized", "state", "blocked"},
    {"pair", "shards"},
    {"engine", "files"},
    {"products", "feedback", "recipes", "dtensors"},
    {"api"},
    {"checkpoints", "compat", "fused", "jax"},
    {"torch"},
    {"cli", "__init__"},
    {"__main__"},
]
# Each is used only inside functions. The first two give the methods that stand for public ones.
UPWARD = {
    ("lowprec.formats.base", "lowprec"),
    ("lowprec.arrays.quantized", "lowprec"),
    ("lowprec.interop.jax", "lowprec.jax"),  # Results become pytrees with the first JAX array.
}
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
    upward = {
        (module, target)
        for module in MODULES
        for target in imports_of(module)
        if part_of(target) != part_of(module)
        and HEIGHTS[part_of(target)] >= HEIGHTS[part_of(module)]
    }
    assert upward == UPWARD


def test_no_other_modules_import_each_other():
    graph = {m: {to for to in imports_of(m) if (m, to) not in UPWARD} for m in MODULES}
    graphlib.TopologicalSorter(graph).prepare()


def test_planning_needs_nothing_of_the_runtime():
    planning = [module for module in MODULES if module.startswith("lowprec.kernels.planning")]
    assert planning
    assert not [to for module in planning for to in imports_of(module) if ".runtime" in to]


def test_results_and_formats_are_reached_through_the_package_interface():
    """The underscored members that docs/architecture.md lists, and no others."""
    interface = {"_scheme", "_family", "_header", "_arrays", "_wrap", "_field"}
    interface |= {"_placed", "_placement", "_is_writable"}
    owners = [path for name, path in MODULES.items() if part_of(name) in ("formats", "quantized")]

    def underscored(path, of_self):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        found = [n.attr for n in attributes if (ast.unparse(n.value) in ("self", "cls")) == of_self]
        return {name for name in found if name.startswith("_") and not name.startswith("__")}

    members = {name for path in owners for name in underscored(path, True)} - {"_replace"}
    others = set(MODULES.values()) - set(owners)
    assert {name for path in others for name in underscored(path, False)} & members <= interface
