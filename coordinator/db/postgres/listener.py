"""One owner's notifications, over a connection that is proven to deliver them."""

import asyncio
import contextlib
import json
import logging
import time
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

import psycopg

from coordinator.db.operations import Call
from coordinator.db.postgres import failures
from coordinator.db.postgres.connection import Connection
from coordinator.db.postgres.statements import render
from coordinator.db.transport import RESYNC, Listener, Message, Pool, Transport
from coordinator.db.waiting import Flag, in_own_thread
from coordinator.errors import CoordinatorError, DatabaseUnavailable

log = logging.getLogger("coordinator")

# A pooler that swallows notifications will go on doing so, and each try leaves a LISTEN on one
# of its server connections.
_POOLER_RETRY = 600.0


class _Undelivered(Exception):
    """A ping was sent and did not arrive."""


class DatabaseListener(Listener):
    """Listens, pings itself from another connection, and starts over when a ping goes missing."""

    def __init__(
        self,
        database: Transport,
        connect: Callable[[], Connection],
        owner: str,
        deliver: Callable[[Message], None],
        pool: Pool,
    ) -> None:
        super().__init__(deliver)
        self.ping_interval = database.brief_timeout
        self._database = database
        self._connect = connect
        self._owner = owner
        self._pool = pool
        self._nonce = ""
        self._ping_arrived = Flag()
        self._heard_at = 0.0

    async def run(self) -> None:
        delay = 0.0
        while True:
            connection = None
            try:
                connection = await in_own_thread(self._connect, Connection.close)
                await self._serve(connection)
            except (psycopg.Error, CoordinatorError, _Undelivered) as error:
                self.problem = failures.describe(error)
                if self.listening:
                    delay = 0.0
                    log.warning("polling until notifications arrive again: %s", self.problem)
                    self._stopped(since=self._heard_at)
                elif isinstance(error, _Undelivered) and connection and not connection.direct:
                    delay = _POOLER_RETRY if delay >= 0.4 and not self.gaps else delay * 2 + 0.4
                    delay = min(delay, _POOLER_RETRY)
                    self.problem = (
                        "notifications do not arrive through the connection pooler;"
                        " set listen_dsn or COORDINATOR_LISTEN_DSN to a direct connection"
                    )
                    if delay == _POOLER_RETRY:
                        log.warning("polling, because %s", self.problem)
                else:
                    unavailable = isinstance(error, DatabaseUnavailable)
                    delay = min(delay * 2 + 0.1, 1.0 if unavailable else 10.0)
            finally:
                self.listening = self.attached = False
                if connection:
                    connection.close()
            await asyncio.sleep(delay)

    async def _serve(self, connection: Connection) -> None:
        connection.on_notification = self._received
        await self._call(connection, "listen")
        await _until_either_ends(connection.receive(), self._ping())
        await self._call(connection, "attach")
        if self.gaps:
            log.warning("listening again")  # at the level of the line that it answers
        self.attached = True
        self._started()
        self._deliver(RESYNC)
        await _until_either_ends(connection.receive_with_keepalives(), self._keep_pinging())

    async def _call(self, connection: Connection, function: str) -> None:
        statement = render(self._database.schema, Call(function, {"owner": self._owner}))
        await connection.arun(statement, self._database.timeout)

    async def _keep_pinging(self) -> None:
        while True:
            await asyncio.sleep(self.ping_interval)
            if time.monotonic() - self._heard_at >= self.ping_interval:
                # A ping that could not be sent says nothing about this connection, and closing
                # it would tell the database that the owner is gone.
                with contextlib.suppress(CoordinatorError):
                    await self._ping()

    async def _ping(self) -> None:
        self._nonce = uuid.uuid4().hex
        self._ping_arrived.clear()
        ping = {"owner": self._owner, "payload": self._nonce}
        await self._pool.arun(Call("ping", ping, retry_for=0, timeout=self._database.brief_timeout))
        if not await self._ping_arrived.await_set(min(2.0, self.ping_interval)):
            raise _Undelivered("a test notification did not arrive")

    def _received(self, payload: bytes) -> None:
        self._heard_at = time.monotonic()
        try:
            message = json.loads(payload)
            if "ping" not in message:
                self._deliver(message)
            elif message["ping"] == self._nonce:
                self._ping_arrived.set()
        except (ValueError, TypeError, LookupError, AttributeError):
            log.debug("ignored the notification %r", payload)  # any role may NOTIFY any channel


async def _until_either_ends(*coroutines: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
