"""Runs an operation on the psycopg connection beneath one of Django's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import set_json_loads

from coordinator.db.jsontext import decode
from coordinator.db.operations import Operation, Row
from coordinator.db.postgres.statements import render


def run_on(raw: psycopg.Connection[Any], schema: str, operation: Operation) -> list[Row]:
    """A refusal leaves the open transaction whole: Django would not know that it is aborted."""
    text, parameters = render(schema, operation)
    with psycopg.RawCursor(raw, row_factory=dict_row) as cursor:
        set_json_loads(decode, cursor)
        with contextlib.nullcontext() if raw.autocommit else savepoint(raw):
            values = [each.decode() for each in parameters]
            return cursor.execute(text, values, binary=True, prepare=False).fetchall()


@contextlib.contextmanager
def savepoint(raw: psycopg.Connection[Any]) -> Iterator[None]:
    """Not `raw.transaction()`, which would commit an `atomic` that has had no statement yet."""
    raw.execute("savepoint coordinator_call", prepare=False)
    try:
        yield
    except BaseException:
        with contextlib.suppress(psycopg.Error):  # the connection is gone, as the first error says
            raw.execute("rollback to coordinator_call; release coordinator_call", prepare=False)
        raise
    raw.execute("release coordinator_call", prepare=False)
