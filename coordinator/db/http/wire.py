"""How operations, rows and errors travel as JSON. The client and the service both use this."""

import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from coordinator import errors
from coordinator.db.operations import Call, Operation, Row
from coordinator.db.postgres.statements import as_text, given_arguments

# What JSON has no type for: its name, how it is written, and how it is read.
_TYPES: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    datetime: ("timestamptz", datetime.isoformat, datetime.fromisoformat),
    date: ("date", date.isoformat, date.fromisoformat),
    timedelta: ("interval", timedelta.total_seconds, lambda seconds: timedelta(seconds=seconds)),
    Decimal: ("numeric", str, Decimal),
    UUID: ("uuid", str, UUID),
    bytes: ("bytea", bytes.hex, bytes.fromhex),
}
_READERS = {name: read for name, _, read in _TYPES.values()}


def request_of(operation: Operation) -> tuple[str, dict[str, Any]]:
    """The path and the body that carry an operation."""
    if isinstance(operation, Call):
        given = given_arguments(operation).items()
        return f"v1/sql/functions/{operation.function}", {
            "arguments": {name: _argument(name, value) for name, value in given}
        }
    return f"v1/sql/views/{operation.view}", {
        "where": [
            {"column": column, "comparison": comparison, "value": _argument(column, value)}
            for column, comparison, value in operation.where
            if value is not None
        ],
        "order_by": list(operation.order_by),
        "limit": operation.limit,
        "offset": operation.offset,
        "columns": list(operation.columns),
        "start": [_argument("start", value) for value in operation.start],
        "max_bytes": operation.max_bytes,
    }


def _argument(name: str, value: Any) -> Any:
    """Whole numbers, and lists of them or of text, stay; the rest goes as PostgreSQL reads it."""
    text = as_text(name, value).decode()  # which also refuses what could not be stored
    if isinstance(value, list | tuple):
        return [item if item is None or type(item) is int else str(item) for item in value]
    return value if type(value) in (int, bool) else text


def pack(rows: list[Row]) -> dict[str, Any]:
    """Rows with only JSON's types in them, and the true type of each column that was changed."""
    types = {}
    for row in rows:
        for column, value in row.items():
            if known := _TYPES.get(type(value)):
                types[column], row[column] = known[0], known[1](value)
    return {"rows": rows, "types": types}


def unpack(answer: Mapping[str, Any]) -> list[Row]:
    rows: list[Row] = answer["rows"]
    for column, name in answer["types"].items():
        if read := _READERS.get(name):  # a later server may know more
            for row in rows:
                if row[column] is not None:
                    row[column] = read(row[column])
    return rows


def code_of(kind: type[errors.CoordinatorError]) -> str:
    """`UnknownResource` is `unknown-resource`."""
    return re.sub(r"(?<=.)(?=[A-Z])", "-", kind.__name__).lower()


def error_class(code: str) -> type[errors.CoordinatorError] | None:
    kind = getattr(errors, code.title().replace("-", ""), None)
    return kind if isinstance(kind, type) and issubclass(kind, errors.CoordinatorError) else None
