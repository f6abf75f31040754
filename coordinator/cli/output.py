"""Tables for people and JSON for programs. Users' text is never markup or a terminal escape."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import psycopg

from coordinator.durations import duration
from coordinator.logs import printable

Row = Mapping[str, Any]

_STATE_COLOURS = {
    "completed": "32",
    "failed": "31",
    "interrupted": "1;33",
    "cancelled": "35",
    "paused": "33",
    "draining": "33",
}


def say(message: str) -> None:
    """Write one line to standard error."""
    print(f"coordinator: {printable(message)}", file=sys.stderr, flush=True)


def describe_error(error: BaseException) -> str:
    if isinstance(error, psycopg.Error) and error.diag.message_primary:
        return error.diag.message_primary
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, UnicodeEncodeError):
        return f"not valid UTF-8: {shorten(error.object, 80)}"
    return " ".join(str(error).split()) or type(error).__name__


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cell(value: object) -> str:
    """A database value as people read it."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case datetime():
            return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
        case timedelta():
            return duration(value)
        case float() | Decimal():
            return f"{value:.4f}".rstrip("0").rstrip(".")
        case list():
            return ",".join(map(cell, value))
        case dict():
            return printable(to_json(value, ensure_ascii=False)) if value else ""
        case _:
            return printable(str(value))


def print_table(
    rows: Sequence[Row], columns: Sequence[str], *, empty: str = "", title: str = ""
) -> None:
    """Print one line per row, without the columns that are empty throughout.

    A column is a key, or "key:heading". Nothing is cut or wrapped, so ids and names can be copied.
    """
    from rich.cells import cell_len

    if not rows:
        if empty:
            print(printable(empty))
        return
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    lines: list[list[str]] = [[] for _ in range(len(rows) + 1)]
    for column in columns:
        key, _, heading = column.partition(":")
        texts = [(heading or key).replace("_", " ").upper(), *(cell(row[key]) for row in rows)]
        if not any(texts[1:]):
            continue
        numeric = any(type(row[key]) in (int, float, Decimal, timedelta) for row in rows)
        width = max(map(cell_len, texts))
        for line, text in zip(lines, texts, strict=True):
            padding = " " * (width - cell_len(text))
            colour = "1" if line is lines[0] else key == "state" and _STATE_COLOURS.get(text)
            shown = f"\x1b[{colour}m{text}\x1b[0m" if coloured and colour else text
            line.append(padding + shown if numeric else shown + padding)
    if title:
        print(f"\n{printable(title)}")
    for line in lines:
        print("  ".join(line).rstrip())


def print_rows(rows: Sequence[Row], columns: Sequence[str], as_json: bool, *, empty: str) -> None:
    if as_json:
        print_json_array(rows)
    else:
        print_table(rows, columns, empty=empty)


def print_dropped(name: str, as_json: bool) -> None:
    print(to_json({"dropped": name}) if as_json else f"Dropped {printable(name)}.")


def print_record(record: Row) -> None:
    """Print one line for each field that has a value."""
    fields = {printable(key.replace("_", " ")): cell(value) for key, value in record.items()}
    fields = {key: text for key, text in fields.items() if text}
    width = max(map(len, fields), default=0)
    for key, text in fields.items():
        print(f"{key:<{width}}  {text}")


def to_json(value: object, *, ensure_ascii: bool = True) -> str:
    """Times are ISO 8601 and durations are seconds."""
    return json.dumps(value, default=_jsonable, ensure_ascii=ensure_ascii)


def print_json(value: object) -> None:
    print(to_json(value))


def print_json_array(rows: Iterable[Row]) -> None:
    """Print an array with a row on each line, as the rows arrive."""
    opening = "["
    for row in rows:
        print(opening, to_json(row), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _jsonable(value: object) -> object:
    match value:
        case datetime():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case Decimal():
            return int(value) if value == value.to_integral_value() else float(value)
        case Mapping():
            return dict(value)
        case _:
            return str(value)
