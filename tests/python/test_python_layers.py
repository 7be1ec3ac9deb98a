"""No import in the Python package runs upwards or in a circle, even from inside a function."""

import ast
import graphlib
import shutil
from importlib.util import resolve_name

import pytest

from support import PROJECT

PACKAGE = PROJECT / "python/millpond"
# From the bottom. Each folder or file may import itself and those of earlier lines.
LAYERS = [
    ["_native", "errors"],
    ["base"],
    ["interop"],
    ["streams"],
    ["arrays", "memory"],
    ["sharing"],
    ["libraries"],
    ["startup"],
    ["torch", "cuda_core", "rmm", "dask", "ray", "memory_saver"],
    ["__init__"],
    ["traces"],
    ["cli"],
    ["__main__", "bootstrap"],
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}
SHARED_BY_LIBRARIES = "millpond.libraries.cuda_bindings"


def imports_of(package):
    """Each module, and the package's modules that it imports."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for file in package.rglob("*.py*")
        if file.suffix in (".py", ".pyi")
    }

    def module_of(name):
        return name if name in files or f"{name}.__init__" not in files else f"{name}.__init__"

    def imported(node, parent):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), parent)
            for alias in node.names:
                member = f"{source}.{alias.name}"
                yield member if module_of(member) in files else source

    return {
        module: {
            module_of(name)
            for node in ast.walk(ast.parse(file.read_text()))
            for name in imported(node, module.rpartition(".")[0])
            if name.split(".")[0] == "millpond"
        }
        for module, file in files.items()
    }


def fault_of(module, target):
    ours, theirs = module.split(".")[1:], target.split(".")[1:]
    if ours[0] != theirs[0]:
        return "is not below it" if HEIGHTS[theirs[0]] >= HEIGHTS[ours[0]] else None
    if ours[0] == "libraries" and ours[1] != theirs[1] and target != SHARED_BY_LIBRARIES:
        return "is not of its library"
    return None


def faults(package):
    graph = imports_of(package)
    found = [
        f"{module} imports {target}, which {fault}"
        for module, targets in graph.items()
        for target in targets
        if (fault := fault_of(module, target) if target in graph else "is not a file")
    ]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        found.append(f"a cycle: {error.args[1]}")
    return found


def test_every_part_has_a_layer():
    assert {module.split(".")[1] for module in imports_of(PACKAGE)} == set(HEIGHTS)


def test_no_import_runs_upwards_or_in_a_circle():
    assert faults(PACKAGE) == []


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("base/sizes.py", "from ..traces import events", "is not below it"),
        ("streams/current.py", "def late(): import millpond.libraries.jax", "is not below it"),
        ("memory/controls.py", "from ..arrays.array import Array", "is not below it"),
        ("sharing.py", "from . import install", "is not below it"),
        ("arrays/array.py", "def late(): from .exchange import asarray", "a cycle"),
        ("libraries/jax.py", "from .cupy import patches", "is not of its library"),
        ("cli/run.py", "from ..ordering import sleep", "is not a file"),
    ],
)
def test_a_wrong_import_is_found(tmp_path, file, line, fault):
    copy = shutil.copytree(PACKAGE, tmp_path / "millpond")
    (copy / file).write_text(f"{(copy / file).read_text()}\n{line}\n")
    assert any(fault in found for found in faults(copy))
