"""Make a call inside the caller's own psycopg, SQLAlchemy or Django transaction."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from coordinator.db.operations import Call, Row
from coordinator.db.postgres import failures
from coordinator.db.postgres.statements import render_with_casts
from coordinator.errors import CoordinatorError, InvalidArgument


def run(schema: str, call: Call) -> list[Row]:
    conn = _connection_of(call.conn)
    with our_errors(schema):
        if _is_async(conn):
            raise InvalidArgument("conn is asynchronous: use AsyncCoordinator, or aenqueue")
        if _is_sqlalchemy(conn):
            return _rows(conn.execute(*_for_sqlalchemy(schema, call)))
        if isinstance(conn, psycopg.Connection):
            cursor: Any = psycopg.Cursor(conn, row_factory=tuple_row)
        elif hasattr(conn, "cursor"):
            cursor = conn.cursor()
        else:
            raise _not_a_connection(conn)
        with cursor:
            cursor.execute(*_for_dbapi(schema, call))
            return _rows(cursor.fetchall())


async def arun(schema: str, call: Call) -> list[Row]:
    conn = _connection_of(call.conn)
    with our_errors(schema):
        if isinstance(conn, psycopg.AsyncConnection):
            async with psycopg.AsyncCursor(conn, row_factory=tuple_row) as cursor:
                await cursor.execute(*_for_dbapi(schema, call))
                return _rows(await cursor.fetchall())
        if _is_async(conn):
            return _rows(await conn.execute(*_for_sqlalchemy(schema, call)))
        if _is_sqlalchemy(conn) or hasattr(conn, "cursor"):
            raise InvalidArgument("conn is not asynchronous: use Coordinator, or enqueue")
        raise _not_a_connection(conn)


def _connection_of(conn: Any) -> Any:
    return conn.connection if isinstance(conn, psycopg.Cursor | psycopg.AsyncCursor) else conn


def _comes_from(conn: object, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(conn).__mro__)


def _is_sqlalchemy(conn: object) -> bool:
    # An Engine has no `execute`, and no transaction to join.
    return _comes_from(conn, "sqlalchemy.") and hasattr(conn, "execute")


def _is_async(conn: object) -> bool:
    return isinstance(conn, psycopg.AsyncConnection) or (
        _comes_from(conn, "sqlalchemy.ext.asyncio") and hasattr(conn, "execute")
    )


def _not_a_connection(conn: object) -> InvalidArgument:
    return InvalidArgument(
        "conn must be a psycopg connection, a SQLAlchemy Session or Connection,"
        f" or a Django connection, not {type(conn).__name__}"
    )


def _for_dbapi(schema: str, call: Call) -> tuple[Any, dict[str, str]]:
    return render_with_casts(schema, call, "%({})s".format, lambda name: name.replace("%", "%%"))


def _for_sqlalchemy(schema: str, call: Call) -> tuple[Any, dict[str, str]]:
    text, values = render_with_casts(
        schema, call, ":{}".format, lambda name: name.replace(":", "\\:")
    )
    return sys.modules["sqlalchemy"].text(text), values


def _rows(records: Any) -> list[Row]:
    return [json.loads(record[0]) for record in records]


@contextlib.contextmanager
def our_errors(schema: str) -> Iterator[None]:
    """Translate what the call raised. A failure of the transaction stays the driver's own error,
    which is what the caller's retry logic looks for."""
    try:
        yield
    except CoordinatorError:
        raise
    except Exception as error:
        # SQLAlchemy and Django wrap the driver's error.
        cause = error if isinstance(error, psycopg.Error) else error.__cause__ or error
        sqlstate = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
        if sqlstate and failures.is_about_our_call(sqlstate):
            raise failures.translate(sqlstate, failures.describe(cause), schema) from error
        raise
