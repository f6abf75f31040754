"""A throw-away installation."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import Any, Self, TypeVar
from unittest import mock

import psycopg
from psycopg import sql

from coordinator.api import AsyncCoordinator, Coordinator
from coordinator.db.postgres.database import Database
from coordinator.db.schema import migration
from coordinator.db.target import configured_dsn
from coordinator.errors import ConfigurationError
from coordinator.testing.clock import Clock
from coordinator.testing.runs import HELPERS, Runs

AnyCoordinator = TypeVar("AnyCoordinator", Coordinator, AsyncCoordinator)


class Sandbox(Runs):
    """A schema of its own in the database at `dsn`, from `with` to the end of the block.

    Meanwhile $COORDINATOR_DSN and $COORDINATOR_SCHEMA name it, for new clients and subprocesses.
    """

    clock: Clock

    def __init__(self, dsn: str) -> None:
        if not (checked := dsn.strip() and configured_dsn(dsn)):
            raise ConfigurationError("a sandbox needs the DSN of a database for tests")
        self.dsn = checked
        self.schema = f"coordinator_test_{uuid.uuid4().hex[:16]}"
        self._used: list[Coordinator | AsyncCoordinator] = []
        self._open = contextlib.ExitStack()
        # Two, since an async handler may read the clock while the run's own call is under way.
        pool = Database(self.dsn, self.schema, None, retry_for=30, timeout=60).pool(2)
        super().__init__(pool, self._used)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            migration.upgrade(self.dsn, self.schema)
            stack.callback(self._remove)
            stack.callback(self._pool.close)
            with transaction(self.dsn, self.schema) as conn:
                conn.execute(HELPERS.read_bytes())
            stack.enter_context(mock.patch.dict(os.environ))
            os.environ.update(COORDINATOR_DSN=self.dsn, COORDINATOR_SCHEMA=self.schema)
            os.environ.pop("COORDINATOR_LISTEN_DSN", None)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def use(self, coordinator: AnyCoordinator) -> AnyCoordinator:
        """Point the application's coordinator here until the sandbox ends, and return it."""
        if coordinator not in self._used:
            core = coordinator._core
            self._open.callback(core.close)
            self._open.callback(setattr, core, "transport", core.transport)
            self._open.callback(setattr, coordinator._setup, "sandbox", coordinator._setup.sandbox)
            coordinator._setup.enter_sandbox(self.dsn, self.schema)
            self._used.append(coordinator)
        return coordinator

    def _remove(self) -> None:
        """Drop the schema with whatever the test put in it, and the roles that came with it."""
        with transaction(self.dsn, self.schema) as conn:
            conn.execute(
                "insert into _inventory select distinct name from _contents where not ours"
            )
            roles = conn.execute(
                "select role from standard_roles() where strpos(role, current_schema()) > 0"
            ).fetchall()
        migration.uninstall(self.dsn, self.schema)
        with psycopg.connect(self.dsn, autocommit=True) as conn:
            for (role,) in roles:
                with contextlib.suppress(psycopg.errors.DependentObjectsStillExist):
                    conn.execute(sql.SQL("drop role {}").format(sql.Identifier(role)))


@contextlib.contextmanager
def transaction(dsn: str, schema: str) -> Iterator[psycopg.Connection[Any]]:
    """Behind a pooler, a setting of the session would be lost to us and met by others."""
    with psycopg.connect(dsn, prepare_threshold=None, client_encoding="UTF8") as conn:
        conn.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        conn.execute(sql.SQL("set local search_path = {}").format(sql.Identifier(schema)))
        yield conn
