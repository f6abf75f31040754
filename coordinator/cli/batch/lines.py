"""Read a batch's lines, in bounded memory, and check all of them before any is enqueued."""

import json
import sys
from collections.abc import Iterator
from typing import IO

from coordinator.errors import CoordinatorError
from coordinator.shelltext import why_unfinished

MAX_LINE_BYTES = 100_000  # Linux passes at most 128 KiB in one argument to `sh -c`
_PAGE_LINES = 2000
_PAGE_BYTES = 1 << 20


def spool_lines(path: str, spool: IO[str]) -> None:
    """Copy the commands to `spool`, a JSON array of them on each line.

    The copy keeps a slow pipe from holding a database transaction open.
    """
    size = 0
    page = []
    for number, command in _commands(path):
        page.append({"line": number, "command": command})
        size += len(command)
        if len(page) == _PAGE_LINES or size > _PAGE_BYTES:
            print(json.dumps(page), file=spool)
            page, size = [], 0
    if page:
        print(json.dumps(page), file=spool)
    spool.seek(0)


def _commands(path: str) -> Iterator[tuple[int, str]]:
    name, source = ("standard input", sys.stdin.fileno()) if path == "-" else (path, path)
    with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != "-") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 2), ""), 1):
            # Files joined with cat have a byte order mark in the middle.
            command = line.removesuffix("\n").lstrip("\ufeff").lstrip()
            if problem := _why_invalid(line.removesuffix("\n")) or _unfinished(command):
                raise CoordinatorError(f"{name}, line {number}: {problem}; nothing was enqueued")
            if command and not command.startswith("#"):
                yield number, command


def _unfinished(command: str) -> str | None:
    """Its halves would run as two jobs, and in any order: think of `cd build &&` and `rm *`."""
    reason = why_unfinished(command)
    return reason and f"{reason}, but each line is a job of its own (write a command on one line)"


def _why_invalid(line: str) -> str | None:
    try:
        size = len(line.encode())
    except UnicodeEncodeError:
        return "not UTF-8 text (save the file as UTF-8)"
    if "\0" in line:
        return "a NUL byte (save the file as UTF-8 text, one command a line)"
    if size > MAX_LINE_BYTES:
        return f"over the limit of {MAX_LINE_BYTES:,} bytes"
    return None
