"""The transport that sends operations to `coordinator serve`."""

import asyncio
import contextlib
import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from urllib.parse import quote

from coordinator.db import target
from coordinator.db.drivers import adrive, drive
from coordinator.db.http import wire
from coordinator.db.http.session import Request, Session, checked_token, checked_url
from coordinator.db.operations import Call, Operation, Read, Row
from coordinator.db.pages import PAGE_BYTES, pop_has_more
from coordinator.db.transport import Listener, Message, Pool, Transport
from coordinator.errors import ConfigurationError, CoordinatorError

_STREAM_TIMEOUT = 15.0  # the service sends a line every five seconds


class Service(Transport):
    def __init__(self, url: str, token: str | None, *, retry_for: float, timeout: float) -> None:
        super().__init__(retry_for, timeout)
        self._url = checked_url(url)
        self._token = token
        self._pools: weakref.WeakSet[ServicePool] = weakref.WeakSet()

    @property
    def dsn(self) -> str:
        return self._url

    @property
    def token(self) -> str | None:
        """Read anew each time, since a runner has another for each job."""
        return self._token or os.environ.get("COORDINATOR_API_TOKEN")

    @property
    def schema(self) -> str:
        """The service chooses its own. This is the name that the client would use."""
        return target.resolve_schema(None)

    @property
    def connections(self) -> int:
        return sum(pool._session is not None for pool in self._pools.copy())

    def pool(self, size: int = 1) -> "ServicePool":
        pool = ServicePool(self, size)
        self._pools.add(pool)
        return pool

    def listener(
        self, owner: str, deliver: Callable[[Message], None], pool: Pool
    ) -> "ServiceListener":
        return ServiceListener(self, owner, deliver)

    def run_in_transaction(self, call: Call) -> list[Row]:
        raise ConfigurationError(
            f"{call.function} cannot join your transaction over HTTP: connect to the database"
        )

    def checked_token(self) -> str:
        if not (token := self.token):
            raise ConfigurationError(
                f"{self.dsn} needs a token: give token=, or set COORDINATOR_API_TOKEN"
            )
        return checked_token(token)


class ServicePool:
    def __init__(self, service: Service, size: int) -> None:
        self._service = service
        self._size = size
        self._session: Session | None = None
        self._lock = threading.RLock()

    def run(self, operation: Operation) -> list[Row]:
        return drive(_in_pages(operation), self._send)

    async def arun(self, operation: Operation) -> list[Row]:
        return await adrive(_in_pages(operation), self._asend)

    def _send(self, operation: Operation) -> list[Row]:
        with self._request(operation) as request:
            return wire.unpack(self._open_session().send(request))

    async def _asend(self, operation: Operation) -> list[Row]:
        with self._request(operation) as request:
            return wire.unpack(await self._open_session().asend(request))

    def close(self) -> None:
        with self._lock:
            session, self._session = self._session, None
        if session:
            session.close()

    def _open_session(self) -> Session:
        with self._lock:
            token = self._service.checked_token()
            self._session = self._session or Session(self._service.dsn, token, self._size)
            self._session.token = token
            return self._session

    @contextlib.contextmanager
    def _request(self, operation: Operation) -> Iterator[Request]:
        retry_for, timeout = self._service.time_limits(operation)
        request = Request("POST", *wire.request_of(operation), timeout=timeout)
        request.retry_for = retry_for if self._service.has_connected else 0
        request.repeatable = isinstance(operation, Read) or operation.repeatable
        try:
            yield request
        finally:
            self._service.has_connected |= request.sent > 0
            if isinstance(operation, Call):
                operation.sent += request.sent


def _in_pages(operation: Operation) -> Generator[Operation, list[Row], list[Row]]:
    """A whole view may be more than the service puts in one answer."""
    if isinstance(operation, Call) or operation.max_bytes is not None:
        return (yield operation)
    rows: list[Row] = []
    page = replace(operation, max_bytes=PAGE_BYTES)
    while True:
        rows += (found := (yield page))
        if not pop_has_more(found) or len(found) == page.limit:
            return rows
        limit = page.limit and page.limit - len(found)
        page = replace(page, limit=limit, offset=page.offset + len(found))


class ServiceListener(Listener):
    """Follows a stream of the owner's notifications, and opens another whenever it ends.

    It is never `attached`, since the database cannot see this process.
    """

    def __init__(self, service: Service, owner: str, deliver: Callable[[Message], None]) -> None:
        super().__init__(deliver)
        self._service = service
        self._path = f"v1/notifications?owner={quote(owner, safe='')}&wait_seconds=60"

    async def run(self) -> None:
        session, delay = Session(self._service.dsn, None, 1), 0.0
        try:
            while True:
                try:
                    session.token = self._service.checked_token()
                    await self._follow(session)
                    delay = 0.02
                except (CoordinatorError, ValueError) as error:
                    self.problem = str(error)
                    if self.listening:
                        self._stopped(since=time.monotonic())
                    delay = min(delay * 2 + 0.1, 10.0)
                await asyncio.sleep(delay)
        finally:
            self.listening = False
            session.close()

    async def _follow(self, session: Session) -> None:
        async with session.astream(Request("GET", self._path, timeout=_STREAM_TIMEOUT)) as response:
            async for line in response.aiter_lines():
                if line.startswith("data:"):
                    self._started()
                    self._deliver(json.loads(line.removeprefix("data:")))
