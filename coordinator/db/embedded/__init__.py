"""The embedded database: a private PostgreSQL server for processes that were given no DSN."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from psycopg import pq

from coordinator.db.embedded.layout import Layout
from coordinator.db.schema.sources import BUNDLED
from coordinator.db.schema.version import read_installed
from coordinator.errors import ConfigurationError


class Cluster(Layout):
    """One durable cluster under `home`. Any number of processes may start and stop it at once."""

    def start(self) -> None:
        """Return once the server accepts connections, creating the cluster if there is none."""
        with self._explain_os_errors():
            if self.ping() != pq.Ping.OK:
                from coordinator.db.embedded import control  # slow to import

                control.start(self)

    def stop(self) -> bool:
        """Shut the server down cleanly, and say whether it was running."""
        from coordinator.db.embedded import control

        with self._explain_os_errors():
            return control.stop(self)

    @contextmanager
    def _explain_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigurationError(
                f"cannot keep the embedded database in {self.home} ({error}): "
                "set COORDINATOR_HOME to another folder, or set COORDINATOR_DSN"
            ) from error


def ensure_current(dsn: str, schema: str) -> str:
    """Install or upgrade the schema in the embedded database if need be, and return the DSN."""
    try:
        with psycopg.connect(dsn, autocommit=True) as conn:
            behind = read_installed(conn, schema).is_behind(BUNDLED)
    except psycopg.OperationalError as error:
        reason = " ".join(str(error).split())
        raise ConfigurationError(f"cannot use the embedded database: {reason}") from error
    if behind:
        from coordinator.db.schema.migration import upgrade  # slow to import, and seldom needed

        upgrade(dsn, schema)
    return dsn
