"""Rows as CSV and as JSON Lines, written as they arrive."""

import csv
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from io import TextIOWrapper
from typing import Any, TextIO, cast

from coordinator.cli.output import Row, to_json

# A spreadsheet would run a cell that starts so, as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_json_lines(rows: Iterable[Row]) -> None:
    _output().writelines(to_json(row) + "\n" for row in rows)


def write_csv(rows: Iterable[Row], types: Mapping[str, str]) -> None:
    """Times are ISO 8601, durations are seconds, and lists and objects are JSON."""
    columns = [(name, _CELLS.get(kind, _json)) for name, kind in types.items()]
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


def _text(value: str) -> str:
    return "'" + value if value.startswith(_FORMULA_STARTS) else value


def _json(value: object) -> str:
    return to_json(value, ensure_ascii=False)


_CELLS: dict[str, Callable[[Any], object]] = {
    "text": _text,
    "bigint": int,
    "integer": int,
    "boolean": {True: "true", False: "false"}.__getitem__,
    "timestamp with time zone": datetime.isoformat,
    "interval": timedelta.total_seconds,
}
