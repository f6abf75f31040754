"""Rows as CSV and as JSON Lines, written as they arrive."""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from io import TextIOWrapper
from typing import Any, TextIO, cast

from coordinator.cli.output import Row, to_json
from coordinator.logs import printable

# Where a spreadsheet would start a formula. One that splits on ; or a tab does not see our quotes,
# so to it a cell also starts after each of those, and after a line break.
_SIGN = "[-=+@\uff0d\uff1d\uff0b\uff20]"  # and their full-width forms
_FORMULA = re.compile(rf'^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=(?:[^\S\t\r\n]|")*+{_SIGN})')
_FORMULA_IN_JSON = re.compile(rf'((?:^"|;)[^\S\t\r\n]*+)({_SIGN})')


def write_json_lines(rows: Iterable[Row]) -> None:
    _output().writelines(to_json(row) + "\n" for row in rows)


def write_csv(rows: Iterable[Row], types: Mapping[str, str]) -> None:
    """Times are ISO 8601, durations are seconds, and lists and objects are JSON."""
    columns = [(name, _CELLS.get(kind, _json)) for name, kind in types.items()]
    if sys.stdout.isatty():
        columns = [(name, _for_terminal(cell)) for name, cell in columns]
    writer = csv.writer(_output())
    writer.writerow(types)
    writer.writerows(
        [None if (value := row[name]) is None else cell(value) for name, cell in columns]
        for row in rows
    )


def _output() -> TextIO:
    """Standard output in UTF-8 and in blocks, whatever the locale and Python's own buffering."""
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8", write_through=False)
    return sys.stdout


def _for_terminal(cell: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda value: printable(str(cell(value)))


def _text(value: str) -> str:
    return _FORMULA.sub("'", value)


def _json(value: object) -> str:
    """An escape keeps the value as it is for whoever parses the cell."""
    text = to_json(value, ensure_ascii=False)
    return _FORMULA_IN_JSON.sub(lambda found: f"{found[1]}\\u{ord(found[2]):04x}", text)


_CELLS: dict[str, Callable[[Any], object]] = {
    "text": _text,
    "bigint": int,
    "integer": int,
    "numeric": "{:f}".format,
    "uuid": str,
    "boolean": {True: "true", False: "false"}.__getitem__,
    "timestamp with time zone": datetime.isoformat,
    "interval": timedelta.total_seconds,
}
