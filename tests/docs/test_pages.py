"""Every example in the README and the manual runs. runner.py says how."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs import runner

ROOT = Path(__file__).parents[2]
QUICK = {"README", "concepts", "python", "sql"}
PAGES = [
    pytest.param(page, id=page.stem, marks=[] if page.stem in QUICK else [pytest.mark.slow])
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if any(runner.examples(page))
]


@pytest.fixture
def run_page(dsn, tmp_path):
    """Returns the exit status and all output. Whatever the page left running is killed."""

    def run_page(page):
        (tmp_path / "examples").symlink_to(ROOT / "examples")
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with (tmp_path / ".output").open("a") as output:
            process = subprocess.Popen(
                [sys.executable, runner.__file__, page],
                cwd=tmp_path,
                env=os.environ | {"COORDINATOR_DSN": dsn, "PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            process.wait(100)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(printed := (tmp_path / ".output").read_text(errors="replace"))
        return process.returncode, printed

    return run_page


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, run_page):
    status, _ = run_page(page)
    assert status == 0, "see the captured output"


@pytest.mark.parametrize(
    "example",
    [
        "```python\n1 / 0\n```",
        "```sql\nselect 1 / 0\n```",
        "<!-- test: run -->\n```sh\nfalse | true\ntrue\n```",
        "<!-- test: check -->\n```console\n$ echo one\ntwo\n```",
        "<!-- test: runn -->\n```sh\ntrue\n```",
    ],
    ids=["python", "sql", "shell", "output", "misspelt"],
)
def test_a_broken_example_fails_and_is_located(example, run_page, tmp_path):
    (tmp_path / "page.md").write_text(f"# Title\n\n{example}\n")
    status, printed = run_page("page.md")
    assert status == 1
    assert any(place in printed for place in ('page.md", line 4', "page.md:4", "page.md:5"))
