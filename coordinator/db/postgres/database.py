"""Where the database is and how to connect to it. Makes a client's pools and listeners."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from coordinator.db import target
from coordinator.db.operations import Call, Row
from coordinator.db.postgres import failures, hosts, transactions
from coordinator.db.postgres.connection import SETUP_TIMEOUT, Connection
from coordinator.db.postgres.failover import FailoverWatch
from coordinator.db.postgres.listener import DatabaseListener
from coordinator.db.postgres.pool import DatabasePool
from coordinator.db.schema.version import check_schema
from coordinator.db.transport import Listener, Message, Pool, Transport
from coordinator.errors import DatabaseUnavailable

# Used where the DSN says nothing. They notice a vanished peer in about half a minute.
_DEFAULTS = {
    "fallback_application_name": "coordinator",
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}


class Database(Transport):
    """Reads its settings from the environment at first use, and keeps them."""

    def __init__(
        self,
        dsn: str | None,
        schema: str | None,
        listen_dsn: str | None,
        *,
        retry_for: float,
        timeout: float,
    ) -> None:
        super().__init__(retry_for, timeout)
        self._dsn = dsn
        self._listen_dsn = listen_dsn
        self._given_schema = schema
        self._schema: str | None = None
        self._opened: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._failover = FailoverWatch()

    @property
    def dsn(self) -> str:
        """Starts the embedded server, if that is the database and it is down."""
        self._dsn = target.configured_dsn(self._dsn)
        return target.resolve_dsn(self._dsn, self.schema)

    @property
    def schema(self) -> str:
        if self._schema is None:
            self._schema = target.resolve_schema(self._given_schema)
        return self._schema

    @property
    def connections(self) -> int:
        return sum(connection.usable for connection in self._opened.copy())

    def pool(self, size: int = 1) -> Pool:
        return DatabasePool(self, self.connect, size)

    def listener(self, owner: str, deliver: Callable[[Message], None], pool: Pool) -> Listener:
        connect = partial(self.connect, for_listening=True)
        return DatabaseListener(self, connect, owner, deliver, pool)

    def run_in_transaction(self, call: Call) -> list[Row]:
        return transactions.run(self.schema, call)

    async def arun_in_transaction(self, call: Call) -> list[Row]:
        return await transactions.arun(self.schema, call)

    def connect(self, *, for_listening: bool = False) -> Connection:
        """Open a connection and check the schema. Raises only CoordinatorError."""
        direct_dsn = for_listening and (self._listen_dsn or os.getenv("COORDINATOR_LISTEN_DSN"))
        dsn = target.resolve_dsn(direct_dsn, self.schema) if direct_dsn else self.dsn
        settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(dsn) | {"client_encoding": "utf8"}
        try:
            connection = hosts.connect(settings, self._failover)
            try:
                self._check(connection)
            except BaseException:
                connection.close()
                self.has_connected |= connection.failed_over.is_set  # a failover, and no wrong DSN
                raise
        except psycopg.Error as error:
            reason = failures.describe(error).removeprefix("connection failed: ")
            raise DatabaseUnavailable(f"cannot connect to the database: {reason}") from error
        self._opened.add(connection)
        self.has_connected = True
        return connection

    def _check(self, connection: Connection) -> None:
        timeout = max(self.timeout, SETUP_TIMEOUT)
        check_schema(connection, self.schema, timeout)
        # A pooler makes up the process id that it gives its clients.
        [backend] = connection.run((b"select pg_catalog.pg_backend_pid() as pid", []), timeout)
        connection.direct = backend["pid"] == connection.info.backend_pid
