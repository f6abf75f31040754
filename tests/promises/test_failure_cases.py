import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.slow
def test_every_failure_case_names_tests_that_exist():
    rows = re.findall(
        r"^\| (\d+) \|.*\|(.*)\|$", (TESTS / "failure-cases.md").read_text(), re.MULTILINE
    )
    assert [int(number) for number, _ in rows] == list(range(1, 25))
    named, file = set(), None
    for number, tests in rows:
        found = re.findall(r"`([\w/.]*)::(\w+)`", tests)
        assert found, number
        for given, name in found:
            file = given or file
            named.add(f"tests/{file}::{name}")
    files = sorted({name.partition("::")[0] for name in named})
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "", *files]
    printed = subprocess.check_output(command, cwd=TESTS.parent, text=True)
    assert named - {line.partition("[")[0] for line in printed.splitlines()} == set()
