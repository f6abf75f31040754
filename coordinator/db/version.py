"""Whether a database holds a schema that this client can use. Imports no migration library."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from psycopg import AsyncConnection, AsyncCursor, Connection, Cursor, errors, sql
from psycopg.rows import scalar_row, tuple_row

from coordinator.db.sources import BUNDLED, Sources
from coordinator.db.target import DEFAULT_SCHEMA
from coordinator.errors import SchemaError

# Asking the catalogue first spares a caller's open transaction the error of a missing function.
_IS_INSTALLED = """
    select exists (
        select from pg_catalog.pg_proc p join pg_catalog.pg_namespace n on n.oid = p.pronamespace
        where p.proname = 'schema_version' and n.nspname = %s)
"""


def check_schema(conn: Connection[Any], schema: str) -> None:
    """Raise SchemaError, saying what to run, if the schema is missing or too old."""
    version = 0
    with _explain_refusal(conn.info.user, schema), Cursor(conn, row_factory=scalar_row) as cursor:
        if cursor.execute(_IS_INSTALLED, [schema], prepare=False).fetchone():
            version = cursor.execute(_version_query(schema), prepare=False).fetchone() or 0
    _require(version, conn.info.dbname, schema)


async def acheck_schema(conn: AsyncConnection[Any], schema: str) -> None:
    """The async twin of `check_schema`."""
    version = 0
    with _explain_refusal(conn.info.user, schema):
        async with AsyncCursor(conn, row_factory=scalar_row) as cursor:
            await cursor.execute(_IS_INSTALLED, [schema], prepare=False)
            if await cursor.fetchone():
                await cursor.execute(_version_query(schema), prepare=False)
                version = await cursor.fetchone() or 0
    _require(version, conn.info.dbname, schema)


class Installed(NamedTuple):
    """What a schema holds. Version 0 is nothing."""

    version: int
    digest: str | None

    def is_behind(self, sources: Sources) -> bool:
        """A newer schema is never behind, so an older client never reinstalls older functions."""
        if self.version == sources.version:
            return self.digest != sources.digest
        return self.version < sources.version


def read_installed(conn: Connection[Any], schema: str) -> Installed:
    """Read the installer's own record, which only the schema's owner may."""
    table = sql.Identifier(schema, "_revision")
    with Cursor(conn, row_factory=tuple_row) as cursor:
        [(oid,)] = cursor.execute("select to_regclass(%s)::oid", [table.as_string()])
        if oid is None:
            return Installed(0, None)
        query = sql.SQL("select version_num::integer, obj_description({}, 'pg_class') from {}")
        [row] = cursor.execute(query.format(oid, table))
    return Installed(*row)


def _version_query(schema: str) -> sql.Composed:
    return sql.SQL("select {}()").format(sql.Identifier(schema, "schema_version"))


def _require(version: int, database: str, schema: str) -> None:
    if version >= BUNDLED.version:
        return
    option = "" if schema == DEFAULT_SCHEMA else f" --schema {shlex.quote(schema)}"
    if version == 0:
        problem = f"coordinator is not installed in schema {schema!r} of database {database!r}"
        script = f"coordinator db sql{option}"
    else:
        problem = (
            f"schema {schema!r} of database {database!r} is at version {version}, "
            f"and this client needs {BUNDLED.version}"
        )
        script = f"coordinator db sql{option} --from {version}"
    raise SchemaError(
        f"{problem}: run `coordinator db upgrade{option}` with the same DSN, "
        f"or give a DBA the output of `{script}`"
    )


@contextmanager
def _explain_refusal(role: str, schema: str) -> Iterator[None]:
    try:
        yield
    except errors.InsufficientPrivilege as error:
        raise SchemaError(
            f"role {role!r} may not use schema {schema!r}: a DBA must make it a member of "
            "one of coordinator's roles, or name it in a call of grant_access(role, level)"
        ) from error
