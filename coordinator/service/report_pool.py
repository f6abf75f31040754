"""The connections for reads that may take minutes, kept apart so that they hold up no call."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from typing import Any, Self

import psycopg
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from coordinator.db.operations import Call, Operation, Row
from coordinator.db.postgres.connection import Connection
from coordinator.db.postgres.database import Database
from coordinator.db.postgres.retries import Retries
from coordinator.db.postgres.statements import render
from coordinator.db.transport import Pool
from coordinator.db.waiting import in_own_thread
from coordinator.errors import CoordinatorError, DatabaseUnavailable

_IDLE_SECONDS = 10.0  # one idle connection is closed each time that this passes
_WAIT_SECONDS = 0.25

# It would warn of each failed try in an outage, of which the request's own error tells.
logging.getLogger("psycopg.pool").setLevel(logging.ERROR)


class _Pooled(psycopg.AsyncConnection[Any]):
    """Our connection, with its time limits and failover, in the shape that psycopg-pool takes."""

    inner: Connection

    @classmethod
    async def connect(cls, conninfo: str = "", **kwargs: Any) -> Self:
        inner = await in_own_thread(kwargs["open"], Connection.close)
        pooled = cls(inner.pgconn)
        pooled.inner = inner
        return pooled

    async def close(self) -> None:
        self.inner.close()


class ReportPool:
    """Only for operations that change nothing. Use it inside `async with pool.connections`."""

    def __init__(self, database: Database, size: int, calls: Pool) -> None:
        self._database = database
        self._calls = calls
        self._room = asyncio.Semaphore(size)  # first come, first served
        self._failures = 0
        # No `check`, which adds a round trip to each read: one on a dead connection is retried.
        self.connections = AsyncConnectionPool(
            connection_class=_Pooled,
            kwargs={"open": self._connect},
            min_size=0,
            max_size=size,
            max_idle=_IDLE_SECONDS,
            reconnect_timeout=0,  # its intervals would grow, so those who wait ask again instead
            open=False,
        )

    async def arun(self, operation: Operation) -> list[Row]:
        if isinstance(operation, Call):
            operation = replace(operation, repeatable=True)
        retries = Retries(self._database, operation)
        try:
            async with asyncio.timeout(retries.timeout):
                await self._room.acquire()
        except TimeoutError:
            problem = f"no connection for reports was free in {retries.timeout:g} s"
            raise DatabaseUnavailable(problem) from None
        try:
            statement = render(self._database.schema, operation)
            while pooled := await self._check_out():
                try:
                    return await pooled.inner.arun(
                        statement, retries.timeout, prepare=retries.prepare
                    )
                except psycopg.Error as error:
                    delay = retries.delay_after(error, pooled.inner)
                finally:
                    await self.connections.putconn(pooled)
                await asyncio.sleep(delay)
            # The server may be at its limit of connections. If it is down, that pool says so.
            return await self._calls.arun(operation)
        finally:
            self._room.release()

    async def _check_out(self) -> _Pooled | None:
        """None if connecting fails. The pool does that in the background, and tells nobody."""
        failures = self._failures
        while self._failures == failures:
            with contextlib.suppress(PoolTimeout):
                return await self.connections.getconn(_WAIT_SECONDS)
        return None

    def _connect(self) -> Connection:
        try:
            return self._database.connect()
        except CoordinatorError:
            self._failures += 1
            raise
