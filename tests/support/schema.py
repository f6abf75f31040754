"""The check that a client makes of a schema, by itself."""

from coordinator.db.postgres.database import Database


def check_schema(dsn, schema="coordinator"):
    Database(dsn, schema, None, retry_for=0, timeout=30).connect().close()
