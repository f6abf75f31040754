"""Users' text in an export stays text, in a spreadsheet and in a terminal."""

import csv
import io
import json
import os
import pty

import pytest

from coordinator import Coordinator

FORMULAS = [
    *("=1+1", " @a", "a;=1+1;", 'a;"=1+1";', "a; -1", "a\t+1", "a\n=1+1", "a\r\n@b", "a,=1+1"),
    "a;\uff1d1",
]


def export(cli, dsn, texts):
    with Coordinator(dsn) as co:
        for text in texts:
            with co.acquire("default", agent=text, metadata={text: text}) as lease:
                lease.release("failed", error=text, result=text)
    return cli("history", "--csv").stdout


def test_no_cell_is_a_formula_whichever_separator_splits_the_file(cli, dsn):
    text = export(cli, dsn, FORMULAS)
    for separator in ",;\t":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        cells = [cell.lstrip(' "') for row in rows for cell in row]
        assert [cell for cell in cells if cell.startswith(tuple("=+-@\uff1d"))] == []
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [json.loads(row["metadata"]) for row in rows] == [{each: each} for each in FORMULAS]
    assert [row["agent"].replace("'", "") for row in rows] == FORMULAS


def test_other_text_is_exported_as_it_is(cli, dsn):
    texts = ["a; b", "x = 1, -2", 'a\n"b"', "é-1"]
    rows = csv.DictReader(io.StringIO(export(cli, dsn, texts), newline=""))
    assert [row["agent"] for row in rows] == texts


@pytest.mark.slow
def test_a_terminal_is_shown_control_characters_spelled_out(cli, dsn):
    export(cli, dsn, ["\x1b]0;title\x07\x9b"])
    terminal, tty = pty.openpty()
    cli("history", "--csv", stdout=tty)
    screen = b""
    while screen.count(b"\n") < 2:
        screen += os.read(terminal, 4096)
    os.close(terminal)
    os.close(tty)
    assert rb"\x1b]0;title\x07\x9b" in screen
    assert b"\x1b" not in screen
