"""Operations as SQL text and parameters.

Every parameter travels as text of no stated type, and the server reads it as the function or
column requires. So nothing here knows a signature.
"""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any
from uuid import UUID

from coordinator.db.jsontext import Json, encode
from coordinator.db.operations import Call, Operation, Read
from coordinator.db.pages import bounded
from coordinator.errors import InvalidArgument

Statement = tuple[bytes, list[bytes]]

acting_for: ContextVar[str | None] = ContextVar("coordinator_actor", default=None)
"""Whom the view `changes` names for calls made in this context."""
hiding_payloads: ContextVar[bool] = ContextVar("coordinator_hiding_payloads", default=False)
"""In this context, views and `why` answer as they would a plain reader."""

_COMPARISONS = {"in": "= any({})", "contains": "@> {}", "= or null": "= {} is not false"} | {
    sign: sign + " {}" for sign in ("=", "<", "<=", ">", ">=", "ilike")
}


def render(schema: str, operation: Operation) -> Statement:
    if isinstance(operation, Read):
        text, parameters = _render_read(schema, operation)
    else:
        text, parameters = _render_call(schema, operation)
    if operation.max_bytes is not None:
        text = bounded(text, operation.max_bytes)
    return _without_payloads(text) if hiding_payloads.get() else text, parameters


def _without_payloads(query: bytes) -> bytes:
    # A condition that depends on no row is evaluated first, and `offset` keeps the query below it.
    return (
        b"select * from (select * from (%b) q offset 0) r where (select"
        b" pg_catalog.set_config('coordinator.payloads', 'hidden', true)) is not null" % query
    )


def _render_call(schema: str, call: Call) -> Statement:
    given = given_arguments(call)
    text = _call_text(schema, call.function, tuple(given))
    parameters = [as_text(name, value) for name, value in given.items()]
    if (actor := acting_for.get()) is not None:
        parameters.append(as_text("the actor", actor))
        # A condition that depends on no row is evaluated once, before the function.
        setting = b"pg_catalog.set_config('coordinator.actor', $%d, true)" % len(parameters)
        text += b" where (select %s) is not null" % setting
    return text, parameters


def render_with_casts(
    schema: str, call: Call, placeholder: Callable[[str], str], escape: Callable[[str], str]
) -> tuple[str, dict[str, str]]:
    """Render a call for a driver and row factory that are not ours: text in, JSON text out."""
    given = given_arguments(call)
    arguments = ", ".join(
        f"{quote(name)} => cast(cast({placeholder(name)} as text) as {_type_of(value)})"
        for name, value in given.items()
    )
    function = f"{escape(quote(schema))}.{quote(call.function)}"
    rows = f"select * from {function}({arguments})"
    return (
        f"select cast(pg_catalog.to_json(r) as text) from ({rows}) r",
        {name: as_text(name, value).decode() for name, value in given.items()},
    )


def given_arguments(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.arguments.items() if value is not None}


def quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def as_text(name: str, value: Any) -> bytes:
    if isinstance(value, str):
        text = value
    elif isinstance(value, timedelta):
        text = f"{value.total_seconds():.6f} seconds"
    elif isinstance(value, datetime):
        text = iso_time(name, value)
    elif isinstance(value, list | tuple):
        text = _array(value)
    elif isinstance(value, Mapping):
        text = encode(dict(value), name, None)
    else:
        text = str(value)
    if "\0" in text:
        raise InvalidArgument(f"{name} holds a NUL character")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{name} is not valid Unicode") from None


def iso_time(name: str, moment: datetime) -> str:
    if moment.utcoffset() is None:
        raise InvalidArgument(f"{name} needs a time zone: {moment} has none")
    return moment.isoformat()


def _array(items: Iterable[Any]) -> str:
    return "{" + ",".join(map(_element, items)) + "}"


def _element(item: Any) -> str:
    if type(item) is int:
        return str(item)
    if item is None:
        return "NULL"
    return '"' + str(item).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _type_of(value: Any) -> str:
    """The narrowest type that holds the value: the server widens it to fit the function."""
    match value:
        case Json() | Mapping():
            return "jsonb"
        case bool():
            return "boolean"
        case int():
            return "integer" if abs(value) < 2**31 else "bigint"
        case float():
            return "numeric"
        case timedelta():
            return "interval"
        case datetime():
            return "timestamptz"
        case UUID():
            return "uuid"
        case [int(), *_]:
            return "bigint[]"
        case [*_]:
            return "text[]"
    return "text"


@lru_cache(maxsize=1024)
def _call_text(schema: str, function: str, names: tuple[str, ...]) -> bytes:
    arguments = ", ".join(f"{quote(name)} => ${n}" for n, name in enumerate(names, 1))
    return f"select * from {quote(schema)}.{quote(function)}({arguments})".encode()


def _render_read(schema: str, read: Read) -> Statement:
    parameters: list[bytes] = []

    def bind(name: str, value: Any) -> str:
        parameters.append(as_text(name, value))
        return f"${len(parameters)}"

    conditions = [
        f"{quote(column)} {_COMPARISONS[comparison].format(bind(column, value))}"
        for column, comparison, value in read.where
        if value is not None
    ]
    keys = [quote(key.removeprefix("-")) for key in read.order_by]
    directions = [" desc" if key.startswith("-") else "" for key in read.order_by]
    if read.start:
        sign = "<=" if directions[0] else ">="
        values = [bind("start", value) for value in read.start]
        conditions.append(f"({', '.join(keys[: len(values)])}) {sign} ({', '.join(values)})")
        # Partitions are pruned by a plain comparison, and not by one of rows.
        conditions.append(f"{keys[0]} {sign} {values[0]}")

    text = f"select {', '.join(map(quote, read.columns)) or '*'}"
    source = quote(read.view)
    for column, comparison, value in read.where:
        if (read.view, column) == ("history", "id") and value is not None:
            ids = value if comparison == "in" else [value]
            if comparison in ("=", "in") and len(ids) <= 1000:  # the view locks every busy day
                source = f"history_of(variadic {bind(column, ids)})"
    text += f" from {quote(schema)}.{source}"
    if conditions:
        text += " where " + " and ".join(conditions)
    if keys:
        text += " order by " + ", ".join(map(str.__add__, keys, directions))
    if read.limit is not None:
        text += " limit " + bind("limit", read.limit)
    if read.offset:
        text += " offset " + bind("offset", read.offset)
    return text.encode(), parameters
