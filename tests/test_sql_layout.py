"""The kernel names no gate and no feature, and all gates have one interface."""

import json
import re

from coordinator.db.sources import BUNDLED

SQL = BUNDLED.root / "sql"
STEPS = "options|settings|check|allow|refuse|charge|settle|prune"
# What the kernel's own revision files also define.
GATES_TABLES = {"_host", "_tenant", "_tenant_queue", "_hold", "_claim"}
GATES_COLUMNS = {"per_host", "tenant_limit", "fair_share"}


def code(*folders):
    texts = (path.read_text() for folder in folders for path in (SQL / folder).rglob("*.sql"))
    return re.sub(r"--.*", "", "\n".join(texts))


def functions(text):
    """Each function's name and signature."""
    found = re.findall(r"function (\w+)(\(.*?)\s+language\s", text, re.DOTALL)
    return {name: re.sub(r"\s+", "", signature) for name, signature in found}


def theirs():
    """The functions, views, tables and options of gates and features."""
    text = code("gates", "features")
    names = set(re.findall(r"create or replace (?:function|view) (_\w+)", text))
    for path in BUNDLED.alembic.glob("versions/0001_kernel_*.sql"):
        names |= set(re.findall(r"create table (_\w+)", path.read_text()))
    for specs in re.findall(r"_options\(\) returns jsonb\s.*?'(\{.*?\})'", text, re.DOTALL):
        names |= {f"'{option}'" for option in json.loads(specs)}
    return names | GATES_TABLES | GATES_COLUMNS


def test_the_kernel_names_no_gate_and_no_feature():
    names = theirs()
    assert {"_rates_allow", "_budget", "'model'", "'depends_on'"} <= names
    kernel = code("kernel")
    named = {*re.findall(r"\w+", kernel), *re.findall(r"(?:\?|->>?) ('\w+')", kernel)} & names
    assert named == set()


def test_every_gate_has_the_documented_interface_and_is_in_its_hooks():
    readme = (SQL / "README.md").read_text()
    documented = {
        step: re.sub(r"\s+", "", signature)
        for step, signature in re.findall(rf"\| `_NAME_({STEPS})(\(.*?)` \|", readme)
    }
    hooks = code("hooks")
    gates = {path.stem for path in (SQL / "gates").iterdir()} | {"claims"}
    steps = {
        name: (match[2], signature)
        for name, signature in functions(code("gates")).items()
        if (match := re.fullmatch(rf"_(\w+)_({STEPS})", name)) and match[1] in gates
    }
    assert len(steps) > 20
    for name, (step, signature) in steps.items():
        assert signature == documented[step], name
        assert f"{name}(" in hooks, f"no hook calls {name}"


def test_every_file_is_installed_once():
    files = [f"sql/{path.relative_to(SQL)}" for path in SQL.rglob("*.sql")]
    assert sorted(f"sql/{name}" for name in (SQL / "order.txt").read_text().split()) == sorted(
        files
    )
