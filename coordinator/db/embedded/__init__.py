"""The embedded database: a private PostgreSQL server for processes that were given no DSN."""

import psycopg

from coordinator.db.embedded.cluster import Cluster, default_home
from coordinator.db.sources import BUNDLED
from coordinator.db.version import read_installed
from coordinator.errors import ConfigurationError

__all__ = ["Cluster", "default_home", "ensure_current"]


def ensure_current(dsn: str, schema: str) -> str:
    """Install or upgrade the schema in the embedded database if need be, and return the DSN."""
    try:
        with psycopg.connect(dsn, autocommit=True) as conn:
            behind = read_installed(conn, schema).is_behind(BUNDLED)
    except psycopg.OperationalError as error:
        reason = " ".join(str(error).split())
        raise ConfigurationError(f"cannot use the embedded database: {reason}") from error
    if behind:
        from coordinator.db.migration import upgrade  # slow to import, and seldom needed

        upgrade(dsn, schema)
    return dsn
