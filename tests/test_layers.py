"""Imports point one way, inside functions too, and each framework's code stays in its place."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import lowprec

PACKAGE = Path(lowprec.__file__).parent

# Lowest first. A part may import only from the lines above its own.
LAYERS = [
    {"core", "registry"},
    {"kernels", "formats"},
    {"cpu"},
    {"interop"},
    {"dispatch"},
    {"arrays"},
    {"ops", "files", "migrations"},
    {"checkpoints", "compat", "fused"},
    {"jax", "torch"},
    {"cli", "__init__"},
    {"__main__"},
]
# Each is used only inside functions. The first two give the methods that stand for public ones.
UPWARD = {
    ("lowprec.formats.base", "lowprec"),
    ("lowprec.arrays.quantized", "lowprec"),
    ("lowprec.registry", "lowprec.jax.bridge"),
    ("lowprec.registry", "lowprec.torch.bridge"),
    ("lowprec.registry", "lowprec.torch.bridge.dynamo"),
    ("lowprec.registry", "lowprec.torch.calibration.calibrator"),
}
OWNERS = ("lowprec.formats", "lowprec.arrays.quantized")
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(module, own_only=True):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys() if own_only else found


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


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_framework_is_imported_only_by_its_package_and_its_adapter(framework):
    homes = (f"lowprec.{framework}", f"lowprec.interop.{framework}")
    users = [m for m in MODULES if framework in {to.split(".")[0] for to in imports_of(m, False)}]
    assert users
    assert [module for module in users if not module.startswith(homes)] == []


def test_pytorchs_private_names_are_in_one_file():
    private = re.compile(
        r"\b(torch|Tensor|nn|dist)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_\w"
    )
    users = [name for name, path in MODULES.items() if private.search(path.read_text("utf-8"))]
    assert users == ["lowprec.interop.torch.internals"]


def test_only_the_boundary_asks_whether_pytorch_is_compiling():
    askers = [name for name, path in MODULES.items() if "compiling(" in path.read_text("utf-8")]
    outside = [
        name for name in askers if not name.startswith(("lowprec.torch", "lowprec.interop.torch"))
    ]
    assert outside == ["lowprec.interop.boundary"]


def test_planning_needs_nothing_of_the_runtime():
    planning = [module for module in MODULES if module.startswith("lowprec.kernels.planning")]
    assert planning
    assert not [to for module in planning for to in imports_of(module) if ".runtime" in to]


def test_results_and_formats_are_reached_through_the_package_interface():
    """The layers share these underscored members, which are not for users, and no others."""
    interface = {"_scheme", "_family", "_header", "_arrays", "_wrap", "_field"}
    interface |= {"_placed", "_placement", "_is_writable", "_views", "_column_format"}
    owners = [path for name, path in MODULES.items() if name.startswith(OWNERS)]

    def underscored(path, of_self):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        found = [n.attr for n in attributes if (ast.unparse(n.value) in ("self", "cls")) == of_self]
        return {name for name in found if name.startswith("_") and not name.startswith("__")}

    members = {name for path in owners for name in underscored(path, True)} - {"_replace"}
    others = set(MODULES.values()) - set(owners)
    assert {name for path in others for name in underscored(path, False)} & members <= interface
