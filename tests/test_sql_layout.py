"""The kernel names no gate and no feature, and all gates have one interface."""

import json
import re

import pytest

from coordinator.db.schema.sources import BUNDLED

SQL = BUNDLED.root / "sql"
STEPS = "options|settings|check|allow|refuse|charge|settle|release|prune"
# What the kernel's own revision files also define.
GATES_TABLES = {"_host", "_tenant", "_tenant_queue", "_hold", "_claim"}
GATES_COLUMNS = {"per_host", "tenant_limit", "fair_share"}


def code(*folders):
    texts = (path.read_text() for folder in folders for path in (SQL / folder).rglob("*.sql"))
    return re.sub(r"('[^']*')|--.*", r"\1", "\n".join(texts))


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


# Words that a letter can follow without being an alias.
KEYWORDS = (
    "select|from|where|and|or|not|in|is|then|else|when|if|elsif|return|into|by|on|set|loop|for"
    "|foreach|perform|inout|out|declare|begin|distinct|returning|strict|array"
)


def letters():
    """What sql/README.md allows each letter to be."""
    rows = re.findall(r"^\| `(\w)` \|.*\|(.*)\|$", (SQL / "README.md").read_text(), re.MULTILINE)
    return {letter: re.findall(r"`(\w+)`", kinds) for letter, kinds in rows}


def bracketed(text, end):
    """The call or subquery whose closing bracket is at `end`."""
    start, depth = end, 1
    while depth:
        start -= 1
        depth += {")": 1, "(": -1}.get(text[start], 0)
    return re.search(r"\w*$", text[max(start - 63, 0) : start])[0] + text[start : end + 1]


def misused_letters(text):
    """Each variable, parameter and alias of one letter that is not what the README says."""
    allowed = letters()
    text = re.sub(r"--.*|'[^']*'", "", text)
    # A public function's arguments and columns are a promise.
    text = re.sub(r"function [a-z]\w*\(.*?\slanguage\s", "", text, flags=re.DOTALL)
    heads = re.findall(r"(?:function _\w+\(|\bdeclare\s).*?\s(?:language|begin)\s", text, re.DOTALL)
    declared = r"(?:[(,;]|\bdeclare|out)\s*\b([a-z]) (?:constant )?(\w+)"
    named = [found for head in heads for found in re.findall(declared, head)]
    named += [(letter, "integer") for letter in re.findall(r"\bfor (\w) in [^;\n]* \.\. ", text)]
    aliases = re.findall(
        rf"\b(?!(?:{KEYWORDS}|as|ordinality)\b)(\w+) (?:as )?([a-z])\b(?!\.)", text
    )
    named += [(letter, table) for table, letter in aliases if table != letter]
    wrong = [(letter, kind) for letter, kind in named if kind not in allowed.get(letter, [])]
    for found in re.finditer(r"\)\s+(?:with ordinality )?(?:as )?([a-z])\b(?!\.)", text):
        source = bracketed(text, found.start())
        if not any(kind in source for kind in allowed.get(found[1], [])):
            wrong.append((found[1], source))
    for columns in re.findall(r"ordinality \w+ \(([\w, ]+)\)", text):
        wrong += [
            (name, "column") for name in columns.split(", ") if len(name) == 1 and name != "i"
        ]
    return wrong


def test_a_letter_means_one_thing():
    assert misused_letters(code(".")) == []


@pytest.mark.parametrize(
    "text",
    [
        "function _f(r _resource, inout w _worker) language sql",
        "declare r _resource; z integer; begin ",
        "for k in 1 .. 3 loop",
        "select from _lease l where",
        "insert into _tenant as t values",
        "from (select * from _lease offset 0) w,",
        "from unnest(p_offers) with ordinality n;",
        "from unnest(p_ids) with ordinality given (id, n);",
    ],
)
def test_a_letter_in_another_sense_is_found(text):
    assert len(misused_letters(text)) == 1
