"""Whether a database holds a schema that this client can use. Imports no migration library."""

import shlex
from typing import Any, NamedTuple

import psycopg
from psycopg import errors, sql
from psycopg.rows import tuple_row

from coordinator.db.postgres.connection import Connection
from coordinator.db.postgres.statements import quote
from coordinator.db.schema.sources import BUNDLED, DEFAULT_SCHEMA, Sources
from coordinator.errors import SchemaError


def check_schema(connection: Connection, schema: str, timeout: float) -> None:
    """Raise SchemaError, saying what to run, if the schema is missing or too old."""
    query = f"select {quote(schema)}.schema_version() as version"
    try:
        [row] = connection.run((query.encode(), []), timeout)
    except (errors.InvalidSchemaName, errors.UndefinedFunction):
        row = {"version": 0}
    except errors.InsufficientPrivilege as error:
        raise SchemaError(
            f"role {connection.info.user!r} may not use schema {schema!r}: a DBA must make it a "
            "member of one of coordinator's roles, or name it in a call of "
            "grant_access(role, level)"
        ) from error
    version, database = row["version"], connection.info.dbname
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


class Installed(NamedTuple):
    """What a schema holds. Version 0 is nothing."""

    version: int
    digest: str | None

    def is_behind(self, sources: Sources) -> bool:
        """A newer schema is never behind, so an older client never reinstalls older functions."""
        if self.version == sources.version:
            return self.digest != sources.digest
        return self.version < sources.version


def read_installed(conn: psycopg.Connection[Any], schema: str) -> Installed:
    """Read the installer's own record, which only the schema's owner may."""
    table = sql.Identifier(schema, "_revision")
    with psycopg.Cursor(conn, row_factory=tuple_row) as cursor:
        [(oid,)] = cursor.execute("select to_regclass(%s)::oid", [table.as_string()])
        if oid is None:
            return Installed(0, None)
        query = sql.SQL("select version_num::integer, obj_description({}, 'pg_class') from {}")
        [row] = cursor.execute(query.format(oid, table))
    return Installed(*row)
