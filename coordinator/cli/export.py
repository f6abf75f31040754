"""Rows as CSV and as JSON Lines, written as they arrive."""

import csv
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any

from coordinator.cli.output import Row, to_json

# A spreadsheet would run a cell that starts so, as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_json_lines(rows: Iterable[Row]) -> None:
    sys.stdout.writelines(to_json(row) + "\n" for row in rows)


def write_csv(rows: Iterable[Row], columns: Sequence[str]) -> None:
    """Times are ISO 8601, durations are seconds, and lists and objects are JSON."""
    writer = csv.writer(sys.stdout)
    writer.writerow(columns)
    for row in rows:
        cells = map(row.__getitem__, columns)
        writer.writerow([cell if cell is None else _cell(cell) for cell in cells])


def _cell(value: Any) -> Any:
    match value:
        case str():
            return "'" + value if value.startswith(_FORMULA_STARTS) else value
        case bool():
            return "true" if value else "false"
        case datetime():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case dict() | list():
            return to_json(value, ensure_ascii=False)
    return value
