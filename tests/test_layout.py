"""Imports point one way. A module may import its own part of the package, and the layers below."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "coordinator"
LAYERS = [
    {"durations", "retry_after"},
    {"errors", "logs", "models"},
    {"credentials", "shelltext", "tomlfile"},
    {"db"},
    {"client", "tables"},
    {"worker"},
    {"api", "runners", "residency"},
    {"__init__"},
    {"service", "testing"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            package, _, rest = name.partition(".")
            if package == "coordinator":
                part = rest.partition(".")[0]
                yield part if part in HEIGHT else "__init__"


def test_imports_point_one_way():
    upwards = [
        f"{path.relative_to(PACKAGE)} imports {imported}"
        for path in PACKAGE.rglob("*.py")
        for own in [path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for imported in parts_imported_by(path)
        if imported != own and HEIGHT[imported] >= HEIGHT[own]
    ]
    assert upwards == []
