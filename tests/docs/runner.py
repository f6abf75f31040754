"""Runs the examples of one Markdown page, in order, in the current folder.

`python` blocks share a namespace and may use `await`. `sql` blocks share a psql session. Shell
blocks share their variables, with each other and with Python. A comment on the line before a block
changes what is done with it:

    <!-- test: skip -->         nothing
    <!-- test: file app.py -->  it is saved under that name
    <!-- test: run -->          a `sh` or `console` block is run, which otherwise it is not
    <!-- test: check -->        as `run`, and the output shown must appear; `...` matches anything
"""

import ast
import asyncio
import functools
import inspect
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import types
from pathlib import Path
from typing import NamedTuple

BLOCK = re.compile(
    r"^(?:[ ]*<!-- test: (?P<order>[^\n]*?) -->\s*\n)?"
    r"[ ]*(?P<fence>`{3,})(?P<language>\w*)[^\n]*\n(?P<text>.*?)^[ ]*(?P=fence)[ ]*$",
    re.MULTILINE | re.DOTALL,
)
SHELLS = ("sh", "bash", "console")


class Example(NamedTuple):
    line: int
    language: str
    order: str
    text: str


def examples(page):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        order, language = block["order"] or "", block["language"]
        if order != "skip" and (order or language in ("python", "sql")):
            line = text.count("\n", 0, block.start("text")) + 1
            yield Example(line, language, order, textwrap.dedent(block["text"]))


class Session:
    def __init__(self, page):
        self.page = page
        self.module = sys.modules["example"] = types.ModuleType("example")
        self.loop = asyncio.Runner()

    def run(self, example):
        match example.language, example.order.split():
            case _, ["file", name]:
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_text(example.text)
                sys.path_importer_cache.clear()
            case "python", [] | ["run"]:
                self.python(example)
            case "sql", [] | ["run"]:
                self.sql(example)
            case language, ["run" | "check"] if language in SHELLS:
                self.shell(example)
            case _:
                self.fail(example, f"'test: {example.order}' means nothing for this block")

    def fail(self, example, why):
        raise SystemExit(f"{self.page}:{example.line}: {why}")

    def python(self, example):
        source = "\n" * (example.line - 1) + example.text  # so that tracebacks point into the page
        code = compile(source, self.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, vars(self.module))):
            self.loop.run(result)

    @functools.cached_property
    def psql(self):
        command = ["psql", "-X", "-q", "-vON_ERROR_STOP=1", os.environ["COORDINATOR_DSN"]]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def sql(self, example):
        done = "-- end of example"
        print(example.text, ";", f"\\echo '{done}'", sep="\n", file=self.psql.stdin, flush=True)
        for line in self.psql.stdout:
            if line.strip() == done:
                return
            print(line, end="")
        self.fail(example, "psql failed")

    def shell(self, example):
        script, shown = example.text, []
        if example.language == "console":
            script, shown = commands_and_output(example.text)
        # Files, since a command left in the background would hold a pipe open.
        with (
            tempfile.NamedTemporaryFile("a+") as output,
            tempfile.NamedTemporaryFile() as variables,
        ):
            bash = ["bash", "-aeo", "pipefail", "-c", f"{script}\nenv -0 > {variables.name}"]
            status = subprocess.call(bash, stdout=output, stderr=output)
            print(printed := Path(output.name).read_text(errors="replace"))
            if status:
                self.fail(example, f"the commands ended with status {status}")
            os.environb.update(each.split(b"=", 1) for each in variables.read().split(b"\0")[:-1])
        for line in shown if example.order == "check" else ():
            pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
            if not re.search(pattern, re.sub(r"[ \t]+", " ", printed)):
                self.fail(example, f"the output lacks {line!r}")


def commands_and_output(transcript):
    commands, output = [], []
    for line in transcript.splitlines():
        if line.startswith("$ ") or (commands and commands[-1].endswith("\\")):
            commands.append(line.removeprefix("$ "))
        else:
            output.append(line)
    return "\n".join(commands), output


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    session = Session(Path(sys.argv[1]))
    for example in examples(session.page):
        session.run(example)
