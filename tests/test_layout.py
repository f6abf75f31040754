"""Imports point one way. Those for types alone, and those inside functions, count too."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A folder's parts, lowest first. Each may import itself and the layers before its own.
LAYERS = {
    "coordinator": [
        "durations model_names money retry_after work_names",
        "errors logs records",
        "credentials jsoninput shelltext tomlfile",
        "db",
        "client process tables",
        "simulation worker",
        "api runners residency",
        "__init__",
        "service testing",
        "cli",
        "django",
        "__main__",
    ],
    "coordinator/worker": ["__init__", "tasks", "job", "app execution", "loop shell"],
}


def file_of(name):
    """The file that defines a dotted name: that of its longest prefix which is a module."""
    path = Path(*name.split("."))
    for candidate in (path.with_suffix(".py"), path / "__init__.py"):
        if (ROOT / candidate).is_file():
            return candidate
    return file_of(name.rpartition(".")[0])


def names_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return {
        path.relative_to(ROOT): {
            file_of(name) for name in names_imported_by(path) if name.split(".")[0] == "coordinator"
        }
        for path in (ROOT / "coordinator").rglob("*.py")
    }


def test_no_files_import_each_other_in_a_circle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_down_the_layers(imports, folder):
    height = {part: n for n, layer in enumerate(LAYERS[folder]) for part in layer.split()}
    part = {
        path: path.relative_to(folder).parts[0].removesuffix(".py")
        for path in imports
        if path.is_relative_to(folder)
    }
    upwards = [
        f"{path} imports {imported}"
        for path in part
        for imported in imports[path] & part.keys()
        if part[imported] != part[path] and height[part[imported]] >= height[part[path]]
    ]
    assert upwards == []


def test_the_guide_names_files_that_exist():
    guide = (ROOT / "docs/contributing.md").read_text()
    named = re.findall(r"`((?:[a-z0-9_]+/)+[a-z_]+\.(?:py|sql))`", guide)
    assert named
    assert [
        n for n in named if not any((ROOT / top / n).exists() for top in (".", "coordinator"))
    ] == []
